import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tfusion_plugin.models.folding import fold_batch_norms


class ConvNorm(nn.Module):
    def __init__(self, connect):
        super().__init__()
        self.conv, self.norm, self.connect = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), connect
        for tensor in self.norm.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def forward(self, x):
        return self.connect(self.conv, self.norm, x)


@pytest.mark.parametrize(
    ("connect", "is_foldable"),
    [
        (lambda conv, norm, x: norm(conv(x)), True),
        (lambda conv, norm, x: conv(norm(x)), False),
        (lambda conv, norm, x: norm(y := conv(x)) + y, False),
        (lambda conv, norm, x: conv(norm(conv(x))), False),
        (lambda conv, norm, x: norm(norm(conv(x))), False),
        (lambda conv, norm, x: norm(conv(x)) if len(x) > 1 else x, False),
    ],
)
def test_fold_batch_norms_keeps_outputs_and_skips_shared_layers(connect, is_foldable):
    network, images = ConvNorm(connect), torch.randn(2, 3, 4, 4)
    folded = fold_batch_norms(network)
    assert network.training and isinstance(network.norm, nn.BatchNorm2d)
    assert isinstance(folded.norm, nn.Identity) == is_foldable
    assert_close(folded(images), network.eval()(images))
