import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from yaml import safe_load

from tfusion_plugin import FusionModel, Sightings, cli
from tfusion_plugin.adaptation.pseudo_labels import PseudoLabels
from tfusion_plugin.host.config.defaults import ADAPTATION_DEFAULTS
from tfusion_plugin.host.config.loading import flatten_config, load_config
from tfusion_plugin.host.config.stages import get_fold_directory, split_stages
from tfusion_plugin.host.data.datasets import DATASETS
from tfusion_plugin.host.data.simulated import Simulated
from tfusion_plugin.host.engine import adaptation
from tfusion_plugin.host.engine.checkpoints import Checkpoints
from tfusion_plugin.host.workflows.resolving import resolve_run_config

METHODS = ["adapt.method contrast", "adapt.method rank"]


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def linked_site(busy_root, monkeypatch):
    """Keys for short rounds, with a source dataset that is not on disk."""
    monkeypatch.setattr(adaptation, "MIN_STEPS", 1)
    return f"data.root {busy_root} data.sources viper model.name tiny train.batch_size 24"


@pytest.fixture(scope="module")
def pseudo_label_cache():
    return {}


@pytest.fixture
def site(linked_site, fast_rounds, pseudo_label_cache, monkeypatch):
    """The keys of `linked_site`, with pseudo-labels memoized, as most runs start identically."""
    compute_labels = PseudoLabels.from_sightings

    def get_cached_labels(sightings, *arguments):
        columns = [column.tobytes() for column in sightings.get_columns().values()]
        key = *columns, sightings.network, *arguments
        if key not in pseudo_label_cache:
            pseudo_label_cache[key] = compute_labels(sightings, *arguments)
        return pseudo_label_cache[key]

    monkeypatch.setattr(PseudoLabels, "from_sightings", get_cached_labels)
    return linked_site


