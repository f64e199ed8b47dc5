"""Compatibility with files of each format version, from a simulated site. Never regenerate them."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from tfusion_plugin import FusionModel, Sightings
from tfusion_plugin.linking.metrics import compute_idf1

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("method", ["calibrated", "paper"])
def test_version_1_model_reproduces_stored_scores(method):
    sightings = Sightings.load(STORED / "features-1.npz")
    scores = FusionModel.load(STORED / f"{method}-1.npz").score(sightings, sightings)
    expected = np.load(STORED / "scores-1.npz")[method]
    if method == "calibrated":  # extreme log-odds depend on the gallery; compare probabilities
        scores, expected = expit(scores), expit(expected)
    assert_allclose(scores, expected, atol=0.02)


@pytest.mark.parametrize("method", ["calibrated", "paper"])
def test_version_1_model_keeps_its_arrays_when_saved(method, tmp_path):
    FusionModel.load(STORED / f"{method}-1.npz").save(tmp_path / "new.npz")
    old, new = np.load(STORED / f"{method}-1.npz"), np.load(tmp_path / "new.npz")
    for name in old:
        if name != "format_version" and not name.startswith("fusion.usual_"):
            assert_array_equal(new[name], old[name])


def test_version_2_model_keeps_its_arrays_in_version_3(tmp_path):
    FusionModel.load(STORED / "calibrated-2.npz").save(tmp_path / "new.npz")
    old, new = np.load(STORED / "calibrated-2.npz"), np.load(tmp_path / "new.npz")
    for name in {*old} - {"format_version", "fusion.linker.going_on"}:
        assert_array_equal(new[name], old[name])
    assert new["format_version"] == 3


def test_version_2_model_derives_new_fraction_from_going_on(tmp_path):
    arrays = dict(np.load(STORED / "calibrated-2.npz"))
    # Of 100 tracks, 20 end a person, 60 have a transit and 20 a return: half of 40 are new.
    arrays["fusion.linker.going_on"][0], arrays["fusion.linker.weights"][-1] = 0.8, 0.25
    np.savez(tmp_path / "old.npz", **arrays)
    assert FusionModel.load(tmp_path / "old.npz").linker.new_fraction == pytest.approx(0.5)


def test_version_2_model_links():
    model = FusionModel.load(STORED / "calibrated-2.npz")
    sightings = Sightings.load(STORED / "few-2.npz")
    assert model.linker and compute_idf1(sightings.person, model.link(sightings)) > 0.8
