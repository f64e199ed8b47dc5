"""The linker that a registry has fitted. It is cached in the file, and can always be refitted."""

import io
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import torch

from tfusion_plugin.appearance.hubness import Cohort
from tfusion_plugin.arrays import l2_normalize
from tfusion_plugin.fusion import stored
from tfusion_plugin.geometry.overlap import Overlaps
from tfusion_plugin.labels import encode_labels
from tfusion_plugin.linking.fitting import fit_linker
from tfusion_plugin.linking.linker import STORED_FIELDS, Linker
from tfusion_plugin.linking.people import absorb_fragments, build_posterior
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.partition import Partition
from tfusion_plugin.registry.clocks import align_clocks, correct_clock_step
from tfusion_plugin.registry.cohesion import restore_merges
from tfusion_plugin.registry.file import RegistryFile
from tfusion_plugin.registry.table import READ_BATCH_SIZE, TrackletTable
from tfusion_plugin.tracklets.static import merge_static_tracks
from tfusion_plugin.transit.traffic import Traffic

STORED_NAMES = {name: f"linker.{field}" for name, field in STORED_FIELDS.items()} | {
    "cohort.means": "cohort.means",
    "cohort.mean_hubness": "cohort.mean_hubness",
    "views": "camera_keys",
    "sources": "training_ids",
    "latest": "latest_id",
}
"""Each array's name in the `cache` table, which is part of the format, and its field."""


