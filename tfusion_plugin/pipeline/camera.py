"""One camera's frames as they arrive: detection, tracking, and the crops that await embedding."""

import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfusion_plugin.data.boxes import cut_box
from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.data.video.sampling import sample_boxes
from tfusion_plugin.pipeline.detection import Detector, normalize_detections
from tfusion_plugin.pipeline.motion import MotionGate
from tfusion_plugin.pipeline.tracking import LOST_SECONDS, Tracker

MAX_PENDING_SECONDS = 3.0
"""Older frames are dropped if nothing collects them, which bounds the memory and the delay."""
TIMING_TOLERANCE = 0.05
"""The fraction of the sampling interval by which a frame may be early."""


class FrameSampler:
    """Selects frames at up to `frame_rate` per second from their times."""

    def __init__(self, frame_rate: float) -> None:
        self._interval, self._due = 1 / frame_rate, -math.inf

    def is_due(self, seconds: float) -> bool:
        """Return whether the frame at `seconds` is selected. The time may also step back."""
        earliness = (self._due - seconds) / self._interval
        if TIMING_TOLERANCE < earliness <= 1 + TIMING_TOLERANCE:
            return False
        self._due = (self._due if abs(earliness) < 1 else seconds) + self._interval
        return True


@dataclass(frozen=True, eq=False)
class _TrackedFrame:
    seconds: float
    shape: tuple[int, ...]
    detections: np.ndarray
    track: np.ndarray
    crops: list[np.ndarray]


@dataclass(frozen=True, eq=False)
class Samples:
    """A camera's new crops, their columns of `Sightings`, and the tracks that have since ended."""

    crops: list[np.ndarray]
    columns: dict[str, np.ndarray]
    ended_tracks: list[int]


class CameraTracker:
    """Tracks the people of one camera. One thread may add frames while another collects samples."""

    def __init__(self, get_detector: Callable[[], Detector], frame_rate: float) -> None:
        self._get_detector, self._frame_rate = get_detector, frame_rate
        self.sampler = FrameSampler(frame_rate)
        self._lock, self._track_counter = threading.Lock(), count(1)
        self._frames = deque[_TrackedFrame](maxlen=math.ceil(MAX_PENDING_SECONDS * frame_rate))
        self._open_tracks: dict[int, tuple[int, float]] = {}
        """By the tracker's id: an id that never repeats, and the time of the latest box."""
        self._ended_tracks: list[int] = []
        self.latest_frame: _TrackedFrame | None = None
        self.reset()

    def reset(self) -> None:
        """End all tracks, as after a break in the video."""
        self._gate, self._tracker = MotionGate(), Tracker(self._frame_rate)
        self._detections, self._shape, self._seconds = (
            np.zeros((0, 5)),
            tuple[int, ...](),
            -math.inf,
        )
        with self._lock:
            self._end_tracks(math.inf)

    def add_frame(self, seconds: float, frame: np.ndarray, boxes: ArrayLike | None = None) -> None:
        """Track the `boxes` in the RGB `frame`, or without them what the detector finds."""
        if frame.shape != self._shape or not 0 <= seconds - self._seconds <= self._max_absence:
            self.reset()
        self._shape, self._seconds = frame.shape, seconds
        if boxes is not None:
            self._detections = normalize_detections(boxes, frame)
        elif self._gate.has_changed(frame):
            self._detections = normalize_detections(self._get_detector()(frame), frame)
        detections = self._detections
        tracker_ids = self._tracker.assign_ids(detections).tolist()
        crops = [cut_box(frame, box).copy() for box in detections[:, :4]]
        with self._lock:
            track = np.array([self._continue_track(each, seconds) for each in tracker_ids], int)
            self.latest_frame = _TrackedFrame(seconds, frame.shape, detections, track, crops)
            self._frames.append(self.latest_frame)
            self._end_tracks(seconds - self._max_absence)

    def collect_samples(self) -> Samples:
        """Select the best crops among the frames since the last call."""
        with self._lock:
            frames = [frame for frame in self._frames if len(frame.crops)]
            ended_tracks, self._ended_tracks = self._ended_tracks, []
            self._frames.clear()
        if not any((frame.track >= 0).any() for frame in frames):
            return Samples([], {}, ended_tracks)
        table = pd.DataFrame(
            np.vstack([frame.detections for frame in frames]), columns=[*BOX, "confidence"]
        )
        frame_index = np.repeat(np.arange(len(frames)), [len(frame.crops) for frame in frames])
        table = table.assign(
            frame=frame_index,
            tracker_frame=table.index,  # locates the crop of each selected box
            id=np.concatenate([frame.track for frame in frames]),
            time=np.array([frame.seconds for frame in frames])[frame_index],
            cost=0,
        )
        height, width = np.max([frame.shape[:2] for frame in frames], axis=0)
        samples = sample_boxes(table, (width, height), min_count=1)
        crops = [crop for frame in frames for crop in frame.crops]
        columns = {name: samples[name] for name in ("time", "box", "quality", "trajectory")}
        return Samples(
            [crops[row] for row in samples["tracker_frame"]],
            columns | {"track": samples["tracker_id"]},
            ended_tracks,
        )

    @property
    def _max_absence(self) -> float:
        return LOST_SECONDS + 2 / self._frame_rate

    def _continue_track(self, tracker_id: int, seconds: float) -> int:
        if tracker_id < 0:
            return -1
        entry = self._open_tracks.get(tracker_id)
        track = entry[0] if entry else next(self._track_counter)
        self._open_tracks[tracker_id] = track, seconds
        return track

    def _end_tracks(self, min_seconds: float) -> None:
        for tracker_id, (track, seconds) in [*self._open_tracks.items()]:
            if seconds < min_seconds:
                del self._open_tracks[tracker_id]
                self._ended_tracks.append(track)
