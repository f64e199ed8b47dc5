"""A site's tracklets on a common clock, with the geometry of its cameras."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from tfusion_plugin.arrays import l2_normalize, sum_by_group
from tfusion_plugin.geometry.homography import DEFAULT_OVERLAP, OverlapSettings
from tfusion_plugin.geometry.overlap import Overlaps, find_overlapping_cameras
from tfusion_plugin.labels import encode_labels
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.tracklets.forming import Formation
from tfusion_plugin.tracklets.tracklets import Tracklets

OffsetEstimator = Callable[[Sightings, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Takes a row for each track and the tracks' features, and gives their offsets and timelines."""


@dataclass(frozen=True, eq=False)
class AlignedSite:
    """T tracklets of N rows, sorted by their start on the common clock."""

    tracklets: Tracklets
    tracklet: np.ndarray
    """[N]: each row's tracklet."""
    first_row: np.ndarray
    """[T]: each tracklet's earliest row."""
    offset: np.ndarray
    """[T]: what has been added to each tracklet's timestamps."""
    timeline: np.ndarray
    """[T]: an index for each set of recordings whose clocks could be aligned."""
    cameras: np.ndarray
    """[C]: the name of each camera index."""
    overlaps: Overlaps

    @classmethod
    def from_formation(
        cls,
        sightings: Sightings,
        formation: Formation,
        estimate_offsets: OffsetEstimator,
        cameras: np.ndarray,
        settings: OverlapSettings,
    ) -> Self:
        """Align the clocks by appearance, then by geometry. The `cameras` keep their indices."""
        tracklets, first_row = formation.tracklets, formation.first_row
        tracks = tracklets.tracks
        present = np.unique(sightings.camera).astype(str)
        cameras = np.append(cameras.astype(str), present[encode_labels(cameras, present) < 0])
        tracklets = replace(tracklets, camera=encode_labels(cameras, present)[tracklets.camera])

        rows = first_row[tracks.first_item]
        middle = (tracklets.start[tracks.first_item] + tracklets.end[tracks.last_item]) / 2
        recording = None if sightings.recording is None else sightings.recording[rows]
        time = format_timestamps(middle, sightings)
        dummy_features, camera = np.ones((len(rows), 1)), sightings.camera[rows]
        by_track = Sightings(dummy_features, camera, time, recording, network=sightings.network)
        offset, timeline = (
            column[tracks.label]
            for column in estimate_offsets(by_track, tracklets.pool_features(tracks))
        )
        overlaps, offset = synchronize_by_geometry(tracklets, offset, len(cameras), settings)
        zeros = np.zeros(len(offset))
        site = cls(tracklets, formation.tracklet, first_row, zeros, timeline, cameras, overlaps)
        return site.shift_clocks(offset)

    def shift_clocks(self, offset: np.ndarray) -> Self:
        """Add an `offset` [T] to the times, and sort again."""
        tracklets = self.tracklets.shift_times(offset)
        order = tracklets.argsort()
        return replace(
            self,
            tracklets=tracklets.take(order),
            tracklet=order.argsort()[self.tracklet],
            first_row=self.first_row[order],
            offset=(self.offset + offset)[order],
            timeline=self.timeline[order],
        )

    def split_clock(self, mask: np.ndarray, correction: float) -> Self:
        """Move the tracklets of the `mask` [T] to a clock of their own, and correct it."""
        tracklets = self.tracklets
        first, second = tracklets.concurrent_pairs[:, np.equal(*mask[tracklets.concurrent_pairs])]
        concurrent = csr_array((np.ones(len(first), bool), (first, second)), (len(mask),) * 2)
        clock = tracklets.clock + mask * (tracklets.clock.max() + 1)
        tracklets = replace(tracklets, clock=clock, concurrent=concurrent)
        return replace(self, tracklets=tracklets).shift_clocks(mask * correction)


def synchronize_by_geometry(
    tracklets: Tracklets,
    offset: np.ndarray,
    camera_count: int,
    settings: OverlapSettings = DEFAULT_OVERLAP,
) -> tuple[Overlaps, np.ndarray]:
    """Find the overlapping cameras, and the offsets [T] under which their positions agree.

    The search starts from the given `offset` [T].
    """
    if len(np.unique(tracklets.camera[tracklets.boxed])) < 2:
        return Overlaps(), offset
    features = tracklets.features.astype(np.float32)
    counts = np.bincount(tracklets.camera).clip(1).astype(np.float32)
    centres = sum_by_group(features, tracklets.camera) / counts[:, None]
    vectors = l2_normalize(features - centres[tracklets.camera])
    overlaps, correction = find_overlapping_cameras(
        tracklets.shift_times(offset), vectors, camera_count, settings
    )
    correction = correction[tracklets.camera]
    is_overlapping = np.isin(tracklets.camera, overlaps.cameras)
    if is_overlapping.any():
        # The median overlapping camera keeps its offset relative to all other cameras.
        correction -= is_overlapping * np.quantile(correction[is_overlapping], 0.5, method="lower")
    return overlaps, offset + correction


def format_timestamps(timestamps: np.ndarray, sightings: Sightings) -> np.ndarray:
    """Convert timestamps to date-times, if the times of the `sightings` are."""
    if sightings.time is None or sightings.time.dtype.kind != "M":
        # A trajectory's float32 offsets would show a video's first frame as -3e-09.
        return timestamps if sightings.trajectory is None else timestamps.round(6) + 0
    return pd.to_datetime(timestamps, unit="s").round("us").to_numpy()
