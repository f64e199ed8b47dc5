"""EM for the calibration and the transit model, given subclusters that each show one person."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit, logit

from tfusion_plugin.appearance.calibration import Calibration, Similarities
from tfusion_plugin.arrays import argmax_by_group
from tfusion_plugin.linking.assignment import compute_link_marginals
from tfusion_plugin.linking.graph import Graph
from tfusion_plugin.linking.linker import Linker
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.linking.simultaneity import estimate_simultaneous_log_odds
from tfusion_plugin.partition import Partition
from tfusion_plugin.transit.traffic import Links


@dataclass(frozen=True, eq=False)
class Observations:
    """The similarities that one pass learns from."""

    linked: Similarities
    """Of the subclusters at the ends of each candidate link."""
    is_inner: np.ndarray
    """Whether a link lies within a subcluster, and so is certain."""
    presumed: Similarities
    """Of the pairs that are presumed matches: parts of one run, or boxes at one position."""
    presumed_weight: np.ndarray
    random: Similarities
    """Of the pairs among a random sample of the subclusters."""
    is_concurrent: np.ndarray
    """Whether a random pair has concurrent tracklets."""
    random_pairs: np.ndarray
    """[2, R]: a tracklet of each subcluster of the random pairs."""
    subcluster_count: int
    answered_matches: Similarities
    """Of the pairs of tracklets that the user has answered as one person."""
    answered_negatives: Similarities

    @classmethod
    def from_subclusters(
        cls,
        posterior: Posterior,
        graph: Graph,
        subclusters: Partition,
        presumed_pairs: np.ndarray,
        rng: np.random.Generator,
    ) -> Self:
        """Compare the graph's links, the `presumed_pairs` [2, E] and random subcluster pairs."""
        tracklets, (source, target) = posterior.tracklets, subclusters.label[graph.link_ends]
        singletons, constraints = Partition(np.arange(len(tracklets))), tracklets.constraints
        presumed = posterior.compare_clusters(singletons, *presumed_pairs)
        sample = rng.permutation(len(subclusters))[: graph.settings.fit.sample_size]
        prototypes = posterior.compute_prototypes(subclusters, sample)
        member = subclusters.first_item[sample]
        track = tracklets.track[member]
        first, second = np.nonzero(np.triu(track[:, None] != track))
        cosine = (prototypes.means @ prototypes.means.T)[first, second]
        index = np.full(len(subclusters), len(sample))
        index[sample] = np.arange(len(sample))
        is_concurrent = np.zeros((len(sample) + 1,) * 2, bool)
        concurrent = np.sort(index[subclusters.label[tracklets.concurrent_pairs]], axis=0)
        is_concurrent[tuple(concurrent)] = True
        return cls(
            linked=posterior.compare_clusters(subclusters, source, target),
            is_inner=source == target,
            presumed=presumed,
            presumed_weight=np.sqrt(tracklets.weight[presumed_pairs].prod(0)),
            random=prototypes.compare_pairs(first, second, cosine),
            is_concurrent=is_concurrent[first, second],
            random_pairs=member[[first, second]],
            subcluster_count=len(subclusters),
            answered_matches=posterior.compare_clusters(singletons, *constraints.same),
            answered_negatives=posterior.compare_clusters(singletons, *constraints.different),
        )

    def estimate_match_fraction(self, people: Partition) -> float:
        """Estimate the probability that two random subclusters are one of the `people`."""
        is_match = np.equal(*people.label[self.random_pairs])
        return float((is_match.sum() + 1) / (len(is_match) + 2))

    def refit_calibration(
        self, calibration: Calibration, graph: Graph, people: Partition
    ) -> Calibration:
        """Fit to the earlier pass's `people`, after whitening has changed the cosines' scale."""
        index = np.flatnonzero(np.equal(*people.label[graph.link_ends]) & ~self.is_inner)
        index = index[argmax_by_group(graph.links.source[index], -graph.links.target[index])]
        matches = self.linked.take(index).concatenate(self.presumed)
        is_negative = np.not_equal(*people.label[self.random_pairs]).astype(float)
        weight = np.append(np.ones(len(index)), self.presumed_weight)
        return calibration.fit(
            matches, weight, self.random, is_negative, len(people), graph.settings.calibration
        )


