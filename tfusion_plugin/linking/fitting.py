"""Learn a site's parameters and its people together, without labels, by stochastic EM."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfusion_plugin.appearance.calibration import Calibration
from tfusion_plugin.appearance.hubness import DEFAULT_HUBNESS, EMPTY_COHORT, Cohort, HubnessSettings
from tfusion_plugin.appearance.whitening import Whitening
from tfusion_plugin.arrays import l2_normalize, sum_by_group
from tfusion_plugin.device import Device, limit_blas_threads
from tfusion_plugin.geometry.motion import find_continuations
from tfusion_plugin.geometry.overlap import Overlaps
from tfusion_plugin.linking.candidates import find_successor_candidates
from tfusion_plugin.linking.consensus import find_consensus
from tfusion_plugin.linking.estimation import Observations, fit_simultaneity, run_em
from tfusion_plugin.linking.free_labels import estimate_separation, find_distant_parts
from tfusion_plugin.linking.graph import Graph, find_links, find_reliable_runs
from tfusion_plugin.linking.lengths import UNIFORM_RATES, estimate_continuation_rates
from tfusion_plugin.linking.linker import Linker
from tfusion_plugin.linking.moves import assemble_people, cut_randomly, refine_people
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.linking.settings import DEFAULT_SETTINGS, LinkerSettings
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.tracklets import Tracklets
from tfusion_plugin.transit.axis import estimate_scale
from tfusion_plugin.transit.model import TransitModel
from tfusion_plugin.transit.traffic import Traffic

PRIOR_SAMPLE_SIZE = 300


class Fit(NamedTuple):
    """A site's parameters, their evidence on the fitted tracklets, and the people among those."""

    linker: Linker
    posterior: Posterior
    people: Partition


@limit_blas_threads()
def fit_linker(
    tracklets: Tracklets,
    camera_count: int,
    overlaps: Overlaps,
    device: Device,
    seed: int,
    settings: LinkerSettings = DEFAULT_SETTINGS,
) -> Fit:
    """Fit the linker, and cluster the tracklets.

    The first pass compares centred features. The second starts again from the same runs, with
    features that are whitened by the first's clusters. Every later pass cuts the people into
    subclusters and assembles them again. The result is the consensus of the later passes.

    Args:
        tracklets: At least one, sorted by start.
        camera_count: The number of cameras, which may include some without tracklets.
        overlaps: The cameras' geometry.
        device: Where nearest neighbours are sought.
        seed: Of all random draws.
        settings: The hyperparameters.
    """
    return Fitter(tracklets, camera_count, overlaps, device, seed, settings).run_passes()


def fit_cohort(
    tracklets: Tracklets,
    vectors: np.ndarray,
    people: Partition,
    rng: np.random.Generator,
    settings: HubnessSettings = DEFAULT_HUBNESS,
) -> Cohort:
    """Draw a cohort from the `people`, whose tracklets have these whitened `vectors`."""
    means = l2_normalize(sum_by_group(vectors, people.label, weight=tracklets.weight))
    return Cohort.fit(means, vectors, rng, settings)


