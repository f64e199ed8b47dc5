"""The batch-hard triplet loss (Hermans et al., 2017)."""

from torch import Tensor, nn


class TripletLoss(nn.Module):
    """torchreid's `TripletLoss`, without its loop over the anchors and its synchronizations.

    Args:
        margin: Distance by which the nearest negative must exceed the farthest positive.
    """

    def __init__(self, margin: float = 0.3) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the mean hinge between each anchor's farthest positive and nearest negative.

        Args:
            features: Embeddings, shape [batch, dimension].
            labels: Identities, shape [batch]. An anchor without a negative adds 0.

        Returns:
            The mean over anchors, a scalar.
        """
        norms = features.square().sum(1, keepdim=True)
        distances = (norms + norms.T).addmm(features, features.T, alpha=-2).clamp(min=1e-12).sqrt()
        is_positive = labels[:, None] == labels
        farthest_positive = distances.masked_fill(~is_positive, 0).amax(1)
        nearest_negative = distances.masked_fill(is_positive, float("inf")).amin(1)
        return (farthest_positive - nearest_negative + self.margin).relu().mean()