@pytest.mark.parametrize(
    ("method", "gpu"), [("rank", False), pytest.param("contrast", True, marks=pytest.mark.gpu)]
)
@pytest.mark.usefixtures("no_linker")
def test_default_adaptation_raises_map(busy_root, tmp_path, method, gpu):
    keys = f"""data.root {busy_root} data.targets simulated data.save_dir {tmp_path} use_gpu {gpu}
        data.height 64 data.width 32 model.name tiny
        adapt.method {method} train.max_epoch 2"""
    cli.main(["train", *keys.split()])
    start, *_, end = torch.load(tmp_path / "model" / "model.pth.tar-2")["rounds"]
    # `rank` gains about 30%, depending on the hardware's rounding.
    assert end["rows"]["visual"]["mAP"] > 1.15 * start["rows"]["visual"]["mAP"]
    assert (tmp_path / "rounds.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("fast_rounds")
def test_adaptation_ignores_person_ids(train, linked_site, market, busy_root, tmp_path, method):
    """Names begin with the id, so this also changes the order of files and the count of people."""
    original = market(tmp_path / "original", root=busy_root)
    scrambled = market(tmp_path / "scrambled", lambda person, row: row * 7 % 31, busy_root)
    first, second = (
        train(f"{linked_site} {method} {dataset}") for dataset in (original, scrambled)
    )
    assert not first.rounds[1]["undone"]
    assert_equal(first.weights(1), second.weights(1))


@pytest.mark.parametrize(("keys", "smoothing"), [("", 0), ("loss.softmax.label_smooth True", 0.1)])
def test_contrast_smooths_labels_only_on_request(engine, site, keys, smoothing):
    assert engine(f"{site} adapt.method contrast {keys}").objective.contrast.smoothing == smoothing


@pytest.mark.parametrize(
    ("key", "value", "smoothed"), [("half_size", "0.5", True), ("rounds_after_source", "1", False)]
)
def test_split_stages_shares_label_smoothing_only_between_adaptation_stages(key, value, smoothed):
    keys = f"adapt.method contrast loss.softmax.label_smooth True adapt.{key} {value}"
    both = split_stages(load_config(options=keys.split()))
    assert [stage.loss.softmax.label_smooth for stage in both] == [True, smoothed]


@pytest.mark.parametrize("method", METHODS)
def test_resumed_adaptation_equals_an_uninterrupted_one(train, site, method):
    keys = f"{site} {method} train.max_epoch 2 test.eval_freq 1"
    uninterrupted = train(keys)
    resumed = train(f"{keys} model.resume {uninterrupted.path(1)}")
    assert_equal(resumed.weights(2), uninterrupted.weights(2))
    assert resumed.rounds == uninterrupted.rounds and not uninterrupted.rounds[2]["undone"]


def test_resumed_adaptation_keeps_its_optimizer_and_sampler(train, get_train_error, site):
    keys = f"{site} adapt.method contrast train.max_epoch 2 test.eval_freq 1"
    uninterrupted = train(f"{keys} train.optim adam sampler.num_instances 4")
    keys += f" model.resume {uninterrupted.path(1)}"
    assert_equal(train(keys).weights(2), uninterrupted.weights(2))
    for other in ("sgd", "muon", "adamw", "amsgrad"):
        assert "whose optimiser is adam." in get_train_error(f"{keys} train.optim {other}")


@pytest.mark.parametrize(
    ("key", "stored", "default"),
    [("sampler.num_instances", 4, 1), ("loss.distribution.weight_kl", 0.001, "auto")],
)
@pytest.mark.parametrize("folds", [1, 2])
def test_explicit_key_overrides_the_checkpoint_even_at_its_default(
    tmp_path, key, stored, default, folds
):
    keys = f"adapt.method contrast data.save_dir {tmp_path} data.folds {folds} model.resume auto"
    cfg = load_config(options=f"{keys} {key} {stored}".split())
    state = {"state_dict": {"weight": torch.ones(1)}, "epoch": 1, "config": safe_load(cfg.dump())}
    Checkpoints(get_fold_directory(cfg, 0)).save(state, None)
    for extra, expected in (("", stored), (f"{key} {default}", default)):
        assert (
            dict(flatten_config(resolve_run_config("", f"{keys} {extra}".split(), {})))[key]
            == expected
        )


def test_second_stage_resumes_with_its_original_defaults(train, site, tmp_path, monkeypatch):
    keys = f"""{site} data.sources simulated_source data.save_dir {tmp_path / "run"}
        model.resume auto loss.name triplet train.optim sgd
        adapt.method contrast adapt.rounds_after_source"""
    with monkeypatch.context() as patch:
        patch.setitem(ADAPTATION_DEFAULTS["contrast"], "train.optim", "adam")
        train(f"{keys} 1")
    second = torch.load(train(f"{keys} 2").directory / "adapted/model/model.pth.tar-2")
    assert second["config"]["train"]["optim"] == "adam"


def test_adaptation_rounds_a_batch_size_of_1_up_for_batch_norm(engine, site, tmp_path, monkeypatch):
    training_engine, sizes = engine(f"{site} adapt.method contrast train.batch_size 1"), []
    monkeypatch.setattr(
        training_engine,
        "_train_epoch",
        lambda loader, _: sizes.append(loader.batch_size) or {"": 1.0},
    )
    training_engine.run(save_dir=tmp_path / "run", max_epoch=1)
    assert sizes == [2]


def test_checkpoint_has_the_fusion_model_of_its_weights(train, options, linked_site, tmp_path):
    run = train(f"{linked_site} adapt.method contrast train.max_epoch 2")
    names = {path.name for path in (run.directory / "model").iterdir()}
    assert names == {"model.pth.tar-2", "model.pth.tar-2.fusion.npz"}
    keys = options(f"{linked_site} model.load_weights {run.path(2)}")
    cli.main(["extract", "simulated", "--out", str(tmp_path / "features.npz"), *keys])
    model = FusionModel.load(f"{run.path(2)}.fusion.npz")
    assert model.network == Sightings.load(tmp_path / "features.npz").network
    assert model.linker and not FusionModel.load(run.directory / "fusion_simulated.npz").linker


def test_regressions_are_rolled_back_and_stop_the_run(train, engine, site, monkeypatch, capsys):
    def zero_weights(self, *_):
        for parameter in self.model.parameters():
            parameter.data.zero_()
        return {"loss": 1.0}

    monkeypatch.setattr(adaptation.ImageAdaptationEngine, "_train_epoch", zero_weights)
    keys = f"{site} adapt.method contrast train.max_epoch 5"
    run = train(keys)
    assert_equal(run.weights(2), engine(keys).model.state_dict())
    assert run.results["simulated"]["rows"] == run.rounds[0]["rows"]
    printed = capsys.readouterr().out
    assert printed.count("This round is undone") == 2 and "made things worse" in printed
    assert len(train(f"{keys} model.resume {run.path(2)}").rounds) == 3


def test_extended_cosine_keeps_the_learning_rate_backoff(train, site, monkeypatch):
    monkeypatch.setattr(
        adaptation, "detect_regression", lambda rounds, new: "worse" * (len(rounds) == 1)
    )
    keys = f"{site} adapt.method contrast train.lr 0.001 test.eval_freq 1 train.max_epoch"
    longer = train(f"{keys} 3 model.resume {train(f'{keys} 1').path(1)}")
    lr = torch.load(longer.path(2))["optimizer"]["param_groups"][0]["lr"]
    assert lr == pytest.approx(0.001 * 0.5 * 0.25)  # the halving, and (1 + cos(2π/3)) / 2


def test_ranking_stops_when_the_loss_converges(train, site):
    run = train(f"{site} adapt.method rank adapt.tolerance 1 train.max_epoch 5")
    assert len(run.rounds) == 3 and run.path(2).exists()


def test_adaptation_without_pseudo_labels_saves_no_weights(get_train_error, root, tmp_path):
    for person, path in enumerate(sorted((root / "simulated").glob("*/*"))):
        *fields, _ = path.stem.split("_")
        copy = (
            tmp_path
            / "simulated"
            / path.parent.name
            / f"{'_'.join(fields)}_{person * 7919 % 997}.png"
        )
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    keys = f"adapt.method contrast data.root {tmp_path} data.save_dir {tmp_path / 'run'}"
    assert "nothing to learn" in get_train_error(keys)
    assert not (tmp_path / "run" / "model").exists()


def test_paper_protocol_trains_the_verifier_in_the_second_stage(train, site):
    source = "data.sources simulated_source model.name siamese_tiny loss.name siamese"
    run = train(
        f"{site} {source} adapt.method rank adapt.rounds_after_source 1 fusion.method paper"
    )
    adapted = torch.load(run.directory / "adapted" / "model" / "model.pth.tar-1")
    assert adapted["config"]["model"]["load_weights"] == str(run.path(1))
    head = "verifier.score.weight"
    assert (adapted["state_dict"][head] != run.weights(1)[head]).any()


def test_unlabelled_target_adapts_like_a_labelled_one(train, site, monkeypatch):
    class Unlabelled(Simulated):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.train[:] = [(path, -1, *rest) for path, _, *rest in self.train]
            self.query[:] = self.gallery[:] = self.train[:1]

    labelled = train(f"{site} {METHODS[0]}")
    monkeypatch.setitem(DATASETS["image"], "simulated", Unlabelled)
    run = train(f"{site} {METHODS[0]}")
    assert_equal(run.weights(1), labelled.weights(1))
    assert [entry["rows"] for entry in run.rounds] == [{}, {}]


def test_staged_folds_adapt_resume_and_test(train, get_train_error, site, tmp_path, monkeypatch):
    class Folded(Simulated):
        def __init__(self, split_id, **kwargs):
            super().__init__(**kwargs)
            self.query = self.query[split_id::2]

    monkeypatch.setitem(DATASETS["image"], "simulated", Folded)
    flags = ["--config-file", Path(__file__).parents[2] / "configs/tfusion_viper_to_grid.yaml"]
    keys = f"""{site} data.sources simulated_source model.name siamese_tiny data.folds 2
        adapt.rounds_after_source 1 data.save_dir {tmp_path} model.resume auto"""
    train(keys, flags)
    results = (tmp_path / "adapted" / "results.json").read_text()
    assert results != (tmp_path / "results.json").read_text()
    assert len(list(tmp_path.glob("adapted/fold*/train-*.yaml"))) == 2
    for again in ("", "test.evaluate True"):
        (tmp_path / "adapted" / "results.json").unlink()
        train(f"{keys} {again}", flags)
        assert (tmp_path / "adapted" / "results.json").read_text() == results
    assert "has since trained" in get_train_error(f"{keys} train.max_epoch 2", flags)


def test_half_size_stages_equal_two_runs(train, site, monkeypatch):
    monkeypatch.setattr(adaptation, "detect_regression", lambda *rounds: "")
    keys = f"{site} adapt.method contrast"
    both = train(staged := f"{keys} train.max_epoch 2 adapt.half_size 0.5")
    small = train(f"{keys} data.height 32 data.width 16")
    full = train(f"{keys} model.load_weights {small.path(1)}")
    adapted = both.directory / "adapted"
    assert_equal(torch.load(adapted / "model/model.pth.tar-1")["state_dict"], full.weights(1))
    (adapted / "results.json").unlink()
    train(f"{staged} data.save_dir {both.directory} model.resume auto test.evaluate True")
    assert json.loads((adapted / "results.json").read_text()) == full.results


def test_stage_without_pseudo_labels_reports_its_starting_weights(train, monkeypatch, capsys):
    monkeypatch.setattr("tfusion_plugin.adaptation.pseudo_labels.MIN_CROSS_CAMERA_PEOPLE", 1000)
    run = train("model.name tiny adapt.method rank adapt.rounds_after_source 1")
    assert json.loads((run.directory / "adapted" / "results.json").read_text()) == run.results
    assert "nothing to learn" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("size", "keys", "expected"),
    [(0.04, "", 0.001), (0.17, "", 0.004), (0.17, "train.lr 1e-3", 0.001)],
)
def test_auto_learning_rate_follows_the_weight_scale(engine, site, tmp_path, size, keys, expected):
    keys = f"{site} adapt.method contrast {keys}"
    tensors = engine(keys).model.state_dict()
    sized = {name: size * t.sign() if t.ndim > 1 else t for name, t in tensors.items()}
    torch.save(sized, tmp_path / "sized.pth")
    assert (
        engine(f"{keys} model.load_weights {tmp_path / 'sized.pth'}").get_current_lr() == expected
    )


