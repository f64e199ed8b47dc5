"""The base class of all training objectives, and the supervised ones with a linear classifier."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout
from torchreid import losses

from tfusion_plugin.host.config.siamese import SiameseSettings
from tfusion_plugin.host.distributed import gather_batch
from tfusion_plugin.host.inference.precision import FastPath
from tfusion_plugin.losses.gaussian import Gaussian
from tfusion_plugin.losses.siamese import identification_loss, verification_loss
from tfusion_plugin.losses.triplet import TripletLoss
from tfusion_plugin.models.backbone import Backbone

Heads = Tensor | Sequence[Tensor]
"""A network's output: one tensor, or one for each part or branch."""
SMOOTHING = 0.1
"""The label smoothing of torchreid's cross-entropy, which can only be switched on or off."""


class Term(NamedTuple):
    """One logged scalar of an objective. The loss is the weighted sum of all terms.

    Attributes:
        value: A scalar tensor, which is logged unweighted.
        weight: Its factor in the loss. A metric such as accuracy has weight 0.
    """

    value: Tensor
    weight: float = 1.0


class Objective(nn.Module):
    """A network and its losses as one module. Subclass it and implement `terms`.

    The engine replicates, optimizes and saves the objective, including the losses' parameters.

    Args:
        network: The network to train. `DataParallel` and `torch.compile` wrappers are removed.

    Attributes:
        trains_for: The `loss` whose outputs `terms` receives, such as "triplet" for logits and
            features. If empty, the network returns the outputs that it was built for.

    Raises:
        InputError: If the network lacks the head that `trains_for` requires.

    Examples:
        >>> import torch
        >>> class CrossEntropy(Objective):
        ...     def terms(self, outputs, people):
        ...         return {"loss": Term(cross_entropy(outputs, people))}
        >>> terms = CrossEntropy(nn.Identity()).terms(torch.zeros(1, 2), torch.tensor([0]))
        >>> round(terms["loss"].value.item(), 3)
        0.693
    """

    trains_for = ""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = Backbone.from_network(network).network
        with self._select_outputs():
            pass  # raises if the network lacks the required head

    def forward(self, images: Tensor, people: Tensor, fast: FastPath) -> dict[str, Term]:
        """Run the network on this process's images, and compute the terms of the whole batch.

        Args:
            images: Normalized images, shape [B, C, H, W].
            people: Identity labels, shape [B].
            fast: The device, dtype and memory format.

        Returns:
            The result of `terms`.
        """
        with fast.autocast(), self._select_outputs():
            outputs = self.network(fast.move_to_device(images))
        return self.terms(
            _gather_outputs(outputs), gather_batch(people.to(fast.device, non_blocking=True))
        )

    @contextmanager
    def _select_outputs(self) -> Iterator[None]:
        """Apply `trains_for` temporarily, because the network may later go to another engine."""
        original_loss = vars(self.network).get("loss", "softmax")
        if self.trains_for:
            Backbone.from_network(self.network).set_training_loss(self.trains_for)
        try:
            yield
        finally:
            if self.trains_for:
                vars(self.network)["loss"] = original_loss

    def begin(self, epoch: int) -> None:
        """Prepare for an epoch. The default does nothing.

        Args:
            epoch: The epoch that starts, counted from 0.
        """

    def terms(self, outputs: Any, people: Tensor) -> dict[str, Term]:
        """Compute the loss terms of a batch.

        Args:
            outputs: The network's outputs in float32, gathered from all processes.
            people: Identity labels, shape [B].

        Returns:
            Each term under the name with which it is logged.
        """
        raise NotImplementedError


class Softmax(Objective):
    """Cross-entropy over the training identities, averaged over the network's heads."""

    def __init__(self, network: nn.Module, smoothing: float) -> None:
        super().__init__(network)
        self.smoothing = smoothing

    def terms(self, outputs: Heads, people: Tensor) -> dict[str, Term]:
        """Compute the cross-entropy and the accuracy of the logits."""
        loss = _compute_identity_loss(outputs, people, self.smoothing)
        return {"loss": Term(loss), "acc": compute_accuracy(outputs, people)}


