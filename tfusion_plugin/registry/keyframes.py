"""Pool the keyframes of tracks that are still in view into stored tracklets, as they arrive."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from tfusion_plugin.arrays import l2_normalize
from tfusion_plugin.geometry.trajectories import KNOT_COUNT, compute_iou, has_boxes
from tfusion_plugin.linking.known import NOT_A_PERSON
from tfusion_plugin.registry import retention
from tfusion_plugin.registry.clocks import add_clock_columns
from tfusion_plugin.registry.continuation import extend_tracklet, is_similar
from tfusion_plugin.registry.ingestion import SightingBatch
from tfusion_plugin.registry.table import Columns, TrackletTable
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.tracklets.tracklets import Tracklets


@dataclass(eq=False)
class OpenTrack:
    """A track that has not ended."""

    labels: dict[str, object]
    """The camera and the tracker's id, as the events show them."""
    start: float
    """The timestamp of the first keyframe."""
    timestamp: float
    """That of the latest keyframe."""
    row_ids: list[int] = field(default_factory=list)
    """The ids of the stored tracklets. The last one may still be extended."""
    is_crossing: bool = False
    """Whether the box overlapped another track's when the last tracklet began."""
    name: str = ""
    """The name that the input gives to the track."""
    reported: tuple[int, str] | None = None
    """The identity and the name in the latest `provisional` event."""

    def copy_state(self) -> Self:
        """Copy the track, with a list of `row_ids` of its own."""
        return replace(self, row_ids=[*self.row_ids])


def store_keyframes(
    table: TrackletTable, keyframes: Mapping[OpenTrack, Sightings]
) -> tuple[np.ndarray, np.ndarray]:
    """Extend each track's last tracklet by its new `keyframes`, or insert a further one.

    A further tracklet starts in the cluster of its predecessor, and a first one in a pending
    cluster of its own. Keyframes that are already stored are skipped.

    Returns:
        The indices of the inserted tracklets, and those of the extended ones.
    """
    tracks, parts = [], []
    for track, sightings in keyframes.items():
        batch = SightingBatch.from_sightings(sightings)
        stored = batch.find_stored_indices(table)
        stored_ids = np.unique(table["id"][stored[stored >= 0]]).tolist()
        track.row_ids += [row_id for row_id in stored_ids if row_id not in track.row_ids]
        if len(rows := np.flatnonzero(stored < 0)):
            tracks.append(track)
            parts.append(_pool_keyframes(batch.take(rows), track.name))
    if not tracks:
        return np.empty(0, int), np.empty(0, int)
    new = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    previous, is_crossing = find_last_tracklets(table, tracks), _find_crossings(table, new)
    is_extension = np.zeros(len(tracks), bool)
    for row in np.flatnonzero(previous >= 0).tolist():
        index = previous[row]
        if _should_extend(table, index, new, row, tracks[row], is_crossing[row]):
            is_extension[row] = True
            _extend_trajectory(table, index, new, row)
            extend_tracklet(table, index, new, row)
    rows = np.flatnonzero(~is_extension)
    inserted = _insert_tracklets(table, {k: v[rows] for k, v in new.items()}, previous[rows])
    for row, row_id in zip(rows.tolist(), table["id"][inserted].tolist(), strict=True):
        tracks[row].row_ids.append(row_id)
        tracks[row].is_crossing = is_crossing[row]
    return inserted, previous[is_extension]


def find_last_tracklets(table: TrackletTable, tracks: list[OpenTrack]) -> np.ndarray:
    """Find the index of each track's last tracklet, or -1 if it has none or that was deleted."""
    return table.find_indices([track.row_ids[-1] if track.row_ids else -1 for track in tracks])


