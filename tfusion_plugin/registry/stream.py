"""Group JSON lines into tracks, store them in a registry, and produce the events of `live`."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from tfusion_plugin.errors import InputError
from tfusion_plugin.linking.known import expand_known_names
from tfusion_plugin.registry.events import Event
from tfusion_plugin.registry.file import RegistryFileError
from tfusion_plugin.registry.lines import LABELS, join_lines, parse_fields, parse_sightings
from tfusion_plugin.registry.live import LiveLinker, TrackUpdate
from tfusion_plugin.registry.registry import Registry
from tfusion_plugin.sightings import Sightings

logger = logging.getLogger(__name__)

MAX_TRACK_LINE_COUNT = 256
"""A track gets a `track` event after this many lines, even if it has not ended."""
FORMAT_VOTE_LINE_COUNT = 64
"""An empty registry takes the data format that most of this many first lines have."""


@dataclass(eq=False)
class _BufferedTrack:
    """The lines of a track that are in no `track` event yet."""

    labels: dict[str, Any]
    """The camera, recording and track id, as the lines gave them."""
    key: tuple
    """The same as text. Here and in `data_format`, None is a value that no line has given yet."""
    data_format: tuple
    """The feature dimension, the network and the time format. A registry accepts only one."""
    lines: dict[int, Sightings] = field(default_factory=dict)
    """By line number."""
    sent_count: int = 0
    """How many of the sightings in `lines` the live linker has stored."""
    is_provisional: bool | None = None
    """Whether the live linker follows the track, or cannot; None until that has been tried."""
    name: Any = None
    timestamp: float = np.nan
    """Of the latest line."""
    arrival_time: float = 0.0
    """When the latest line was read, on the monotonic clock."""

    def build_update(self) -> TrackUpdate | None:
        """Build the sightings that are not stored yet, if there are any and they have times."""
        if self.is_provisional is False or sum(map(len, self.lines.values())) == self.sent_count:
            return None
        sightings = join_lines([*self.lines.values()]).take(slice(self.sent_count, None))
        if not np.isfinite(sightings.get_timestamps()).all():
            return None
        return TrackUpdate(self.labels, sightings, str(expand_known_names([self.name], 1)[0]))


class LineProcessor:
    """Buffers each track's lines until it ends, and sends those of open tracks to a `LiveLinker`.

    Args:
        registry: Where the tracks are stored.
        absence: The timeout of a track, both in timestamps and in seconds of wall time. Open tracks
            are linked at intervals of half of it.
        after: The changes with a higher number are reported first. By default, only new ones are.
        wait: Whether refits are awaited, which makes the events reproducible.
    """

    def __init__(
        self, registry: Registry, absence: float, after: int | None = None, wait: bool = True
    ) -> None:
        # Repeated input is recognized only if all the stored tracklets are cached.
        self._linker = LiveLinker(registry, after, evict=False)
        self._absence, self._wait = absence, wait
        self._open: list[_BufferedTrack] = []
        self._ended: list[_BufferedTrack] = []
        self._has_format, self._network = len(registry) > 0, registry.network
        self._stored_count = self._rejected_count = 0
        self._update_timestamp, self._update_time = np.nan, -np.inf

    def process_lines(self, lines: Iterable[bytes | None]) -> Iterator[Event]:
        """Yield the events of `lines`, in which None means idle. Invalid lines are logged."""
        with self._linker:
            line_number = 0
            for line in lines:
                if line is None:
                    yield from self._process_idle_time()
                else:
                    yield from self._process_line(line, line_number := line_number + 1)
            self._end_tracks(self._open)
            yield from self._store_ended_tracks()
            yield from self._linker.update(wait=True)
        if self._rejected_count and not self._stored_count:
            raise InputError("The registry accepted none of the tracks. See the warnings above.")

    def _process_idle_time(self) -> Iterator[Event]:
        deadline = time.monotonic() - self._absence
        self._end_tracks([track for track in self._open if track.arrival_time < deadline])
        yield from self._store_ended_tracks()
        is_due = time.monotonic() - self._update_time >= self._absence / 2
        if is_due or any(track.is_provisional is None for track in self._open):
            yield from self._link_open_tracks()

    def _process_line(self, line: bytes, line_number: int) -> Iterator[Event]:
        try:
            track = self._buffer_line(line, line_number) if line.strip() else None
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            self._reject_lines([line_number], error)
            return
        if track and np.isnan(self._update_timestamp):
            self._update_timestamp = track.timestamp
        if not self._has_format and line_number < FORMAT_VOTE_LINE_COUNT:
            return
        yield from self._store_ended_tracks()
        if track and len(track.lines) >= MAX_TRACK_LINE_COUNT:
            yield from self._store_track(track, has_ended=False)
        if track and abs(track.timestamp - self._update_timestamp) >= self._absence / 2:
            self._update_timestamp = track.timestamp
            yield from self._link_open_tracks()

    def _buffer_line(self, line: bytes, line_number: int) -> _BufferedTrack | None:
        """Buffer a line, and end the tracks that it ends. Return its track if that is open."""
        fields = parse_fields(line)
        labels = {key: fields[key] for key in LABELS if key in fields}
        key = tuple(str(labels[name]) if name in labels else None for name in LABELS)
        rows = None if fields.get("end") and "features" not in fields else parse_sightings(fields)
        same_camera = [
            track
            for track in self._open
            if track.key[0] == key[0] and _is_compatible(track.key[:2], key[:2])
        ]
        same_id = [track for track in same_camera if track.key[2] == key[2]]
        if rows is None:
            self._end_tracks(same_id)
            return None
        time_format = None if rows.time is None else (rows.time.dtype.kind == "M", rows.zoned)
        data_format = rows.features.shape[1], rows.network or self._network, time_format
        # A line in another format than its track's is buffered separately, and rejected alone.
        track = next((t for t in same_id if _is_compatible(t.data_format, data_format)), None)
        if track is None:
            self._open.append(track := _BufferedTrack(labels, key, data_format))
            same_id.append(track)
        track.labels, track.key = labels | track.labels, _fill_defaults(track.key, key)
        track.data_format = _fill_defaults(track.data_format, data_format)
        track.lines[line_number], track.name = rows, fields.get("name", track.name)
        track.timestamp = np.fmax.reduce(rows.get_timestamps())
        track.arrival_time = time.monotonic()
        has_ended = fields.get("end") or "track" not in fields or np.ndim(fields["features"]) > 1
        absent = [
            other
            for other in same_camera
            if other.key[2] != key[2] and track.timestamp - other.timestamp > self._absence
        ]
        self._end_tracks(absent + (same_id if has_ended else []))
        return None if has_ended else track

    def _end_tracks(self, tracks: list[_BufferedTrack]) -> None:
        self._ended += tracks
        self._open = [track for track in self._open if track not in tracks]

    def _select_storable(self, tracks: list[_BufferedTrack]) -> list[_BufferedTrack]:
        """Sort `tracks` so that a registry's first has the majority's format, or else drop all."""
        if self._has_format or not tracks:
            return tracks
        votes = Counter(t.data_format for t in [*self._ended, *self._open] for _ in t.lines)
        majority = votes.most_common(1)[0][0] if votes else None
        tracks = sorted(tracks, key=lambda track: track.data_format != majority)
        return tracks if tracks[0].data_format == majority else []

    def _store_ended_tracks(self) -> Iterator[Event]:
        if tracks := self._select_storable(self._ended):
            self._ended = []
        for track in tracks:
            yield from self._store_track(track, has_ended=True)

    def _store_track(self, track: _BufferedTrack, has_ended: bool) -> Iterator[Event]:
        """Store a track's buffered lines, and yield a `track` event for each identity."""
        events: list[Event] = []
        try:
            with self._pause_timeouts():
                if track.is_provisional:
                    events += self._send_updates([track], [track] * has_ended)
                if track.lines:
                    sightings = join_lines([*track.lines.values()])
                    identity, rows, changes = self._linker.insert_track(
                        sightings, track.name, wait=self._wait
                    )
                    events += changes + _build_track_events(track, identity, rows)
                    self._record_success(sightings)
        except RegistryFileError:
            raise
        except (InputError, UnicodeError) as error:
            self._reject_lines([*track.lines], error)
            events += self._send_updates([], [track])
        track.lines, track.sent_count = {}, 0
        yield from events

    def _link_open_tracks(self) -> Iterator[Event]:
        """Yield the provisional events of the open tracks' new lines, and any changes."""
        tracks, events = self._select_storable(self._open), []
        with self._pause_timeouts():
            try:
                events = self._send_updates(tracks, [])
            except RegistryFileError:
                raise
            except InputError, UnicodeError:
                # Find the invalid tracks. Their lines are rejected when they end.
                for track in tracks:
                    try:
                        events += self._send_updates([track], [])
                    except RegistryFileError:
                        raise
                    except InputError, UnicodeError:
                        track.is_provisional = track.is_provisional or False
        self._update_time = time.monotonic()
        yield from events

    def _send_updates(
        self, tracks: list[_BufferedTrack], ended: list[_BufferedTrack]
    ) -> list[Event]:
        updates = {track: update for track in tracks if (update := track.build_update())}
        events = self._linker.update_tracks(updates, ended, wait=self._wait)
        for track, update in updates.items():
            track.is_provisional, track.sent_count = True, track.sent_count + len(update.sightings)
            self._record_success(update.sightings)
        return [event for event in events if event["event"] != "track"]

    def _record_success(self, sightings: Sightings) -> None:
        self._has_format, self._stored_count = True, self._stored_count + 1
        self._network = self._network or sightings.network

    @contextmanager
    def _pause_timeouts(self) -> Iterator[None]:
        """Exclude the enclosed time from the open tracks' absence, since no line is read in it."""
        start = time.monotonic()
        yield
        for track in self._open:
            track.arrival_time += time.monotonic() - start

    def _reject_lines(self, line_numbers: list[int], error: Exception) -> None:
        others = f" (and {len(line_numbers) - 1} more)" if len(line_numbers) > 1 else ""
        logger.warning("line %d%s is left out: %s", line_numbers[0], others, error)
        self._rejected_count += 1


def _build_track_events(
    track: _BufferedTrack, identity: np.ndarray, rows: np.ndarray
) -> list[Event]:
    line = np.repeat([*track.lines], [len(part) for part in track.lines.values()])
    return [
        {
            "event": "track",
            **track.labels,
            "identity": person,
            "lines": np.unique(line[identity == person]).tolist(),
            "rows": np.unique(rows[identity == person]).tolist(),
        }
        for person in pd.unique(identity).tolist()
    ]


def _is_compatible(first: tuple, second: tuple) -> bool:
    """Return whether two tuples are equal wherever neither has None."""
    return _fill_defaults(first, second) == _fill_defaults(second, first)


def _fill_defaults(values: tuple, defaults: tuple) -> tuple:
    pairs = zip(values, defaults, strict=True)
    return tuple(default if value is None else value for value, default in pairs)
