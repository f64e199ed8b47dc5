"""Rendering of a simulated site as videos of drawn people, with their track files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from tfusion_plugin.data.drawing import HEIGHT, WIDTH, Outfit, convert_to_rgb, draw_figure
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.data.video.encoding import write_video

FRAME_SIZE = 256, 144
FRAME_RATE = 5
"""Frames per second."""
CROSSING_SECONDS = 3.5, 5.5
"""The minimum and maximum time that a person takes to cross the frame."""
BOX_NOISE_STD = 1.0
"""The standard deviation of the simulated tracker's box coordinates, in pixels."""


def render_site_videos(site: Site, cameras: Sequence[str], directory: Path) -> None:
    """Write NAME.mp4, its tracks NAME.txt and its ground truth NAME.gt.txt for each camera name."""
    rng = np.random.default_rng(site.seed)
    outfit, columns = Outfit.from_seed(site, rng), simulate(site).get_columns()
    sightings = pd.DataFrame(
        {name: columns[name] for name in ("track", "person", "camera", "time")}
    )
    tracklets = sightings.groupby("track").min().sort_values("time")
    directory.mkdir(parents=True, exist_ok=True)
    for camera, camera_tracklets in tracklets.groupby("camera"):
        boxes, stem = _simulate_boxes(camera_tracklets, rng), directory / cameras[camera]
        frames = _render_frames(boxes, outfit, camera)
        write_video(
            Path(f"{stem}.mp4"), frames, FRAME_RATE, preset="veryfast", g=str(4 * FRAME_RATE)
        )
        truth = boxes.assign(frame=boxes["frame"] + 1, width=WIDTH, height=HEIGHT, confidence=1)
        truth = truth.assign(x=-1, y=-1, z=-1)
        truth.drop(columns="id").to_csv(f"{stem}.gt.txt", header=False, index=False)
        tracks = truth.drop(columns="person")
        tracks[["left", "top", "width", "height"]] += rng.normal(0, BOX_NOISE_STD, (len(boxes), 4))
        tracks["confidence"] = rng.uniform(0.8, 0.95, len(boxes))
        tracks.round(2).to_csv(f"{stem}.txt", header=False, index=False)


def _simulate_boxes(tracklets: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Simulate each tracklet's box in each frame, as it crosses the frame from a random side."""
    trajectories = []
    for track, (person, time) in enumerate(tracklets[["person", "time"]].to_numpy(), 1):
        frame = round(time * FRAME_RATE) + np.arange(
            round(rng.uniform(*CROSSING_SECONDS) * FRAME_RATE)
        )
        sides = rng.permutation([0, FRAME_SIZE[0] - WIDTH])
        start, end = np.column_stack([sides, rng.uniform(4, FRAME_SIZE[1] - HEIGHT - 4, 2)])
        left, top = np.linspace(start, end, len(frame)).T
        trajectory = {"frame": frame, "id": track, "person": person, "left": left, "top": top}
        trajectories.append(pd.DataFrame(trajectory).astype(int))
    return pd.concat(trajectories).sort_values(["frame", "top"])


def _render_frames(
    boxes: pd.DataFrame, outfit: Outfit, camera: int
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield the time in seconds and the RGB pixels [H, W, 3] of each of a camera's frames."""
    light, (width, height) = outfit.light[camera], FRAME_SIZE
    background = Image.new("RGB", FRAME_SIZE, convert_to_rgb(outfit.backdrop[camera] * light))
    line_colour = convert_to_rgb(0.92 * outfit.backdrop[camera] * light)
    for x in range(-width, 2 * width, 64):  # floor lines, in perspective
        ImageDraw.Draw(background).line((width / 4 + x / 2, 0, x, height), line_colour)
    positions = boxes[["person", "left", "top"]].to_numpy()
    rows_by_frame = boxes.groupby("frame").indices
    for frame in range(boxes["frame"].max() + FRAME_RATE):
        image = background.copy()
        for person, left, top in positions[rows_by_frame.get(frame, [])]:
            draw_figure(image, outfit.clothes[person] * light, (left, top))
        yield frame / FRAME_RATE, np.asarray(image)
