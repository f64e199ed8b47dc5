from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tfusion_plugin import FusionModel, InputError, Sightings, evaluate
from tfusion_plugin import model as model_module
from tfusion_plugin.labels import select_keyframes
from tfusion_plugin.retrieval import topk

METHODS = ["calibrated", "paper"]


def compute_map(model, site):
    query, gallery = site.part("query"), site.part("gallery")
    return evaluate(model.score(query, gallery), query, gallery).mAP


def convert_to_datetimes(sightings, **columns):
    time = np.datetime64("2026-03-01") + sightings.time.astype("m8[s]")
    return replace(sightings, time=time, **columns)


@pytest.fixture(scope="module")
def baseline_map(early, early_models):
    return compute_map(early_models["calibrated"], early)


@pytest.fixture(scope="module")
def early(site):
    """The first 2,000 seconds of the site."""
    return site.take(site.time < 2000)


@pytest.fixture(scope="module")
def early_models(early):
    return {method: FusionModel.fit(early, method=method) for method in METHODS}


@pytest.mark.parametrize("method", METHODS)
def test_fit_ignores_labels_and_row_order(early, early_models, method):
    permuted = replace(early.take(np.argsort(early.person)), person=early.person)
    models = early_models[method], FusionModel.fit(permuted, method=method)
    assert_array_equal(*(model.score(early, early) for model in models))


