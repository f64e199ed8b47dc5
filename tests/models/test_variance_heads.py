import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tfusion_plugin.models.posterior import MIN_VARIANCE, Posterior
from tfusion_plugin.models.variance_heads import UncertaintyFusion
from tfusion_plugin.settings import SigmaSettings


def test_uncertainty_fusion_multiplies_local_minima_and_maxima():
    block = UncertaintyFusion(1)
    block.reduce = nn.Identity()
    first, second = torch.tensor([[2.0, 3], [4, 5]]), torch.tensor([[7.0, 11], [8, 9]])
    products = block(first[None, None], second[None, None]).flatten()
    assert products.tolist() == [2 * 7, 2 * 11, 5 * 7, 5 * 11]


def test_temporal_head_returns_mean_and_variance_of_frames():
    posterior = Posterior(4, 1, SigmaSettings(head="temporal")).eval()
    mean, variance = posterior(None, torch.tensor([[[1.0], [5.0]]]))
    assert (mean.item(), variance.item()) == pytest.approx((3, 4 + MIN_VARIANCE), abs=1e-4)


def test_sigma_head_reads_the_temporal_maximum():
    posterior = Posterior(8, 3, SigmaSettings()).eval()
    for parameter in posterior.parameters():
        nn.init.normal_(parameter)
    maps, embeddings = torch.randn(2, 5, 8, 4, 2), torch.randn(2, 5, 3)
    expected = posterior(maps.amax(1, keepdim=True), embeddings.mean(1, keepdim=True))
    assert_close(posterior(maps, embeddings), expected)
