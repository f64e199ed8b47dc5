from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tracker_errors import TRACKER_ERRORS, add_poster

from tfusion_plugin import FusionModel, InputError, Sightings, identify
from tfusion_plugin.arrays import renumber_labels
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.linking.metrics import compute_idf1

RNG = np.random.default_rng


def test_identify_finds_the_people_of_dense_tracks(dense_site, dense_identities):
    assert compute_idf1(dense_site.person, dense_identities.identity) > 0.95
    assert dense_identities.count_range[0] - 1 <= 30 <= dense_identities.count_range[1] + 1


def test_identify_numbers_identities_by_first_row(dense_identities):
    assert_array_equal(dense_identities.identity, renumber_labels(dense_identities.identity))


def test_identify_ignores_the_person_and_split_columns(dense_site, dense_identities):
    mislabelled = replace(dense_site, person=dense_site.person[::-1], split=None)
    assert_array_equal(identify(mislabelled).identity, dense_identities.identity)


@pytest.mark.parametrize("error_type", TRACKER_ERRORS)
def test_identify_tolerates_tracker_errors(dense_site, dense_identities, error_type):
    site = TRACKER_ERRORS[error_type](dense_site, RNG(0))
    baseline = compute_idf1(dense_site.person, dense_identities.identity)
    assert compute_idf1(site.person, identify(site).identity) > baseline - 0.03


def test_identify_is_invariant_to_row_order_camera_names_and_time_unit(
    dense_site, dense_identities
):
    order = RNG(0).permutation(len(dense_site))
    other = replace(
        dense_site, camera=np.array([*"dcba"])[dense_site.camera], time=dense_site.time * 25 + 1e6
    )
    assert (
        compute_idf1(dense_identities.identity[order], identify(other.take(order)).identity) > 0.99
    )


def test_identify_excludes_a_poster_and_logs_its_repairs(dense_site, caplog):
    site = add_poster(TRACKER_ERRORS["ids wrap"](dense_site, RNG(0)), RNG(0), 300)
    assert_array_equal(identify(site).identity < 0, site.person < 0)
    assert "300 detections" in caplog.text and "ids are split" in caplog.text


def test_identify_keeps_a_static_detection_that_is_named(dense_site):
    site = add_poster(TRACKER_ERRORS["ids wrap"](dense_site, RNG(0)), RNG(0), 300)
    assert identify(site, {len(site) - 1: "guard"}).identity[-1] >= 0


def test_identify_keeps_a_constant_appearance_whose_box_moves(dense_site):
    site = add_poster(dense_site, RNG(0), 300)
    box = np.tile([0.0, 0, 50, 100], (len(site), 1))
    assert (identify(replace(site, box=box)).identity[-300:] < 0).all()
    box[-300:, 0] = np.linspace(0, 500, 300)
    assert (identify(replace(site, box=box)).identity[-300:] >= 0).all()


@pytest.mark.parametrize("is_distant", [False, True])
def test_identify_separates_simultaneous_twins(dense_site, is_distant):
    twin = dense_site.take(dense_site.track == dense_site.track[0])
    camera = (twin.camera + 2 * is_distant) % 4
    site = Sightings.concatenate(
        [dense_site, replace(twin, camera=camera, track=twin.track + 10**6)]
    )
    identity = identify(site).identity
    assert identity[0] != identity[-1]


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("people", [2, 3])
def test_identify_is_exact_on_a_few_people(people, tracked):
    site = simulate(Site(people=people, visits=5, frame_rate=10, noise=0.8, look_alikes=1))
    identities = identify(site if tracked else replace(site, track=None))
    assert len(identities) == people and compute_idf1(site.person, identities.identity) == 1


def test_transits_are_negative_between_overlapping_views():
    site = simulate(Site(cameras=3, people=60, duration=400, transit=4, in_view=2, frame_rate=2))
    identities = identify(site)
    assert compute_idf1(site.person, identities.identity) > 0.9
    assert identities.transits()["gap"].median() == pytest.approx(-4, abs=1)


@pytest.mark.parametrize("times", ["none", "shuffled", "constant", "coarse"])
def test_identify_links_by_appearance_without_useful_times(times):
    site = simulate(Site(people=40, noise=0.7))
    shuffled = site.time + RNG(0).uniform(0, 1e4, site.track.max() + 1)[site.track]
    time = {
        "none": None,
        "shuffled": shuffled,
        "constant": 0 * site.time,
        "coarse": site.time // 60,
    }
    assert compute_idf1(site.person, identify(replace(site, time=time[times])).identity) > 0.9


def test_identify_gives_each_known_name_one_identity(dense_site, dense_identities):
    other_person = np.argmax(dense_site.person != dense_site.person[0])
    same = np.flatnonzero(
        (dense_identities.identity == dense_identities.identity[1])
        & (dense_site.track != dense_site.track[1])
    )
    in_track = np.flatnonzero(dense_site.track == dense_site.track[5])[-1]
    names = {0: "a", other_person: "a", 2: "b", same[0]: "c", 1: "d", 5: "e", in_track: "f"}
    identity = identify(dense_site, names).identity[list(names)]
    assert_array_equal(renumber_labels(identity), renumber_labels(np.array([*names.values()])))


