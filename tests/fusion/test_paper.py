from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tfusion_plugin import FusionModel, InputError, Sightings

TOP, WINDOW = 3, 20


def make_sightings(n, seed):
    rng = np.random.default_rng(seed)
    return Sightings(rng.normal(size=(n, 5)), rng.integers(3, size=n), rng.integers(400, size=n))


def compute_cosine(u, v):  # Eq. 3
    return u @ v / np.linalg.norm(u) / np.linalg.norm(v)


def evaluate_equation_11(train, query, gallery, alpha, beta):
    x, camera, time = train.features, train.camera, train.time
    pairs, predicted = set(permutations(range(len(train)), 2)), set()
    for i in range(len(train)):
        others = sorted(
            np.flatnonzero(camera != camera[i]), key=lambda j: -compute_cosine(x[i], x[j])
        )
        predicted |= {(i, j) for j in others[:TOP]}

    def count_pattern(subset, delta, cameras):  # section 4.3
        in_window = (
            abs(time[j] - time[i] - delta) <= WINDOW and (camera[i], camera[j]) == cameras
            for i, j in subset
        )
        return sum(in_window) / len(subset)

    scores = np.full((len(query), len(gallery)), np.nan)
    for i, j in np.ndindex(scores.shape):
        cell = gallery.time[j] - query.time[i], (query.camera[i], gallery.camera[j])
        m1 = compute_cosine(query.features[i], gallery.features[j])
        m2, m3, overall = (count_pattern(s, *cell) for s in (predicted, pairs - predicted, pairs))
        if overall:
            scores[i, j] = (
                (m1 + alpha / (1 - alpha - beta)) * ((1 - alpha) * m2 - beta * m3) / overall
            )
    return scores


@pytest.mark.parametrize(("alpha", "beta"), [(0, 0), (0.25, 0), (0.3, 0.4)])
def test_paper_scores_equal_naive_loop(alpha, beta):
    train, query, gallery = make_sightings(40, 0), make_sightings(6, 1), make_sightings(12, 2)
    model = FusionModel.fit(train, method="paper", alpha=alpha, beta=beta, top=TOP, window=WINDOW)
    expected, scores = (
        evaluate_equation_11(train, query, gallery, alpha, beta),
        model.score(query, gallery),
    )
    is_defined = np.isfinite(expected)
    assert np.count_nonzero(expected[is_defined]) > 30
    assert_allclose(scores[is_defined], expected[is_defined], rtol=1e-4, atol=1e-5)
    assert np.isfinite(scores).all()


def test_paper_fit_concatenates_recordings():
    continuous = make_sightings(60, 0)
    continuous.time[:6], continuous.camera[:6] = [0, 0, 0, 200, 200, 200], [0, 1, 2] * 2
    split = replace(continuous, recording=(continuous.time > 200).astype(int))
    split = replace(split, time=continuous.time - 200 * split.recording)
    scores = [FusionModel.fit(s, method="paper").score(s, s) for s in (continuous, split)]
    assert_allclose(*scores, atol=1e-5)


def test_paper_fit_rejects_outlier_time():
    train = make_sightings(40, 0)
    train.time[0] = 10**15
    with pytest.raises(InputError, match=r"fusion\.window"):
        FusionModel.fit(train, method="paper")


def test_paper_score_is_cosine_without_time():
    model = FusionModel.fit(make_sightings(40, 0), method="paper", top=TOP, window=WINDOW)
    site = make_sightings(8, 1)
    expected = model.score(site, site)
    cosines = np.array([[compute_cosine(u, v) for v in site.features] for u in site.features])
    expected[2], expected[:, 2] = cosines[2], cosines[:, 2]
    site = replace(site, time=np.where(np.arange(8) == 2, np.nan, site.time))
    assert_allclose(model.score(site, site), expected, atol=1e-5)
