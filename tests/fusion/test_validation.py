from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tfusion_plugin import FusionModel, Sightings, evaluate
from tfusion_plugin.data.simulator import Site, simulate


def shuffle_times(sightings, rows=slice(None)):
    time = sightings.time.copy()
    time[rows] = np.random.default_rng(0).permutation(time[rows])
    return replace(sightings, time=time)


def zero_times(sightings):
    return replace(sightings, time=np.zeros(len(sightings)))


def drop_times(sightings):
    return replace(sightings, time=np.full(len(sightings), np.nan))


def list_disabled_cameras(fusion):
    return fusion.clocks.names[fusion.clocks.timeline < 0, 0].tolist()


def compute_map_gain(model, query, gallery):
    """Return the fused mAP minus the better of raw cosines and the model without time."""
    normalized = gallery.features / np.linalg.norm(gallery.features, axis=1, keepdims=True)
    index = model.index(gallery)
    baselines = query.features @ normalized.T, index.scores(query, use_time=False)
    best = max(evaluate(scores, query, gallery).mAP for scores in baselines)
    return evaluate(index.scores(query), query, gallery).mAP - best


@pytest.mark.parametrize("corrupt", [shuffle_times, zero_times])
def test_fit_disables_uninformative_time(site, corrupt, caplog):
    site = corrupt(site.take(site.time < 3600))
    assert compute_map_gain(FusionModel.fit(site), site.part("query"), site.part("gallery")) > -0.01
    assert "Time is not used" in caplog.text


@pytest.mark.parametrize("corrupt", [shuffle_times, zero_times])
def test_index_disables_corrupted_gallery_times(model, query, gallery, corrupt, caplog):
    assert compute_map_gain(model, query, corrupt(gallery)) > -0.01
    assert "Time is not used" in caplog.text


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda s: shuffle_times(s, s.camera == 2),
        lambda s: replace(s, time=s.time + 900 * (s.camera == 2)),
    ],
    ids=["shuffled", "reset"],
)
def test_index_disables_only_corrupted_camera(model, query, gallery, corrupt, caplog):
    index = model.index(corrupt(gallery))
    assert list_disabled_cameras(index.calibrated.fusion) == ["2"]
    assert "camera 2" in caplog.text


def test_fit_disables_corrupted_camera(site):
    site = site.take(site.time < 3600)
    model = FusionModel.fit(shuffle_times(site, site.camera == 2))
    assert list_disabled_cameras(model.fusion) == ["2"]


def test_index_keeps_correct_clocks_even_without_gallery_matches(model, query, gallery, caplog):
    single_shot = gallery.take(np.unique(gallery.person, return_index=True)[1])
    assert min(compute_map_gain(model, query, g) for g in (gallery, single_shot)) > 15
    assert not caplog.text


def test_fit_raises_outlier_weight_for_returning_people(model):
    staff = simulate(Site(people=160, returning=1, duration=36_000, noise=1.2))
    staff_model = FusionModel.fit(staff)
    assert compute_map_gain(staff_model, staff.part("query"), staff.part("gallery")) > 0
    assert (
        model.fusion.across.outlier_weight
        < 0.1
        < 0.35
        < staff_model.fusion.across.outlier_weight
        < 0.7
    )


def test_index_recalibrates_overconfident_odds(query, gallery):
    # A network that has memorized the training people: the same transits, with far less noise.
    overfitted = FusionModel.fit(simulate(Site(people=400, noise=0.7)))
    index = overfitted.index(gallery)
    other_camera = query.camera[:, None] != gallery.camera
    expected_match_count = index.scores(query).dense().sigmoid().numpy()[other_camera].sum()
    assert expected_match_count == pytest.approx(
        (query.person[:, None] == gallery.person)[other_camera].sum(), rel=0.25
    )
    assert index.calibrated.fusion.across.curve != overfitted.fusion.across.curve


