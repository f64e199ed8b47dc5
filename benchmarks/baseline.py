"""The average-linkage baseline for linking, and its comparison with `identify`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist, squareform

from tfusion_plugin import Sightings, identify
from tfusion_plugin.arrays import find_overlaps, l2_normalize, sum_by_group
from tfusion_plugin.labels import encode_clocks

MIN_COSINE = 0.65
FORBIDDEN_DISTANCE = 1e9
"""One such pair lifts the mean distance of two clusters above any threshold."""


def link_by_average_linkage(sightings: Sightings) -> np.ndarray:
    """Cluster the tracks' mean features, never merging two that share a frame of one camera."""
    clock, timestamp = encode_clocks(sightings)[1], sightings.get_timestamps()
    keys = np.column_stack([clock, sightings.track])
    _, first_row, track = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    if len(first_row) == 1:
        return track
    start, end = np.full((2, len(first_row)), np.nan)
    # A video's rows are sampled frames, and each stands for the frames of its trajectory.
    extent = np.zeros((len(track), 1))
    if sightings.trajectory is not None:
        extent = sightings.trajectory[:, :, 0]
    np.fmin.at(start, track, timestamp + extent[:, 0])
    np.fmax.at(end, track, timestamp + extent[:, -1])
    first, second = find_overlaps(clock[first_row], start, end)
    distance = squareform(pdist(sum_by_group(l2_normalize(sightings.features), track), "cosine"))
    distance[first, second] = distance[second, first] = FORBIDDEN_DISTANCE
    tree = linkage(squareform(distance), "average")
    return fcluster(tree, 1 - MIN_COSINE, "distance")[track] - 1


def compare_with_baseline(
    sightings: Sightings, compute_idf1: Callable[[np.ndarray], float]
) -> Iterator[dict[str, object]]:
    """Yield a table row for `identify` and one for the baseline.

    Args:
        sightings: N rows with `time` and `track`. Neither method gets their `person`.
        compute_idf1: Scores the identities [N].
    """
    sightings, start = replace(sightings, person=None), time.perf_counter()
    identities = identify(sightings)
    middle = time.perf_counter()
    baseline = link_by_average_linkage(sightings)
    for method, identity, count_range, seconds in (
        ("identify", identities.identity, identities.count_range, middle - start),
        ("baseline", baseline, "", time.perf_counter() - middle),
    ):
        yield {
            "method": method,
            "IDF1": round(compute_idf1(identity), 3),
            "count": len(np.unique(identity[identity >= 0])),
            "count_range": count_range,
            "seconds": round(seconds, 1),
        }
