"""A fast subset of benchmarks/conditions.py."""

from dataclasses import replace

import numpy as np
import pytest
from conditions import CONDITIONS, Case, fit_model, measure_case, sample_case, shift_times

from tfusion_plugin.data.simulator import Site, simulate


@pytest.fixture(scope="module")
def case():
    return Case.from_site(simulate(Site(people=300, noise=1.3)))


@pytest.fixture(scope="module")
def measure_condition(case):
    return lambda name: measure_case(CONDITIONS[name](case))


@pytest.fixture(scope="module")
def baseline(measure_condition):
    return measure_condition("as it is")


@pytest.mark.parametrize(
    "name",
    [
        "queries shuffled",
        "half of the queries shuffled",
        "queries come back another day",
        "one image each, shuffled",
        "fitted on one camera",
    ],
)
def test_score_warns_and_matches_appearance_under_errors(measure_condition, name):
    result = measure_condition(name)
    assert result["fused rank-1"] > result["appearance rank-1"] - 0.5
    assert result["fused mAP"] > result["appearance mAP"] - 0.5
    assert result["warnings"]


@pytest.mark.parametrize("name", ["queries late", "queries a little late"])
def test_score_corrects_common_query_shift(measure_condition, baseline, name):
    assert measure_condition(name)["fused mAP"] > baseline["fused mAP"] - 0.5


def test_search_logs_common_query_shift(case, caplog):
    fit_model(case.train, 0).search(shift_times(case.query, 3600), case.gallery)
    assert caplog.records[-1].args[1] == pytest.approx(-3600, abs=2)


@pytest.mark.parametrize(
    "name", ["fitted on 30 people", "quiet gallery", "short gallery", "gallery of two days"]
)
def test_score_is_calibrated_for_each_gallery(measure_condition, name):
    assert measure_condition(name)["calibration error"] < 0.06


@pytest.mark.parametrize("name", ["half not in the gallery", "nobody in the gallery"])
def test_score_gives_absent_people_no_confident_match_or_warning(measure_condition, name):
    result = measure_condition(name)
    assert result["absent above 0.9"] <= 3
    assert not result["warnings"]


def test_search_logs_nothing_for_short_windows_of_training_rows(case, caplog):
    model = fit_model(case.train, 0)
    for window in np.array_split(case.train.time.argsort(), 12):
        model.search(case.train.take(window), case.train.take(window))
    assert not caplog.text


def test_search_logs_nothing_for_one_camera_searched_with_itself(case, caplog):
    model = fit_model(case.train, 0)
    for camera in range(6):
        rows = replace(case.train.take(case.train.camera == camera), track=None).take(slice(150))
        model.search(rows, rows)
    assert not caplog.text


def test_fit_is_invariant_to_camera_names(measure_condition, baseline):
    assert measure_condition("same: cameras renamed") == pytest.approx(baseline)


@pytest.mark.parametrize("seed", range(4))
def test_score_matches_appearance_under_random_conditions(seed):
    result = measure_case(sample_case(seed)[1])
    assert result["fused mAP"] > result["appearance mAP"] - 0.5
