"""Networks that train in milliseconds, importable by the tests and by their child processes."""

from torch import nn

from tfusion_plugin.models.siamese import add_verifier
from tfusion_plugin.models.sigma import make_gaussian
from tfusion_plugin.settings import SigmaSettings


class Tiny(nn.Module):
    """One convolution with batch norm, which separates the simulated people by colour."""

    def __init__(self, num_classes, **options):
        super().__init__()
        stem = nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d((8, 1))
        self.body = nn.Sequential(*stem, nn.Flatten(), nn.Linear(128, 64))
        self.classifier = nn.Linear(64, num_classes)

    def forward(self, images):
        features = self.body(images)
        return (self.classifier(features), features) if self.training else features


class StripeBackbone(nn.Module):
    """A backbone for Σ-net. Each channel of its feature map covers one horizontal stripe."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU())

    def featuremaps(self, images):
        stripes = nn.functional.adaptive_avg_pool2d(self.stem(images), (8, 2))
        return stripes.flatten(1, 2)[:, :, None]


def build_sigma_tiny(num_classes, loss, settings=None, **options):
    return make_gaussian(StripeBackbone(), num_classes, loss, settings or SigmaSettings())


def build_siamese_tiny(**options):
    return add_verifier(Tiny(**options))


BUILDERS = {"tiny": Tiny, "sigma_tiny": build_sigma_tiny, "siamese_tiny": build_siamese_tiny}
