"""The prior on a person's number of tracks: the rate of a further track depends on that number."""

import numpy as np

from tfusion_plugin.linking.settings import PriorSettings

LENGTH_CLASSES = np.array([1, 2, 4])
"""The minimum number of tracks of each class of people that has its own continuation rate."""
UNIFORM_RATES = np.full(1 + len(LENGTH_CLASSES), 0.5)


def estimate_continuation_rates(size: np.ndarray, settings: PriorSettings) -> np.ndarray:
    """Estimate the site's rate, and then each class's, from the people's `size` [P] in tracks."""
    length = _round_sizes(size)
    site = 1 - (len(length) + settings.site_length_prior / 2) / (
        length.sum() + settings.site_length_prior
    )
    ended = np.bincount(length, minlength=LENGTH_CLASSES[-1] + 1)[1:]
    reached, length_class = ended[::-1].cumsum()[::-1], _classify_lengths(len(ended))
    continued = np.bincount(length_class, reached - ended) + settings.class_length_prior * site
    return np.append(
        site, continued / (np.bincount(length_class, reached) + settings.class_length_prior)
    )


def score_lengths(rates: np.ndarray, first_size: np.ndarray, second_size: np.ndarray) -> np.ndarray:
    """Compute what the classes' `rates` add to the log-odds [E] of merging two sizes."""
    first, second = _round_sizes(first_size), _round_sizes(second_size)
    site, rate = rates[0], rates[1:][_classify_lengths((first + second).max(initial=1))]
    score = np.append(0, np.log(rate / site).cumsum()[:-1]) + np.log((1 - rate) / (1 - site))
    return score[first + second - 1] - score[first - 1] - score[second - 1]


def _round_sizes(size: np.ndarray) -> np.ndarray:
    return np.rint(size).clip(1).astype(int)


def _classify_lengths(max_length: int) -> np.ndarray:
    return LENGTH_CLASSES.searchsorted(np.arange(1, max_length + 1), "right") - 1
