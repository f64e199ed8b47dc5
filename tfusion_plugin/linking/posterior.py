"""All evidence together: the log-odds that two clusters of tracklets are one person."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfusion_plugin.appearance.calibration import Calibration, Similarities
from tfusion_plugin.appearance.hubness import Cohort
from tfusion_plugin.arrays import dot_pairs, dot_rows, sum_by_group
from tfusion_plugin.device import Device
from tfusion_plugin.linking.prior import Prior
from tfusion_plugin.linking.settings import LinkerSettings
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.tracklets import Tracklets


class Prototypes(NamedTuple):
    """The appearance of G clusters."""

    means: np.ndarray
    """[G, D], of at most unit length."""
    size: np.ndarray
    hubness: np.ndarray

    def compare_pairs(
        self, first: np.ndarray, second: np.ndarray, cosine: np.ndarray
    ) -> Similarities:
        """Subtract the mean hubness from the inner products [E] of some pairs of the means."""
        cosine = cosine - (self.hubness[first] + self.hubness[second]) / 2
        return Similarities(cosine, self.size[first], self.size[second])


@dataclass(frozen=True, eq=False)
class Posterior:
    """log-odds(one person) = the appearance's log-likelihood ratio + the prior's log-odds."""

    prior: Prior
    vectors: np.ndarray
    """[T, D]: the whitened features."""
    calibration: Calibration
    cohort: Cohort
    device: Device
    settings: LinkerSettings

    @property
    def tracklets(self) -> Tracklets:
        """The T tracklets that are scored."""
        return self.prior.tracklets

    def compute_means(self, clusters: Partition, selected: np.ndarray) -> np.ndarray:
        """Compute the mean directions [len(selected), D] of some clusters."""
        members, index = clusters.list_members(selected)
        weight, correlation = self.tracklets.weight[members], self.calibration.correlation
        sums, total = sum_by_group(self.vectors, index, members, weight), np.bincount(index, weight)
        expected_norm = total * np.sqrt(correlation + (1 - correlation) / total.clip(1))
        min_norm = self.settings.clustering.min_coherence * expected_norm
        norm = np.maximum(np.sqrt(dot_rows(sums, sums)), min_norm)
        sums /= norm[:, None].astype(np.float32)
        return sums

    def compute_prototypes(self, clusters: Partition, selected: np.ndarray) -> Prototypes:
        """Compute the means, sizes and hubness of the `selected` clusters."""
        means, size = self.compute_means(clusters, selected), self.prior.compute_sizes(clusters)
        return Prototypes(
            means, size[selected], self.cohort.compute_hubness(means, self.settings.hubness)
        )

    def compare_clusters(
        self, clusters: Partition, first: np.ndarray, second: np.ndarray
    ) -> Similarities:
        """Compute the cosines [E] of pairs of clusters, less their mean hubness."""
        selected, index = np.unique(np.stack([first, second]), return_inverse=True)
        prototypes = self.compute_prototypes(clusters, selected)
        return prototypes.compare_pairs(index[0], index[1], dot_pairs(prototypes.means, *index))

    def compute_log_ratio(self, similarities: Similarities) -> np.ndarray:
        """Compute the log-likelihood ratio [E] of appearance, for this site's population."""
        return self.calibration.compute_log_ratio(
            similarities, self.settings.calibration, self.prior.population_size
        )

    def score_merges(
        self, clusters: Partition, first: np.ndarray, second: np.ndarray
    ) -> np.ndarray:
        """Compute the log-odds [E] that each of some distinct pairs of clusters is one person."""
        appearance = self.compute_log_ratio(self.compare_clusters(clusters, first, second))
        return appearance + self.prior.score_merges(clusters, first, second)
