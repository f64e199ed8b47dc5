"""torchreid's ResNet with a thousandth of ResNet-50's parameters, for tests of the wiring."""

from torchreid import models

from tfusion_plugin.host import registration
from tfusion_plugin.host.patches import MODELS

WIDTH_DIVISOR = 32


class NarrowResNet(models.resnet.ResNet):
    def __init__(self, num_classes, loss="softmax", **options):
        super().__init__(num_classes, loss, models.resnet.Bottleneck, [1, 1, 1, 1])

    def _make_layer(self, block, planes, *args, **kwargs):
        return super()._make_layer(block, planes // WIDTH_DIVISOR, *args, **kwargs)

    def _construct_fc_layer(self, fc_dims, input_dim, dropout_p=None):
        return super()._construct_fc_layer(fc_dims, input_dim // WIDTH_DIVISOR, dropout_p)


def substitute_narrow_resnet(monkeypatch, name="resnet50"):
    """Make the model `name` and its `sigma_` and `siamese_` variants narrow for one test."""
    for prefix in ("", "sigma_", "siamese_"):
        monkeypatch.setitem(MODELS, prefix + name, None)
    registration._register_variants(name, NarrowResNet)
