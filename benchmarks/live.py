"""Live processing of real videos: its accuracy, and whether it keeps up with RTSP streams.

python benchmarks/live.py accuracy SITES WEIGHTS --detector FILE [--names terrace…]
python benchmarks/live.py load SITES WEIGHTS --detector FILE --names terrace retail [--minutes 10]

SITES is laid out as for real_footage.py. `accuracy` gives the frames to `LivePipeline` in the order
of time. A track's first identity is right if, in the end, it is mostly that of the track's person.
`load` converts a minute of the first four videos to 720p at 25 frames a second, serves them in a
loop from `mediamtx` on loopback, and runs `tfusion live` on them. It needs Linux.
"""

import argparse
import heapq
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import cv2
import numpy as np
import pandas as pd
from rtsp_server import RtspServer
from run import match_boxes, read_labels, score_boxes

from tfusion_plugin import LivePipeline, Registry
from tfusion_plugin.data.video.decoding import open_video
from tfusion_plugin.data.video.encoding import write_video
from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.pipeline.recorded import choose_stride

STREAM_COUNT, STREAM_SIZE, STREAM_RATE = 4, (1280, 720), 25


def iterate_frames(path: Path) -> Iterator[tuple[float, str, int, np.ndarray]]:
    video = open_video(str(path))
    for number, pixels in video.read_frames(np.arange(0, len(video), choose_stride(video, 5))):
        yield video.seconds[number], path.stem, number + 1, pixels


def replay_site(
    directory: Path, registry: Registry, args: argparse.Namespace
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return every tracked box, and every event with the second `at` which it came."""
    rows, events = [], []
    frames = heapq.merge(*map(iterate_frames, sorted(directory.glob("*.mp4"))))
    with LivePipeline(registry, args.weights, detector=args.detector) as pipeline:
        for seconds, camera, frame, pixels in frames:
            events += [
                event | {"at": seconds} for event in pipeline.process(camera, seconds, pixels)
            ]
            latest = pipeline._cameras[camera].latest_frame
            tracked = zip(latest.track, latest.detections[:, :4], strict=True)
            rows += [(camera, frame, seconds, track, *box) for track, box in tracked if track >= 0]
    return pd.DataFrame(rows, columns=["camera", "frame", "at", "track", *BOX]), pd.DataFrame(
        events
    )


def measure_accuracy(directory: Path, args: argparse.Namespace) -> dict[str, object]:
    with TemporaryDirectory() as name, Registry(Path(name, "site.db")) as registry:
        boxes, events = replay_site(directory, registry, args)
        sightings, identities, _ = registry.read_all(None, None)
    stored = {"camera": sightings.camera, "track": sightings.track.astype(int)}
    stored = pd.DataFrame(stored | {"at": sightings.time - 1e-3, "id": identities.identity})
    boxes = pd.merge_asof(boxes, stored.sort_values("at"), on="at", by=["camera", "track"])
    boxes["id"] = boxes.groupby(["camera", "track"])["id"].bfill().fillna(-1).astype(int)

    labels = read_labels(directory)
    matches = match_boxes(labels, boxes)
    labelled = boxes.iloc[matches[matches >= 0]].assign(
        person=labels["person"][matches >= 0].values
    )
    owner = labelled.groupby("id")["person"].agg(lambda person: person.mode()[0])
    tracks = labelled.sort_values("at").groupby(["camera", "track"]).first()
    provisional = events[events["event"] == "provisional"].astype({"track": int})
    first = provisional.groupby(["camera", "track"]).first().reindex(tracks.index)
    return {"site": directory.name, **score_boxes(labels, boxes)} | {
        "tracks": len(tracks),
        "first identity right": round((first["identity"].map(owner) == tracks["person"]).mean(), 2),
        "longest wait s": round((first["at"] - tracks["at"]).max(), 1),
    }


def convert_video(path: Path) -> Path:
    """Write the second minute of `path` as a camera would send it, unless that was done before."""
    if not (target := Path(gettempdir(), f"{path.stem}-720p.mp4")).exists():
        video, seconds = open_video(str(path)), np.arange(59 * STREAM_RATE) / STREAM_RATE
        numbers, counts = np.unique(video.seconds.searchsorted(60 + seconds), return_counts=True)
        frames = (
            image
            for (_, pixels), count in zip(video.read_frames(numbers), counts, strict=True)
            for image in [cv2.resize(pixels, STREAM_SIZE)] * count
        )
        options = {"preset": "superfast", "tune": "zerolatency", "g": "50", "b": "3M"}
        write_video(target, zip(seconds, frames, strict=True), STREAM_RATE, **options)
    return target


def measure_load(args: argparse.Namespace) -> None:
    paths = [path for name in args.names for path in sorted((args.sites / name).glob("*.mp4"))]
    videos = {path.stem: convert_video(path) for path in paths[:STREAM_COUNT]}
    delays: list[float] = []

    def record_delays(process: subprocess.Popen) -> None:
        tracks = set()
        for event in map(json.loads, process.stdout):
            key = event["camera"], event["track"]
            if event["event"] == "provisional" and key not in tracks:
                tracks.add(key)
                delays.append(time.time() - pd.Timestamp(event["time"]).timestamp())

    with (
        TemporaryDirectory() as name,
        RtspServer(shutil.which("mediamtx"), videos, Path(name)) as server,
    ):
        streams = [f"{camera}={server.get_url(camera)}" for camera in videos]
        command = [sys.executable, "-m", "tfusion_plugin", "live", f"{name}/site.db", "--stream"]
        command += [*streams, "--detector", args.detector, "model.load_weights", args.weights]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            (reader := threading.Thread(target=record_delays, args=[process])).start()
            last_ticks = 0
            for minute in range(1, args.minutes + 1):
                time.sleep(60)
                status = Path(f"/proc/{process.pid}/stat").read_text().split()
                ticks, memory = int(status[13]) + int(status[14]), int(status[23]) / 256
                median, longest = np.quantile(delays or [np.nan], [0.5, 1])
                print(
                    f"minute {minute}: {(ticks - last_ticks) / 6000:.2f} cores, {memory:.0f} MiB, "
                    f"{len(delays)} tracks, crop to event {median:.1f} s, at most {longest:.1f}",
                    flush=True,
                )
                last_ticks, delays[:] = ticks, []
            process.send_signal(signal.SIGINT)
            reader.join()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["accuracy", "load"])
    parser.add_argument("sites", type=Path)
    parser.add_argument("weights")
    parser.add_argument("--detector", required=True)
    parser.add_argument("--names", nargs="+", help="only these sites")
    parser.add_argument("--minutes", type=int, default=10)
    args = parser.parse_args()
    args.names = args.names or sorted(path.parent.name for path in args.sites.glob("*/labels.csv"))
    if args.measure == "load":
        measure_load(args)
    else:
        rows = [measure_accuracy(args.sites / name, args) for name in args.names]
        print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
