import numpy as np
import pytest
import torch

from tfusion_plugin.retrieval import approximate
from tfusion_plugin.retrieval.approximate import find_approximate_neighbours


@pytest.mark.parametrize(
    ("dimension", "use_inner_product"), [(15, False), (15, True), (131, True), (514, False)]
)
def test_approximate_neighbours_match_exact_search(dimension, use_inner_product, monkeypatch):
    monkeypatch.setattr(approximate, "QUERY_BATCH_SIZE", 300)
    generator = torch.manual_seed(0)
    # Enough rows that the default searches only some of the cells.
    people = torch.randn(250, 1, dimension, generator=generator)
    vectors = (people + 0.3 * torch.randn(250, 8, dimension, generator=generator)).flatten(0, 1)
    vectors *= 0.7 + 0.6 * torch.rand(2000, 1, generator=generator)  # so that the metrics disagree
    scores = vectors @ vectors.T if use_inner_product else -torch.cdist(vectors, vectors)
    exact = scores.fill_diagonal_(torch.inf).topk(5).indices.numpy()
    neighbours = find_approximate_neighbours(vectors, 5, use_inner_product)
    assert (neighbours[:, 0] == np.arange(2000)).all()
    assert (neighbours == exact).mean() > 0.95