class Triplet(Objective):
    """The batch-hard triplet loss times `weight_t`, plus cross-entropy times `weight_x`."""

    def __init__(
        self, network: nn.Module, smoothing: float, margin: float, weight_t: float, weight_x: float
    ) -> None:
        super().__init__(network)
        self.triplet = TripletLoss(margin)
        self.smoothing, self.weight_t, self.weight_x = smoothing, weight_t, weight_x

    def terms(self, outputs: tuple[Heads, Heads], people: Tensor) -> dict[str, Term]:
        """Compute the terms whose weight is not 0, from logits and features."""
        logits, features = outputs
        terms = {}
        if self.weight_t:
            terms["loss_t"] = Term(
                _average_over_heads(self.triplet, features, people), self.weight_t
            )
        if self.weight_x:
            terms["loss_x"] = Term(
                _compute_identity_loss(logits, people, self.smoothing), self.weight_x
            )
            terms["acc"] = compute_accuracy(logits, people)
        return terms


class Siamese(Softmax):
    """TFusion's Eq. 16: verification plus identification, on a batch of adjacent pairs."""

    trains_for = "siamese"

    def __init__(
        self, network: nn.Module, smoothing: float, settings: SiameseSettings | None = None
    ) -> None:
        super().__init__(network, smoothing)
        self.settings, self.is_softmax_epoch = settings or SiameseSettings(), False

    def begin(self, epoch: int) -> None:
        """Switch from identification alone to both losses after `settings.softmax_epochs`."""
        self.is_softmax_epoch = epoch < self.settings.softmax_epochs

    def terms(self, outputs: Heads, people: Tensor) -> dict[str, Term]:
        """Compute both losses and the accuracy, from logits and features."""
        logits, features = outputs
        settings = self.settings
        if probability := settings.softmax_dropout if self.is_softmax_epoch else settings.dropout:
            logits = self.network.classifier(dropout(features, probability, self.training))
        same_logits = self.network.verifier(features[0::2], features[1::2], probability)
        # Eq. 15 sums over a pair, so half of it is the mean cross-entropy per image.
        weight_v, weight_id = (0.0, 0.5) if self.is_softmax_epoch else (1.0, settings.weight_id)
        return {
            "loss_v": Term(verification_loss(same_logits, people), weight_v),
            "loss_id": Term(identification_loss(logits, people, self.smoothing), weight_id),
            "acc": compute_accuracy(logits, people),
        }


def _gather_outputs(outputs: Any) -> Any:
    """Convert nested `outputs` to float32, and concatenate them over all processes."""
    if isinstance(outputs, Tensor):
        return gather_batch(outputs.float())
    parts = [_gather_outputs(output) for output in outputs]
    return type(outputs)(*parts) if isinstance(outputs, Gaussian) else parts


def _average_over_heads(
    loss: Callable[[Tensor, Tensor], Tensor], outputs: Heads, people: Tensor
) -> Tensor:
    return losses.DeepSupervision(loss, _list_heads(outputs), people)


def _list_heads(outputs: Heads) -> Sequence[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else outputs


def _compute_identity_loss(logits: Heads, people: Tensor, smoothing: float) -> Tensor:
    # Equal to torchreid's CrossEntropyLoss, which builds its targets on the CPU at every step.
    return _average_over_heads(
        lambda x, y: cross_entropy(x, y, label_smoothing=smoothing), logits, people
    )


def compute_accuracy(logits: Heads, people: Tensor) -> Term:
    """Compute the first head's top-1 accuracy in percent, as a term of weight 0."""
    return Term(100 * (_list_heads(logits)[0].argmax(1) == people).float().mean(), weight=0.0)
