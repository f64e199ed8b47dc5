from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tfusion_plugin import FusionModel, evaluate
from tfusion_plugin.adaptation.pseudo_labels import PseudoLabels
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.fusion.scoring import compute_fused_scores, compute_pair_scores
from tfusion_plugin.settings import FusionSettings


@pytest.fixture(scope="module")
def noisy():
    """A site with extra noise on half of its images, whose variance reports it."""
    site, rng = simulate(Site(people=180, duration=540)), np.random.default_rng(0)
    extra = 4 * (rng.random(len(site)) < 0.5)
    noise = rng.normal(0, site.features.std(), site.features.shape) * np.sqrt(extra)[:, None]
    return replace(site, features=site.features + noise, variance=1 + extra)


@pytest.fixture(scope="module")
def weighted_model(noisy):
    return FusionModel.fit(noisy)


@pytest.fixture(scope="module")
def unweighted_model(noisy):
    return FusionModel.fit(replace(noisy, variance=None))


def test_informative_variance_raises_accuracy(noisy, weighted_model, unweighted_model):
    query, gallery = noisy.part("query"), noisy.part("gallery")
    weighted, unweighted = (
        evaluate(model.score(query, gallery), query, gallery).mAP
        for model in (weighted_model, unweighted_model)
    )
    assert weighted > unweighted + 0.3


@pytest.mark.parametrize("variance_type", ["random", "constant", "zero", "reversed"])
def test_uninformative_variance_changes_no_score(noisy, unweighted_model, variance_type):
    variance = {
        "random": np.random.default_rng(1).random((len(noisy), 3)),
        "constant": np.ones(len(noisy)),
        "zero": np.zeros(len(noisy)),
        "reversed": 1 / noisy.variance,
    }[variance_type]
    site = replace(noisy, variance=variance)
    rows = site.take(slice(300))
    assert_array_equal(FusionModel.fit(site).score(rows, rows), unweighted_model.score(rows, rows))


def test_loaded_reliability_is_equal_for_tiles_and_pairs(noisy, weighted_model, tmp_path):
    weighted_model.for_ranking().save(tmp_path / "model.npz")
    index = FusionModel.load(tmp_path / "model.npz").index(noisy.take(slice(300))).calibrated
    gallery, odds = index.gallery, (index.fusion.within, index.fusion.across)
    assert gallery.reliability.std() > 0
    first, second = np.random.default_rng(0).integers(300, size=(2, 500))
    dense = compute_fused_scores(gallery, gallery, *odds).dense()
    expected = dense[gallery.order[first], gallery.order[second]]
    assert_allclose(compute_pair_scores(gallery, first, second, *odds), expected, atol=1e-3)


def test_pseudo_labels_weight_uncertain_sightings_less(noisy):
    train = noisy.part("train")
    weight = PseudoLabels.from_sightings(train, FusionSettings()).weight
    assert weight[train.variance > 1].max() < weight[train.variance == 1].min()
