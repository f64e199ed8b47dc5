"""The questions whose answers are expected to remove the most errors from some identities."""

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from tfusion_plugin.arrays import argmax_by_group, dot_rows
from tfusion_plugin.device import Device, limit_blas_threads
from tfusion_plugin.linking.identities import Identities, Linkage
from tfusion_plugin.linking.merging import find_conflicts
from tfusion_plugin.linking.moves import bisect_people, list_candidates
from tfusion_plugin.linking.people import classify_clusters
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.linking.reassignment import compute_membership
from tfusion_plugin.linking.scoring import build_cluster_posterior
from tfusion_plugin.linking.settings import DEFAULT_SETTINGS, LinkerSettings
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.static import detect_motion

COLUMN_TYPES = {
    "type": str,
    "row": int,
    "other_row": int,
    "identity": int,
    "other_identity": int,
    "probability": float,
    "gain": float,
}


@limit_blas_threads()
def find_questions(
    identities: Identities,
    count: int = 20,
    device: Device = "cpu",
    settings: LinkerSettings = DEFAULT_SETTINGS,
) -> pd.DataFrame:
    """Rank the questions for a review of `identities` by the expected error that they remove.

    Args:
        identities: The result of `identify`, or of `Registry.read`.
        count: The maximum number of questions.
        device: Where nearest neighbours are sought.
        settings: The hyperparameters.

    Returns:
        A row for each question, best first. `type` is "pair" for "are `row` and `other_row` one
        person?", and "static" for "is `row` a person?". `identity` and `other_identity` are those
        of the two rows; a static question has -1 as `other_row` and `other_identity`.
        `probability` is that of the answer yes. `gain` is the expected number of misassigned rows
        that the answer corrects, divided by the mean number of rows in a track.
    """
    if (linkage := identities.linkage) is None:
        return pd.DataFrame(columns=[*COLUMN_TYPES]).astype(COLUMN_TYPES)
    rows = Partition(linkage.tracklet)
    middle_row = np.append(rows.order[rows.size.cumsum() - (rows.size + 1) // 2], -1)
    identity, tables = np.append(identities.identity, -1), []
    size = rows.size * len(linkage.tracklets.tracks) / len(linkage.tracklet)
    for block in _split_into_blocks(linkage, settings.blocks.max_fitted_count):
        posterior = build_cluster_posterior(linkage, block, device, settings)
        people = Partition.from_labels(linkage.clusters.label[block])
        is_person = identity[middle_row[block[people.first_item]]] >= 0
        table = _QuestionFinder(posterior, people, is_person, size[block]).select_questions(count)
        row_of_tracklet = middle_row[np.append(block, -1)]
        tables.append(
            table.assign(
                row=row_of_tracklet[table["first"]], other_row=row_of_tracklet[table["second"]]
            )
        )
    table = pd.concat(tables).sort_values("gain", ascending=False, kind="stable").head(count)
    table = table.assign(
        type=np.where(table["other_row"] < 0, "static", "pair"),
        identity=identity[table["row"]],
        other_identity=identity[table["other_row"]],
    )
    return table[[*COLUMN_TYPES]].astype(COLUMN_TYPES).reset_index(drop=True)


def _split_into_blocks(linkage: Linkage, block_size: int) -> list[np.ndarray]:
    """Split the tracklets into blocks of complete clusters, in order of their first appearance."""
    size = linkage.clusters.size
    block = ((size.cumsum() - size) // block_size)[linkage.clusters.label]
    return Partition.from_labels(block).split_items()


class _QuestionFinder:
    """Scores possible merges, splits, moves and false positives among P clusters of T tracklets."""

    def __init__(
        self, posterior: Posterior, people: Partition, is_person: np.ndarray, size: np.ndarray
    ) -> None:
        self.posterior, self.people, self.is_person, self.size = posterior, people, is_person, size
        self.tracklets, self.settings = posterior.tracklets, posterior.settings.correction

    def select_questions(self, count: int) -> pd.DataFrame:
        """Select the `count` best pairs of tracklets, with each pair of tracks only once."""
        table = pd.concat(
            [self._score_merges(), self._score_splits(), self._score_moves(), self._score_static()]
        )
        group = np.append(self.tracklets.constraints.group, -1)
        is_open = (group[table["first"]] < 0) | (group[table["first"]] != group[table["second"]])
        table = table[is_open & (table["gain"] > self.settings.min_gain).to_numpy()]
        table = table.sort_values("gain", ascending=False, kind="stable")
        track = np.append(self.people.split_by_key(self.tracklets.tracks.label).label, -1)
        pairs = pd.DataFrame(np.sort(track[table[["first", "second"]].to_numpy(int)], axis=1))
        return table[~pairs.duplicated().to_numpy()].head(count)

    def _score_merges(self) -> pd.DataFrame:
        people = self.people
        pairs = np.unique(
            np.sort(people.label[list_candidates(self.posterior, people)], axis=0), axis=1
        )
        pairs = pairs[:, (pairs[0] != pairs[1]) & self.is_person[pairs].all(0)]
        tolerance = self.posterior.settings.clustering.concurrent_tolerance
        pairs = pairs[:, ~find_conflicts(self.tracklets, people, pairs[0], pairs[1], tolerance)]
        return self._score_cluster_pairs(people, pairs, is_linked=False)

    def _score_splits(self) -> pd.DataFrame:
        halves = bisect_people(self.posterior, self.people)
        person = self.people.label[halves.first_item]
        pairs = Partition.from_labels(person).consecutive_pairs
        return self._score_cluster_pairs(
            halves, pairs[:, self.is_person[person[pairs[0]]]], is_linked=True
        )

    def _score_cluster_pairs(
        self, clusters: Partition, pairs: np.ndarray, is_linked: bool
    ) -> pd.DataFrame:
        """Ask about the medoids of pairs of clusters. An error affects the smaller of the two."""
        size, settings = np.bincount(clusters.label, self.size), self.settings
        pairs = np.where(np.less_equal(*size[pairs]), pairs, pairs[::-1])
        slope, bias = settings.split_calibration if is_linked else settings.merge_calibration
        probability = expit(slope * self.posterior.score_merges(clusters, *pairs) + bias)
        gain = size[pairs[0]] * (1 - probability if is_linked else probability)
        medoids = self._find_medoids(clusters)
        return _tabulate_questions(medoids[pairs[0]], medoids[pairs[1]], probability, gain)

    def _score_moves(self) -> pd.DataFrame:
        """Ask whether a part of a track belongs with the medoid of its person."""
        people, weight = self.people, self.tracklets.weight
        parts = people.split_by_key(self.tracklets.tracks.label)
        membership = compute_membership(self.posterior, people).probability[:, 0]
        membership = np.bincount(parts.label, membership * weight) / np.bincount(
            parts.label, weight
        )
        slope, bias = self.settings.move_calibration
        probability = expit(slope * logit(membership.clip(1e-6, 1 - 1e-9)) + bias)
        first, person = self._find_medoids(parts), people.label[parts.first_item]
        second = self._find_medoids(people)[person]
        gain = np.bincount(parts.label, self.size) * (1 - probability)
        is_valid = self.is_person[person] & (parts.label[first] != parts.label[second])
        is_valid &= np.bincount(parts.label, self.tracklets.is_answered) == 0
        return _tabulate_questions(first, second, probability, gain)[is_valid]

    def _score_static(self) -> pd.DataFrame:
        """Ask about the static false positives, and about the people whose boxes never move."""
        tracklets, people, settings = self.tracklets, self.people, self.posterior.settings
        is_static = classify_clusters(tracklets, self.posterior.prior.exposure, people, settings)[0]
        has_moved, has_boxes = detect_motion(tracklets, people, settings.formation.static)
        camera_count = np.bincount(people.label[people.split_by_key(tracklets.camera).first_item])
        is_stationary = has_boxes & ~has_moved & (camera_count == 1)
        is_open = (
            np.bincount(people.label, tracklets.is_answered | tracklets.constraints.is_rejected)
            == 0
        )
        error = self.settings.static_error_probability
        probability = np.where(self.is_person, 1 - error, error)
        gain = error * np.bincount(people.label, self.size)
        table = _tabulate_questions(
            self._find_medoids(people), np.full(len(people), -1), probability, gain
        )
        return table[is_open & np.where(self.is_person, is_stationary, is_static)]

    def _find_medoids(self, clusters: Partition) -> np.ndarray:
        """Find the tracklet [G] that is most similar to each cluster's mean."""
        means = self.posterior.compute_means(clusters, np.arange(len(clusters)))
        return argmax_by_group(
            clusters.label, dot_rows(self.posterior.vectors, means[clusters.label])
        )


def _tabulate_questions(
    first: np.ndarray, second: np.ndarray, probability: np.ndarray, gain: np.ndarray
) -> pd.DataFrame:
    return pd.DataFrame(
        {"first": first, "second": second, "probability": probability, "gain": gain}
    )
