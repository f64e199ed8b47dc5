"""LivePipeline: frames in, lasting identities out, while people are still in view."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from functools import cache
from pathlib import Path
from time import localtime
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfusion_plugin.data.video.rows import add_seconds
from tfusion_plugin.errors import InputError
from tfusion_plugin.pipeline.camera import CameraTracker
from tfusion_plugin.pipeline.detection import Detector
from tfusion_plugin.pipeline.feeding import feed_cameras
from tfusion_plugin.pipeline.settings import PipelineSettings
from tfusion_plugin.pipeline.streams import StreamSource
from tfusion_plugin.registry.live import Event, LiveLinker
from tfusion_plugin.registry.registry import Registry
from tfusion_plugin.settings import DEFAULT_FRAME_RATE
from tfusion_plugin.time_zones import get_time_zone_name

UPDATE_INTERVAL = 1.0
"""Seconds between two updates of the registry. Each takes the best crop of every track."""


class LivePipeline:
    """Detects, tracks, embeds and links the frames of any number of cameras as they arrive.

    It is a context manager, which calls `finish` on leaving. Events are those of `tfusion live`.

    Args:
        registry: Stores the tracks and their identities.
        weights: A checkpoint, a zoo name or an ONNX file. The default is downloaded once.
        detector: An ONNX file, or a function from an RGB frame [H, W, 3] to boxes [N, 4 or 5] of
            left, top, width, height and confidence. The default is downloaded on first use.
        classes: The classes of an ONNX detector to keep, as numbers or COCO's names.
        frame_rate: How many frames of each second and camera are examined.
        after: The first events repeat the registry's changes after this one, as after a restart.
        options: Config keys and values, such as `["engine.device", "cpu"]`.

    Raises:
        InputError: The weights, the detector or an option is invalid.
    """

    def __init__(
        self,
        registry: Registry,
        weights: str | Path | None = None,
        *,
        detector: str | Path | Detector | None = None,
        classes: Sequence[int | str] = (),
        frame_rate: float = DEFAULT_FRAME_RATE,
        after: int | None = None,
        options: Sequence[object] = (),
    ) -> None:
        settings = PipelineSettings(weights, detector, classes, frame_rate, options)
        self._frame_rate, self._get_detector = frame_rate, cache(settings.load_detector)
        if detector:
            self._get_detector()
        settings.registry_network = registry.network
        self._embedder = settings.load_embedder()
        self._linker = LiveLinker(registry, after=after)
        self._cameras: dict[str, CameraTracker] = {}
        self._last_update = -math.inf
        self._time_format: tuple[bool, bool] | None = None
        """Whether the times are date-times, and whether they are zoned."""
        self._uses_local_time, self._time_zone = False, ""
        self._is_finished = False
        self._feeds = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.finish()

    def process(
        self,
        camera: str | int,
        time: float | datetime | np.datetime64,
        frame: np.ndarray,
        boxes: ArrayLike | None = None,
    ) -> list[Event]:
        """Take a camera's next frame. Frames beyond `frame_rate` are skipped.

        Args:
            camera: The camera's name.
            time: When the frame was taken: a date-time, or seconds.
            frame: RGB bytes, shape [H, W, 3].
            boxes: Your own detections in place of the detector's, shape [N, 4 or 5]: left, top,
                width and height in pixels, and optionally a confidence.

        Returns:
            The new events. They come about once in each second of `time`.

        Raises:
            InputError: `time`, `frame` or `boxes` is invalid.
        """
        frame, seconds = np.asarray(frame), self._convert_to_seconds(time)
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,) or not frame.size:
            raise InputError(
                f"frame has the shape {[*frame.shape]} and the type {frame.dtype}. "
                "Give RGB values of uint8, with the shape [height, width, 3]."
            )
        tracker = self._get_camera(str(camera))
        if tracker.sampler.is_due(seconds):
            tracker.add_frame(seconds, frame, boxes)
        if abs(seconds - self._last_update) < UPDATE_INTERVAL:
            return []
        self._last_update = seconds
        return self._update()

    def process_streams(
        self, streams: Mapping[str, str | Path], should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[Event]:
        """Read streams in background threads, as `tfusion live --stream` does, and then `finish`.

        Args:
            streams: Each camera's URL, webcam or file.
            should_stop: Is asked once a second. Without it, only the end of all files stops them.

        Yields:
            The events. Their times come from this computer's clock.

        Raises:
            InputError: A stream cannot be opened at the start, or exceeds a limit.
        """
        sources = StreamSource.from_mapping(streams)
        self._get_detector()
        is_dated, zoned = self._linker.time_format or (True, True)
        self._time_format = bool(is_dated), bool(is_dated and zoned != 0)
        self._uses_local_time = self._time_format == (True, False)
        self._time_zone = get_time_zone_name(datetime.now().astimezone())
        cameras = {source: self._get_camera(source.camera) for source in sources}
        with self._feeds:  # `finish` closes it too, in case the caller stops iterating
            updates = feed_cameras(cameras, UPDATE_INTERVAL, should_stop)
            for _ in self._feeds.enter_context(closing(updates)):
                yield from self._update()
        yield from self.finish()

    def finish(self) -> list[Event]:
        """Stop the streams, end all tracks, and link once more.

        Returns:
            The last events, or none if it was called before.
        """
        if self._is_finished:
            return []
        self._is_finished = True
        self._feeds.close()
        with self._linker:
            return self._update() + self._linker.finish()

    def _get_camera(self, name: str) -> CameraTracker:
        if self._is_finished:
            raise InputError("This LivePipeline has finished. Create a new one for more frames.")
        if name not in self._cameras:
            self._cameras[name] = CameraTracker(self._get_detector, self._frame_rate)
        return self._cameras[name]

    def _update(self) -> list[Event]:
        """Embed the cameras' new samples, and pass them to the registry."""
        samples = {name: camera.collect_samples() for name, camera in self._cameras.items()}
        ended = [(name, track) for name, part in samples.items() for track in part.ended_tracks]
        parts = {name: part for name, part in samples.items() if part.crops}
        if not parts:
            return self._linker.update(None, ended)
        columns: dict[str, Any] = {
            name: np.concatenate([part.columns[name] for part in parts.values()])
            for name in next(iter(parts.values())).columns
        }
        columns["camera"] = np.repeat([*parts], [len(part.crops) for part in parts.values()])
        is_dated, zoned = self._time_format or (True, True)
        if self._uses_local_time:
            columns["time"] += localtime(columns["time"][0]).tm_gmtoff
        if is_dated:
            columns["time"] = add_seconds(np.array(0, "datetime64[us]"), columns["time"])
        columns["time_zone"] = self._time_zone if zoned else None
        crops = [crop for part in parts.values() for crop in part.crops]
        sightings = self._embedder.sightings(crops, **columns, zoned=zoned)
        return self._linker.update(sightings, ended)

    def _convert_to_seconds(self, time: float | datetime | np.datetime64) -> float:
        if isinstance(time, datetime | np.datetime64) and not pd.isna(time):
            timestamp = pd.Timestamp(time)
            seconds, form = timestamp.timestamp(), (True, timestamp.tzinfo is not None)
            self._time_zone = get_time_zone_name(timestamp)
        elif isinstance(time, int | float | np.number) and math.isfinite(time):
            seconds, form = float(time), (False, False)
        else:
            raise InputError(f"time is {time!r}, but must be a date-time or a number of seconds.")
        self._time_format = self._time_format or form
        if form != self._time_format:
            raise InputError(
                f"time is {time!r}, unlike the earlier ones. Give all as numbers, all as "
                "date-times with a zone, or all without."
            )
        return seconds
