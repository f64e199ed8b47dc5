"""Detecting and tracking the people in one recorded video, in chunks that survive a kill."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from tfusion_plugin.data.video.decoding import Video
from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.errors import InputError
from tfusion_plugin.host import distributed
from tfusion_plugin.pipeline.detection import Detector, OnnxDetector, normalize_detections
from tfusion_plugin.pipeline.motion import MotionGate
from tfusion_plugin.pipeline.tracking import Tracker
from tfusion_plugin.storage.npz import read_arrays, write_arrays

CHUNK_FRAME_COUNT = 300
"""Sampled frames in each cached chunk: a minute of video, and seconds of work."""
CHUNK_FORMAT = "chunk of detections", 1

Frames = Iterable[tuple[int, np.ndarray]]
"""Each frame's number and RGB pixels."""


def choose_stride(video: Video, frame_rate: float) -> int:
    """Return the number of frames between two samples that comes nearest to `frame_rate`."""
    duration = video.seconds[-1]
    return max(1, round((len(video) - 1) / duration / frame_rate)) if duration > 0 else 1


def track_video(
    video: Video, detector: Detector, frame_rate: float, cache_directory: Path | None = None
) -> pd.DataFrame:
    """Detect and track at about `frame_rate` frames per second.

    Args:
        video: The video to read.
        detector: Only an `OnnxDetector` is cached and run in several threads, because a callable
            has no fingerprint and may not be thread-safe.
        frame_rate: Sampled frames per second.
        cache_directory: Stores the detections of each finished chunk.

    Returns:
        A row for each box: `frame` from 0, `tracker_frame` from 1, `id` (-1 without a track),
        `confidence` and the four columns of the box.
    """
    stride = choose_stride(video, frame_rate)
    numbers = np.arange(0, len(video), stride)
    chunks = np.split(numbers, range(CHUNK_FRAME_COUNT, len(numbers), CHUNK_FRAME_COUNT))
    paths = [_get_chunk_path(video, detector, chunk, cache_directory) for chunk in chunks]
    detections = [_read_chunk(path) for path in paths]
    pending = [chunk for chunk, rows in zip(chunks, detections, strict=True) if rows is None]
    for index, rows in _detect_chunks(video, detector, pending, stride * CHUNK_FRAME_COUNT):
        detections[index] = rows
        if path := paths[index]:
            write_arrays(path, *CHUNK_FORMAT, {"detections": rows})

    rows = np.vstack([np.zeros((0, 6)), *(rows for rows in detections if rows is not None)])
    if video.seconds[-1] > 0:  # the tracker counts its timeout in frames, and a video may be slower
        frame_rate = min(frame_rate, (len(video) - 1) / video.seconds[-1])
    tracker, frame = Tracker(frame_rate), rows[:, 0].astype(int)
    ids = [
        tracker.assign_ids(boxes)
        for boxes in np.split(rows[:, 1:], frame.searchsorted(numbers[1:]))
    ]
    table = pd.DataFrame(rows[:, 1:], columns=[*BOX, "confidence"])
    return table.assign(frame=frame, tracker_frame=frame + 1, id=np.concatenate(ids))


def _detect_chunks(
    video: Video, detector: Detector, chunks: list[np.ndarray], chunk_length: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each chunk's index and its rows [N, 6] of frame, box and confidence, in one pass."""
    if not chunks:
        return
    numbers = np.concatenate(chunks)
    detections = tqdm(
        _detect_frames(video.read_frames(numbers), detector, chunk_length),
        f"Detecting in {Path(video.path).name}",
        len(numbers),
        unit="frame",
        leave=False,
        disable=distributed.is_progress_hidden(),
    )
    for index, group in groupby(detections, lambda item: item[0] // chunk_length):
        yield index, np.vstack([np.insert(boxes, 0, number, axis=1) for number, boxes in group])


def _detect_frames(frames: Frames, detector: Detector, chunk_length: int) -> Frames:
    """Yield each frame's number and detections. A frame without motion repeats the last ones."""

    def skip_still_frames() -> Iterator[tuple[int, np.ndarray | None]]:
        # Each chunk has its own gate, so that a resumed run gives the same result.
        for _, chunk in groupby(frames, lambda item: item[0] // chunk_length):
            gate = MotionGate()
            for number, pixels in chunk:
                yield number, pixels if gate.has_changed(pixels) else None

    def detect_boxes(item: tuple[int, np.ndarray | None]) -> tuple[int, np.ndarray | None]:
        number, pixels = item
        return number, None if pixels is None else normalize_detections(detector(pixels), pixels)

    thread_count = torch.get_num_threads() if isinstance(detector, OnnxDetector) else 1
    last_boxes = np.zeros((0, 5))
    with ThreadPoolExecutor(thread_count) as pool:
        for number, boxes in pool.map(
            detect_boxes, skip_still_frames(), buffersize=2 * thread_count
        ):
            last_boxes = last_boxes if boxes is None else boxes
            yield number, last_boxes


def _get_chunk_path(
    video: Video, detector: Detector, numbers: np.ndarray, cache_directory: Path | None
) -> Path | None:
    """Name a chunk's file by all that its detections depend on."""
    if not (cache_directory and isinstance(detector, OnnxDetector)):
        return None
    status = os.stat(video.path)
    inputs = video.path, status.st_size, status.st_mtime_ns, detector.fingerprint, numbers.tolist()
    return cache_directory / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.npz"


def _read_chunk(path: Path | None) -> np.ndarray | None:
    with suppress(InputError):
        return read_arrays(path, *CHUNK_FORMAT, "detections")["detections"] if path else None
    return None
