"""The training objectives of a `sigma_<backbone>` network."""

import torch
from torch import Tensor, nn

from tfusion_plugin.errors import InputError
from tfusion_plugin.host.objectives.supervised import Objective, Term, compute_accuracy
from tfusion_plugin.losses.distnet import DistNetLoss
from tfusion_plugin.losses.distribution import DistributionLoss
from tfusion_plugin.losses.gaussian import Gaussian
from tfusion_plugin.losses.soft_labels import soft_labels
from tfusion_plugin.losses.triplet import TripletLoss
from tfusion_plugin.models.posterior import ClassPriors
from tfusion_plugin.models.sigma import GaussianNetwork


class Distribution(Objective):
    """Σ-net's Eq. 7 or the GM loss, with soft labels in the last epochs."""

    trains_for = "distribution"
    network: GaussianNetwork
    soft_labels_from: Tensor
    """The priors' means and variances when soft labels began, shape [2, K, D]. Zero before."""

    def __init__(
        self,
        network: nn.Module,
        loss: DistributionLoss | None = None,
        weight_t: float = 0.0,
        margin: float = 0.3,
        soft_labels_after: int = 0,
        temperature: float = 0.0,
    ) -> None:
        super().__init__(network)
        self.loss = loss or DistributionLoss()
        self.triplet, self.weight_t = TripletLoss(margin), weight_t
        self.soft_after, self.temperature = soft_labels_after, temperature
        self.register_buffer("soft_labels_from", torch.zeros(2, *self.priors.mean.shape))

    @property
    def priors(self) -> Gaussian:
        """The classifier's Gaussians, shape [K, D]."""
        if not isinstance(self.network.classifier, ClassPriors):
            raise InputError("This loss needs priors. Build the model with sigma.priors True.")
        return self.network.classifier.gaussians()

    @torch.no_grad()
    def begin(self, epoch: int) -> None:
        """From `soft_labels_after` epochs on, use soft labels from the priors of that epoch."""
        if 0 < self.soft_after <= epoch:
            if not self.soft_labels_from.any():
                self.soft_labels_from.copy_(torch.stack(self.priors))
            self.loss.soft_labels = soft_labels(Gaussian(*self.soft_labels_from), self.temperature)

    def terms(self, outputs: Gaussian, people: Tensor) -> dict[str, Term]:
        """Compute the distribution loss's parts, any triplet loss, and the accuracy."""
        priors = self.priors
        parts = self.loss.compute_terms(outputs, priors, people)
        terms = {
            "loss_cls": Term(parts.classification),
            "loss_kl": Term(parts.fit, self.loss.resolve_weight(priors)),
        }
        if parts.residual is not None:
            terms["loss_var"] = Term(parts.residual)
        if self.weight_t:
            features = self.network.posterior.compute_features(outputs)
            terms["loss_t"] = Term(self.triplet(features, people), self.weight_t)
        return terms | {"acc": compute_accuracy(parts.logits, people)}


class DistNet(Objective):
    """DistributionNet's loss on a Gaussian network with a linear classifier."""

    trains_for = "distnet"

    def __init__(self, network: nn.Module, smoothing: float) -> None:
        super().__init__(network)
        self.loss = DistNetLoss(smoothing)

    def terms(self, outputs: Gaussian, people: Tensor) -> dict[str, Term]:
        """Compute the loss, and the accuracy of the mean."""
        classifier = self.network.get_submodule("classifier")
        loss = self.loss(outputs, classifier, people)
        return {"loss": Term(loss), "acc": compute_accuracy(classifier(outputs.mean), people)}