def test_identify_learns_from_known_names():
    site = simulate(Site(people=100, noise=2.6, duration=1500))
    rest = site.person >= 60
    unsupervised, supervised = (
        identify(site, known) for known in (None, np.where(rest, -1, site.person))
    )
    idf1 = [
        compute_idf1(site.person[rest], result.identity[rest])
        for result in (unsupervised, supervised)
    ]
    assert idf1[1] > idf1[0] + 0.03


@pytest.mark.parametrize("known", [{-1: "a"}, {10**9: "a"}, {"0": "a"}, ["a"]])
def test_identify_rejects_known_names_without_a_row(dense_site, known):
    with pytest.raises(InputError, match="`known`"):
        identify(dense_site, known)


def test_confidence_is_the_fraction_of_exact_identities():
    site = simulate(Site(people=250, noise=1.8, duration=3000))
    identities = identify(site)
    row_counts = pd.crosstab(identities.identity, site.person).to_numpy()
    exact = (row_counts.max(1) == row_counts.sum(1)) & (
        row_counts.max(1) == row_counts.sum(0)[row_counts.argmax(1)]
    )
    is_confident = identities.confidence > np.median(identities.confidence)
    assert (
        0.3 < exact.mean() < 0.95 and exact[is_confident].mean() > exact[~is_confident].mean() + 0.1
    )
    assert identities.confidence.mean() == pytest.approx(exact.mean(), abs=0.15)


def test_people_and_transits_equal_a_manual_calculation():
    features = np.eye(2)[[0, 0, 0, 0, 1]] + 0.01 * RNG(0).random((5, 2))
    time = np.datetime64("2026-03-16T09:00") + np.array([0, 4, 10, 13, 2], "m8[s]")
    site = Sightings(
        features, ["door", "door", "hall", "hall", "hall"], time, track=[1, 1, 1, 1, 2]
    )
    identities = identify(site, ["a", "", "a", "", "b"])
    first = identities.people().iloc[0]
    assert (first["first_seen"], first["last_seen"]) == (time[0], time[3])
    assert first[["duration", "cameras", "tracks"]].tolist() == [13, "door > hall", 2]
    assert identities.transits().to_numpy().tolist() == [[0, "door", "hall", 6]]


def test_model_identify_improves_on_a_few_rows_also_after_loading(model, gallery, tmp_path):
    subset = gallery.take(gallery.time.argsort()[500:650])
    model = model.fit_linker()
    model.save(tmp_path / "model.npz")
    identities = model.identify(subset)
    assert compute_idf1(subset.person, identities.identity) > max(
        0.9, compute_idf1(subset.person, identify(subset).identity)
    )
    reloaded = FusionModel.load(tmp_path / "model.npz").identify(subset)
    assert_array_equal(reloaded.identity, identities.identity)
    assert_allclose(reloaded.confidence, identities.confidence, atol=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_identify_partitions_any_small_input_without_duplicates_in_a_frame(seed):
    rng = RNG(seed)
    count, dimension = [1, 2, 3, 7, 30, 120][seed % 6], rng.choice([2, 16])
    time = np.where(
        rng.random(count) < rng.choice([0, 0, 0.3, 1]), np.nan, rng.integers(9000, size=count)
    )
    optional = {
        name: rng.integers(-1, 9, count) for name in ("track", "recording") if rng.random() < 0.5
    }
    site = Sightings(
        rng.normal(size=(count, dimension)), rng.integers(3, size=count), time, **optional
    )
    identities = identify(site)
    assert {*identities.identity} == {*range(len(identities))} == {*identities.people()["identity"]}
    assert ((identities.confidence >= 0) & (identities.confidence <= 1)).all()
    rows = pd.DataFrame(
        {
            "time": time,
            "camera": site.camera,
            "recording": site.recording,
            "identity": identities.identity,
        }
    )
    assert not rows.dropna(subset="time").duplicated().any()


@pytest.mark.gpu
def test_identify_on_a_gpu_equals_the_cpu(dense_site):
    on_cpu, on_gpu = (identify(dense_site, device=device).identity for device in ("cpu", "cuda"))
    assert compute_idf1(on_cpu, on_gpu) > 0.99


@pytest.mark.parametrize("cause", ["nights", "recordings"])
def test_identify_tolerates_breaks_in_the_traffic(cause):
    site = simulate(Site(cameras=3, people=40, duration=500, noise=0.5, look_alikes=1))
    first = pd.Series(site.time).groupby(site.person).transform("min").to_numpy()
    part = np.unique(first, return_inverse=True)[1] // 10
    time = site.time + part * 86_400 if cause == "nights" else site.time - part * 125
    interrupted = replace(site, time=time, recording=None if cause == "nights" else part)
    assert compute_idf1(site.person, identify(interrupted).identity) > 0.95


def test_identify_links_untimed_untracked_near_duplicates():
    site = simulate(Site(people=60, noise=1.1))
    assert compute_idf1(site.person, identify(replace(site, time=None, track=None)).identity) > 0.6


def test_identify_finds_nobody_in_no_sightings():
    identities = identify(Sightings(np.zeros((0, 4)), camera=np.zeros(0, int)))
    assert (len(identities), identities.count_range) == (0, (0, 0))
    assert identities.people().empty and identities.transits().empty
