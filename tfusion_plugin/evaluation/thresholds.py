"""Estimating the number of matches and of false matches at each probability threshold."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from tfusion_plugin.errors import InputError
from tfusion_plugin.labels import argsort_rows, encode_labels
from tfusion_plugin.model import GalleryIndex
from tfusion_plugin.sightings import Sightings

DEFAULT_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
MAX_QUERY_COUNT = 1000
MAX_PAIR_COUNT = 50_000_000
"""Queries are subsampled until both limits hold."""


def estimate_threshold_costs(
    index: GalleryIndex,
    gallery: Sightings,
    query: Sightings | None = None,
    thresholds: Sequence[float] = DEFAULT_THRESHOLDS,
) -> pd.DataFrame:
    """Estimate a query's cross-camera matches and false matches at each threshold.

    Args:
        index: The index of `gallery`, from a calibrated model.
        gallery: The indexed sightings.
        query: The queries. The default is the rows of `gallery`.
        thresholds: Minimum match probabilities, each between 0 and 1.

    Returns:
        Means per query, indexed by threshold: `matches`, and the expected number of false ones as
        `wrong`. Neither uses labels. If both sides have labels, `wrong_by_labels` is the same
        number estimated from the labelled matches.

    Raises:
        InputError: A threshold is not strictly between 0 and 1.
    """
    if not all(0 < threshold < 1 for threshold in thresholds):
        raise InputError(f"thresholds must lie between 0 and 1, got {thresholds}.")
    query, seed = gallery if query is None else query, index.calibrated.fusion.seed
    order = argsort_rows(query.features, np.zeros(len(query)), query.get_timestamps())
    query_count = max(min(MAX_QUERY_COUNT, MAX_PAIR_COUNT // max(len(gallery), 1)), 1)
    query = query.take(np.random.default_rng(seed).permutation(order)[:query_count])
    cameras, gallery_camera = np.unique(gallery.camera, return_inverse=True)
    scores, query_camera = index.scores(query), encode_labels(cameras, query.camera)

    min_log_odds, totals = logit(np.array(thresholds))[:, None], np.zeros((4, len(thresholds)))
    for rows, block in scores.iterate_row_blocks():
        log_odds = block.cpu().numpy()
        query_index, gallery_index = np.nonzero(log_odds >= min_log_odds.min())
        log_odds = log_odds[query_index, gallery_index]
        query_index, gallery_index = rows[query_index], scores.columns[gallery_index]
        is_match = (log_odds >= min_log_odds) & (
            query_camera[query_index] != gallery_camera[gallery_index]
        )
        totals[:2] += [is_match.sum(1), is_match @ expit(-log_odds)]
        if query.person is not None and gallery.person is not None:
            query_person, gallery_person = query.person[query_index], gallery.person[gallery_index]
            is_labelled = is_match & (query_person >= 0) & (gallery_person >= 0)
            is_false = is_labelled & (query_person != gallery_person)
            totals[2:] += [is_labelled.sum(1), is_false.sum(1)]

    totals /= max(len(query), 1)
    match_count, expected_false_count, labelled_count, labelled_false_count = totals
    table = pd.DataFrame(
        {"matches": match_count, "wrong": expected_false_count},
        pd.Index(thresholds, name="threshold"),
    )
    if labelled_count.any():
        table["wrong_by_labels"] = match_count * labelled_false_count / labelled_count.clip(1e-12)
    return table
