"""Identities for tracks that are still in view, from keyframes that arrive in real time."""

from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from concurrent.futures import wait as wait_for_futures
from typing import Any, NamedTuple, Self

import numpy as np

from tfusion_plugin.errors import InputError
from tfusion_plugin.linking.known import expand_known_names
from tfusion_plugin.registry.background import BackgroundRefit
from tfusion_plugin.registry.events import (
    Event,
    build_provisional_events,
    build_track_events,
    get_last_change,
    read_change_events,
)
from tfusion_plugin.registry.eviction import evict_old_tracklets
from tfusion_plugin.registry.keyframes import OpenTrack, store_keyframes
from tfusion_plugin.registry.numbering import assign_identities
from tfusion_plugin.registry.provisional import link_open_tracks, mark_open_tracklets
from tfusion_plugin.registry.refitting import is_model_expiring, is_refit_due
from tfusion_plugin.registry.registry import Registry
from tfusion_plugin.registry.validation import check_storable, register_format
from tfusion_plugin.registry.writer import RegistryWriter
from tfusion_plugin.sightings import Sightings


class TrackUpdate(NamedTuple):
    """The new keyframes of one track."""

    labels: dict[str, Any]
    """The fields that identify the track in its events."""
    sightings: Sightings
    """Each has a time."""
    name: str = ""


