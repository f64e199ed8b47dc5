from itertools import pairwise

import numpy as np

from tfusion_plugin.arrays import l2_normalize
from tfusion_plugin.linking.candidates import find_nearest_neighbours, find_successor_candidates
from tfusion_plugin.linking.settings import CandidateSettings


def test_successor_candidates_are_the_best_of_each_window():
    vectors = np.random.default_rng(0).normal(size=(700, 4)).astype(np.float32)
    source, target = find_successor_candidates(vectors, (5, 40, 500), 3, "cpu")
    expected = []
    for row, scores in enumerate(vectors @ vectors.T):
        for near, far in pairwise(row + 1 + np.array([0, 5, 40, 500])):
            expected += [(row, near + column) for column in np.argsort(-scores[near:far])[:3]]
    assert sorted(zip(source, target, strict=True)) == sorted(expected)


def make_noisy_pairs():
    """Make 2,000 vectors, of which i and i + 1,000 are each other's nearest neighbours."""
    rng = np.random.default_rng(0)
    vectors = np.tile(rng.normal(size=(1000, 64)), (2, 1)) + 0.3 * rng.normal(size=(2000, 64))
    return l2_normalize(vectors).astype(np.float32)


def test_exact_search_finds_the_nearest_neighbour_of_each_query():
    queries = np.arange(0, 1000, 7)
    pairs = find_nearest_neighbours(
        make_noisy_pairs(), queries, "cpu", CandidateSettings(neighbour_count=1)
    )
    assert pairs.tolist() == [queries.tolist(), (queries + 1000).tolist()]


def test_approximate_search_finds_nearly_all_nearest_neighbours():
    settings = CandidateSettings(neighbour_count=1, max_exact_pair_count=0, cell_size=20)
    query, neighbour = find_nearest_neighbours(make_noisy_pairs(), np.arange(1000), "cpu", settings)
    assert query.max() < 1000
    assert len({*query[neighbour == query + 1000]}) > 970
