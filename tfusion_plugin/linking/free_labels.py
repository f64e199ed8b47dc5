"""Self-supervised labels for pairs of tracklets, and the separation of features that they show."""

import numpy as np

from tfusion_plugin.appearance.separation import DistanceSample, Separation
from tfusion_plugin.arrays import dot_pairs
from tfusion_plugin.geometry.trajectories import get_centres, get_sizes
from tfusion_plugin.linking.settings import LabelSettings, LinkerSettings
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.tracklets import Tracklets
from tfusion_plugin.transit.traffic import Traffic


def find_distant_parts(
    tracklets: Tracklets, runs: Partition, settings: LabelSettings
) -> np.ndarray:
    """Pair the tracklets [2, E] that are `track_lag` apart in a run, or are a short run's ends.

    Pairs with less than `min_displacement` are near-duplicates, and are left out.
    """
    order, label, lag = runs.order, runs.label[runs.order], settings.track_lag
    position = np.flatnonzero(label[:-lag] == label[lag:])
    is_short = (runs.size > 1) & (runs.size <= lag)
    ends = np.stack([runs.first_item, runs.last_item])[:, is_short]
    pairs = np.hstack([order[[position, position + lag]], ends])
    first, last = tracklets.knots[pairs[0], 0, 1:], tracklets.knots[pairs[1], -1, 1:]
    distance = np.linalg.norm(get_centres(last) - get_centres(first), axis=1)
    return pairs[:, distance >= settings.min_displacement * get_sizes(first)]


def estimate_separation(
    tracklets: Tracklets,
    runs: Partition,
    distant_parts: np.ndarray,
    rng: np.random.Generator,
    settings: LinkerSettings,
) -> Separation:
    """Fit the mixture of distances. `distant_parts` [2, E] are pairs within the `runs`."""
    features, tracks = tracklets.features.astype(np.float32), tracklets.tracks
    pair_count = settings.labels.pair_count

    def measure_pairs(pairs: np.ndarray) -> DistanceSample:
        pairs = pairs[:, rng.permutation(pairs.shape[1])[:pair_count]]
        size = len(np.unique(tracks.label[pairs])) / 2
        return DistanceSample(1 - dot_pairs(features, *pairs), size)

    random = rng.choice(
        len(tracklets), (2, pair_count), p=tracklets.weight / tracklets.weight.sum()
    )
    random = random[:, tracks.label[random[0]] != tracks.label[random[1]]]
    parts = measure_pairs(distant_parts).distance
    drift = np.append(parts, tracklets.drift[runs.size[runs.label] == 1])
    adjacent, match_fraction = _find_adjacent_tracks(
        Traffic.from_tracklets(tracklets), settings.labels
    )
    adjacent = np.stack([tracks.last_item[adjacent[0]], tracks.first_item[adjacent[1]]])
    return Separation.fit(
        features[:: len(features) // pair_count + 1],
        drift,
        measure_pairs(random),
        measure_pairs(tracklets.concurrent_pairs),
        measure_pairs(adjacent),
        match_fraction,
        settings.separation,
    )


def _find_adjacent_tracks(traffic: Traffic, settings: LabelSettings) -> tuple[np.ndarray, float]:
    """Pair the tracks [2, E] with an unusually short delta, and estimate their match fraction."""
    source = np.arange(len(traffic) - 1)
    delta = traffic.compute_deltas(source, source + 1)[0]
    rate = traffic.estimate_arrival_rates(1e-9)[1:]
    source = source[(delta > 0) & (delta.clip(1e-30) * rate < settings.adjacent_wait)]
    camera_count = len(np.unique(traffic.camera))
    expected_count = len(traffic) * (1 - np.exp(-settings.adjacent_wait * camera_count))
    excess = 1 - (expected_count + 1) / (len(source) + 1)
    return np.stack([source, source + 1]), max(excess, 0) * (1 - settings.companion_fraction)
