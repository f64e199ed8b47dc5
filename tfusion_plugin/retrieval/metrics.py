"""CMC, mAP and mINP, computed by counting the negatives that rank ahead of each positive."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tfusion_plugin.errors import InputError
from tfusion_plugin.retrieval.ranks import GalleryLabels, PositiveRanks
from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.sightings import Sightings

STANDARD_RANKS = (1, 5, 10)


@dataclass(frozen=True)
class Metrics:
    """Retrieval accuracy in percent, over the queries that have a match in another camera.

    Attributes:
        cmc: The cumulative matching characteristic: rank-k accuracy for each k.
        mAP: Mean average precision.
        mINP: Mean inverse negative penalty (Ye et al., TPAMI 2022): the mean over queries of the
            number of correct matches divided by the rank of the last one.
        queries: The number of queries Q, including the skipped ones.
        skipped_queries: The number of queries that are excluded because they have no person label
            or no match in another camera.
        rank1_hits: Each query's rank-1 result, shape [Q]: 1 if correct, 0 if not, and NaN if the
            query is skipped. Under the single-shot protocol it is a probability.
        cross_camera: The metrics when all sightings from the query's camera are removed from the
            gallery. In that nested object it is None.
    """

    cmc: dict[int, float]
    mAP: float  # noqa: N815
    mINP: float  # noqa: N815
    queries: int
    skipped_queries: int
    rank1_hits: np.ndarray = field(compare=False, repr=False)
    cross_camera: Metrics | None = None

    @property
    def rank1(self) -> float:
        """Rank-1 accuracy in percent."""
        return self.cmc[1]

    @property
    def rank5(self) -> float:
        """Rank-5 accuracy in percent."""
        return self.cmc[5]

    @property
    def rank10(self) -> float:
        """Rank-10 accuracy in percent."""
        return self.cmc[10]

    def as_dict(self) -> dict[str, Any]:
        """Convert the metrics to one row of `results.json`.

        Returns:
            The keys `rank1`, `rank5`, `rank10`, `mAP` and `mINP`, and the same keys nested under
            `cross_camera`.
        """
        row = {f"rank{rank}": self.cmc[rank] for rank in STANDARD_RANKS}
        row |= {"mAP": self.mAP, "mINP": self.mINP}
        return row | ({"cross_camera": self.cross_camera.as_dict()} if self.cross_camera else {})


def evaluate(
    scores: Scores | Tensor | np.ndarray,
    query: Sightings,
    gallery: Sightings,
    ranks: Sequence[int] = STANDARD_RANKS,
    single_shot: bool = False,
) -> Metrics:
    """Compute CMC, mAP and mINP under the Market-1501 protocol.

    Gallery sightings with the query's person and camera are ignored, as are those without a person
    label. A negative that ties with a positive ranks ahead of it, so the result does not depend on
    the gallery's order.

    Args:
        scores: Similarities, shape [Q, G]. Negate a distance matrix first.
        query: The Q queries, with `person`.
        gallery: The G gallery sightings, with `person`.
        ranks: The ranks of the CMC curve. Ranks 1, 5 and 10 are always included.
        single_shot: Whether to use CUHK03's CMC curve, computed as the exact expectation over
            galleries of one image per person. It does not change mAP or mINP.

    Returns:
        The metrics, in percent.

    Raises:
        InputError: If `person` is missing, no query has a match in another camera, or `scores` has
            the wrong shape or contains NaN.

    Examples:
        >>> import numpy as np
        >>> from tfusion_plugin import Sightings, evaluate
        >>> query = Sightings(np.ones((1, 8)), camera=[0], person=[7])
        >>> gallery = Sightings(np.ones((4, 8)), camera=[1, 1, 2, 2], person=[7, 3, 4, 7])
        >>> metrics = evaluate(np.array([[0.9, 0.8, 0.7, 0.6]]), query, gallery)
        >>> metrics.rank1, metrics.mAP, metrics.mINP
        (100.0, 75.0, 50.0)
    """
    query_person, gallery_person = check_labels(query, gallery)
    scores = _convert_to_scores(scores, (len(query), len(gallery)))
    ranks = sorted({*STANDARD_RANKS, *ranks})
    camera_names = np.concatenate([query.camera.astype(str), gallery.camera.astype(str)])
    cameras = np.unique(camera_names, return_inverse=True)[1].astype(np.int32)
    query_camera, gallery_camera = np.split(cameras, [len(query)])
    labels = GalleryLabels(gallery_person[scores.columns], gallery_camera[scores.columns])

    results = np.full((2, len(query), 2 + len(ranks)), np.nan)
    for queries, block in scores.iterate_row_blocks():
        if block.sum().isnan() and block.isnan().any():
            raise InputError("The scores contain NaN. Check the features that they come from.")
        positives = labels.rank_positives(block, query_person[queries], query_camera[queries])
        results[:, queries] = _compute_query_metrics(positives, ranks)
        for index, row in enumerate(block.numpy(force=True)) if single_shot else ():
            if count := positives.counts[index]:
                query_index = queries[index]
                is_negative = (labels.person >= 0) & (labels.person != query_person[query_index])
                is_other_camera = labels.camera != query_camera[query_index]
                results[:, query_index, 2:] = [
                    _compute_single_shot_cmc(
                        positives.scores[index, :count], row[mask], labels.person[mask], ranks
                    )
                    for mask in (is_negative, is_negative & is_other_camera)
                ]
    standard, cross_camera = results

    def average_results(results: np.ndarray) -> Metrics:
        mean_ap, mean_inp, *cmc = (100 * np.nanmean(results, axis=0)).tolist()
        curve = dict(zip(ranks, cmc, strict=True))
        skipped = int(np.isnan(results[:, 0]).sum())
        return Metrics(curve, mean_ap, mean_inp, len(query), skipped, results[:, 2])

    return replace(average_results(standard), cross_camera=average_results(cross_camera))


def check_labels(query: Sightings, gallery: Sightings) -> tuple[np.ndarray, np.ndarray]:
    """Return the `person` of both sides, or raise InputError if no query can be evaluated."""
    if query.person is None or gallery.person is None:
        raise InputError("Evaluation needs labels. Add a `person` array to query and gallery.")
    if not can_evaluate(query, gallery):
        raise InputError(
            f"None of the {len(query)} queries has a match in another camera of the gallery. "
            "Check the `person`, `camera` and `split` arrays."
        )
    return query.person, gallery.person


def can_evaluate(query: Sightings, gallery: Sightings) -> bool:
    """Return whether both sides are labelled and some query has a match in another camera."""
    if query.person is None or gallery.person is None:
        return False
    query_pairs, gallery_pairs = (
        zip(person.tolist(), camera.astype(str).tolist(), strict=True)
        for person, camera in ((query.person, query.camera), (gallery.person, gallery.camera))
    )
    return has_cross_camera_match(query_pairs, gallery_pairs)


def has_cross_camera_match(
    queries: Iterable[tuple[int, Any]], gallery: Iterable[tuple[int, Any]]
) -> bool:
    """Return whether a query's (person, camera) has a gallery pair from another camera."""
    cameras: dict[int, set[Any]] = {}
    for person, camera in gallery:
        cameras.setdefault(person, set()).add(camera)
    return any(person >= 0 and cameras.get(person, set()) - {camera} for person, camera in queries)


