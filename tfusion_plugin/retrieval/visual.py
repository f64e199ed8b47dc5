"""Scores by appearance alone: the negatives of torchreid's two distances."""

import torch
from torch import Tensor

from tfusion_plugin.device import compute_inner_products
from tfusion_plugin.retrieval.scores import Scores


def build_dot_scores(query: Tensor, gallery: Tensor) -> Scores:
    """Build the lazy inner products of `query` [Q, D] and `gallery` [G, D]."""
    return Scores.in_order(
        len(query), len(gallery), lambda r, c: compute_inner_products(query[r], gallery[c])
    )


def build_visual_scores(query: Tensor, gallery: Tensor, metric: str = "cosine") -> Scores:
    """Build the negated torchreid distances: 1 - cosine, or the squared Euclidean distance."""
    return build_dot_scores(*factorize_distances(query, gallery, metric))


def factorize_distances(query: Tensor, gallery: Tensor, metric: str) -> tuple[Tensor, Tensor]:
    """Compute factors [Q, D + 2] and [G, D + 2] whose inner products are the negated distances.

    The two extra columns hold the additive terms, which saves two passes over every tile.
    """
    query_norm, gallery_norm = query.norm(dim=1), gallery.norm(dim=1)
    left = torch.nn.functional.pad(query, (0, 2), value=-1)
    right = torch.nn.functional.pad(gallery, (0, 2), value=1)
    if metric == "cosine":
        left[:, :-2] /= query_norm.clamp_min(1e-12)[:, None]
        right[:, :-2] /= gallery_norm.clamp_min(1e-12)[:, None]
        right[:, -1] = 0
    else:
        left[:, :-2] *= 2
        left[:, -2] = -query_norm.square()
        right[:, -1] = gallery_norm.square()
    return left, right
