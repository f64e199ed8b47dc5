"""Clustering tracklets for training, by average linkage on their keyframes' fused probabilities.

The linker's identities have a higher recall, but with weak features a much lower precision.
Training repairs a person who is split across clusters, but reinforces a false merge.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, triu

from tfusion_plugin.fusion.graph import build_fused_graph
from tfusion_plugin.fusion.index import CalibratedIndex
from tfusion_plugin.geometry.motion import find_continuations
from tfusion_plugin.labels import select_keyframes
from tfusion_plugin.linking.graph import find_reliable_runs
from tfusion_plugin.linking.merging import merge_greedily
from tfusion_plugin.partition import Partition
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.tracklets.forming import form_tracklets
from tfusion_plugin.tracklets.static import detect_static_clusters

MIN_MEAN_PROBABILITY = 1 / 3
"""The mean match probability above which two large clusters merge."""


def cluster_sightings(index: CalibratedIndex, sightings: Sightings) -> np.ndarray:
    """Return each sighting's cluster, shape [N], or -1 for a static false positive.

    Args:
        index: The index of `sightings`.
        sightings: The N rows to cluster.
    """
    formation, fusion = form_tracklets(sightings), index.fusion
    tracklets = formation.tracklets
    runs = find_reliable_runs(tracklets, find_continuations(tracklets))
    is_keyframe = select_keyframes(replace(sightings, track=runs.label[formation.tracklet]))
    keyframes = index.gallery.take(np.flatnonzero(is_keyframe[index.gallery.order]))
    edges = triu(build_fused_graph(keyframes, fusion.within, fusion.across, fusion.seed), 1)
    keyframe_tracklet = formation.tracklet[keyframes.order]
    first_tracklet, second_tracklet = keyframe_tracklet[edges.row], keyframe_tracklet[edges.col]

    def score_merges(
        clusters: Partition, first_cluster: np.ndarray, second_cluster: np.ndarray
    ) -> np.ndarray:
        edge_clusters = np.sort(clusters.label[[first_tracklet, second_tracklet]], axis=0)
        probability_sums = csr_array(
            (edges.data, (*edge_clusters,)), (len(clusters), len(clusters))
        )
        keyframe_counts = np.bincount(clusters.label[keyframe_tracklet])
        pair_count = keyframe_counts[first_cluster] * keyframe_counts[second_cluster]
        # The threshold is 0.5 for a single pair. It decreases slowly with the number of pairs,
        # because their probabilities are strongly correlated.
        threshold = np.maximum(0.5 * pair_count**-0.25, MIN_MEAN_PROBABILITY)
        return (
            probability_sums[first_cluster, second_cluster] if len(first_cluster) else 0
        ) / pair_count - threshold

    candidates = np.stack([first_tracklet, second_tracklet])
    merged_clusters = merge_greedily(tracklets, runs, candidates, score_merges)
    is_static = detect_static_clusters(tracklets, merged_clusters)[merged_clusters.label]
    return np.where(is_static, -1, merged_clusters.label)[formation.tracklet]