def run_em(
    linker: Linker,
    graph: Graph,
    observations: Observations,
    match_fraction: float,
    people: Partition,
    step_count: int,
    is_converged: bool,
) -> tuple[Linker, Graph]:
    """Alternate between the probabilities of all pairs and the parameters that they imply.

    Args:
        linker: The starting parameters.
        graph: The candidate links.
        observations: The similarities of the links and of other pairs.
        match_fraction: The prior probability that a random pair is one person.
        people: Those of the earlier pass.
        step_count: The steps of EM.
        is_converged: Whether the subclusters come from people, and not from single tracks.

    Returns:
        The new parameters, and the graph with the links' weights in them.
    """
    calibration, transit, settings = linker.calibration, linker.transit, graph.settings
    traffic, active = graph.traffic, np.arange(len(graph.links.source))
    weight, log_return = graph.links.weight, np.log((1 - linker.new_fraction) * match_fraction)
    random_weight = observations.subcluster_count / max(len(observations.is_concurrent), 1)
    is_same_person = np.equal(*people.label[observations.random_pairs])
    exclusion = min(match_fraction / settings.fit.frequent_match_fraction, 1) ** 2
    negative_weight = 1.0 - is_same_person * exclusion
    negative_weight *= min(settings.fit.negatives_per_subcluster * random_weight, 1)
    other_matches = observations.random.concatenate(observations.presumed)
    other_matches = other_matches.concatenate(observations.answered_matches)
    negatives = observations.random.concatenate(observations.answered_negatives)
    for step in range(step_count):
        links = Links(graph.links.source[active], graph.links.target[active], weight)
        linked, is_inner = observations.linked.take(active), observations.is_inner[active]
        # The first step uses uniform odds, so that a pattern can be found at any time delta.
        is_initial = step == 0 and not transit.link_counts.any()
        odds = (
            np.e / len(traffic)
            if is_initial
            else transit.compute_odds(traffic, graph.rate, links, settings.transit)
        )
        # The alternatives to a link are another person, and a return of the same one.
        log_ratio = calibration.compute_log_ratio(linked, settings.calibration)
        log_ratio = np.where(is_inner, np.inf, log_ratio)
        log_odds = np.log(odds) - np.logaddexp(
            np.log1p(-np.exp(log_return)) - log_ratio, log_return
        )
        weight = compute_link_marginals(links.source, links.target, log_odds)
        transit = transit.fit(traffic, graph.rate, links._replace(weight=weight), settings.transit)

        linear = replace(calibration, linear_limit=np.inf)
        random_ratio = linear.compute_log_ratio(observations.random, settings.calibration)
        is_match = expit(logit(match_fraction) + random_ratio)
        is_match *= ~observations.is_concurrent
        presumed_ratio = calibration.compute_log_ratio(observations.presumed, settings.calibration)
        is_true_label = expit(settings.labels.label_log_odds + presumed_ratio)
        weights = (
            weight * ~is_inner,
            is_match * random_weight,
            is_true_label * observations.presumed_weight,
            np.ones(len(observations.answered_matches.cosine)),
        )
        # Only transit times identify dissimilar matches. Without them, a high weight on the
        # negatives of single tracks would leave only near-duplicates as matches.
        person_count = len(people) * (1 if is_converged else transit.timed_fraction**2)
        calibration = calibration.fit(
            linked.concatenate(other_matches),
            np.concatenate(weights),
            negatives,
            np.append(
                (1 - is_match) * negative_weight,
                np.ones(len(observations.answered_negatives.cosine)),
            ),
            person_count,
            settings.calibration,
        )
        if is_converged or step > 1:
            is_viable = log_odds > settings.fit.pruning_log_odds
            active, weight = active[is_viable], weight[is_viable]
    links = graph.links._replace(weight=np.bincount(active, weight, len(graph.links.source)))
    return replace(linker, calibration=calibration, transit=transit), replace(graph, links=links)


def fit_simultaneity(linker: Linker, graph: Graph, posterior: Posterior, runs: Partition) -> Linker:
    """Estimate how often, and in which cameras, one person is seen twice at once."""
    (source, target, weight), settings = graph.links, graph.settings
    limit = -settings.simultaneity.touching_fraction * linker.transit.transits.scale
    overlapping = weight @ (graph.traffic.compute_deltas(source, target)[0] < limit)
    fraction = max(float(overlapping - 1) / (weight.sum() + 1), 0)
    pairs = np.stack(graph.colocation[:2])
    log_ratio = linker.calibration.compute_log_ratio(
        posterior.compare_clusters(runs, *runs.label[pairs]), settings.calibration
    )
    camera_count = len(linker.simultaneous_log_odds)
    log_odds = estimate_simultaneous_log_odds(
        graph.tracklets, pairs, log_ratio, camera_count, fraction, settings.simultaneity
    )
    return replace(linker, simultaneous_log_odds=log_odds, overlap_fraction=fraction)
