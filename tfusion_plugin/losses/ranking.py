"""The learning-to-rank loss of TFusion's section 4.6."""

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits


class RankingLoss(nn.Module):
    """TFusion's LOSS_r: the cross-entropy between two sigmoids of score differences.

    The paper's formula swaps the target P and the prediction P̂. This class uses the standard
    order, under which the loss is minimal where the two agree.

    Examples:
        >>> import torch
        >>> round(RankingLoss()(torch.zeros(1, 2), torch.tensor([[0.9, 0.1]])).item(), 3)
        0.693
    """

    def forward(self, predicted: Tensor, taught: Tensor) -> Tensor:
        """Compute the loss of T triplets, each an anchor and two other images j and k.

        Args:
            predicted: The network's scores of the anchor with j and with k, shape [T, 2].
            taught: The teacher's scores of the same pairs, shape [T, 2]. They must have the range
                of `predicted`, or the network cannot reach them.

        Returns:
            The mean loss, a scalar.
        """
        target = (taught[:, 0] - taught[:, 1]).sigmoid()
        return binary_cross_entropy_with_logits(predicted[:, 0] - predicted[:, 1], target)
