"""Refits that run on another thread, on a snapshot of the table, without the write lock."""

from concurrent.futures import Executor, Future

import numpy as np
import pandas as pd

from tfusion_plugin.partition import Partition
from tfusion_plugin.registry.clusters import apply_clusters
from tfusion_plugin.registry.model import RegistryModel
from tfusion_plugin.registry.refitting import select_window
from tfusion_plugin.registry.table import TrackletTable
from tfusion_plugin.registry.writer import RegistryWriter


class BackgroundRefit:
    """One refit, which starts on the `executor` when this is constructed.

    Args:
        writer: Its table is copied, and may change while the refit runs.
        executor: Runs the fit.
    """

    def __init__(self, writer: RegistryWriter, executor: Executor) -> None:
        table = writer.table
        window = select_window(table, writer.model, np.array([len(table) - 1]))
        self._snapshot = table.copy_detached()
        self._old_correction = table["correction"].copy()
        self.future: Future = executor.submit(
            RegistryModel.fit,
            self._snapshot,
            window,
            writer.device,
            cohesion=table.config.live_cohesion,
        )

    def is_overtaken(self, latest_id: int) -> bool:
        """Check whether the tracklets up to `latest_id` have outgrown the snapshot by far."""
        window = self._snapshot.config.refit_window
        return latest_id - self._snapshot["id"][-1] > min(len(self._snapshot) + window / 8, window)

    def apply_result(self, writer: RegistryWriter) -> None:
        """Apply the model, clocks and clusters, unless a fitted tracklet has been deleted."""
        table, (model, window, people) = writer.table, self.future.result()
        indices = table.find_indices(self._snapshot["id"][window])
        if (indices < 0).any():
            return
        newer = np.flatnonzero(table["id"] > model.latest_id)
        self._copy_clocks(table, window, indices, newer)
        model.save(table.file)
        model.index(table, np.arange(len(table)))
        writer.model = model
        # A newer tracklet follows the last fitted one of its track, if they are in one cluster.
        indices = np.append(indices, newer)
        person = pd.Series(np.append(people.label, np.full(len(newer), np.nan)))
        person = person.groupby([table["track"][indices], table["label"][indices]]).ffill().dropna()
        apply_clusters(table, indices[person.index], Partition.from_labels(person.to_numpy(int)))

    def _copy_clocks(
        self, table: TrackletTable, window: np.ndarray, indices: np.ndarray, newer: np.ndarray
    ) -> None:
        """Copy the corrections that the fit changed, and extend them to the `newer` tracklets."""
        snapshot = self._snapshot
        has_changed = snapshot["correction"][window] != self._old_correction[window]
        if not has_changed.any():
            return
        latest = pd.Series(window).groupby(snapshot["clock"][window]).max()
        followed = latest.reindex(table["clock"][newer]).fillna(-1).to_numpy(int)
        source = np.append(window[has_changed], followed[followed >= 0])
        target = np.append(indices[has_changed], newer[followed >= 0])
        table.update(target, **{name: snapshot[name][source] for name in ("correction", "epoch")})
