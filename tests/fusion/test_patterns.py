import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime
from scipy.special import expit

from tfusion_plugin import FusionModel, evaluate
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.transit.background import estimate_background
from tfusion_plugin.transit.likelihood import (
    OddsParameters,
    compute_delta_loss,
    fit_odds_parameters,
)
from tfusion_plugin.transit.odds import AppearanceCurve, TimeDeltaAxis
from tfusion_plugin.transit.ratios import build_histogram, build_kernel

PARAMS = FusionHyperparameters()


def test_axis_digitizes_centres_and_clamps_extreme_deltas():
    axis = TimeDeltaAxis(scale=3.0, half_size=200)
    assert_array_equal(axis.digitize(axis.centres), np.arange(axis.size))
    assert axis.digitize(np.array([-1e300, 1e300])).tolist() == [0, axis.size - 1]


@pytest.mark.parametrize("same_camera", [True, False])
def test_background_matches_counting_every_pair(same_camera):
    rng = np.random.default_rng(0)
    camera = rng.integers(3, size=900)
    time = rng.uniform(0, 1000, 900) + 600 * camera  # the cameras are busy at different times
    is_counted = np.eye(3, dtype=bool) == same_camera
    route_index, axis = is_counted.cumsum().reshape(3, 3) * is_counted, TimeDeltaAxis(20.0, 110)
    i, j = np.nonzero(is_counted[camera[:, None], camera] & ~np.eye(900, dtype=bool))
    estimate = estimate_background(camera, time, route_index, axis, same_camera, 0, PARAMS)
    exact = build_histogram(
        route_index[camera[i], camera[j]], axis.digitize(time[j] - time[i]), None, estimate.shape
    )
    assert (
        np.abs((estimate - exact) @ build_kernel(axis.size, 3)).sum()
        < 0.1 * (exact @ build_kernel(axis.size, 3)).sum()
    )


def test_fit_odds_parameters_recovers_true_odds():
    rng, truth = np.random.default_rng(0), AppearanceCurve(20, 0, -10)
    similarity = rng.uniform(0, 0.9, 30_000)
    is_inlier = (rng.random(30_000) < expit(truth.compute_log_odds(similarity))) & (
        rng.random(30_000) > 0.3
    )
    ratio = 50.0 * (is_inlier | (rng.random(30_000) < 1 / 50))
    ratios = np.stack([ratio, 50.0 * (rng.random(30_000) < 1 / 50)])
    start = OddsParameters(AppearanceCurve(5, 0, -3), 0.05, np.array([0.5, 0.5]))
    fit = fit_odds_parameters(similarity, ratios, np.ones_like(ratios), start, PARAMS)
    assert_allclose(
        expit(fit.curve.compute_log_odds(similarity)),
        expit(truth.compute_log_odds(similarity)),
        atol=0.06,
    )
    assert fit.outlier_weight == pytest.approx(0.3, abs=0.04)
    assert fit.mixture_weights[0] > 0.95


@pytest.mark.parametrize(("transit", "duration"), [(5, 300), (120, 90 * 86_400)])
def test_fit_finds_transit_time_at_any_scale(transit, duration):
    fusion = FusionModel.fit(
        simulate(Site(cameras=2, people=200, visits=2, transit=transit, duration=duration))
    ).fusion
    deltas, matches = np.abs(fusion.across.axis.centres), fusion.across.match_counts.sum(0)
    cumulative = matches[deltas.argsort()].cumsum()
    assert np.sort(deltas)[cumulative.searchsorted(cumulative[-1] / 2)] == pytest.approx(
        transit, rel=0.1
    )
    assert fusion.across.log_ratios.size < 2000


def test_fit_finds_patterns_with_weak_features():
    site = simulate(Site(people=800, noise=2.0))
    query, gallery, model = site.part("query"), site.part("gallery"), FusionModel.fit(site)
    visual, fused = (
        evaluate(model.score(query, gallery, t), query, gallery) for t in (False, True)
    )
    assert visual.rank1 < 15 < 55 < fused.rank1


@pytest.mark.parametrize("seed", range(5))
def test_delta_loss_gradient_matches_finite_differences(seed):
    rng = np.random.default_rng(seed)
    data = rng.normal(size=(4, 40)), *rng.exponential(3, (2, 4, 40)), rng.exponential(3, (2, 5))
    point = np.append(rng.normal(size=5), rng.uniform(0.1, 1, 4))
    expected = approx_fprime(point, lambda p: compute_delta_loss(p, *data)[0], 1e-7)
    assert_allclose(compute_delta_loss(point, *data)[1], expected, atol=1e-5)
