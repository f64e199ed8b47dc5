"""Draw the README's figure from a demo's directory, after the tutorial's first step.

python tools/picture.py site docs/people.png
"""

import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import DateFormatter, date2num
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from matplotlib.patches import Rectangle

import tfusion_plugin as tf
from tfusion_plugin.data.crops import read_crops
from tfusion_plugin.data.video.decoding import open_video
from tfusion_plugin.report.plots import create_figure
from tfusion_plugin.search import select_best_keyframes

COLOURS = "#d9822b", "#2a6f97", "#2e8b57"
CANDIDATE_COUNT = 14
CROP_WIDTH_FRACTION = 0.06
"""The width of a crop, as a fraction of the time axis."""


def main(demo_directory: Path, output_path: Path) -> None:
    sightings = tf.Sightings.load(demo_directory / "site.npz")
    identities = tf.identify(sightings)
    tracks = _select_journeys(identities.tracks, identities.confidence)
    tracks["row"] = select_best_keyframes(sightings, identities.track, tracks.index.to_numpy())
    tracks["crop"] = pd.Series(read_crops(sightings, tracks["row"]), tracks.index, object)
    first_journey = tracks[tracks["identity"] == tracks["identity"].iloc[0]]
    with create_figure(output_path, 9, 5.6) as figure:
        top_panel, bottom_panel = np.array(figure.subfigures(2, height_ratios=(1, 1.7)))
        top_panel.suptitle(
            "In: videos, and a tracker's ids", x=0.01, ha="left", weight="bold", size=12
        )
        for axes, row in zip(
            top_panel.subplots(1, len(first_journey)), first_journey["row"], strict=True
        ):
            _draw_frame(axes, sightings.take(row))
        bottom_panel.suptitle(
            "Out: one id for each person", x=0.01, ha="left", weight="bold", size=12
        )
        _draw_journeys(bottom_panel.subplots(), tracks)


def _select_journeys(tracks: pd.DataFrame, confidence: np.ndarray) -> pd.DataFrame:
    """Select confident identities in 3 cameras, close in time but without overlapping crops."""
    is_eligible = tracks.groupby("identity")["camera"].nunique() >= 3
    groups = combinations(
        pd.Series(confidence)[is_eligible].nlargest(CANDIDATE_COUNT).index, len(COLOURS)
    )
    candidates = [tracks[tracks["identity"].isin(group)] for group in groups]
    return min(
        filter(_are_crops_separate, candidates),
        key=lambda group_tracks: np.ptp(group_tracks["start"]),
    ).copy()


def _are_crops_separate(tracks: pd.DataFrame) -> bool:
    return tracks.groupby("camera")["start"].diff().min() > CROP_WIDTH_FRACTION * np.ptp(
        tracks["start"]
    )


def _draw_frame(axes: Axes, sighting: tf.Sightings) -> None:
    cells = {name: column[0] for name, column in sighting.get_columns().items()}
    axes.imshow(next(open_video(cells["path"]).read_frames(np.array([cells["frame"]])))[1])
    boxes = np.loadtxt(cells["tracks"], delimiter=",")
    for _, track, x, y, width, height in boxes[boxes[:, 0] == cells["frame"] + 1, :6]:
        colour = COLOURS[0] if track == cells["tracker_id"] else "#1d2730"
        axes.add_patch(Rectangle((x, y), width, height, fill=False, color=colour, linewidth=1.5))
        box = {"facecolor": colour, "linewidth": 0, "pad": 1.5}
        axes.text(x + 2, max(y - 3, 12), f"{track:.0f}", color="white", bbox=box, clip_on=True)
    axes.set_title(f"{cells['camera']}, {pd.Timestamp(cells['time']):%H:%M:%S}")
    axes.set_axis_off()


def _draw_journeys(axes: Axes, tracks: pd.DataFrame) -> None:
    camera_index, cameras = pd.factorize(tracks.sort_values(["identity", "start"])["camera"])
    tracks = (
        tracks.sort_values(["identity", "start"])
        .assign(camera_index=camera_index)
        .sort_values("start")
    )
    for (identity, group_tracks), colour in zip(
        tracks.groupby("identity", sort=False), COLOURS, strict=True
    ):
        axes.plot(
            group_tracks["first_seen"],
            group_tracks["camera_index"],
            c=colour,
            lw=2.5,
            label=f"person {identity}",
        )
        for x, y, crop in zip(
            date2num(group_tracks["first_seen"]),
            group_tracks["camera_index"],
            group_tracks["crop"],
            strict=True,
        ):
            image, border = OffsetImage(crop.resize((64, 128)), zoom=0.3), {"ec": colour, "lw": 2.5}
            axes.add_artist(AnnotationBbox(image, (x, y), pad=0.1, bboxprops=border))
    axes.set_yticks(range(len(cameras)), cameras, size=10)
    axes.set_ylim(len(cameras) - 0.5, -0.5)
    axes.xaxis.set_major_formatter(DateFormatter("%H:%M:%S"))
    axes.grid(axis="y", color="#d5dde3")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(
        loc="lower right", bbox_to_anchor=(1, 1), ncols=len(COLOURS), frameon=False
    ).set_in_layout(False)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
