"""Contrastive losses against a memory of cluster centroids."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, softplus


class ClusterContrast(nn.Module):
    """Cross-entropy over the cosine similarities to a memory of cluster centroids.

    Call `reset` with all features before each round.

    Args:
        temperature: Divides the similarities.
        momentum: Fraction of a centroid that an update retains.
        smoothing: Label smoothing: the fraction of each label that is spread over all clusters.
        hard_update: Move a centroid towards the least similar of its features in the batch, as in
            Cluster Contrast (Dai et al., 2022), instead of towards their mean.

    Examples:
        >>> loss = ClusterContrast()
        >>> loss.reset(torch.eye(2), torch.tensor([0, 1]))
        >>> round(loss(torch.tensor([[1.0, 1.0]]), torch.tensor([0])).item(), 3)
        0.693
    """

    def __init__(
        self,
        temperature: float = 0.05,
        momentum: float = 0.5,
        smoothing: float = 0.0,
        hard_update: bool = False,
    ) -> None:
        super().__init__()
        self.temperature, self.momentum, self.smoothing = temperature, momentum, smoothing
        self.hard_update = hard_update
        self.centres = torch.empty(0, 0)

    def reset(self, features: Tensor, cluster: Tensor, weight: Tensor | None = None) -> None:
        """Set each centroid to the normalized mean of its cluster's features.

        Args:
            features: Embeddings, shape [N, D].
            cluster: Cluster of each embedding, numbered from 0, shape [N].
            weight: Weight of each embedding, from 0 to 1, shape [N].
        """
        self.centres = _compute_centroids(
            _apply_weight(normalize(features), weight), cluster, int(cluster.max()) + 1
        )

    def forward(self, features: Tensor, cluster: Tensor, weight: Tensor | None = None) -> Tensor:
        """Compute the loss of a batch. In training mode, also update its clusters' centroids.

        Args:
            features: Embeddings, shape [B, D].
            cluster: Cluster of each embedding, shape [B].
            weight: Weight of each embedding in the loss and in the update, shape [B].

        Returns:
            The weighted mean loss, a scalar.
        """
        features = normalize(features)
        logits = features @ self.centres.T / self.temperature
        losses = cross_entropy(logits, cluster, reduction="none", label_smoothing=self.smoothing)
        if self.training:
            updates = _apply_weight(features, weight)
            if self.hard_update:
                similarity = logits.gather(1, cluster[:, None])[:, 0]
                updates = _apply_weight(updates, _select_hardest(similarity, cluster, weight))
            self.centres = _update_centroids(self.centres, updates, cluster, self.momentum)
        return _apply_weight(losses[:, None], weight).mean()


class CameraContrast(nn.Module):
    """Contrast against camera-aware proxies: one centroid for each cluster in each camera.

    Each proxy of an image's cluster is contrasted with all proxies of the other clusters. The proxy
    of the least similar camera, the hardest positive, therefore has the largest gradient.

    Args:
        temperature: Divides the similarities.
        momentum: Fraction of a proxy that an update retains.
    """

    def __init__(self, temperature: float = 0.05, momentum: float = 0.5) -> None:
        super().__init__()
        self.temperature, self.momentum = temperature, momentum

    def reset(self, features: Tensor, cluster: Tensor, camera: Tensor) -> None:
        """Set each proxy to the normalized mean of its features.

        Args:
            features: Embeddings, shape [N, D].
            cluster: Cluster of each embedding, shape [N].
            camera: Camera index of each embedding, shape [N].
        """
        self.keys, proxy = torch.stack([cluster, camera]).unique(dim=1, return_inverse=True)
        self.proxies = _compute_centroids(normalize(features), proxy, self.keys.shape[1])

    def forward(
        self, features: Tensor, cluster: Tensor, camera: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """Compute the loss of a batch. In training mode, also update its proxies.

        Args:
            features: Embeddings, shape [B, D].
            cluster: Cluster of each embedding, shape [B].
            camera: Camera index of each embedding, shape [B].
            weight: Weight of each embedding in the loss and in the update, shape [B].

        Returns:
            The weighted mean loss, a scalar.
        """
        features, is_positive = normalize(features), cluster[:, None] == self.keys[0]
        logits = features @ self.proxies.T / self.temperature
        negatives = logits.masked_fill(is_positive, torch.finfo(logits.dtype).min).logsumexp(
            1, keepdim=True
        )
        losses = (softplus(negatives - logits) * is_positive).sum(1) / is_positive.sum(1)
        if self.training:
            proxy = (is_positive & (camera[:, None] == self.keys[1])).byte().argmax(1)
            self.proxies = _update_centroids(
                self.proxies, _apply_weight(features, weight), proxy, self.momentum
            )
        return _apply_weight(losses[:, None], weight).mean()


def _update_centroids(
    centroids: Tensor, features: Tensor, group: Tensor, momentum: float
) -> Tensor:
    """Move each centroid towards the mean direction of its group's `features`."""
    batch_means = _compute_centroids(features.detach(), group, len(centroids))
    return normalize(centroids.lerp(batch_means, 1 - momentum))


def _select_hardest(similarity: Tensor, cluster: Tensor, weight: Tensor | None) -> Tensor:
    """Mark the row with the lowest `similarity` in each cluster, among rows with weight above 0."""
    if weight is not None:
        similarity = similarity.masked_fill(weight == 0, torch.inf)
    has_harder = (cluster[:, None] == cluster) & (similarity < similarity[:, None])
    return ~has_harder.any(1)


def _apply_weight(rows: Tensor, weight: Tensor | None) -> Tensor:
    return rows if weight is None else rows * weight[:, None]


def _compute_centroids(features: Tensor, group: Tensor, group_count: int) -> Tensor:
    """Compute the normalized mean of each group's `features`, or zeros for an empty group."""
    return normalize(
        features.new_zeros(group_count, features.shape[1]).index_add_(0, group, features)
    )