def test_adaptation_defaults_yield_to_explicit_keys():
    assert load_config(options=["adapt.method", "rank"]).train.max_epoch == 3
    assert (
        load_config(options=["train.max_epoch", "60", "adapt.method", "rank"]).train.max_epoch == 60
    )
    keys = ["adapt.method", "rank", "adapt.rounds_after_source", "2", "train.batch_size", "10"]
    source, adapted = (stage.train for stage in split_stages(load_config(options=keys)))
    assert (source.max_epoch, source.batch_size) == (60, 10)
    assert (adapted.max_epoch, adapted.batch_size % 3) == (2, 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("adapt.method cluster", "one of: contrast, rank"),
        ("adapt.method contrast fusion.method paper", "needs probabilities"),
        ("adapt.method rank", "multiple of 3"),
        ("adapt.method contrast data.targets simulated,simulated_source", "one site"),
        ("adapt.method contrast model.name pcb_p4", "several embeddings"),
        ("adapt.method contrast train.fixbase_epoch 1", "Set it to 0"),
        ("adapt.method rank adapt.rounds_after_source 1 model.resume x", "model.resume auto"),
        ("data.folds 2 model.resume x", "model.resume auto"),
    ],
)
def test_adaptation_rejects_invalid_keys(get_train_error, keys, message):
    assert message in get_train_error(keys)


def test_adaptation_rejects_resuming_a_supervised_run(train, get_train_error, site):
    supervised = train("model.name tiny").path(1)
    assert "model.load_weights" in get_train_error(f"{site} {METHODS[0]} model.resume {supervised}")


def test_spatiotemporal_batches_span_cameras_and_change_each_epoch(engine):
    keys = "sampler.train_sampler SpatioTemporalSampler loss.name triplet"
    training_engine = engine(
        f"{keys} model.name tiny data.transforms random_patch"
    )  # its batches carry paths and cameras
    batches = []
    for training_engine.epoch in (0, 1):
        batches.append(next(iter(training_engine._draw_batches(training_engine.train_loader)[0])))
    assert batches[0]["impath"] != batches[1]["impath"]
    people, cameras = (batches[0][key].view(-1, 4) for key in ("pid", "camid"))
    assert (people == people[:, :1]).all() and (cameras != cameras[:, :1]).any(1).all()
