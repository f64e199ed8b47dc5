"""Store a user's corrections, and change only the clusters that contradict them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from tfusion_plugin.errors import InputError
from tfusion_plugin.linking.answers import Answers, resolve_corrections
from tfusion_plugin.linking.correction import correct_people, mark_changes
from tfusion_plugin.linking.identities import group_into_tracks
from tfusion_plugin.linking.known import NOT_A_PERSON
from tfusion_plugin.partition import Partition
from tfusion_plugin.registry.clusters import apply_clusters
from tfusion_plugin.registry.matching import add_members, find_candidates
from tfusion_plugin.registry.model import RegistryModel
from tfusion_plugin.registry.numbering import transfer_identity
from tfusion_plugin.registry.refitting import select_window
from tfusion_plugin.registry.table import TrackletTable


def store_corrections(
    table: TrackletTable, corrections: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray]:
    """Store the names and pairs that result from a table of `parse_corrections`.

    Returns:
        The indices of the tracklets whose answers or clusters change, and each tracklet's identity
        [T] after the merges and removals that need no linking.
    """
    order, track = table.sort_by_start(), np.empty(len(table), int)
    if len(table):
        tracklets = table.build_tracklets(order, with_features=False)
        track[order] = group_into_tracks(tracklets, table["cluster"][order]).label
    earlier = Answers(table["name"].astype(str), *table.find_answer_pairs())
    lines = _resolve_subjects(table, corrections)
    answers, identity = resolve_corrections(
        lines, table["identity"], track, np.arange(len(table)), earlier
    )

    renamed = np.flatnonzero(answers.name != earlier.name)
    table.update(renamed, name=answers.name[renamed].tolist())
    old_answers = {*map(tuple, table.answers.tolist())}
    table.replace_answers(table["id"][answers.same], table["id"][answers.different])
    new_ids = [i for row in table.answers.tolist() if (*row,) not in old_answers for i in row[1:]]
    changed = np.append(renamed, table.find_indices(new_ids))
    return np.union1d(changed, np.flatnonzero(identity != table["identity"])), identity


def enforce_answers(
    table: TrackletTable,
    model: RegistryModel | None,
    indices: np.ndarray,
    identity: np.ndarray | None,
    device: torch.device,
) -> RegistryModel:
    """Refit with the stored answers as labels, and repair the clusters of the tracklets `indices`.

    The refit's own clusters are discarded, so that no unrelated identity changes.

    Args:
        table: Has the new names and answers.
        model: The present model, if there is one.
        indices: The tracklets whose answers have changed.
        identity: The second result of `store_corrections`, or None if only names have changed.
        device: Where nearest neighbours are searched.

    Returns:
        The new model, which is saved.
    """
    window = table.sort_by_start(indices)[-table.config.refit_window :]
    refitted = RegistryModel.fit(table, select_window(table, model, window), device)[0]
    # The tracklets since the last refit have still not been revised by one.
    model = replace(refitted, latest_id=model.latest_id) if model and model.latest_id else refitted
    model.save(table.file)
    model.index(table, np.arange(len(table)))

    label = table["label"].copy()
    if identity is not None:
        label = np.where(identity >= 0, identity + label.max() + 1, label)
    order = table.sort_by_start()
    rank, names = order.argsort(), {*table["name"][indices]} - {"", NOT_A_PERSON}
    namesakes = np.flatnonzero(pd.Series(table["name"]).isin(names))
    subjects = rank[np.union1d(indices, namesakes)]
    ranks = np.union1d(
        add_members(table, order, subjects, table.config.refit_window // 2),
        add_members(table, order, find_candidates(table, order, rank, subjects)),
    )
    members, posterior = order[ranks], model.build_posterior(table, order, ranks, device)
    people = correct_people(posterior, Partition.from_labels(label[members]))
    is_affected = _mark_affected(table["label"][members], people, np.isin(members, indices))
    apply_clusters(table, members[is_affected], Partition.from_labels(people.label[is_affected]))
    if identity is not None:
        _keep_identities_with_majority(table, identity)
    return model


def _mark_affected(label: np.ndarray, people: Partition, is_subject: np.ndarray) -> np.ndarray:
    """Mark the tracklets whose cluster differs between `label` and `people`, or has a subject."""
    is_affected = mark_changes(Partition.from_labels(label), people) | is_subject
    return np.isin(people.label, people.label[is_affected])


def _resolve_subjects(table: TrackletTable, corrections: pd.DataFrame) -> pd.DataFrame:
    """Replace row ids by indices, and identities that were merged away by their successors."""
    founders = np.flatnonzero(table["founded"] >= 0)
    is_rejected = table["name"][founders] == NOT_A_PERSON
    is_repeated = corrections["identity"].isin(table["founded"][founders[is_rejected]])
    corrections = corrections[~(is_repeated & (corrections["name"] == NOT_A_PERSON))]
    founders = founders[table["identity"][founders] >= 0]
    successor = pd.Series(table["identity"][founders], table["founded"][founders])
    columns = {}
    for name in ("row", "other_row"):
        columns[name] = table.find_indices(ids := corrections[name].to_numpy())
        if len(missing := ids[(ids >= 0) & (columns[name] < 0)]):
            raise InputError(f"{table.file.path} has no row {missing[0]}. Check the `{name}`.")
    for name in ("identity", "other_identity"):
        columns[name] = corrections[name].map(successor).fillna(corrections[name]).to_numpy(int)
    return corrections.assign(**columns)


def _keep_identities_with_majority(table: TrackletTable, identity: np.ndarray) -> None:
    """Leave each split identity with most of the tracklets that the user did not move out of it."""
    old, label = table["identity"], table["label"]
    can_vote = (identity == old) & (table["name"] != NOT_A_PERSON)
    for founder in np.flatnonzero((label < 0) & (table["founded"] == old) & (old >= 0)).tolist():
        voters = np.flatnonzero((old == old[founder]) & can_vote)
        founded = table["founded"].copy()
        transfer_identity(founded, label, founder, voters)
        changed = np.flatnonzero(founded != table["founded"])
        table.update(changed, founded=founded[changed])
