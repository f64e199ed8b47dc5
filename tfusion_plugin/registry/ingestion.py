"""Deduplicate incoming sightings against the stored ones, and pool the new ones into tracklets."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tfusion_plugin.columns import find_missing_labels
from tfusion_plugin.device import Device
from tfusion_plugin.geometry.trajectories import KNOT_COUNT
from tfusion_plugin.linking.fragments import merge_track_fragments
from tfusion_plugin.registry.continuation import get_recent_features
from tfusion_plugin.registry.table import (
    UNASSIGNED,
    Columns,
    TrackletTable,
    hash_bytes,
    hash_clocks,
)
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.tracklets.detections import CENTRE_SAMPLE_SIZE
from tfusion_plugin.tracklets.forming import form_tracklets
from tfusion_plugin.tracklets.tracklets import Tracklets


@dataclass(frozen=True, eq=False)
class SightingBatch:
    """N incoming sightings, with the hashes that identify them."""

    sightings: Sightings
    clock: np.ndarray
    """[N]: a hash of the camera and the recording."""
    digest: np.ndarray
    """[N]: a hash of the clock, the timestamp and the features."""

    @classmethod
    def from_sightings(cls, sightings: Sightings) -> Self:
        """Compute the hashes, which are the same in every process."""
        clock = hash_clocks(*(get_text_column(sightings, key) for key in ("camera", "recording")))
        timestamp = np.nan_to_num(sightings.get_timestamps(), nan=np.inf)
        columns = (
            clock.astype("<i8"),
            timestamp.astype("<f8"),
            sightings.features.astype("<f4", copy=False),
        )
        rows = zip(*(column.reshape(len(clock), -1) for column in columns), strict=True)
        return cls(sightings, clock, np.array([hash_bytes(b"".join(r)) for r in rows], np.int64))

    def take(self, rows: np.ndarray) -> Self:
        """Select distinct `rows`, in ascending order."""
        if len(rows) == len(self.clock):
            return self
        return type(self)(self.sightings.take(rows), self.clock[rows], self.digest[rows])

    def find_stored_indices(self, table: TrackletTable) -> np.ndarray:
        """Find the index [N] of the stored tracklet that contains each sighting, or -1."""
        timestamp, first, last = self.sightings.get_timestamps(), table["first"], table["last"]
        overlaps = (first <= np.fmax.reduce(timestamp)) & (last >= np.fmin.reduce(timestamp))
        candidates = np.flatnonzero(overlaps | np.isnan(timestamp).any())
        candidates = candidates[np.isin(table["clock"][candidates], self.clock)]
        blobs = table.fetch_column("digests", candidates)
        digests = np.frombuffer(b"".join(blobs), "<i8")
        if not len(digests):
            return np.full(len(timestamp), -1)
        order = digests.argsort()
        position = order[digests[order].searchsorted(self.digest).clip(max=len(order) - 1)]
        index = np.repeat(candidates, [len(blob) // 8 for blob in blobs])[position]
        return np.where(digests[position] == self.digest, index, -1)

    def pool_tracklets(
        self, table: TrackletTable, name: np.ndarray, device: Device
    ) -> tuple[Columns, np.ndarray]:
        """Form tracklets, and return their columns and each sighting's tracklet index [N]."""
        sightings = self.sightings
        name_index = np.where(name != "", np.unique(name, return_inverse=True)[1], -1)
        centre = None
        if len(sightings) < CENTRE_SAMPLE_SIZE and len(table) >= table.config.min_recent_count:
            centre = get_recent_features(table).mean(0)
        formation = form_tracklets(sightings, name_index, centre)
        formation = merge_track_fragments(sightings, formation, name_index, device, 0)
        if formation.is_coarse:
            table.file["coarse"] = table.is_coarse = True
        return self.build_columns(formation.tracklets, formation.tracklet, name), formation.tracklet

    def build_columns(
        self, tracklets: Tracklets, tracklet: np.ndarray, name: np.ndarray
    ) -> Columns:
        """Build the table's columns for `tracklets`, given each sighting's `tracklet` and `name`.

        The path, frame and box are those of a tracklet's sighting of the highest quality.
        """
        sightings, row_count, size = self.sightings, len(tracklet), np.bincount(tracklet)
        quality = np.zeros(row_count) if sightings.quality is None else sightings.quality
        order = np.lexsort((sightings.get_timestamps(), -quality, tracklet))
        first_position = size.cumsum() - size
        best = order[first_position]
        names = np.full(len(size), "", object)
        names[tracklet[name != ""]] = name[name != ""]
        tracker_column = "track" if sightings.tracker_id is None else "tracker_id"
        tracker_id = get_text_column(sightings, tracker_column)[best]
        frame = np.full(row_count, -1) if sightings.frame is None else sightings.frame
        box = np.zeros((row_count, 4)) if sightings.box is None else sightings.box
        digests = np.split(self.digest[order].astype("<i8"), first_position[1:])
        return {
            **{
                key: get_text_column(sightings, key)[best]
                for key in ("camera", "recording", "path")
            },
            "identity": np.full(len(size), UNASSIGNED),
            "cluster": np.full(len(size), -1),
            "track": tracklets.track,
            "quality": tracklets.quality,
            "drift": tracklets.drift,
            "knots": np.broadcast_to(tracklets.knots, (len(size), KNOT_COUNT, 5)).astype("<f4"),
            "name": names,
            "tracker": np.where(find_missing_labels(tracker_id), "", tracker_id),
            "first": tracklets.start,
            "last": tracklets.end,
            "size": size,
            "frame": frame[best],
            "box": box[best].astype("<f4"),
            "features": tracklets.features.astype("<f2"),
            "digests": np.array([part.tobytes() for part in digests], object),
        }


def get_text_column(sightings: Sightings, name: str) -> np.ndarray:
    """Get a column [N] as strings, which are empty if `sightings` lack it."""
    column = getattr(sightings, name)
    return np.full(len(sightings), "") if column is None else column.astype(str)
