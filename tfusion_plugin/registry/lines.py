"""Read the JSON lines of `tfusion live`, and convert them to the sightings of one track."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, Queue
from threading import Thread
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from tfusion_plugin.errors import InputError
from tfusion_plugin.registry.validation import check_storable
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.time_zones import get_time_zone_name

LABELS = "camera", "recording", "track"
COLUMNS = *LABELS, "time", "quality", "path", "frame", "box"
MISSING_VALUES = {"path": "", "frame": -1}
"""The defaults of these columns. In any other, a missing value repeats the previous one."""
MAX_LINE_BYTES = 2**25
QUEUE_SIZE = 64
MAX_DRAINED_LINE_COUNT = 1024
"""After a request to stop, at most this many lines that have already arrived are still read."""


def read_lines(
    file: BinaryIO,
    poll_interval: float,
    should_stop: Callable[[], bool] = bool,
    max_line_bytes: int = MAX_LINE_BYTES,
) -> Iterator[bytes | None]:
    """Yield lines as they arrive, and None whenever the input is idle.

    Args:
        file: A file or pipe, which a daemon thread reads.
        poll_interval: The minimum seconds between two Nones.
        should_stop: Once it returns True, only the lines that have already arrived are yielded.
        max_line_bytes: Longer lines are truncated.
    """
    queue: Queue[bytes] = Queue(QUEUE_SIZE)

    def fill_queue() -> None:
        try:
            while line := file.readline(max_line_bytes):
                queue.put(line)
                while len(line) == max_line_bytes and not line.endswith(b"\n"):
                    line = file.readline(max_line_bytes)
        finally:
            queue.put(b"")

    Thread(target=fill_queue, daemon=True).start()
    last_idle_time = time.monotonic()
    while not should_stop():
        if queue.empty() and time.monotonic() - last_idle_time >= poll_interval:
            last_idle_time = time.monotonic()
            yield None
        try:
            if not (line := queue.get(timeout=poll_interval)):
                return
        except Empty:
            continue
        yield line
    yield from _drain_queue(queue, poll_interval)


def _drain_queue(queue: Queue[bytes], timeout: float) -> Iterator[bytes]:
    """Yield the queued lines, waiting at most `timeout` seconds in total."""
    for _ in range(MAX_DRAINED_LINE_COUNT):
        start = time.monotonic()
        try:
            if not (line := queue.get(timeout=max(timeout, 0))):
                return
        except Empty:
            return
        timeout -= time.monotonic() - start
        yield line


def parse_fields(line: bytes) -> dict[str, Any]:
    """Parse a JSON object, and drop its null values."""
    if len(line) >= MAX_LINE_BYTES:
        raise InputError(f"It is longer than {MAX_LINE_BYTES:,} bytes. Send a line for each row.")
    try:
        return {key: value for key, value in json.loads(line).items() if value is not None}
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError("It is not a JSON object. Give one on each line, in UTF-8.") from error


def parse_sightings(fields: dict[str, Any]) -> Sightings:
    """Build one sighting, or several if `features` is a matrix. Scalar fields are broadcast."""
    if missing := [key for key in ("camera", "features") if key not in fields]:
        raise InputError(f"It has no `{missing[0]}`. Give camera, time, track and features.")
    features = np.atleast_2d(np.array(fields["features"], object))
    if any(isinstance(fields.get(key), list | dict) for key in (*LABELS, "name", "network")):
        raise InputError("It has a list or an object for a label. Give a line for each track.")
    columns: dict[str, Any] = {}
    for key in filter(fields.__contains__, COLUMNS):
        values = fields[key]
        is_single_box = key == "box" and not all(isinstance(v, list | None) for v in values)
        if is_single_box or not isinstance(values, list):
            values = [values] * len(features)
        if any(value is not None for value in values):
            columns[key] = _fill_missing(key, values)
    if any(isinstance(n, int | float) and abs(n) >= 2**63 for n in columns.get("frame", [])):
        raise InputError("Its `frame` is out of range. Keep it below 2^63.")
    if any(isinstance(value, str) for value in columns.get("time", [])):
        dates = pd.to_datetime(columns["time"], format="ISO8601", errors="coerce")
        if dates.hasnans:
            raise InputError("Its `time` is neither a number nor like 2026-03-16T09:00:00.")
        columns |= {"time": dates.to_numpy("datetime64[us]"), "zoned": dates.tz is not None}
        columns["time_zone"] = dates.tz and get_time_zone_name(dates[0])
    sightings = Sightings(features, **columns, network=str(fields.get("network", "")) or None)
    check_storable(sightings)
    return sightings


def join_lines(lines: Sequence[Sightings]) -> Sightings:
    """Concatenate one track's lines, some of which may lack optional columns."""
    columns: dict[str, Any] = {}
    for key in {key for line in lines for key in line.get_columns()}:
        values = [v for line in lines for v in line.get_columns().get(key, [None] * len(line))]
        columns[key] = np.array(_fill_missing(key, values))
    network = next((line.network for line in lines if line.network), None)
    zoned = next((line.zoned for line in lines if line.zoned is not None), None)
    time_zone = next((line.time_zone for line in lines if line.time_zone), None)
    return Sightings(**columns, network=network, zoned=zoned, time_zone=time_zone)


def _fill_missing(key: str, values: list[Any]) -> list[Any]:
    """Replace each None in a column that has at least one value."""
    filled, previous = [], next(value for value in values if value is not None)
    for value in values:
        previous = previous if value is None else value
        filled.append(MISSING_VALUES.get(key, previous) if value is None else value)
    return filled
