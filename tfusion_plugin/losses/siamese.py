"""The two losses of TFusion's siamese classifier (section 7.1). Their sum is its Eq. 16.

The images of a pair are adjacent in the batch: rows 0 and 1, rows 2 and 3, and so on.
"""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy


def verification_loss(same_logits: Tensor, people: Tensor) -> Tensor:
    """Compute the binary cross-entropy of P pairs (Eq. 13).

    Args:
        same_logits: Logit of "same identity" for each pair, shape [P].
        people: Identity labels, shape [2P].

    Returns:
        The mean over pairs, a scalar.
    """
    is_positive = people[0::2] == people[1::2]
    return binary_cross_entropy_with_logits(same_logits, is_positive.to(same_logits.dtype))


def identification_loss(logits: Tensor, people: Tensor, smoothing: float = 0.0) -> Tensor:
    """Compute the sum of both images' cross-entropies for P pairs (Eq. 15).

    Args:
        logits: Shape [2P, K].
        people: Identity labels, shape [2P].
        smoothing: Label smoothing.

    Returns:
        The mean over pairs, a scalar.
    """
    return 2 * cross_entropy(logits, people, label_smoothing=smoothing)
