"""The probability that a query and each tracklet show one person, under the linker's posterior."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import logit, softmax

from tfusion_plugin.arrays import dot_rows, l2_normalize
from tfusion_plugin.device import Device
from tfusion_plugin.linking.identities import Linkage
from tfusion_plugin.linking.merging import find_conflicts
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.linking.reassignment import Membership, compute_membership
from tfusion_plugin.linking.scoring import build_cluster_posterior, build_partial_posterior
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.tracklets import Tracklets

MAX_LOG_ODDS = 9.0
"""No match is certain: probabilities stay between 0.0001 and 0.9999."""
LINKED_LOG_ODDS = 2.0
"""The bonus for a tracklet's own cluster. That assignment is the consensus of several passes, which
is evidence that the posterior of a single pass lacks."""
MAX_TRACKLET_COUNT, CANDIDATE_COUNT = 16_000, 1000
"""On a larger site, only the clusters of this many tracklets that are most similar to the query,
and of as many that are nearest in time, are scored."""
BATCH_SIZE = 16_384


class MatchScores(NamedTuple):
    """The log-odds [T] that each tracklet shows the query's person."""

    appearance: np.ndarray
    """Without the evidence of transit times, motion and positions."""
    total: np.ndarray


@dataclass(frozen=True, eq=False)
class Search:
    """Scores queries against T tracklets that are linked into clusters.

    P(one person) = Σ over the clusters of P(the query is in it) · P(the tracklet is in it).
    """

    linkage: Linkage
    selected: np.ndarray
    """[S], ascending: the tracklets of the `posterior`. All others get the minimum log-odds."""
    posterior: Posterior

    @classmethod
    def from_linkage(
        cls, linkage: Linkage, vector: np.ndarray, time: float, device: Device, tracklet: int = -1
    ) -> Self:
        """Prepare the search for one query.

        Args:
            linkage: The linked tracklets.
            vector: The query's whitened appearance, shape [D].
            time: The query's time on the common clock; NaN if unknown.
            device: Where inner products are computed.
            tracklet: One of the query's own, if it is stored.
        """
        tracklets, label = linkage.tracklets, linkage.clusters.label
        selected = np.arange(len(tracklets))
        if len(tracklets) > MAX_TRACKLET_COUNT:
            by_camera = np.tile(vector, (len(linkage.cameras), 1))
            cosine = compute_cosines(linkage, tracklets.features, tracklets.camera, by_camera)
            similar = np.argsort(-cosine)[:CANDIDATE_COUNT]
            near = np.abs(tracklets.start - time).argsort()[:CANDIDATE_COUNT]
            selected = np.flatnonzero(np.isin(label, label[[tracklet, *similar, *near]]))
        return cls(linkage, selected, build_cluster_posterior(linkage, selected, device))

    def score_tracklet(self, tracklet: int) -> MatchScores:
        """Score a stored `tracklet`, together with its person's part of its track."""
        parts, label = self._parts.label, self._clusters.label
        tracklet = int(self.selected.searchsorted(tracklet))
        in_query = parts == parts[tracklet]
        probabilities = self._compute_probabilities(in_query)
        pairs = self.posterior.tracklets.concurrent_pairs
        concurrent = pairs[:, (pairs == tracklet).any(0)].ravel()
        for probability, (cluster, weight) in zip(probabilities, self._memberships, strict=True):
            # The tracklets of one part move together, as far as their memberships allow.
            is_shared = cluster[in_query, :, None] == cluster[tracklet]
            shared = np.minimum(weight[in_query, :, None], weight[tracklet]) * is_shared
            probability[in_query] = shared.sum((1, 2))
            probability[concurrent[label[concurrent] != label[tracklet]]] = 0
        return self._convert_to_scores(probabilities)

    def score_cluster(self, tracklet: int) -> MatchScores:
        """Score the whole cluster of a `tracklet`. Its members get their membership in it."""
        label = self.linkage.clusters.label
        in_query = label[self.selected] == label[tracklet]
        probabilities = self._compute_probabilities(in_query)
        for probability, membership in zip(probabilities, self._memberships, strict=True):
            probability[in_query] = membership.probability[in_query, 0]
        return self._convert_to_scores(probabilities)

    def score_photo(self, features: np.ndarray, camera: int, time: float) -> MatchScores:
        """Score a new image, at even prior odds that its person is among the clusters.

        Args:
            features: Of unit length, shape [D].
            camera: The index of one of the linker's cameras.
            time: On the common clock; NaN if unknown.
        """
        linkage, stored = self.linkage, self.posterior
        tracklets = _append_photo(linkage.tracklets, features, camera, time)
        order, index = tracklets.start.argsort(kind="stable"), np.append(self.selected, -1)
        position = order.argsort()[index]
        posterior = build_partial_posterior(
            linkage, tracklets.take(order), np.sort(position), stored.cohort, stored.device
        )
        clusters = Partition.from_labels(np.append(self._clusters.label, -1)[position.argsort()])
        label = clusters.label[position.argsort().argsort()]
        others = label[self._clusters.first_item]
        appearance = _score_clusters(posterior, clusters, label[-1], others)[0]
        # Only the edges count: a photo is no track, so the prior on tracks' lengths does not apply.
        with_edges, without_edges = (
            prior.score_merges(clusters, np.full(len(others), label[-1]), others)
            for prior in (posterior.prior, posterior.prior.remove_timing())
        )
        total, shift = appearance + with_edges - without_edges, logit(posterior.prior.new_fraction)
        by_appearance, by_all = (
            _convert_to_probabilities(s + shift)[:-1] for s in (appearance, total)
        )
        membership = self._memberships[1]
        if np.isnan(time):
            return self._convert_to_scores([_sum_over_clusters(membership, by_appearance)] * 2)
        return self._convert_to_scores(
            [*map(_sum_over_clusters, self._memberships, (by_appearance, by_all), strict=True)]
        )

    @cached_property
    def _clusters(self) -> Partition:
        return Partition.from_labels(self.linkage.clusters.label[self.selected])

    @cached_property
    def _parts(self) -> Partition:
        return self._clusters.split_by_key(self.posterior.tracklets.tracks.label)

    @cached_property
    def _memberships(self) -> list[Membership]:
        """By appearance alone, and by all evidence. An answered tracklet stays in its cluster."""
        untimed_prior, memberships = self.posterior.prior.remove_timing(), []
        for posterior in (replace(self.posterior, prior=untimed_prior), self.posterior):
            cluster, probability = compute_membership(posterior, self._clusters)
            probability[:, 0] *= np.exp(LINKED_LOG_ODDS)
            probability[self.posterior.tracklets.is_answered] = np.eye(cluster.shape[1])[0]
            memberships.append(Membership(cluster, probability / probability.sum(1)[:, None]))
        return memberships

    def _compute_probabilities(self, in_query: np.ndarray) -> list[np.ndarray]:
        """Split the mask `in_query` [T] out of its cluster, and match the others with it."""
        tracklets, linked = self.posterior.tracklets, self._clusters
        query_cluster = linked.label[in_query][0]
        is_rest = (linked.label == query_cluster) & ~in_query
        clusters = linked.split_by_key(in_query.astype(int))
        query = clusters.label[in_query][0]
        others = np.delete(np.arange(len(clusters)), query)
        origin = linked.label[clusters.first_item[others]]
        is_excluded = find_conflicts(tracklets, clusters, np.full(len(others), query), others)
        is_answered, probabilities = tracklets.is_answered[in_query].any(), []
        scores = _score_clusters(self.posterior, clusters, query, others)
        for log_odds, membership in zip(scores, self._memberships, strict=True):
            bonus = np.where(
                origin == query_cluster, LINKED_LOG_ODDS, np.where(is_excluded, -np.inf, 0)
            )
            choice = _convert_to_probabilities(
                log_odds + bonus - LINKED_LOG_ODDS * (not is_rest.any())
            )
            weight = np.bincount(origin, choice[:-1], len(linked))
            if is_answered and is_rest.any():
                weight = (np.arange(len(linked)) == query_cluster).astype(float)
            probability = _sum_over_clusters(membership, weight)
            # Whether a tracklet joins the query or stays apart is the query's own choice again,
            # and must not count twice.
            if not is_rest.any():
                in_query_cluster = _sum_over_clusters(
                    membership, np.arange(len(linked)) == query_cluster
                )
                probability += in_query_cluster * np.maximum(weight[linked.label], choice[-1])
            elif np.ptp(self._parts.label[is_rest]) == 0:
                probability[is_rest] += weight[query_cluster] * membership.probability[is_rest, -1]
            probabilities.append(probability)
        return probabilities

    def _convert_to_scores(self, probabilities: list[np.ndarray]) -> MatchScores:
        probability = np.zeros((2, len(self.linkage.tracklets)))
        probability[:, self.selected] = np.clip(probabilities, 0, 1)
        return MatchScores(*logit(probability).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))


