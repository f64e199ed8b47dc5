import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tfusion_plugin.models.global_average import use_channels_last_pooling


@pytest.mark.parametrize("size", [1, (1, 1), (2, 1)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_channels_last_pooling_matches_torch_values_and_gradients(size, layout):
    pool, maps = nn.AdaptiveAvgPool2d(size), torch.randn(3, 4, 6, 5).to(memory_format=layout)

    def compute_gradient():
        pooled = pool(maps.requires_grad_())
        return pooled, *torch.autograd.grad(pooled.square().sum(), maps)

    with use_channels_last_pooling(pool):
        actual = compute_gradient()
    assert_close(actual, expected := compute_gradient())
    if size != (2, 1) and layout == torch.channels_last:
        assert actual[1].is_contiguous(memory_format=layout)
    else:
        assert actual[1].stride() == expected[1].stride()
    assert not pool._forward_hooks