class Fitter:
    """The state of stochastic EM. Each pass updates `linker`, `posterior` and `people`."""

    def __init__(
        self,
        tracklets: Tracklets,
        camera_count: int,
        overlaps: Overlaps,
        device: Device,
        seed: int,
        settings: LinkerSettings,
    ) -> None:
        self.tracklets, self.device, self.settings = tracklets, device, settings
        self.rng = np.random.default_rng(seed)
        continuations = find_continuations(tracklets, settings.motion)
        self.runs = find_reliable_runs(tracklets, continuations, settings)
        self.distant_parts = find_distant_parts(tracklets, self.runs, settings.labels)
        self.separation = estimate_separation(
            tracklets, self.runs, self.distant_parts, self.rng, settings
        )
        self.linker, vectors = self._initialize_linker(camera_count, overlaps)
        links = find_links(tracklets, vectors, device, settings.candidates)
        self.graph = Graph.from_links(tracklets, continuations, links, self.linker, settings)
        prior = self.graph.build_prior(self.linker)
        self.posterior = Posterior(
            prior, vectors, self.linker.calibration, EMPTY_COHORT, device, settings
        )
        self.people = self.subclusters = tracklets.impose_constraints(self.runs)

    def run_passes(self) -> Fit:
        """Run all passes, and refine the consensus of the later ones."""
        pass_count = self.settings.fit.pass_count
        samples = [self._run_centred_pass(), self._run_whitened_pass()]
        samples += [self._run_resampling_pass() for _ in range(pass_count - 2)]
        consensus = find_consensus(self.tracklets, samples[max(pass_count // 2 - 1, 0) :])
        people = assemble_people(self.posterior, consensus, is_tolerant=True)
        return Fit(self.linker, self.posterior, refine_people(self.posterior, people))

    def learn_answers(self, tracklets: Tracklets, people: Partition) -> Posterior:
        """Fit the parameters again to the `people` and the constraints of the same `tracklets`."""
        self.tracklets, self.people = tracklets, people
        self.graph = replace(self.graph, tracklets=tracklets)
        self._update_posterior()
        self.subclusters = cut_randomly(self.posterior, people, self.rng)
        self._fit_whitening()
        observations = self._collect_observations()
        match_fraction = observations.estimate_match_fraction(people)
        self._estimate_parameters(observations, match_fraction, is_converged=True)
        self._update_posterior()
        return self.posterior

    def _run_centred_pass(self) -> Partition:
        """Cluster the runs by their centred features."""
        observations, match_fraction = self._collect_observations(), self.separation.match_fraction
        self._estimate_parameters(observations, match_fraction, is_converged=False)
        self._update_posterior(min_popularity=match_fraction * self.tracklets.weight.sum())
        self._assemble_people(is_seeding=True)
        return self.people

    def _run_whitened_pass(self) -> Partition:
        """Cluster the runs again, with whitened features and the candidates that those give."""
        self._fit_whitening()
        links = find_links(
            self.tracklets, self.posterior.vectors, self.device, self.settings.candidates
        )
        self.graph = replace(self.graph, links=links)
        observations = self._collect_observations()
        calibration = observations.refit_calibration(
            self.linker.calibration, self.graph, self.people
        )
        self.linker = replace(self.linker, calibration=calibration)
        return self._complete_pass(observations, is_converged=False)

    def _run_resampling_pass(self) -> Partition:
        """Cut the people into random subclusters, and cluster those."""
        self.subclusters = cut_randomly(self.posterior, self.people, self.rng)
        self._fit_whitening()
        return self._complete_pass(self._collect_observations(), is_converged=True)

    def _complete_pass(self, observations: Observations, is_converged: bool) -> Partition:
        match_fraction = observations.estimate_match_fraction(self.people)
        self._estimate_parameters(observations, match_fraction, is_converged)
        self._update_posterior()
        self._assemble_people()
        sizes = self.posterior.prior.compute_sizes(self.people)
        rates = estimate_continuation_rates(sizes, self.settings.prior)
        self.linker = replace(self.linker, continuation_rates=rates)
        return self.people

    def _initialize_linker(
        self, camera_count: int, overlaps: Overlaps
    ) -> tuple[Linker, np.ndarray]:
        """Make the parameters that need no links, and the tracklets' vectors under them."""
        tracklets, separation, settings = self.tracklets, self.separation, self.settings
        tracks, traffic = tracklets.tracks, Traffic.from_tracklets(tracklets)
        whitening = Whitening.fit_centres(
            tracklets,
            tracks,
            separation,
            camera_count,
            separation.match_fraction,
            settings.whitening,
        )
        vectors = whitening.transform(tracklets.features, tracklets.camera)
        sample = vectors[self.rng.permutation(len(vectors))[:PRIOR_SAMPLE_SIZE]]
        cosines = (sample @ sample.T).ravel()
        calibration = Calibration.from_prior(separation.correlation, cosines, settings.calibration)
        means = l2_normalize(sum_by_group(vectors, tracks.label))
        nearest = find_successor_candidates(means, settings.candidates.windows[:1], 1, self.device)
        scale = estimate_scale(traffic.compute_deltas(*nearest)[0], traffic.start)
        transit = TransitModel.from_prior(traffic, camera_count, scale)
        simultaneous_log_odds = np.zeros((camera_count, camera_count))
        linker = Linker(
            whitening, calibration, transit, overlaps, simultaneous_log_odds, UNIFORM_RATES
        )
        return linker, vectors

    def _fit_whitening(self) -> None:
        """Fit the whitening and the cohort to the present people."""
        tracklets, people, graph, settings = self.tracklets, self.people, self.graph, self.settings
        is_match = (graph.links.weight > 0.5) & np.equal(*people.label[graph.link_ends])
        matches = np.hstack([graph.link_ends[:, is_match], self.distant_parts])
        camera_count = len(self.linker.whitening.centres)
        whitening = Whitening.fit_centres(
            tracklets, people, self.separation, camera_count, 0.0, settings.whitening
        )
        whitening = whitening.fit_axes(tracklets, people, matches, settings.whitening)
        vectors = whitening.transform(tracklets.features, tracklets.camera)
        cohort = fit_cohort(tracklets, vectors, people, self.rng, settings.hubness)
        self.linker = replace(self.linker, whitening=whitening)
        self.posterior = replace(self.posterior, vectors=vectors, cohort=cohort)

    def _collect_observations(self) -> Observations:
        colocation = self.graph.colocation
        is_colocated = colocation.log_odds > self.settings.labels.colocated_log_odds
        presumed_pairs = np.hstack([self.distant_parts, np.stack(colocation[:2])[:, is_colocated]])
        return Observations.from_subclusters(
            self.posterior, self.graph, self.subclusters, presumed_pairs, self.rng
        )

    def _estimate_parameters(
        self, observations: Observations, match_fraction: float, is_converged: bool
    ) -> None:
        """Fit the calibration, the transit model and the cameras' simultaneity."""
        schedule = self.settings.fit
        match_fraction = min(max(match_fraction, 1 / len(self.graph.traffic)), 0.99)
        step_count = schedule.later_step_count if is_converged else schedule.first_step_count
        linker, self.graph = run_em(
            self.linker,
            self.graph,
            observations,
            match_fraction,
            self.people,
            step_count,
            is_converged,
        )
        self.linker = fit_simultaneity(linker, self.graph, self.posterior, self.runs)

    def _update_posterior(self, min_popularity: float = 0.0) -> None:
        prior = self.graph.build_prior(self.linker).add_popularity(self.people, min_popularity)
        self.posterior = replace(self.posterior, prior=prior, calibration=self.linker.calibration)

    def _assemble_people(self, is_seeding: bool = False) -> None:
        people = assemble_people(
            self.posterior, self.subclusters, is_tolerant=True, is_seeding=is_seeding
        )
        self.people = refine_people(self.posterior, people)
        new_fraction = self.posterior.prior.estimate_new_fraction(self.people)
        self.linker = replace(self.linker, new_fraction=new_fraction)
