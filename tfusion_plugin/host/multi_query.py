"""Multi-query evaluation (Zheng et al., 2015): one pooled query feature per person and camera."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tfusion_plugin.errors import InputError
from tfusion_plugin.host.data.items import Item, get_first_paths
from tfusion_plugin.sightings import Sightings

POOLING_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {"avg": np.mean, "max": np.max}
TARGET_SUFFIX = " (multi-query)"
"""Appended to the target's name in tables and in `results.json`."""
MARKET_PREFIX_LENGTH = len("0001_c1")
"""The start of a Market-1501 file name, which identifies the person and the camera."""


def find_ground_truth_items(target: str, query_items: Sequence[Item]) -> list[Item]:
    """Return the `gt_bbox` images of each Market-1501 query's person and camera, with its labels.

    Other datasets have no such images, and the result is empty.
    """
    if target != "market1501":
        return []
    query_paths = [*map(Path, get_first_paths(query_items))]
    directory = query_paths[0].parent.with_name("gt_bbox")
    paths_by_prefix = defaultdict(list)
    for path in sorted(directory.glob("*.jpg")):
        paths_by_prefix[path.name[:MARKET_PREFIX_LENGTH]].append(str(path))
    items_by_path: dict[str, Item] = {}
    for query_path, item in zip(query_paths, query_items, strict=True):
        prefix = query_path.name[:MARKET_PREFIX_LENGTH]
        if prefix not in paths_by_prefix:
            raise InputError(
                f"test.multi_query pools the images {directory / prefix}*.jpg for the query "
                f"{query_path.name}, but there are none. Extract gt_bbox from Market-1501's "
                "archive, or leave the key out."
            )
        items_by_path |= {path: (path, *item[1:]) for path in paths_by_prefix[prefix]}
    return sorted(items_by_path.values())


def pool_query_features(sightings: Sightings, pool: Sightings, pooling: str) -> Sightings:
    """Replace each query's feature by the pooled features of its person and camera in `pool`.

    Args:
        sightings: The query and gallery splits. Queries keep their own times. A query without a
            person label keeps its feature too.
        pool: At least one sighting of each query's person and camera.
        pooling: `avg` or `max`, taken over the sightings for each feature dimension. A Σ-net's
            variances are always averaged.
    """
    assert sightings.person is not None and pool.person is not None
    features = sightings.features.copy()
    variance = None if sightings.variance is None else sightings.variance.copy()
    indices_by_key = defaultdict(list)
    for index, key in enumerate(zip(pool.person, pool.camera, strict=True)):
        indices_by_key[key].append(index)
    for row in np.flatnonzero((sightings.split == "query") & (sightings.person != -1)):
        indices = indices_by_key[sightings.person[row], sightings.camera[row]]
        features[row] = POOLING_FUNCTIONS[pooling](pool.features[indices], axis=0)
        if variance is not None and pool.variance is not None:
            variance[row] = pool.variance[indices].mean(axis=0)
    return replace(sightings, features=features, variance=variance)
