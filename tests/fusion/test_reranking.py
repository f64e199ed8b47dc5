from dataclasses import replace

import pytest
import torch
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from tfusion_plugin import FusionModel, evaluate
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.retrieval.diffusion import compute_diffusion_vectors


def compute_map_gain(model, query, gallery):
    index = model.index(gallery)
    fused, reranked = (
        evaluate(f(query), query, gallery).mAP for f in (index.scores, index.reranked)
    )
    return reranked - fused


def test_reranking_gains_with_several_images_per_person(model, query, gallery):
    assert compute_map_gain(model, query, gallery) > 4


@pytest.mark.parametrize("reverse_times", [False, True])
def test_reranking_keeps_accuracy_with_one_image_per_camera(reverse_times):
    site = simulate(Site(people=400, visits=2, images=1, noise=1.3))
    site = replace(site, time=site.time[::-1]) if reverse_times else site
    assert compute_map_gain(FusionModel.fit(site), site.part("query"), site.part("gallery")) > -0.5


def test_diffusion_vectors_join_clique_and_ignore_isolated_pair():
    graph = torch.block_diag(torch.ones(4, 4), torch.ones(2, 2)).numpy()
    diffused = compute_diffusion_vectors(csr_array(graph)).toarray()
    expected = torch.block_diag(torch.full((4, 4), (1 - 2 / 4) ** 2), torch.zeros(2, 2))
    assert_allclose(diffused @ diffused.T, expected, atol=1e-6)
