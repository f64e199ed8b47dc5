"""The objectives of adaptation. A batch's labels are row indices into the pseudo-labels."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from tfusion_plugin.adaptation.pseudo_labels import PseudoLabels
from tfusion_plugin.data.spatiotemporal import Groups, IdentityGroups, RankTriplets, Shuffled
from tfusion_plugin.host.objectives.supervised import Heads, Objective, Term
from tfusion_plugin.losses.contrast import CameraContrast, ClusterContrast
from tfusion_plugin.losses.gaussian import PredictiveGaussian
from tfusion_plugin.losses.ranking import RankingLoss
from tfusion_plugin.losses.residual import residual_loss
from tfusion_plugin.models.backbone import Backbone


class AdaptationObjective(Objective):
    """An objective whose targets are replaced by new pseudo-labels before each round."""

    trains_for = "features"

    def set_pseudo_labels(self, labels: PseudoLabels, device: torch.device) -> Groups:
        """Store `labels` on `device`, and return the groups of rows that a batch is drawn from."""
        raise NotImplementedError

    def compute_features(self, outputs: Heads) -> Tensor:
        """Extract the matching features [B, D] from the network's training `outputs`."""
        return Backbone.from_network(self.network).compute_features(outputs)


class Contrast(AdaptationObjective):
    """Contrast against cluster centroids and camera proxies, with `instances` images a group."""

    def __init__(
        self,
        network: nn.Module,
        instances: int,
        smoothing: float = 0.0,
        momentum: float = 0.5,
        hard_update: bool = False,
    ) -> None:
        super().__init__(network)
        self.contrast = ClusterContrast(
            momentum=momentum, smoothing=smoothing, hard_update=hard_update
        )
        self.by_camera = CameraContrast()
        self.group_size = instances

    def set_pseudo_labels(self, labels: PseudoLabels, device: torch.device) -> Groups:
        """Reset both memories from `labels`, and return the groups of clustered rows."""
        sightings, clustered = labels.sightings, np.flatnonzero(labels.cluster >= 0)
        camera = np.unique(sightings.camera, return_inverse=True)[1]
        features, self.cluster, self.camera, self.weight = (
            torch.as_tensor(column, device=device)
            for column in (sightings.features, labels.cluster, camera, labels.weight)
        )
        rows = torch.from_numpy(clustered)
        features, cluster = features[rows], self.cluster[rows]
        self.contrast.reset(features, cluster, self.weight[rows])
        self.by_camera.reset(features, cluster, self.camera[rows])
        if self.group_size == 1:
            return Shuffled(clustered)
        return IdentityGroups(
            labels.cluster,
            sightings.camera,
            sightings.get_timestamps(),
            sightings.recording,
            self.group_size,
        )

    def terms(self, outputs: Heads, rows: Tensor) -> dict[str, Term]:
        """Compute the cluster loss, the proxy loss and, for a Σ-net, the residual loss."""
        features, cluster, weight = (
            self.compute_features(outputs),
            self.cluster[rows],
            self.weight[rows],
        )
        terms = {
            "loss_c": Term(self.contrast(features, cluster, weight)),
            "loss_p": Term(self.by_camera(features, cluster, self.camera[rows], weight)),
        }
        if isinstance(outputs, PredictiveGaussian):
            # Without this term, the variance would keep describing the initial network's errors.
            terms["loss_var"] = Term(residual_loss(outputs, self.contrast.centres[cluster]))
        return terms


class Ranking(AdaptationObjective):
    """TFusion's triplet network. Its scores are the siamese head's, or else cosines.

    Args:
        network: The network to adapt.
        n: A triplet has one of an anchor's `n` best matches and one of the next `n`.
        frozen_fraction: Fraction of the backbone's layers, counted from the input, whose parameters
            and batch-norm statistics are frozen.
    """

    def __init__(self, network: nn.Module, n: int, frozen_fraction: float = 0.0) -> None:
        super().__init__(network)
        self.ranking, self.n = RankingLoss(), n
        layers = _list_backbone_layers(self.network)
        self._frozen_layers = layers[: int(frozen_fraction * len(layers))]
        for layer in self._frozen_layers:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of all layers except the frozen ones."""
        super().train(mode)
        for layer in self._frozen_layers:
            layer.training = False
        return self

    def set_pseudo_labels(self, labels: PseudoLabels, device: torch.device) -> RankTriplets:
        """Store each row's 2n best matches with their fused scores, and return the triplets."""
        matches = labels.rank_neighbours(self.n)
        self.scores, self.ranked = (torch.as_tensor(table, device=device) for table in matches)
        # Eq. 11's values are unbounded, but the predicted scores are at most 1.
        if labels.model.method == "paper" and (largest := self.scores.max()) > 0:
            self.scores = self.scores / largest
        return RankTriplets(matches.indices)

    def terms(self, outputs: Heads, rows: Tensor) -> dict[str, Term]:
        """Compute the ranking loss of a batch of consecutive (anchor, j, k) triplets."""
        features, rows = self.compute_features(outputs).unflatten(0, (-1, 3)), rows.view(-1, 3)
        anchor, others = features[:, :1], features[:, 1:]
        if verifier := getattr(self.network, "verifier", None):
            predicted = verifier(anchor, others).sigmoid()
        else:
            predicted = cosine_similarity(anchor, others, dim=2)
        rank = (self.ranked[rows[:, :1]] == rows[:, 1:, None]).byte().argmax(2)
        return {"loss_r": Term(self.ranking(predicted, self.scores[rows[:, :1], rank]))}


def _list_backbone_layers(network: nn.Module) -> list[nn.Module]:
    """List the layers with parameters in definition order, without the heads."""
    heads = "classifier", "verifier", *Backbone(network).new_layers
    return [
        layer
        for name, layer in network.named_modules()
        if name.partition(".")[0] not in heads and [*layer.parameters(recurse=False)]
    ]
