from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tfusion_plugin import FusionModel, evaluate
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.fusion.diagnosis import tabulate_clock_offsets
from tfusion_plugin.synchronization.estimation import estimate_aligned_times

TRANSIT_TIME = Site().transit


def compute_map(model, site):
    query, gallery = site.part("query"), site.part("gallery")
    return evaluate(model.score(query, gallery), query, gallery).mAP


def get_offsets(model):
    return [offset for *_, offset in tabulate_clock_offsets(model.fusion)]


@pytest.fixture(scope="module")
def baseline_map(model, site):
    return compute_map(model, site)


def test_fit_recovers_camera_offsets(site, baseline_map):
    errors = np.array([0, 3600, -500, 86_400, 1.7e9, 0])
    shifted = replace(site, time=site.time + errors[site.camera])
    model = FusionModel.fit(shifted)
    # One-way traffic cannot be distinguished from an offset.
    assert_allclose(get_offsets(model), -errors, atol=2 * TRANSIT_TIME)
    assert compute_map(model, shifted) > baseline_map - 1.5


def test_alignment_corrects_one_camera_among_many():
    site = simulate(Site(cameras=12, people=500, images=1, noise=1.1))
    shifted = replace(site, time=site.time + 3600 * (site.camera == 5))
    offset = estimate_aligned_times(shifted, torch.device("cpu"), seed=0) - site.time
    assert np.ptp(offset) < 2 * TRANSIT_TIME
    assert np.ptp(offset[site.camera != 5]) < 1e-6


def test_fit_keeps_correct_clocks(model):
    assert set(get_offsets(model)) == {0}


@pytest.mark.parametrize("seed", range(3))
def test_fit_finds_no_offset_in_two_way_traffic_of_small_site(seed):
    small = simulate(Site(cameras=4, people=120, images=5, duration=1200, spread=0.05, seed=seed))
    assert set(get_offsets(FusionModel.fit(small))) == {0}


def test_fit_links_recordings_of_different_lengths(site, baseline_map):
    length = np.array([2000, 3000, 4000, 2500, 9000, 3700])[site.camera]
    split = replace(site, recording=site.time // length, time=site.time % length)
    assert compute_map(FusionModel.fit(split), split) > baseline_map - 3


def test_fit_recovers_camera_offsets_across_short_recordings(site, baseline_map):
    time = site.time + np.array([0, 3600, -500, 900, 70, 0])[site.camera]
    split = replace(site, time=time, recording=time // 600)
    assert compute_map(FusionModel.fit(split), split) > baseline_map - 1.5


@pytest.fixture(scope="module")
def restarting():
    return simulate(Site(people=540, recordings=3, clock_offset=400, duration=2400, noise=1.2))


@pytest.fixture(scope="module")
def restarting_model(restarting):
    return FusionModel.fit(restarting)


def test_fit_keeps_unlinked_recordings_on_separate_timelines(restarting_model):
    rows = tabulate_clock_offsets(restarting_model.fusion)
    assert len({(recording, timeline) for _, recording, timeline, _ in rows}) == 3
    assert len(set(restarting_model.fusion.clocks.timeline)) == 3


def test_score_ignores_time_deltas_between_timelines(restarting, restarting_model):
    query, gallery = restarting.part("query"), restarting.part("gallery")
    query, gallery = query.take(query.recording == 0), gallery.take(gallery.recording == 1)
    reversed_query = replace(query, time=query.time[::-1])
    actual, expected = (restarting_model.score(q, gallery) for q in (reversed_query, query))
    assert_allclose(actual, expected, atol=1e-3)


@pytest.fixture(scope="module")
def last_recording(restarting):
    """The third recording, and its mAP under a model that was fitted on it."""
    rows = restarting.take(restarting.recording == 2)
    return rows, compute_map(FusionModel.fit(rows), rows)


@pytest.mark.parametrize("recording_count", [1, 2])
def test_index_aligns_new_recordings(restarting, last_recording, recording_count):
    model = FusionModel.fit(restarting.take(restarting.recording < recording_count))
    rows, expected = last_recording
    assert compute_map(model, rows) > expected - 2


@pytest.mark.parametrize(("column", "step"), [("time", 30 * 86_400), ("recording", 1)])
def test_score_is_invariant_to_date_in_tiny_gallery(model, query, gallery, column, step):
    gallery = gallery.take(slice(15))
    later = [replace(side, **{column: getattr(side, column) + step}) for side in (query, gallery)]
    assert_allclose(model.score(*later), model.score(query, gallery), atol=1e-3)


def test_score_uses_appearance_alone_for_new_camera(site, query, gallery, caplog):
    index = FusionModel.fit(site.take(site.camera != 3)).index(gallery)
    fused, visual = (index.scores(query, use_time).dense().numpy() for use_time in (True, False))
    is_new = query.camera == 3
    assert_allclose(fused[is_new], visual[is_new], atol=1e-3)
    assert_array_equal(*(scores[:, gallery.camera == 3].argmax(1) for scores in (fused, visual)))
    assert np.abs(fused - visual)[~is_new].mean() > 1
    assert "not seen camera 3" in caplog.text
