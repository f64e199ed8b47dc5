"""Formats the accuracy tables that evaluations print."""

from collections.abc import Mapping

from tabulate import tabulate

from tfusion_plugin.evaluation.methods import Comparison
from tfusion_plugin.retrieval.metrics import Metrics


def format_results_table(comparison: Comparison, title: str) -> str:
    """Format one line of percentages per method, under a heading that counts the queries."""
    visual = comparison.rows["visual"]
    headers = ["", *(f"rank-{rank}" for rank in visual.cmc), "mAP", "mINP"]
    headers += ["cross-camera\nrank-1", "cross-camera\nmAP"]
    lines = [
        [method, *row.cmc.values(), row.mAP, row.mINP, cross_camera.rank1, cross_camera.mAP]
        for method, row in comparison.rows.items()
        if (cross_camera := row.cross_camera)
    ]
    return (
        f"{title}: {visual.queries} queries, {visual.skipped_queries} skipped as they have no "
        f"match in another camera\n{tabulate(lines, headers, floatfmt='.1f')}"
    )


def format_linking_scores(scores: Mapping[str, float]) -> str:
    """Format the result of `evaluate_identities` as one line."""
    return (
        "link: IDF1 {idf1:.3f}, pairwise F1 {pairwise_f1:.3f}, "
        "{identities} identities for {people} people".format_map(scores)
    )


def format_sweep_table(results: Mapping[tuple[float, float], Metrics]) -> str:
    """Format rank-1 and mAP for each pair (α, β) of TFusion's Eq. 11."""
    lines = [[*weights, metrics.rank1, metrics.mAP] for weights, metrics in results.items()]
    return tabulate(
        lines, ["alpha", "beta", "rank-1", "mAP"], floatfmt=[".2f", ".2f", ".1f", ".1f"]
    )
