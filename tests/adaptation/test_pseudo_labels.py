from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import expit
from tracker_errors import add_poster, wrap_ids

from tfusion_plugin import InputError
from tfusion_plugin.adaptation.pseudo_labels import (
    PseudoLabels,
    Round,
    check_adaptable,
    detect_regression,
    find_stop_reason,
)
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.linking.metrics import compute_idf1
from tfusion_plugin.settings import FusionSettings


def build_pseudo_labels(sightings, **settings):
    return PseudoLabels.from_sightings(sightings, FusionSettings(**settings))


@pytest.mark.parametrize(
    "site",
    [
        Site(people=400),
        Site(people=80, cameras=3, images=15, duration=1200),
        Site(people=300, visits=2, images=1, duration=1800),
        Site(people=30, cameras=3, images=200, duration=600),
    ],
    ids=["campus", "long tracks", "one image each", "hundreds each"],
)
def test_pseudo_labels_find_the_person_count_with_defaults(site):
    train = simulate(site).part("train")
    labels = build_pseudo_labels(train)
    predicted_pairs = np.triu(
        (labels.cluster[:, None] == labels.cluster) & (labels.cluster >= 0), 1
    )
    true_pairs = np.triu(train.person[:, None] == train.person, 1)
    assert (
        2 * (predicted_pairs & true_pairs).sum() / (predicted_pairs.sum() + true_pairs.sum()) > 0.85
    )
    assert labels.statistics.people == pytest.approx(site.people / 2, rel=0.2)


def test_agreement_increases_with_feature_quality():
    sites = (simulate(Site(people=200, noise=noise)).part("train") for noise in (0.8, 1.3, 1.8))
    good, fair, poor = (build_pseudo_labels(site).statistics.agreement for site in sites)
    assert 1 >= good > fair > poor


@pytest.mark.parametrize("method", ["calibrated", "paper"])
def test_rank_neighbours_equals_the_fusion_scores_without_the_anchor(train, method):
    train = train.take(train.person % 2 == 0)
    labels = build_pseudo_labels(train, method=method)
    scores, matches = labels.model.score(train, train), labels.rank_neighbours(5)
    np.fill_diagonal(scores, -np.inf)
    top_scores = -np.sort(-scores)[:, :10]
    assert (matches.indices != np.arange(len(train))[:, None]).all()
    assert matches.scores == pytest.approx(
        top_scores if method == "paper" else expit(top_scores), abs=1e-3
    )


@pytest.mark.parametrize(
    "degrade",
    [
        lambda sightings: replace(
            sightings, time=np.random.default_rng(0).permutation(sightings.time)
        ),
        lambda sightings: sightings.take(sightings.camera == 0),
        lambda sightings: sightings.take(sightings.person < 4),
        lambda sightings: sightings.take([0, 1]),
    ],
    ids=["shuffled times", "one camera", "four people", "two images"],
)
def test_check_adaptable_rejects_an_uninformative_site(train, degrade):
    with pytest.raises(InputError, match="nothing to learn"):
        check_adaptable(build_pseudo_labels(degrade(train)).statistics)


DECLINING_AGREEMENT = [Round(100, 0.9, agreement) for agreement in (0.8, 0.76, 0.73)]
DECLINING_PEOPLE = [Round(people, 0.9, 0.8) for people in (700, 400)]


@pytest.mark.parametrize(
    ("rounds", "new_round", "message"),
    [
        (DECLINING_AGREEMENT, Round(100, 0.9, 0.7), "down from 80%"),
        (DECLINING_AGREEMENT, Round(30, 0.9, 0.8), "100 people have collapsed into 30"),
        (DECLINING_PEOPLE, Round(230, 0.9, 0.8), "700 people have collapsed into 230"),
    ],
)
def test_detect_regression_reports_gradual_and_sudden_declines(rounds, new_round, message):
    assert message in detect_regression(rounds, new_round)


@pytest.mark.parametrize(
    ("rounds", "new_round"),
    [(DECLINING_PEOPLE, Round(230, 0.9, 0.9)), (DECLINING_AGREEMENT, Round(80, 0.9, 0.78))],
    ids=["fewer people with higher agreement", "small decline"],
)
def test_detect_regression_accepts_a_round_within_the_limits(rounds, new_round):
    assert detect_regression(rounds, new_round) == ""


def test_find_stop_reason_reports_a_loss_change_below_the_tolerance():
    rounds = [Round(100, 0.9, 0.8, loss) for loss in (None, 0.5, 0.499)]
    assert "loss changed" in find_stop_reason(rounds, 0.01)
    assert find_stop_reason(rounds, 0.0001) == ""


def test_find_stop_reason_reports_only_consecutive_rollbacks():
    initial, accepted = Round(100, 0.9, 0.8), Round(100, 0.9, 0.8, 0.5)
    rolled_back = Round(1, 1, 0, 9, undone="regression")
    assert "in a row" in find_stop_reason([initial, rolled_back, rolled_back], 0)
    assert find_stop_reason([initial, rolled_back, accepted, rolled_back], 0.01) == ""


def test_pseudo_labels_exclude_posters_despite_reused_ids():
    site = simulate(Site(cameras=4, people=60, duration=600, frame_rate=3))
    site = add_poster(wrap_ids(site, rng := np.random.default_rng(0)), rng, 200)
    cluster = PseudoLabels.from_sightings(replace(site, split=None), FusionSettings()).cluster
    assert_array_equal(cluster < 0, site.person < 0)
    assert compute_idf1(site.person, cluster) > 0.85
