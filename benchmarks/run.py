"""`tfusion run` on real videos alone: accuracy, and speed beside a plain script.

python benchmarks/run.py SITES WEIGHTS --detector yolox_nano.onnx [--plain] [--names terrace…]

SITES is laid out as for real_footage.py, but its tracks and start times are not used. A labelled
box gets the identity of the output's box that it overlaps by half, and is an error without one.
`--plain` also times a script with the same detector and frame rate, Roboflow's `trackers` (install
it yourself) and torchreid's `FeatureExtractor`, which embeds every tracked box and links nothing.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment

from tfusion_plugin.data.boxes import compute_area, compute_intersection_area
from tfusion_plugin.data.video.decoding import open_video
from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.host.models.files import read_checkpoint

MIN_IOU = 0.5
PLAIN_SCRIPT = """
import sys, cv2, numpy as np, onnxruntime, supervision as sv, torchreid, trackers
detector, weights, *videos = sys.argv[1:]
session = onnxruntime.InferenceSession(detector)
extractor = torchreid.utils.FeatureExtractor("osnet_x0_25", weights, device="cpu", verbose=False)
grid = np.array([(x, y, s) for s in (8, 16, 32) for y, x in np.ndindex(416 // s, 416 // s)])
for video in videos:
    capture, tracker, number = cv2.VideoCapture(video), trackers.ByteTrackTracker(frame_rate=5), 0
    stride = round(capture.get(cv2.CAP_PROP_FPS) / 5)
    while (frame := capture.read()[1]) is not None:
        if (number := number + 1) % stride != 1:
            continue
        scale, image = 416 / max(frame.shape), np.full((416, 416, 3), 114, np.float32)
        resized = cv2.resize(frame, None, fx=scale, fy=scale)
        image[: resized.shape[0], : resized.shape[1]] = resized
        table = session.run(None, {"images": image.transpose(2, 0, 1)[None]})[0][0]
        center, half = (table[:, :2] + grid[:, :2]), np.exp(table[:, 2:4]) / 2
        corners = (np.hstack([center - half, center + half]) * grid[:, 2:] / scale).clip(0)
        boxes = sv.Detections(corners, confidence=table[:, 4] * table[:, 5])
        boxes = tracker.update(boxes[boxes.confidence > 0.1].with_nms(0.5, class_agnostic=True))
        corners = boxes.xyxy[boxes.tracker_id >= 0].astype(int)
        if crops := [frame[top:bottom, left:right, ::-1] for left, top, right, bottom in corners]:
            extractor(crops)
"""


def read_labels(directory: Path) -> pd.DataFrame:
    """Read the boxes whose person is known."""
    labels = pd.read_csv(directory / "labels.csv", dtype={"camera": str})
    return labels[labels["person"] >= 0].reset_index(drop=True)


def match_boxes(labels: pd.DataFrame, boxes: pd.DataFrame) -> np.ndarray:
    """Return the position in `boxes` that overlaps each label in its camera and frame, or -1."""
    matches, groups = np.full(len(labels), -1), boxes.groupby(["camera", "frame"]).indices
    label_box, output_box = labels[BOX].to_numpy(), boxes[BOX].to_numpy()
    for key, rows in labels.groupby(["camera", "frame"]).indices.items():
        if (columns := groups.get(key)) is None:
            continue
        first, second = np.meshgrid(rows, columns, indexing="ij")
        pair = label_box[first.ravel()], output_box[second.ravel()]
        intersection = compute_intersection_area(*pair)
        iou = (intersection / (sum(map(compute_area, pair)) - intersection)).reshape(first.shape)
        row, column = linear_sum_assignment(-iou)
        matches[rows[row]] = np.where(iou[row, column] >= MIN_IOU, columns[column], -1)
    return matches


def score_boxes(labels: pd.DataFrame, boxes: pd.DataFrame) -> dict[str, float]:
    """Compute IDF1 over the `labels`, and count the people in both tables."""
    identity = np.append(boxes["id"], -1)[match_boxes(labels, boxes)]
    counts = pd.crosstab(identity[identity >= 0], labels["person"][identity >= 0]).to_numpy()
    return {
        "people": labels["person"].nunique(),
        "identities": boxes["id"][boxes["id"] >= 0].nunique(),
        "IDF1": round(counts[linear_sum_assignment(-counts)].sum() / len(labels), 3),
    }


def time_python(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return round(time.perf_counter() - start, 1)


def measure_site(directory: Path, args: argparse.Namespace) -> dict[str, object]:
    videos = sorted(directory.glob("*.mp4"))
    with TemporaryDirectory() as output_directory:
        flags = "--out", output_directory, "--detector", args.detector
        weights = "model.load_weights", args.weights
        seconds = time_python("-m", "tfusion_plugin", "run", *videos, *flags, *weights)
        tracks = {
            video.stem: pd.read_csv(
                Path(output_directory, "tracks", f"{video.stem}_{video.stem}.txt"),
                names=["frame", "id", *BOX],
                usecols=range(6),
            )
            for video in videos
        }
    boxes = pd.concat(tracks, names=["camera"]).reset_index()
    row = {"site": directory.name, **score_boxes(read_labels(directory), boxes)}
    row["video s"] = round(sum(open_video(str(video)).seconds[-1] for video in videos))
    row["run s"] = seconds
    if args.plain:
        with TemporaryDirectory() as name:  # torchreid's loader rejects the zoo's old file format
            torch.save(read_checkpoint(args.weights), weights_path := Path(name, "weights.pth"))
            row["plain s"] = time_python("-c", PLAIN_SCRIPT, args.detector, weights_path, *videos)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sites", type=Path)
    parser.add_argument("weights")
    parser.add_argument("--detector", required=True)
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--names", nargs="+", help="only these sites")
    args = parser.parse_args()
    names = args.names or sorted(path.parent.name for path in args.sites.glob("*/labels.csv"))
    rows = [measure_site(args.sites / name, args) for name in names]
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