def _convert_to_scores(scores: Scores | Tensor | np.ndarray, shape: tuple[int, int]) -> Scores:
    if tuple(scores.shape) != shape:
        raise InputError(
            f"The scores have shape {tuple(scores.shape)}. Give one row per query and one column "
            f"per gallery sighting: {shape}."
        )
    if isinstance(scores, Scores):
        return Scores(scores.rows, scores.columns, scores.tile)  # `finish` preserves the order

    def compute_tile(rows: slice, columns: slice) -> Tensor:
        tile = scores[rows, columns]
        tile = tile if isinstance(tile, Tensor) else torch.from_numpy(np.array(tile))
        return tile.to(torch.promote_types(tile.dtype, torch.float32))

    return Scores.in_order(*shape, compute_tile)


def _compute_query_metrics(positives: PositiveRanks, ranks: Sequence[int]) -> np.ndarray:
    """Compute AP, INP and the hit at each rank, shape [2, B, 2 + R]. NaN marks a skipped query."""
    counts, _, negatives_ahead = positives
    positive_rank = np.arange(1, negatives_ahead.shape[2] + 1)
    precision = positive_rank / (positive_rank + negatives_ahead)
    average_precision = precision.sum(2, where=positive_rank <= counts[:, None]) / counts.clip(1)
    inverse_negative_penalty = precision[:, np.arange(len(counts)), counts - 1]
    hits = negatives_ahead[:, :, :1] < np.asarray(ranks)
    metrics = np.dstack([average_precision, inverse_negative_penalty, hits])
    metrics[:, counts == 0] = np.nan
    return metrics


def _compute_single_shot_cmc(
    positive_scores: np.ndarray,
    negative_scores: np.ndarray,
    person: np.ndarray,
    ranks: Sequence[int],
) -> list[float]:
    """Compute the probability of a hit at each rank when one image per person is drawn."""
    _, person_index, image_counts = np.unique(person, return_inverse=True, return_counts=True)
    ahead_probabilities = np.array(
        [
            np.bincount(person_index, negative_scores >= s, len(image_counts)) / image_counts
            for s in positive_scores
        ]
    )
    people_ahead = np.zeros((len(positive_scores), min(ranks[-1], len(image_counts) + 1)))
    people_ahead[:, 0] = 1
    for probability in ahead_probabilities.T[ahead_probabilities.any(0)]:
        shifted = people_ahead * probability[:, None]
        people_ahead -= shifted
        people_ahead[:, 1:] += shifted[:, :-1]
    return [people_ahead[:, :rank].sum(1).mean() for rank in ranks]