@cache
def fit_memorized_site(seed, people=500, duration=7200):
    """Return a site and its model, where the network has overfitted the training identities."""
    site = Site(people=people, duration=duration, recordings=3, noise=0.9, seed=seed)
    overfitted, regular = simulate(replace(site, noise=0.35)), simulate(site)
    is_train = (regular.split == "train")[:, None]
    sightings = replace(regular, features=np.where(is_train, overfitted.features, regular.features))
    return sightings, FusionModel.fit(sightings)


@pytest.mark.parametrize("seed", [0, 1, 4])
def test_index_tolerates_corrupted_times_with_overfitted_network(seed):
    memorized, model = fit_memorized_site(seed)
    query, gallery = memorized.part("query"), memorized.part("gallery")
    for corrupted in (shuffle_times(gallery), zero_times(gallery), drop_times(gallery)):
        assert compute_map_gain(model, query, corrupted) > -0.5
    assert compute_map_gain(model, query, gallery) > 2


def test_index_tolerates_stopped_clocks_if_one_is_too_small_to_detect():
    memorized, model = fit_memorized_site(0, people=240, duration=3600)
    query, gallery = memorized.part("query"), zero_times(memorized.part("gallery"))
    assert (model.index(gallery).calibrated.fusion.clocks.timeline >= 0).any()
    assert compute_map_gain(model, query, gallery) > -0.5


def test_fit_drops_within_patterns_if_timestamps_only_identify_recording():
    memorized, model = fit_memorized_site(0)
    assert FusionModel.fit(shuffle_times(memorized)).fusion.within.gain == 0
    assert model.fusion.within.gain > 0


def test_index_tolerates_false_detections(model, query, gallery):
    rng = np.random.default_rng(0)
    false_positives = gallery.take(rng.integers(len(gallery), size=len(gallery) // 5))
    noise = 0.05 * rng.standard_normal(false_positives.features.shape)
    false_positives = shuffle_times(
        replace(
            false_positives,
            features=rng.choice(false_positives.features[:10], len(false_positives)) + noise,
        )
    )
    both = Sightings.concatenate([gallery, false_positives])
    scores = model.score(query, both)[:, : len(gallery)], model.score(query, gallery)
    actual, expected = (evaluate(s, query, gallery).mAP for s in scores)
    assert actual > expected - 1


def test_index_refits_small_model_on_large_gallery(train, query, gallery):
    small = FusionModel.fit(train.take(train.person < 3))
    assert compute_map_gain(small, query, gallery) > 15


def test_index_keeps_small_model_if_gallery_has_no_matches(train, query, gallery):
    single_shot = gallery.take(np.unique(gallery.person, return_index=True)[1])
    small = replace(FusionModel.fit(train.take(train.person < 60)), row_count=10)
    assert compute_map_gain(small, query, single_shot) > 15


def simulate_station(seed, camera_count):
    """Like GRID: two images a person, and a gallery of distractors from two of the cameras."""
    rng, person_count, distractor_count = np.random.default_rng(seed), 250, 775
    first_camera = rng.integers(camera_count, size=person_count)
    first_time = rng.uniform(0, 10_000, person_count)
    person = np.r_[0:person_count, 0 : person_count + distractor_count]
    camera = np.r_[
        first_camera, (first_camera + 1) % camera_count, rng.integers(2, size=distractor_count)
    ]
    time = np.r_[
        first_time,
        first_time + rng.normal(20, 5, person_count),
        rng.uniform(0, 10_000, distractor_count),
    ]
    features = rng.normal(size=(person.max() + 1, 64))[person]
    features += 1.2 * rng.normal(size=features.shape)
    split = np.where(np.arange(len(person)) < person_count, "query", "gallery")
    split[person < person_count // 2] = "train"
    return Sightings(features, camera, time, person=person, split=split)


@pytest.mark.parametrize(("seed", "camera_count"), [(0, 6), (1, 6), (2, 6), (3, 6), (0, 12)])
def test_index_keeps_clocks_of_gallery_of_distractors(seed, camera_count, caplog):
    station = simulate_station(seed, camera_count)
    assert (
        compute_map_gain(FusionModel.fit(station), station.part("query"), station.part("gallery"))
        > 15
    )
    assert "sightings in the gallery" not in caplog.text
