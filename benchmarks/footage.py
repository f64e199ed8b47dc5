"""The videos of videos.py: Market-1501's crops at their real times, and a busy 1080p scene."""

from pathlib import Path

import av
import numpy as np
import pandas as pd
from PIL import Image
from scipy.ndimage import gaussian_filter

from tfusion_plugin.data.manifest import read_manifest
from tfusion_plugin.data.video.encoding import write_video

FRAME_RATE = 25
BOX = ["left", "top", "width", "height"]


def read_market_crops(directory: Path, minutes: float) -> pd.DataFrame:
    """Read the first `minutes` of the first recording. A track ends after 10 s without a crop."""
    crops = pd.DataFrame(read_manifest(directory).columns).rename(columns={"time": "frame"})
    crops = crops[(crops["recording"] == 1) & (crops["frame"] < minutes * 60 * FRAME_RATE)]
    crops = crops.drop_duplicates(["person", "camera", "frame"]).astype({"frame": int})
    crops = crops.sort_values(["person", "camera", "frame"], ignore_index=True)
    frame_delta = crops.groupby(["person", "camera"])["frame"].diff()
    return crops.assign(id=(~(frame_delta <= 10 * FRAME_RATE)).cumsum())


def arrange_in_grid(crops: pd.DataFrame) -> pd.DataFrame:
    """Give each crop a box at its original size, in its one frame and without occlusion."""
    cell = crops.groupby(["camera", "frame"]).cumcount()
    return crops.assign(left=16 + 76 * (cell % 8), top=40 + 150 * (cell // 8), width=64, height=128)


def animate_crops(crops: pd.DataFrame) -> pd.DataFrame:
    """Give each track a box in every frame, which crosses the image and changes in size."""
    rng, tracks = np.random.default_rng(0), []
    for _, group in crops.groupby("id"):
        frame = np.arange(
            max(group["frame"].min() - FRAME_RATE, 0), group["frame"].max() + FRAME_RATE
        )
        nearest = np.abs(frame[:, None] - group["frame"].to_numpy()).argmin(1)
        depth = np.linspace(*rng.uniform(0, 1, 2), len(frame))
        height = 80 + 70 * depth
        left = np.linspace(*rng.permutation([-20, 610]), len(frame))
        box = np.column_stack([left, 10 + 190 * depth, height / 2, height]).astype(int)
        tracks.append(group.iloc[nearest].assign(frame=frame, **dict(zip(BOX, box.T, strict=True))))
    return pd.concat(tracks, ignore_index=True)


def write_site_videos(boxes: pd.DataFrame, directory: Path, box_noise: float) -> Path:
    """Write each camera's frames that have boxes as a video, and return the manifest's path.

    The tracks files get Gaussian noise with a standard deviation of `box_noise` box heights.
    """
    directory.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(0), []
    for camera, group in boxes.groupby("camera"):
        start = group["frame"].min()
        boxes_by_frame = group.sort_values(["frame", "top"]).groupby("frame")
        timed_frames = (
            ((frame - start) / FRAME_RATE, _render_frame(frame_boxes))
            for frame, frame_boxes in boxes_by_frame
        )
        write_video(
            directory / f"{camera}.mp4", timed_frames, FRAME_RATE, preset="veryfast", g="50"
        )
        lines = group.assign(frame=group["frame"].rank(method="dense").astype(int))
        lines[BOX] += box_noise * group[["height"]].to_numpy() * rng.normal(size=(len(group), 4))
        lines[["frame", "id", *BOX]].to_csv(directory / f"{camera}.txt", header=False, index=False)
        rows.append(f"{camera}.mp4,{camera},{start / FRAME_RATE},{camera}.txt\n")
    (directory / "videos.csv").write_text("path,camera,time,tracks\n" + "".join(rows))
    return directory / "videos.csv"


def _render_frame(frame_boxes: pd.DataFrame) -> np.ndarray:
    image = Image.new("RGB", (640, 360), "grey")
    for box in frame_boxes.itertuples():
        image.paste(Image.open(box.path).resize((box.width, box.height)), (box.left, box.top))
    return np.asarray(image)


def write_long_video(directory: Path, minutes: int, keyframe_interval: int) -> Path:
    """Repeat one minute of noisy 1080p with ten tracks of 4 to 12 s, and return its manifest."""
    rng, frame_count = np.random.default_rng(0), 60 * FRAME_RATE
    tracks = []
    for number, count in enumerate(rng.integers(4 * FRAME_RATE, 12 * FRAME_RATE, 10)):
        frame = rng.integers(frame_count - count) + np.arange(count)
        left, top = np.linspace(0, 1800, count), np.linspace(*rng.uniform(0, 780, 2), count)
        tracks.append(pd.DataFrame({"frame": frame, "id": number, "left": left, "top": top}))
    boxes = pd.concat(tracks).astype(int).assign(width=120, height=300)

    def draw_texture(*shape: int) -> np.ndarray:
        return (128 + 500 * gaussian_filter(rng.normal(size=(*shape, 3)), (4, 4, 0))).clip(9, 246)

    def render_frames():
        scene, people = draw_texture(1080, 1920), [draw_texture(300, 120) for _ in tracks]
        noisy_scenes = [(scene + rng.normal(0, 2, scene.shape)).astype(np.uint8) for _ in range(7)]
        for frame in range(frame_count):
            pixels = noisy_scenes[frame % 7].copy()
            for box in boxes[boxes["frame"] == frame].itertuples():
                pixels[box.top :, box.left :][:300, :120] = people[box.id]
            yield frame / FRAME_RATE, pixels

    directory.mkdir(parents=True, exist_ok=True)
    if not (minute_path := directory / f"minute-{keyframe_interval}.mp4").exists():
        write_video(
            minute_path,
            render_frames(),
            FRAME_RATE,
            preset="veryfast",
            g=str(keyframe_interval),
            b="4M",
        )
    with av.open(directory / "long.mp4", "w") as output, av.open(minute_path) as template:
        stream = output.add_stream_from_template(template.streams.video[0])
        for repeat in range(minutes):
            with av.open(minute_path) as source:
                for packet in filter(lambda packet: packet.size, source.demux()):
                    ticks = round(60 * repeat / packet.time_base)
                    packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
                    packet.stream = stream
                    output.mux(packet)
    repeated_boxes = (
        boxes.assign(frame=boxes["frame"] + 1 + repeat * frame_count, id=boxes["id"] + 10 * repeat)
        for repeat in range(minutes)
    )
    pd.concat(repeated_boxes).to_csv(directory / "long.txt", header=False, index=False)
    (directory / "long.csv").write_text("path,camera,time,tracks\nlong.mp4,door,0,long.txt\n")
    return directory / "long.csv"