@dataclass(frozen=True, eq=False)
class RegistryModel:
    """A linker that treats each clock epoch of a camera as a separate camera."""

    linker: Linker
    cohort: Cohort
    camera_keys: np.ndarray
    """[C]: `camera/epoch`. The linker has one more camera, without data, for all unseen ones."""
    training_ids: np.ndarray
    """The ids of the fitted tracklets. Deleting any of them deletes the model."""
    latest_id: int
    """The highest tracklet id at the time of the fit, or 0 for a placeholder."""

    @classmethod
    def fit(
        cls,
        table: TrackletTable,
        indices: np.ndarray,
        device: torch.device,
        align: bool = True,
        cohesion: float = 0,
    ) -> tuple[Self, np.ndarray, Partition]:
        """Fit on the tracklets at `indices`. With `align`, also update their clock corrections.

        Two parts of a stored cluster stay together unless their log-odds are below `-cohesion`.

        Returns:
            The model, the indices sorted by start, and the clusters of those tracklets.
        """
        keys, camera = np.unique(_build_camera_keys(table, indices), return_inverse=True)
        overlaps = align_clocks(table, indices, camera, device) if align else Overlaps()
        order = table.build_tracklets(indices, camera).argsort()
        indices = indices[order]
        tracklets = merge_static_tracks(table.build_tracklets(indices, camera[order]))
        linker, posterior, people = fit_linker(tracklets, len(keys) + 1, overlaps, device, 0)
        if align and correct_clock_step(table, indices, tracklets, people):
            return cls.fit(table, table.sort_by_start(indices), device, cohesion=cohesion)
        model = cls(linker, posterior.cohort, keys, table["id"][indices], int(table["id"][-1]))
        people = restore_merges(table, indices, posterior, people, cohesion)
        return model, indices, absorb_fragments(posterior, people)

    @classmethod
    def fit_placeholder(cls, table: TrackletTable, device: torch.device) -> Self:
        """Fit quickly on the latest few tracklets, and mark the result as due for a refit."""
        indices = np.arange(len(table))[-table.config.placeholder_size :]
        return replace(cls.fit(table, indices, device, align=False)[0], latest_id=0)

    @classmethod
    def load(cls, file: RegistryFile) -> Self | None:
        """Load the cached model. Return None if there is none, or if it has other array names."""
        rows = file.connection.execute("SELECT name, array FROM cache").fetchall()
        if {name for name, _ in rows} != {stored.PREFIX + name for name in STORED_NAMES}:
            return None
        arrays = {name: np.load(io.BytesIO(array), allow_pickle=False) for name, array in rows}
        return stored.from_arrays(cls, STORED_NAMES, arrays)

    def save(self, file: RegistryFile) -> None:
        """Replace the arrays in the `cache` table."""
        self.clear_cache(file)
        for name, array in stored.to_arrays(self, STORED_NAMES).items():
            np.save(content := io.BytesIO(), array, allow_pickle=False)
            file.connection.execute("INSERT INTO cache VALUES (?, ?)", [name, content.getvalue()])

    @staticmethod
    def clear_cache(file: RegistryFile) -> None:
        """Delete the stored model, so that the next insertion refits."""
        file.connection.execute("DELETE FROM cache")

    def index(self, table: TrackletTable, indices: np.ndarray) -> None:
        """Set the `camera_index` and `sketch` columns of the tracklets at `indices`."""
        axes = self.linker.whitening.axes
        basis = _draw_random_basis(axes.shape[1], table.config.sketch_dimension)
        projection = basis - axes.T @ (axes @ basis)
        for batch in np.array_split(indices, len(indices) // READ_BATCH_SIZE + 1):
            camera = encode_labels(self.camera_keys, _build_camera_keys(table, batch))
            table["camera_index"][batch] = camera = camera % (len(self.camera_keys) + 1)
            centred = table["features"][batch] - self.linker.whitening.centres[camera]
            table["sketch"][batch] = l2_normalize(centred @ projection)

    def build_posterior(
        self, table: TrackletTable, order: np.ndarray, ranks: np.ndarray, device: torch.device
    ) -> Posterior:
        """Build the posterior of the tracklets `order[ranks]`, a sample of `order`.

        Args:
            table: The tracklets, which this model has indexed.
            order: The indices of the whole population, sorted by start.
            ranks: Ascending positions in `order`.
            device: Where nearest neighbours are searched.
        """
        tracklets = table.build_tracklets(order[ranks], table["camera_index"][order[ranks]])
        track_ids, first_rank = np.unique(table["track"][order], return_index=True)
        sampled = first_rank[track_ids.searchsorted(tracklets.track[tracklets.tracks.first_item])]
        first_rank.sort()
        rates = self._estimate_rates(table, order[first_rank], first_rank.searchsorted(sampled))
        return build_posterior(tracklets, self.linker, self.cohort, device, rates, len(track_ids))

    def _estimate_rates(
        self, table: TrackletTable, track_starts: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """Estimate the arrival rates at some `positions` in `track_starts`, the first tracklets.

        A rate depends only on the neighbouring tracks of its camera, so the others are skipped.
        """
        camera, start = table["camera_index"][track_starts], table.aligned_start[track_starts]
        by_camera, size = camera.argsort(kind="stable"), table.config.rate_context_size
        is_sampled, is_needed = np.zeros((2, len(camera)), bool)
        is_sampled[positions] = True
        neighbours = np.flatnonzero(is_sampled[by_camera])[:, None] + np.arange(-size, size + 1)
        is_needed[by_camera[neighbours.clip(0, len(camera) - 1)]] = True
        # The whole time span gives the rate of a camera with a single track.
        is_needed[[0, np.isfinite(start).sum() - 1]] = True
        traffic = Traffic(camera[is_needed], start[is_needed], start[is_needed])
        rates = traffic.estimate_arrival_rates(self.linker.transit.transits.scale)
        return rates[is_needed.cumsum()[positions] - 1]


@cache
def _draw_random_basis(dimension: int, column_count: int) -> np.ndarray:
    """Draw orthonormal columns [dimension, min(dimension, column_count)] from a fixed seed."""
    noise = np.random.default_rng(0).standard_normal((dimension, column_count))
    return np.linalg.qr(noise)[0].astype(np.float32)


def _build_camera_keys(table: TrackletTable, indices: np.ndarray) -> np.ndarray:
    pairs = zip(table["camera"][indices], table["epoch"][indices].tolist(), strict=True)
    return np.array([f"{camera}/{epoch}" for camera, epoch in pairs], str)
