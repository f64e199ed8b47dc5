"""TFusion's visual classifier (sections 4.2 and 7.1): a backbone with a verification head."""

from typing import Any

from torch import Tensor, nn

from tfusion_plugin.errors import InputError
from tfusion_plugin.models.backbone import Backbone


class Verifier(nn.Module):
    """TFusion's verification head (Eq. 12): a linear layer on squared feature differences."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.score = nn.Linear(dimension, 1)
        # Under the default initialization, thousands of squares would saturate the sigmoid.
        nn.init.zeros_(self.score.weight)
        nn.init.zeros_(self.score.bias)

    def forward(self, first: Tensor, second: Tensor, dropout: float = 0.0) -> Tensor:
        """Compute the logits [...] of "same identity" for two sets of features [..., D]."""
        squares = nn.functional.dropout((first - second).square(), dropout, self.training)
        return self.score(squares).squeeze(-1)


def add_verifier(network: Any) -> nn.Module:
    """Add the submodule `verifier` to `network`, beside its `classifier`.

    Both branches of a siamese network share one backbone, so no wrapper is needed. Every tensor
    keeps its name, and weights load in both the siamese and the plain network.
    """
    if not (backbone := Backbone(network)).has_one_embedding:
        raise InputError(
            f"{backbone.name} has several embeddings, and the siamese head needs one. "
            "Choose another backbone, such as siamese_resnet50."
        )
    network.verifier = Verifier(network.classifier.in_features)
    return network
