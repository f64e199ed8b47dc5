"""Describes how a fusion model ranks a site: its thresholds, its accuracy and some examples."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from tfusion_plugin.evaluation.thresholds import estimate_threshold_costs
from tfusion_plugin.model import FusionModel, GalleryIndex
from tfusion_plugin.retrieval.metrics import can_evaluate, evaluate
from tfusion_plugin.retrieval.visual import build_visual_scores
from tfusion_plugin.sightings import Sightings

EXAMPLE_COUNT = 4
MATCHES_PER_EXAMPLE = 5
MAX_QUERY_COUNT, MAX_PAIR_COUNT = 4000, 200_000_000
"""The accuracy is measured on a random sample of the queries that respects both limits."""


class ExampleMatch(NamedTuple):
    """A gallery row. `is_correct` is None without labels, and `time_delta` NaN across timelines."""

    row: int
    is_correct: bool | None
    time_delta: float


class Example(NamedTuple):
    """A query row, and its best matches in other cameras."""

    row: int
    without_time: list[ExampleMatch]
    with_time: list[ExampleMatch]


@dataclass(frozen=True, eq=False)
class FusionDiagnosis:
    """What the report shows of a fusion model.

    Attributes:
        gain: The bits that time adds to a match on held-out pairs; 0 if time is not used.
        timed_fraction: The fraction of the sightings whose time the model uses.
        thresholds: The result of `estimate_threshold_costs`, with a column `threshold`.
        accuracy: Rank-1, rank-5 and mAP in percent for each `method`; empty without labels.
        examples: Random sightings, which show typical rankings.
    """

    gain: float
    timed_fraction: float
    thresholds: pd.DataFrame
    accuracy: pd.DataFrame
    examples: list[Example]

    @classmethod
    def from_model(cls, model: FusionModel, sightings: Sightings, track: np.ndarray) -> Self:
        """Rank `sightings` with `model`. `track` [N] is each row's track, or -1 for no person."""
        index = model.index(sightings)
        fusion = index.calibrated.fusion
        rows = np.random.default_rng(0).permutation(np.flatnonzero(track >= 0))[:EXAMPLE_COUNT]
        return cls(
            (fusion.across if len(fusion.cameras) > 1 else fusion.within).gain,
            float(np.isfinite(index.calibrated.get_aligned_times()).mean()),
            estimate_threshold_costs(index, sightings).reset_index(),
            _measure_accuracy(index, sightings),
            [_rank_example(index, sightings, track, row) for row in np.sort(rows).tolist()],
        )

    def iterate_rows(self) -> Iterator[int]:
        """Yield every row that the examples show."""
        for example in self.examples:
            yield example.row
            yield from (match.row for match in example.without_time + example.with_time)


def _rank_example(
    index: GalleryIndex, sightings: Sightings, track: np.ndarray, query_row: int
) -> Example:
    """Find the best tracks in other cameras for `query_row`, without time and with it."""
    is_candidate = (sightings.camera != sightings.camera[query_row]) & (track >= 0)
    time_deltas = (times := index.calibrated.get_aligned_times()) - times[query_row]
    time_deltas[np.abs(time_deltas) > index.calibrated.fusion.clocks.max_time_delta] = np.nan
    person = np.full(len(sightings), -1) if sightings.person is None else sightings.person

    def describe_match(row: int) -> ExampleMatch:
        is_labelled = min(person[row], person[query_row]) >= 0
        is_correct = bool(person[row] == person[query_row]) if is_labelled else None
        return ExampleMatch(row, is_correct, time_deltas[row])

    rankings = []
    for use_time in (False, True):
        scores = index.scores(sightings.take(query_row), use_time).dense().numpy()[0]
        rows = np.flatnonzero(is_candidate)[np.argsort(-scores[is_candidate], kind="stable")]
        rows = rows[~pd.Index(track[rows]).duplicated()][:MATCHES_PER_EXAMPLE]
        rankings.append([*map(describe_match, rows.tolist())])
    return Example(query_row, *rankings)


def _measure_accuracy(index: GalleryIndex, sightings: Sightings) -> pd.DataFrame:
    """Evaluate the query split against the gallery split or, without splits, rows against all."""
    query = gallery = sightings
    if sightings.split is not None and {"query", "gallery"} <= {*np.unique(sightings.split)}:
        query, gallery = sightings.part("query"), sightings.part("gallery")
    if query.person is None:
        return pd.DataFrame()
    rows = np.random.default_rng(0).permutation(np.flatnonzero(query.person >= 0))
    query_count = min(MAX_QUERY_COUNT, MAX_PAIR_COUNT // len(gallery))
    query = replace(query.take(rows[:query_count]), path=None)
    if not can_evaluate(query, gallery):
        return pd.DataFrame()
    index = index if gallery is sightings else index.model.index(gallery)
    features = (part.get_feature_tensor(index.model.device) for part in (query, gallery))
    scores_by_method = {
        "appearance alone": build_visual_scores(next(features), next(features), "cosine"),
        "appearance and time": index.scores(query),
    }
    lines = [
        (method, result.rank1, result.rank5, result.mAP, result.queries - result.skipped_queries)
        for method, scores in scores_by_method.items()
        for result in [evaluate(scores, query, gallery)]
    ]
    return pd.DataFrame(lines, columns=["method", "rank1", "rank5", "mAP", "queries"])