def compute_cosines(
    linkage: Linkage, features: np.ndarray, camera: np.ndarray, by_camera: np.ndarray
) -> np.ndarray:
    """Compute the whitened cosine [N] of `features` [N, D] to their `camera`'s vector [C, D]."""
    cosine = np.empty(len(features), np.float32)
    for start in range(0, len(features), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        unit_features = l2_normalize(features[batch].astype(np.float32))
        vectors = linkage.linker.whitening.transform(unit_features, camera[batch])
        cosine[batch] = dot_rows(vectors, by_camera[camera[batch]])
    return cosine


def _score_clusters(
    posterior: Posterior, clusters: Partition, query: int, others: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the log-odds [E] of merging `query` with `others`: by appearance, and in total."""
    if not len(others):
        return np.empty(0), np.empty(0)
    prior, queries = posterior.prior, np.full(len(others), query)
    log_ratio = posterior.compute_log_ratio(posterior.compare_clusters(clusters, queries, others))
    return_odds = prior.compute_return_odds(prior.compute_sizes(clusters)[others])
    return (
        log_ratio + np.log(return_odds / prior.new_fraction),
        log_ratio + prior.score_merges(clusters, queries, others),
    )


def _convert_to_probabilities(log_odds: np.ndarray) -> np.ndarray:
    """Convert the log-odds [E] of clusters to probabilities [E + 1], the last of a new person."""
    return softmax(np.append(log_odds, 0))


def _sum_over_clusters(membership: Membership, weight: np.ndarray) -> np.ndarray:
    """Compute each tracklet's expected `weight` [G] of its cluster. A new cluster has none."""
    padded = np.append(weight, 0)
    return (padded[membership.cluster.clip(max=len(weight))] * membership.probability).sum(1)


def _append_photo(
    tracklets: Tracklets, features: np.ndarray, camera: int, time: float
) -> Tracklets:
    """Append a tracklet of typical quality and without boxes, in a track of its own."""
    photo = Tracklets(
        features=features[None].astype(tracklets.features.dtype),
        camera=np.array([camera]),
        clock=np.array([tracklets.clock.max() + 1]),
        start=np.array([time]),
        end=np.array([time]),
        track=np.array([tracklets.track.max() + 1]),
        name=np.array([-1]),
        quality=np.array([np.median(tracklets.quality)]),
        drift=np.array([np.nan]),
        knots=np.zeros_like(tracklets.knots[:1]),
        concurrent=csr_array((1, 1), dtype=bool),
    )
    return tracklets.concatenate(photo)