class LiveLinker:
    """Stores keyframes in a registry as they arrive, and reports identities as events.

    A track is a camera's tracker id, from its first keyframe until it is reported as ended or this
    object is closed. After that, the same id begins a new track. Use one thread for all calls.
    `docs/registry.md` describes the events.

    Args:
        registry: Stays open when this object is closed.
        after: The changes with a higher number are reported first. By default, only new ones are.
        evict: Whether memory is bounded, by caching only a few old tracklets of each person.
        executor: Runs the refits. By default, a thread of this object does.

    Examples:
        >>> import tempfile
        >>> keyframe = Sightings([[1, 0]], camera=["door"], time=[0.0], track=[7])
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     with Registry(f"{directory}/site.db") as registry, LiveLinker(registry) as linker:
        ...         events = linker.update(keyframe) + linker.update(ended=[("door", 7)])
        >>> [(event["event"], event["identity"]) for event in events]
        [('provisional', 0), ('track', 0)]
    """

    def __init__(
        self,
        registry: Registry,
        after: int | None = None,
        *,
        evict: bool = True,
        executor: Executor | None = None,
    ) -> None:
        self._session, self._evict = registry._session, evict
        self._executor = executor or ThreadPoolExecutor(1, "refit")
        self._tracks: dict[Hashable, OpenTrack] = {}
        self._refit: BackgroundRefit | None = None
        self._latest_id = 0
        with self._session.open_reader() as file:
            self._last_change = get_last_change(file) if after is None else after
            self.time_format = None if file["dated"] is None else (file["dated"], file["zoned"])
            """Whether the stored times are date-times and are zoned; None if there are none."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def identities(self) -> dict[Any, int]:
        """The latest reported identity of each open track, by its camera and id as text."""
        return {key: track.reported[0] for key, track in self._tracks.items() if track.reported}

    def update(
        self,
        keyframes: Sightings | None = None,
        ended: Iterable[tuple[Any, Any]] = (),
        *,
        wait: bool = False,
    ) -> list[Event]:
        """Store and link the new keyframes of all cameras. Call it about once a second.

        Args:
            keyframes: New sightings with `time` and `track`, and preferably `box` and `quality`.
            ended: The camera and id of each track that ends after these keyframes.
            wait: Whether a running refit is awaited, which makes the events reproducible.

        Returns:
            The events, whose identities are committed to disk.

        Raises:
            InputError: If `keyframes` lack times or tracks, or are incompatible with the registry,
                or if the file cannot be written. Nothing is stored then.
        """
        keys = [(str(camera), str(track)) for camera, track in ended]
        return self.update_tracks(_split_by_track(keyframes), keys, wait=wait)

    def update_tracks(
        self,
        keyframes: Mapping[Any, TrackUpdate],
        ended: Iterable[Hashable] = (),
        *,
        wait: bool = False,
    ) -> list[Event]:
        """Do what `update` does, for tracks that the caller identifies by keys of its own.

        Args:
            keyframes: The new sightings of each track, by its key.
            ended: The keys of the tracks that end.
            wait: As for `update`.

        Returns:
            The events.
        """
        self._wait_for_refit(wait)
        # The tracks are copied, so that a failed transaction leaves them as they were.
        tracks = {key: track.copy_state() for key, track in self._tracks.items()}
        for key, (labels, sightings, name) in keyframes.items():
            timestamp = sightings.get_timestamps()
            track = tracks.setdefault(key, OpenTrack(labels, timestamp.min(), timestamp.max()))
            track.timestamp, track.name = max(track.timestamp, timestamp.max()), name or track.name
        ending = {key: tracks[key] for key in ended if key in tracks}
        with self._session.open_writer(expire=True, evict=self._evict) as writer:
            table, open_tracks = writer.table, [*tracks.values()]
            for sightings in _select_distinct_formats(keyframes.values()):
                register_format(writer.file, sightings)
            stored = store_keyframes(table, {tracks[k]: u.sightings for k, u in keyframes.items()})
            with mark_open_tracklets(table, open_tracks):
                has_refitted = self._apply_finished_refit(writer)
                probability = link_open_tracks(
                    writer, open_tracks, [*ending.values()], *stored, has_refitted
                )
                self._start_refit(writer)
            changes = read_change_events(writer.file, self._last_change)
            events = changes + build_provisional_events(table, open_tracks, probability)
            for track in ending.values():
                events += build_track_events(table, track)
        self._tracks = {key: track for key, track in tracks.items() if key not in ending}
        self._record_changes(changes)
        return events

    def insert_track(
        self, sightings: Sightings, name: Any = None, *, wait: bool = False
    ) -> tuple[np.ndarray, np.ndarray, list[Event]]:
        """Store a whole track as `Registry.insert` does, but refit in the background.

        Args:
            sightings: N sightings, which need no times.
            name: The name of all of them.
            wait: Whether a refit that is due runs before this returns.

        Returns:
            Each sighting's identity [N] and `row` [N], and the events of all new changes.
        """
        check_storable(sightings)
        names = expand_known_names([name] * len(sightings), len(sightings))
        self._wait_for_refit(wait)
        with self._session.open_writer(expire=True, evict=self._evict) as writer:
            with mark_open_tracklets(writer.table, [*self._tracks.values()]):
                self._apply_finished_refit(writer)
                assign_identities(writer.table)
                identity, rows = writer.add(sightings, names, may_refit=wait)
                self._start_refit(writer)
            changes = read_change_events(writer.file, self._last_change)
        self._record_changes(changes)
        return identity, rows, changes

    def finish(self) -> list[Event]:
        """End all open tracks, and refit on everything that has arrived since the last refit.

        Returns:
            The events.
        """
        events = self.update_tracks({}, [*self._tracks], wait=True)
        with self._session.open_writer(evict=self._evict) as writer:
            self._start_refit(writer, force=True)
        return events + self.update_tracks({}, wait=True)

    def close(self) -> None:
        """Wait for a running refit, and discard it. Open tracks stay stored as they are."""
        self._executor.shutdown(cancel_futures=True)

    def _apply_finished_refit(self, writer: RegistryWriter) -> bool:
        """Apply the refit's result if it is ready, and return whether it was."""
        if not (self._refit and self._refit.future.done()):
            return False
        refit, self._refit = self._refit, None
        refit.apply_result(writer)
        return True

    def _start_refit(self, writer: RegistryWriter, force: bool = False) -> None:
        """Start a refit if none is running and one is due or, with `force`, any tracklet is new."""
        table, model = writer.table, writer.model
        if not len(table) or model is None:
            return
        self._latest_id = int(table["id"][-1])
        if self._refit or self._latest_id <= model.latest_id:
            return
        if self._evict:
            evict_old_tracklets(table)
        if force or is_refit_due(table, model) or is_model_expiring(table, model):
            self._refit = BackgroundRefit(writer, self._executor)

    def _wait_for_refit(self, wait: bool) -> None:
        """Block until the refit is done, if `wait` is set or the input is far ahead of it."""
        if self._refit and (wait or self._refit.is_overtaken(self._latest_id)):
            wait_for_futures([self._refit.future])

    def _record_changes(self, changes: list[Event]) -> None:
        """Note that these committed `changes` are reported."""
        self._last_change = changes[-1]["change"] if changes else self._last_change


def _select_distinct_formats(updates: Iterable[TrackUpdate]) -> Iterable[Sightings]:
    """Select one track's sightings for each feature dimension, network and time format."""
    return {
        (rows.features.shape[1], rows.network, np.asarray(rows.time).dtype.kind, rows.zoned): rows
        for _, rows, _ in updates
    }.values()


def _split_by_track(keyframes: Sightings | None) -> dict[Any, TrackUpdate]:
    """Group `keyframes` by camera and track id, as `LiveLinker.update_tracks` takes them."""
    if keyframes is None:
        return {}
    check_storable(keyframes)
    if not len(keyframes):
        return {}
    if keyframes.track is None or not np.isfinite(keyframes.get_timestamps()).all():
        raise InputError("`keyframes` lack a `time` or a `track`. Give both for every row.")
    cameras, ids = keyframes.camera.tolist(), keyframes.track.tolist()
    rows: dict[tuple[str, str], list[int]] = {}
    for row, (camera, track) in enumerate(zip(cameras, ids, strict=True)):
        rows.setdefault((str(camera), str(track)), []).append(row)
    return {
        key: TrackUpdate({"camera": cameras[part[0]], "track": ids[part[0]]}, keyframes.take(part))
        for key, part in rows.items()
    }
