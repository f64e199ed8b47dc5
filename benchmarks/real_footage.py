"""`identify` and the baseline on real videos, with a real detector's and tracker's output.

python benchmarks/real_footage.py SITES WEIGHTS [--model osnet_x0_25] [--features DIRECTORY]

Each subdirectory of SITES has a manifest `videos.csv` with one video and one MOT file for each
camera, and a `labels.csv` with the columns camera, frame, track, left, top, width, height,
confidence and person. It has one row for each line of the MOT files, in their order. `person` is
-1 where it is unclear, and -2 for a false detection. IDF1 is computed over the other boxes, and one
that gets no identity counts as an error. The seconds are those of linking alone.

The published figures use YOLOX-nano's boxes at about 5 frames a second, with ByteTrack's ids, on
videos from these GitHub repositories:

- terrace (9 people, 2 overlapping cameras): tiger-guo/Foreground-extraction, SIFT/terrace1-c*.mp4.
  The video and its ground truth are EPFL CVLab's; the latter as distributed in vpulab/GNN-CCA,
  under CC BY-NC 4.0.
- retail (2 people, 3 cameras): open-edge-platform/scenescape, the Retail demo scene.
- room (7 people) and one_by_one (6 people): intel-iot-devkit/sample-videos, people-detection.mp4
  and one-by-one-person-detection.mp4.

The labels of retail, room and one_by_one are model-labelled. No video or label is distributed here.
"""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from baseline import compare_with_baseline

from tfusion_plugin import Sightings, cli
from tfusion_plugin.data.video.mot import write_mot
from tfusion_plugin.linking.metrics import compute_idf1


def extract_features(manifest: Path, path: Path, weights: str, model: str) -> Sightings:
    """Run `tfusion extract`, unless the feature file at `path` exists."""
    if not path.exists():
        options = "model.name", model, "model.load_weights", weights
        with redirect_stdout(sys.stderr):
            cli.main(["extract", str(manifest), f"--out={path}", *options])
    return Sightings.load(path)


def compute_box_idf1(labels: pd.DataFrame, sightings: Sightings, identity: np.ndarray) -> float:
    """Score the identities that `write_mot` gives to the labelled boxes."""
    box_identity = np.full(len(labels), -1)
    for camera, indices in labels.groupby("camera").indices.items():
        mask = sightings.camera.astype(str) == camera
        if not mask.any():
            continue
        with TemporaryDirectory() as directory:
            (path,) = write_mot(sightings.take(mask), identity[mask], Path(directory))
            boxes = pd.read_csv(path, header=None)
        if not np.array_equal(boxes[0], labels["frame"].iloc[indices]):
            raise SystemExit(f"The frames of camera {camera} differ between labels.csv and tracks.")
        box_identity[indices] = boxes[1]
    # A box without an identity costs as much as one with a wrong identity, not half as much.
    person = labels["person"].to_numpy()
    assigned_fraction = (box_identity[person >= 0] >= 0).mean()
    return compute_idf1(person, box_identity) * (1 + assigned_fraction) / 2


def measure_site(directory: Path, sightings: Sightings) -> Iterator[dict[str, object]]:
    labels = pd.read_csv(directory / "labels.csv", dtype={"camera": str})
    site = {"site": directory.name, "people": labels.query("person >= 0")["person"].nunique()}
    for row in compare_with_baseline(sightings, partial(compute_box_idf1, labels, sightings)):
        yield site | row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sites", type=Path)
    parser.add_argument("weights")
    parser.add_argument("--model", default="osnet_x0_25", help="the weights' model.name")
    parser.add_argument("--features", type=Path, help="keep and reuse the feature files there")
    args, rows = parser.parse_args(), []
    if not (label_paths := sorted(args.sites.glob("*/labels.csv"))):
        parser.error(f"No subdirectory of {args.sites} has a labels.csv.")
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as temporary_directory:
        feature_directory = args.features or Path(temporary_directory)
        feature_directory.mkdir(parents=True, exist_ok=True)
        for directory in (path.parent for path in label_paths):
            path = feature_directory / f"{directory.name}.npz"
            sightings = extract_features(directory / "videos.csv", path, args.weights, args.model)
            rows += measure_site(directory, sightings)
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
