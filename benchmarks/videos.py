"""The accuracy and CPU time of extracting from videos. DIRECTORY caches the videos and features.

python benchmarks/videos.py accuracy DIRECTORY WEIGHTS --market bounding_box_train [--minutes 60]
python benchmarks/videos.py views DIRECTORY WEIGHTS --market bounding_box_train [--minutes 20]
    [--counts 1 2 3 5 10]
python benchmarks/videos.py speed DIRECTORY WEIGHTS [--minutes 3 30] [--keyframes 50]
"""

import argparse
import io
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from footage import (
    FRAME_RATE,
    animate_crops,
    arrange_in_grid,
    read_market_crops,
    write_long_video,
    write_site_videos,
)

from tfusion_plugin import cli
from tfusion_plugin.data.video import sampling
from tfusion_plugin.linking.metrics import compute_idf1

DECODE_PROGRAM = """import av, sys
video = av.open(sys.argv[1])
video.streams.video[0].codec_context.thread_type = "AUTO"
for frame in video.decode(video=0): pass"""


def extract_and_link(manifest: Path, name: str, weights: str, *link_flags: str) -> pd.DataFrame:
    """Run `extract` unless `<name>.npz` is cached, then `link`, and return its table."""
    features, output = (manifest.with_name(f"{name}.{suffix}") for suffix in ("npz", "ids.csv"))
    with redirect_stdout(io.StringIO()):
        if not features.exists():
            cli.main(["extract", f"{manifest}", f"--out={features}", "model.load_weights", weights])
        cli.main(["link", str(features), f"--out={output}", *link_flags])
    return pd.read_csv(output)


def print_video_idf1(boxes: pd.DataFrame, manifest: Path, name: str, weights: str) -> None:
    """Link the videos of `manifest`, and print the IDF1 over all their `boxes`."""
    mot_directory = manifest.parent / name
    sample_count = len(extract_and_link(manifest, name, weights, f"--mot={mot_directory}"))
    boxes = boxes.sort_values("camera", kind="stable")
    paths = (mot_directory / f"{camera}_{camera}.txt" for camera in boxes["camera"].unique())
    identity = np.concatenate([pd.read_csv(path, header=None)[1] for path in paths])
    idf1 = compute_idf1(boxes["person"].to_numpy(), identity)
    print(f"{name}: IDF1 {idf1:.3f}, {sample_count} of {len(boxes)} boxes", flush=True)


def prepare_videos(boxes: pd.DataFrame, directory: Path, box_noise: float) -> Path:
    """Write the videos unless they are cached, and return their manifest."""
    print(f"{boxes['person'].nunique()} people, {boxes['id'].nunique()} tracks")
    manifest = directory / "videos.csv"
    return manifest if manifest.exists() else write_site_videos(boxes, directory, box_noise)


def measure_accuracy(args: argparse.Namespace, minutes: int) -> None:
    """Compare Market's crops as H.264 videos at their real times with the same crops as files."""
    crops = read_market_crops(args.market, minutes)
    manifest = prepare_videos(arrange_in_grid(crops), args.directory / f"accuracy-{minutes}", 0)
    print_video_idf1(crops, manifest, "videos", args.weights)
    table = crops[["path", "camera"]].assign(time=crops["frame"] / FRAME_RATE, track=crops["id"])
    table.to_csv(file_manifest := manifest.with_name("files.csv"), index=False)
    identity = extract_and_link(file_manifest, "files", args.weights)["identity"]
    print(f"files: IDF1 {compute_idf1(crops['person'].to_numpy(), identity.to_numpy()):.3f}")


def measure_sample_counts(args: argparse.Namespace, minutes: int) -> None:
    """Compare the default sampling with a fixed number of equally long stretches in each track.

    A track shows only a few still crops, so its samples are more similar than a real track's. The
    linker calibrates on samples that are a few stretches apart, and therefore splits people more
    often as the count grows. Use at least 5 minutes: the first minute has only 3 people.
    """
    boxes = animate_crops(read_market_crops(args.market, minutes))
    manifest = prepare_videos(boxes, args.directory / f"views-{minutes}", box_noise=0.02)
    print_video_idf1(boxes, manifest, "default", args.weights)
    for count in args.counts:

        def split_evenly(starts_track: np.ndarray, *_: object, count: int = count) -> np.ndarray:
            track = starts_track.cumsum() - 1
            position = np.arange(len(track)) - track.searchsorted(track)
            stretch = position * count // np.bincount(track)[track] if count else position
            return starts_track | (np.diff(stretch, prepend=0) != 0)

        with patch.object(sampling, "split_into_stretches", split_evenly):
            print_video_idf1(boxes, manifest, str(count or "every"), args.weights)


def measure_speed(args: argparse.Namespace, minutes: int) -> None:
    """Print the CPU time and peak memory of `extract`, start-up included, and of decoding alone.

    A child process inherits this one's peak memory, so read it from a run with cached videos.
    """
    manifest = write_long_video(args.directory, minutes, args.keyframes)
    extract = "-m", "tfusion_plugin", "extract", manifest, "--out", manifest.with_suffix(".npz")
    for name, arguments in {
        "decoding": ["-c", DECODE_PROGRAM, manifest.with_suffix(".mp4")],
        "extract": [*extract, "model.load_weights", args.weights],
    }.items():
        process = subprocess.Popen([sys.executable, *arguments])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{name} failed with the wait status {status}.")
        seconds, peak_gib = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20
        print(f"{minutes} minutes, {name}: {seconds:.0f} s of CPU, {peak_gib:.2f} GiB", flush=True)


def main() -> None:
    benchmarks = {
        "accuracy": (measure_accuracy, [60]),
        "views": (measure_sample_counts, [20]),
        "speed": (measure_speed, [3, 30]),
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("directory", type=Path)
    parser.add_argument("weights")
    parser.add_argument("--market", type=Path, help="Market-1501's bounding_box_train")
    parser.add_argument("--minutes", type=int, nargs="+", help="the video lengths to measure")
    counts_help = "samples per track; 0 is every box"
    parser.add_argument("--counts", type=int, nargs="*", default=[1, 2, 3, 5, 10], help=counts_help)
    parser.add_argument("--keyframes", type=int, default=50, help="the keyframe interval in frames")
    args = parser.parse_args()
    if args.benchmark != "speed" and args.market is None:
        parser.error(f"{args.benchmark} requires --market.")
    measure, default_minutes = benchmarks[args.benchmark]
    for minutes in args.minutes or default_minutes:
        measure(args, minutes)


if __name__ == "__main__":
    main()
