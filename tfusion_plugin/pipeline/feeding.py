"""Feeding streams to their cameras' trackers, with reconnection and without a growing delay."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from tfusion_plugin.errors import InputError
from tfusion_plugin.pipeline.camera import CameraTracker
from tfusion_plugin.pipeline.streams import StreamSource, read_frames

QUEUE_LENGTH = 3
"""Sampled frames that may wait for the detector, as a network delivers them in bursts."""
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.5, 10.0
DROP_REPORT_INTERVAL = 10.0
"""Seconds between two warnings about dropped frames."""

_log = logging.getLogger(__name__)


def check_streams(sources: Sequence[StreamSource]) -> None:
    """Connect to all streams at once, and raise the error of the first that fails."""

    def check_stream(source: StreamSource) -> None:
        with source.open():
            pass

    with ThreadPoolExecutor(len(sources)) as pool:
        [*pool.map(check_stream, sources)]


def feed_cameras(
    cameras: Mapping[StreamSource, CameraTracker], interval: float, should_stop: Callable[[], bool]
) -> Generator[None]:
    """Feed `cameras` from background threads, and yield after every `interval` seconds.

    It ends once `should_stop` returns True, or all sources are files that have been read.
    """
    stop = threading.Event()
    feeds = [_Feed(source, camera, stop) for source, camera in cameras.items()]
    with ThreadPoolExecutor(2 * len(feeds)) as pool, ExitStack() as stack:
        stack.callback(stop.set)
        tasks = [pool.submit(work) for feed in feeds for work in (feed.read, feed.track)]
        next_update = next_report = time.monotonic()
        while not (_have_finished(tasks) or should_stop()):
            next_update = max(next_update + interval, time.monotonic())
            time.sleep(max(0, next_update - time.monotonic()))
            yield
            if next_update >= next_report and _report_drops(feeds):
                next_report = next_update + DROP_REPORT_INTERVAL
    _report_drops(feeds)


class _Feed:
    """One stream's two threads: `read` decodes every frame, and `track` takes the latest ones."""

    def __init__(self, source: StreamSource, camera: CameraTracker, stop: threading.Event) -> None:
        self.source, self._camera, self._stop = source, camera, stop
        self._frames = queue.Queue[tuple[float, Any] | None](QUEUE_LENGTH)
        """None marks a break in the stream."""
        self.dropped_count = self.reported_count = 0

    def read(self) -> None:
        retry_seconds, last_cause = MIN_RETRY_SECONDS, ""
        try:
            while not self._stop.is_set():
                frame_count, cause = self._read_connection(is_retry=bool(last_cause))
                self._enqueue(None)
                if self.source.is_file or self._stop.is_set():
                    return
                if frame_count:
                    retry_seconds, last_cause = MIN_RETRY_SECONDS, ""
                if cause != last_cause:
                    _log.warning("%s Reconnecting.", last_cause := cause)
                self._stop.wait(retry_seconds)
                retry_seconds = min(2 * retry_seconds, MAX_RETRY_SECONDS)
        finally:
            self._frames.shutdown()

    def track(self) -> None:
        converter = VideoReformatter()
        with suppress(queue.ShutDown):
            while True:
                if (item := self._frames.get()) is None:
                    self._camera.reset()
                    continue
                seconds, frame = item
                pixels = converter.reformat(frame, format="rgb24").to_ndarray()
                self._camera.add_frame(seconds, np.rot90(pixels, round(frame.rotation / 90)))

    def _read_connection(self, is_retry: bool) -> tuple[int, str]:
        """Read until the stream breaks. Returns the number of frames, and the cause."""
        frame_count, camera = 0, self.source.camera
        try:
            with self.source.open() as stream:
                for seconds, frame in read_frames(self.source, stream, self._stop):
                    if is_retry and not frame_count:
                        _log.warning('The stream "%s" is connected again.', camera)
                    frame_count += 1
                    if not self._camera.sampler.is_due(seconds):
                        continue
                    if frame is None:
                        self.dropped_count += 1
                    else:
                        self._enqueue((seconds, frame))
        except InputError as error:
            if not is_retry and not frame_count:  # the very first connection
                raise
            return frame_count, str(error)
        except av.ExitError:
            return frame_count, f'The stream "{camera}" has stalled.'
        except av.FFmpegError as error:
            return frame_count, f'The stream "{camera}" has failed ({error.strerror}).'
        return frame_count, f'The stream "{camera}" has ended.'

    def _enqueue(self, item: tuple[float, Any] | None) -> None:
        if self._frames.full():
            with suppress(queue.Empty):
                self.dropped_count += self._frames.get_nowait() is not None
        self._frames.put(item)


def _have_finished(tasks: list[Future[None]]) -> bool:
    """Return whether all `tasks` are done, or raise the exception that one has ended with."""
    finished = [task.result() for task in tasks if task.done()]
    return len(finished) == len(tasks)


def _report_drops(feeds: list[_Feed]) -> bool:
    counts = []
    for feed in feeds:
        if count := feed.dropped_count - feed.reported_count:
            feed.reported_count += count
            counts.append(f'{count} of "{feed.source.camera}"')
    if counts:
        _log.warning(
            "Processing fell behind, and frames were dropped: %s. Lower --frame-rate, or use "
            "smaller streams.",
            ", ".join(counts),
        )
    return bool(counts)