def _pool_keyframes(batch: SightingBatch, name: str) -> Columns:
    """Build the columns of one tracklet from keyframes of one track."""
    sightings, timestamp = batch.sightings, batch.sightings.get_timestamps()
    count = len(sightings)
    quality = np.ones(count) if sightings.quality is None else sightings.quality
    vectors = l2_normalize(sightings.features.astype(np.float32))
    features = l2_normalize((quality[None] + 1e-3) @ vectors)
    points = np.empty((0, 5))
    if sightings.trajectory is not None or sightings.box is not None:
        if sightings.trajectory is None:
            knots = np.pad(np.asarray(sightings.box, float), ((0, 0), (1, 0)))[:, None]
        else:
            knots = sightings.trajectory.astype(float)
        knots[:, :, 0] += timestamp[:, None]
        points = knots[has_boxes(knots)].reshape(-1, 5)
    times = np.append(timestamp, points[:, 0])
    drift = 1 - (np.vstack([vectors, features]) @ vectors.T).min() if count > 1 else np.nan
    zero = np.zeros(1, int)
    tracklets = Tracklets(
        features=features,
        camera=zero,
        clock=zero,
        start=times.min(keepdims=True),
        end=times.max(keepdims=True),
        track=zero,
        name=zero - 1,
        quality=quality.mean(keepdims=True),
        drift=np.array([drift]),
        knots=_resample_knots(points, times.min())[None],
        concurrent=csr_array((1, 1), dtype=bool),
    )
    return batch.build_columns(tracklets, np.zeros(count, int), np.full(count, name))


def _resample_knots(points: np.ndarray, start: float) -> np.ndarray:
    """Interpolate `points` [M, 5] of a time and a box as even knots [K, 5] from `start`."""
    if not len(points):
        return np.zeros((KNOT_COUNT, 5))
    points = points[points[:, 0].argsort(kind="stable")]
    time = np.linspace(0, points[-1, 0] - start, KNOT_COUNT)
    boxes = [np.interp(time, points[:, 0] - start, column) for column in points[:, 1:].T]
    return np.column_stack([time, *boxes])


def _find_crossings(table: TrackletTable, new: Columns) -> np.ndarray:
    """Mark the `new` tracklets whose last box overlaps that of another in the same camera."""
    is_pair = new["camera"][:, None] == new["camera"]
    first, second = np.nonzero(is_pair & ~np.eye(len(is_pair), dtype=bool))
    iou = compute_iou(new["knots"][first, -1, 1:], new["knots"][second, -1, 1:])
    return np.bincount(first, iou > table.config.crossing_iou, len(is_pair)) > 0


def _should_extend(
    table: TrackletTable, index: int, new: Columns, row: int, track: OpenTrack, is_crossing: bool
) -> bool:
    """Decide whether the tracklet `row` of `new` is pooled into the stored one at `index`."""
    if table["name"][index] != new["name"][row] and new["name"][row]:
        return False
    is_boxed = has_boxes(np.stack([table["knots"][index], new["knots"][row]]))
    if not is_boxed.all():
        return not is_boxed.any() and is_similar(table, index, new["features"][row], 1)
    config, second = table.config, retention.get_second(table.file)
    age = max(table["first"][index] - track.start, 0) / second
    max_duration = np.clip(config.tracklet_growth * np.sqrt(age), *config.tracklet_seconds)
    if is_crossing != track.is_crossing:
        max_duration = config.tracklet_seconds[0]
    duration = (new["last"][row] - table["first"][index]) / second
    pause = (new["first"][row] - table["last"][index]) / second
    return 0 <= duration <= max_duration and pause <= config.tracklet_seconds[0]


def _extend_trajectory(table: TrackletTable, index: int, new: Columns, row: int) -> None:
    """Update the knots and the mean quality of a tracklet that is about to be extended."""
    knots = np.stack([table["knots"][index], new["knots"][row]]).astype(float)
    start = np.array([table["first"][index], new["first"][row]])
    knots[:, :, 0] += start[:, None]
    size = table["size"][index], new["size"][row]
    table.update(
        np.array([index]),
        knots=_resample_knots(knots[has_boxes(knots)].reshape(-1, 5), start.min()),
        quality=np.average([table["quality"][index], new["quality"][row]], weights=size),
    )


def _insert_tracklets(table: TrackletTable, new: Columns, previous: np.ndarray) -> np.ndarray:
    """Insert `new` tracklets, which follow the stored ones at `previous` or begin a track at -1."""
    if not len(previous):
        return previous
    is_first = previous < 0
    new["track"] = table["track"].max(initial=0) + is_first.cumsum()
    for name in ("track", "identity", "cluster"):
        new[name][~is_first] = table[name][previous[~is_first]]
    new["name"][~is_first] = np.where(
        table["name"][previous[~is_first]] == NOT_A_PERSON, NOT_A_PERSON, new["name"][~is_first]
    )
    labels = table["label"][previous[~is_first]]
    indices = table.insert_rows(retention.add_age_columns(table, add_clock_columns(table, new)))
    table["label"][indices[is_first]] = -1 - indices[is_first]
    table["label"][indices[~is_first]] = labels
    retention.advance_site_time(table, indices)
    return indices
