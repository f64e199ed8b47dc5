"""Re-ranking on the sparse graph of probable matches among all queries and gallery sightings."""

from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_array, triu
from scipy.special import expit, logit
from torch import Tensor

from tfusion_plugin.fusion.graph import build_fused_graph
from tfusion_plugin.fusion.scoring import EmbeddedSightings, compute_fused_scores
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.retrieval.diffusion import compute_diffusion_vectors, compute_weighted_means
from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.transit.odds import MatchOdds


def compute_reranked_scores(
    query: EmbeddedSightings,
    gallery: EmbeddedSightings,
    within: MatchOdds,
    across: MatchOdds,
    seed: int,
    params: FusionHyperparameters,
) -> Scores:
    """Fuse the means of each row's probable matches, and add the neighbourhoods' overlap."""
    if not len(query) or not len(gallery):
        return compute_fused_scores(query, gallery, within, across)
    nodes = EmbeddedSightings.concatenate(query, gallery)
    graph = _sharpen_edges(build_fused_graph(nodes, within, across, seed, params), params)
    means = compute_weighted_means(graph.power(2), nodes.embedded).split([len(query), len(gallery)])
    # A mean of several images does not have the variance of one, so it is not discounted.
    query, gallery = (
        replace(
            side, embedded=mean, reliability=np.ones_like(side.reliability), neutral_similarity=0.0
        )
        for side, mean in zip((query, gallery), means, strict=True)
    )
    scores = compute_fused_scores(query, gallery, within, across)
    diffusion = compute_diffusion_vectors(graph)
    query_diffusion = diffusion[query.order.argsort()[scores.rows]]
    gallery_diffusion = diffusion[len(query) :].T.tocsr()

    def compute_tile(rows: slice, columns: slice) -> Tensor:
        tile = scores.tile(rows, columns)
        overlap = (query_diffusion[rows] @ gallery_diffusion)[:, columns].tocoo()
        bonus = params.diffusion_weight * torch.from_numpy(overlap.data).to(tile)
        tile[overlap.row, overlap.col] += bonus
        return tile

    return replace(scores, tile=compute_tile)


def _sharpen_edges(graph: csr_array, params: FusionHyperparameters) -> csr_array:
    """Lower each edge's log-odds by a fraction of the probability-weighted median's, in place."""
    edges = np.sort(triu(graph, 1).data).astype(np.float64)
    median = edges[edges.cumsum().searchsorted(edges.sum() / 2)] if len(edges) else 0
    penalty = params.edge_sharpening * float(logit(np.clip(median, 0.5, 1 - 1e-6)))
    graph.data = expit(logit(graph.data) - penalty)
    graph.data[graph.data < params.min_edge_probability / 2] = 0
    graph.eliminate_zeros()
    return graph