def test_fit_ignores_row_order_with_tied_times_and_constant_feature(early):
    features = np.hstack([np.zeros((len(early), 1)), early.features])
    tied = replace(early, features=features, time=early.time // 30)
    first, second = (FusionModel.fit(s).fusion for s in (tied, tied.take(np.argsort(tied.person))))
    assert first.across.gain
    assert first.across.curve == second.across.curve


def test_fit_ignores_duplicate_frames(early, early_models):
    expected = early_models["calibrated"].fusion
    actual = FusionModel.fit(early.take(np.repeat(np.arange(len(early)), 30))).fusion
    assert expected.within.gain
    assert actual.across.curve == expected.across.curve
    assert_array_equal(actual.within.log_ratios, expected.within.log_ratios)


@pytest.mark.parametrize(
    "convert",
    [
        lambda s: {"time": s.time / 86_400 - 7},
        lambda s: {"time": (s.time * 1000).astype(np.int64) + 1_800_000_000_000},
        lambda s: {"time": np.datetime64("2026-03-01", "ns") + (s.time * 1e9).astype("m8[ns]")},
        lambda s: {"camera": np.array(["hall", "Yard", "door 10", "door 2", "ß", ""])[s.camera]},
        lambda s: {"features": s.features.astype(np.float64) * 1000},
        lambda s: {"time": np.where(np.arange(len(s)) % 1500 == 0, 1e18, s.time)},
    ],
    ids=["days", "epoch", "datetime", "names", "scale", "outliers"],
)
def test_fit_is_invariant_to_representation(early, baseline_map, convert):
    site = replace(early, **convert(early))
    assert compute_map(FusionModel.fit(site), site) == pytest.approx(baseline_map, abs=0.3)


def test_fit_seed_changes_samples_but_not_accuracy(site, model):
    other = FusionModel.fit(site, seed=1)
    assert other.fusion.across.curve != model.fusion.across.curve
    assert compute_map(other, site) == pytest.approx(compute_map(model, site), abs=0.3)


@pytest.mark.parametrize(
    "degenerate",
    [
        lambda s: s.take(s.camera == 0),
        lambda s: s.take([0, 1]),
        lambda s: s.take(np.flatnonzero(s.camera == 0)[:2]),
        lambda s: s.take(slice(30)),
        lambda s: replace(s, features=s.features[:, :1]),
        lambda s: replace(s, time=np.round(s.time / 1000)),
        lambda s: replace(s, time=np.where(np.arange(len(s)) == 0, 1e300, s.time)),
        lambda s: replace(s, time=np.where(s.camera == 0, np.nan, s.time)),
        lambda s: replace(s.take(slice(40)), camera=np.arange(40)),
        lambda s: replace(s.take(slice(200)), recording=np.arange(200)),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_scores_are_finite_on_degenerate_sites(early, degenerate):
    sightings = degenerate(early.part("train"))
    index, query = FusionModel.fit(sightings).index(sightings), sightings.take(slice(20))
    assert index.scores(query).dense().isfinite().all()
    assert index.reranked(query).dense().isfinite().all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_score_is_finite_for_small_model_and_large_gallery_without_times(train, gallery):
    model = FusionModel.fit(train.take(slice(len(gallery) // 6)))
    gallery = replace(gallery, time=np.full(len(gallery), np.nan))
    assert np.isfinite(model.score(gallery.take(slice(3)), gallery)).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("k", [1, 10, 10**6])
def test_search_equals_top_k_of_score(early_models, query, gallery, method, k, monkeypatch):
    monkeypatch.setattr(topk, "TILE_COLUMNS", 500)
    model, query = early_models[method], query.take(slice(100))
    scores, matches = model.score(query, gallery), model.search(query, gallery, k)
    assert_allclose(matches.scores, -np.sort(-scores)[:, :k], atol=1e-3)
    assert_allclose(np.take_along_axis(scores, matches.indices, 1), matches.scores, atol=1e-3)


def test_search_returns_empty_results_for_empty_sides(model, query, gallery):
    empty, index = query.take(slice(0)), model.index(gallery)
    assert index.search(empty).indices.shape == (0, 10)
    assert model.search(query, empty).indices.shape == (len(query), 0)
    assert index.reranked(empty).dense().shape == (0, len(gallery))


@pytest.mark.gpu
def test_gpu_results_equal_cpu_results(model, query, gallery):
    def compute_results(device):
        index = replace(model, device=torch.device(device)).index(gallery)
        return index.search(query).scores, evaluate(index.reranked(query), query, gallery).mAP

    on_cpu, on_gpu = compute_results("cpu"), compute_results("cuda")
    assert_allclose(on_cpu[0], on_gpu[0], atol=0.05)
    assert on_cpu[1] == pytest.approx(on_gpu[1], abs=0.1)


@pytest.mark.parametrize("method", METHODS)
def test_loaded_model_scores_the_same(early, early_models, method, tmp_path):
    model = early_models[method]
    model.save(tmp_path / "model")
    actual = FusionModel.load(tmp_path / "model").score(early, early)
    assert_array_equal(actual, model.score(early, early))


def test_loaded_model_links_the_same(early, early_models, tmp_path):
    model = early_models["calibrated"]
    model.fit_linker().save(tmp_path / "model")
    loaded, sample = FusionModel.load(tmp_path / "model"), early.take(slice(model.row_count // 4))
    assert loaded.linker
    assert_array_equal(loaded.identify(sample).confidence, model.identify(sample).confidence)


def test_save_fits_nothing_after_fit_linker(early_models, tmp_path, monkeypatch):
    model = early_models["calibrated"].fit_linker()
    monkeypatch.delattr(model_module, "learn_from_sightings")
    model.save(tmp_path / "model")
    assert FusionModel.load(tmp_path / "model").linker


def test_ranking_and_saving_never_fit_the_linker(early, tmp_path, monkeypatch):
    monkeypatch.delattr(model_module, "learn_from_sightings")
    model = FusionModel.fit(early)
    model.search(early, early)
    model.save(tmp_path / "model")
    assert FusionModel.load(tmp_path / "model").linker is None


def test_select_keyframes_samples_long_track_evenly():
    time = np.append(np.arange(100.0), [3, 4, 5, 5])
    features = np.arange(104.0)[:, None] + 1
    mask = select_keyframes(Sightings(features, [0] * 104, time, track=[7] * 100 + [8, 8, -1, -1]))
    assert np.flatnonzero(mask).tolist() == [*range(5, 100, 10), 100, 101, 102, 103]


def test_score_rejects_another_feature_dimension(model, query, gallery):
    with pytest.raises(InputError, match="same weights"):
        model.score(replace(query, features=query.features[:, :9]), gallery)


def test_score_rejects_another_network(model, query, gallery):
    with pytest.raises(InputError, match="same weights"):
        replace(model, network="old").score(query, replace(gallery, network="new"))


def test_fit_rejects_single_row(train):
    with pytest.raises(InputError, match="at least 2"):
        FusionModel.fit(train.take([0]))


def test_fit_rejects_too_many_cameras():
    with pytest.raises(InputError, match="limit is 1000"):
        FusionModel.fit(Sightings(np.ones((1001, 2)), range(1001), range(1001)))


@pytest.mark.parametrize(
    "keys", [{"rerank": True}, {"alpha": 0.5}, {"beta": 0.1}, {"top": 3}, {"window": 5}, {"k": 1}]
)
def test_fit_rejects_key_without_effect(train, keys):
    with pytest.raises(InputError, match=next(iter(keys))):
        FusionModel.fit(train, **keys)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, s: FusionModel.fit("site.npz"),
        lambda model, s: model.search(s.features, s),
        lambda model, s: model.score(s, s.features),
        lambda model, s: model.search(s, s, k=2.5),
    ],
)
def test_model_rejects_argument_of_wrong_type(model, query, call):
    with pytest.raises(InputError, match=r"Sightings|whole number|integer"):
        call(model, query)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, s: model.score(convert_to_datetimes(s), s),
        lambda model, s: model.search(s, convert_to_datetimes(s)),
        lambda model, s: model.index(s).reranked(convert_to_datetimes(s)),
        lambda model, s: model.link(convert_to_datetimes(s)),
        lambda model, s: replace(model, time_format="").score(convert_to_datetimes(s), s),
        lambda model, s: replace(model, time_format="").score(
            convert_to_datetimes(s, zoned=True), convert_to_datetimes(s, zoned=False)
        ),
    ],
)
def test_loaded_model_rejects_mixed_time_formats(model, query, call, tmp_path):
    model.for_ranking().save(tmp_path / "model.npz")
    with pytest.raises(InputError, match="in one form"):
        call(FusionModel.load(tmp_path / "model.npz"), query.take(slice(30)))
