import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.retrieval.topk import find_top_k


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    height=st.integers(0, 5),
    width=st.integers(0, 60) | st.integers(0, 60_000),
    k=st.integers(1, 70),
    levels=st.sampled_from([3, 10**6]),
)
def test_find_top_k_equals_full_sort_with_ties_and_permutations(height, width, k, levels):
    rng = np.random.default_rng(width)
    matrix = rng.integers(levels, size=(height, width)).astype(np.float32)
    rows, columns = rng.permutation(height), rng.permutation(width)
    scores = Scores(rows, columns, lambda r, c: torch.tensor(matrix[rows[r]][:, columns[c]]))
    matches = find_top_k(scores, k)
    assert_array_equal(matches.scores, -np.sort(-matrix)[:, :k])
    assert_array_equal(np.take_along_axis(matrix, matches.indices, 1), matches.scores)
    assert all(len(set(row)) == len(row) for row in matches.indices)
    assert_array_equal(scores.dense(), matrix)
