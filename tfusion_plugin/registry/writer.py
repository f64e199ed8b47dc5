"""The operations that modify a registry. Each runs within one write transaction."""

import numpy as np
import pandas as pd
import torch

from tfusion_plugin.errors import InputError
from tfusion_plugin.geometry.trajectories import has_boxes
from tfusion_plugin.registry import retention
from tfusion_plugin.registry.clocks import add_clock_columns
from tfusion_plugin.registry.config import RegistryConfig
from tfusion_plugin.registry.continuation import extend_tracklet, find_continued_tracklets
from tfusion_plugin.registry.corrections import enforce_answers, store_corrections
from tfusion_plugin.registry.eviction import load_bounded_table
from tfusion_plugin.registry.file import RegistryFile
from tfusion_plugin.registry.ingestion import SightingBatch
from tfusion_plugin.registry.matching import match_tracklets
from tfusion_plugin.registry.model import RegistryModel
from tfusion_plugin.registry.numbering import assign_identities
from tfusion_plugin.registry.refitting import is_refit_due, refit_model
from tfusion_plugin.registry.table import NO_PERSON, Columns, TrackletTable, select_rows
from tfusion_plugin.registry.validation import register_format
from tfusion_plugin.sightings import Sightings


class RegistryWriter:
    """A registry's tracklets and model in memory, valid for one `data_version` of its file."""

    def __init__(
        self, file: RegistryFile, config: RegistryConfig, device: torch.device, evict: bool
    ) -> None:
        self.file, self.device, self.data_version = file, device, file.run_pragma("data_version")
        self.table = load_bounded_table(file, config) if evict else TrackletTable(file, config)
        self.model = RegistryModel.load(file)
        if self.model:
            self.model.index(self.table, np.arange(len(self.table)))

    def add(
        self, sightings: Sightings, name: np.ndarray, may_refit: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Store N sightings with their names [N], and return their identities and tracklet ids."""
        register_format(self.file, sightings)
        table, batch = self.table, SightingBatch.from_sightings(sightings)
        index = batch.find_stored_indices(table)
        if len(rows := np.flatnonzero(index < 0)):
            new, tracklet = batch.take(rows).pool_tracklets(table, name[rows], self.device)
            index[rows] = self._store_tracklets(new, may_refit)[tracklet]
        self._update_names(index[name != ""], name[name != ""])
        assign_identities(table)
        return table["identity"][index], table["id"][index]

    def set_names(self, ids: list[int], name: np.ndarray) -> None:
        """Name the tracklets with these `ids`. An empty name removes the stored one."""
        indices = pd.Index(self.table["id"]).get_indexer(ids)
        if (indices < 0).any():
            raise InputError(f"{self.file.path} has no row {ids[indices.argmin()]!r}. Check it.")
        self._update_names(indices, name)
        assign_identities(self.table)

    def apply_corrections(self, corrections: pd.DataFrame) -> None:
        """Store and enforce a table of `parse_corrections`, whose rows are tracklet ids."""
        indices, identity = store_corrections(self.table, corrections)
        if len(indices):
            self.model = enforce_answers(self.table, self.model, indices, identity, self.device)
            assign_identities(self.table, vote_count=0)

    def erase_identity(self, identity: int) -> int:
        """Delete the tracklets of one identity, and return their count."""
        if not isinstance(identity, int | np.integer) or not NO_PERSON <= identity < 2**63:
            raise InputError(f"There is no identity {identity!r}. Give an integer from -1 up.")
        if not (mask := self.table["identity"] == identity).any():
            query = """
                SELECT DISTINCT identity FROM changes JOIN tracks ON tracks.id = changes.track
                WHERE old = ?
            """
            rows = self.file.connection.execute(query, [int(identity)])
            successors = " and ".join(str(successor) for (successor,) in rows)
            fix = f"Its tracks now belong to {successors}" if successors else "Check the number"
            raise InputError(f"{self.file.path} has no identity {identity}. {fix}.")
        return self._delete_tracklets(mask)

    def delete_expired(self, grace: float) -> int:
        """Delete and count the expired tracklets, once one is overdue by the fraction `grace`."""
        age = retention.compute_ages(self.table)
        has_evicted = self.table.evicted_id > 0
        first_age = retention.compute_first_age(self.file) if has_evicted else 0
        if not (np.append(age, first_age) > 1 + grace).any():
            return 0
        retention.prepare_expiry(self.table, age > 1)
        count = self._delete_tracklets(age > 1)
        if has_evicted:
            ids = retention.delete_expired_evicted(self.table)
            self._drop_model_fitted_on(ids)
            count += len(ids)
        return count

    def _store_tracklets(self, new: Columns, may_refit: bool) -> np.ndarray:
        """Insert the `new` tracklets or pool them into stored ones, link, and return indices."""
        table, index = self.table, find_continued_tracklets(self.table, new)
        track_id = np.arange(new["track"].max() + 1) + table["track"].max(initial=0) + 1
        track_id[new["track"][index >= 0]] = table["track"][index[index >= 0]]
        new["track"], index = track_id[new["track"]], np.where(has_boxes(new["knots"]), -1, index)
        for row in np.flatnonzero(index >= 0).tolist():
            extend_tracklet(table, index[row], new, row)
        if self.model and len(extended := np.unique(index[index >= 0])):
            self.model.index(table, extended)
            match_tracklets(table, self.model, extended, self.device)
        if not len(rows := np.flatnonzero(index < 0)):
            return index
        new = retention.add_age_columns(table, add_clock_columns(table, select_rows(new, rows)))
        tie_breakers = new["features"][:, :64].sum(1, dtype=np.float32), new["last"]
        order = np.lexsort((*tie_breakers, new["first"] + new["correction"]))
        for batch in np.array_split(order, -(-len(order) // table.config.fit_batch_size)):
            index[rows[batch]] = inserted = table.insert_rows(select_rows(new, batch))
            retention.advance_site_time(table, inserted)
            self._link_tracklets(inserted, may_refit)
        retention.warn_if_expired(table, index[rows])
        return index

    def _link_tracklets(self, indices: np.ndarray, may_refit: bool) -> None:
        """Cluster the new tracklets at `indices`, by a refit if there is no model or one is due."""
        table = self.table
        table["label"][indices] = -1 - indices
        if self.model:
            self.model.index(table, indices)
        if self.model is None or (may_refit and is_refit_due(table, self.model)):
            self.model = refit_model(table, self.model, indices, self.device)
        else:
            match_tracklets(table, self.model, indices, self.device)

    def _update_names(self, indices: np.ndarray, name: np.ndarray) -> None:
        """Replace the names of the tracklets at `indices`, and repair their clusters."""
        table, names = self.table, dict[int, str]()
        for index, text in sorted({*zip(indices.tolist(), name.tolist(), strict=True)}):
            if names.setdefault(index, text) != text:
                raise InputError(
                    f"A track of camera {table['camera'][index]} is named both {names[index]!r} "
                    f"and {text!r}, and {self.file.path} stores it as one row. Give it one name."
                )
        if changed := {i: text for i, text in names.items() if table["name"][i] != text}:
            indices = np.array([*changed])
            table.update(indices, name=[*changed.values()])
            self.model = enforce_answers(table, self.model, indices, None, self.device)

    def _delete_tracklets(self, mask: np.ndarray) -> int:
        """Delete the tracklets of `mask`, and the model if it was fitted on any of them."""
        self._drop_model_fitted_on(self.table["id"][mask])
        self.table.delete_rows(mask)
        return int(mask.sum())

    def _drop_model_fitted_on(self, ids: np.ndarray) -> None:
        if self.model is None or np.isin(ids, self.model.training_ids).any():
            RegistryModel.clear_cache(self.file)
            self.model = None
