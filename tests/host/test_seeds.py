"""Repeating a run with `train.seeds`, and the history of a run's tests."""

import json
import shutil
from statistics import fmean

import pytest
import torch
import torchreid
from torch.testing import assert_close

from tfusion_plugin import FusionEvaluator, cli
from tfusion_plugin.host.data.datasets import DATASETS
from tfusion_plugin.host.data.simulated import Simulated


def read_json(path):
    return json.loads(path.read_text())


def read_map(directory):
    return read_json(directory / "results.json")["simulated"]["rows"]["visual"]["mAP"]


def read_weights(directory, epoch):
    return torch.load(directory / "model" / f"model.pth.tar-{epoch}")["state_dict"]


def read_tested_epochs(directory):
    return [entry["epoch"] for entry in read_json(directory / "results_history.json")]


def test_each_seed_equals_a_separate_run(train):
    repeated = train("model.name tiny train.seeds 3,5").directory
    for seed in (3, 5):
        expected = train(f"model.name tiny train.seed {seed}").weights(1)
        assert_close(read_weights(repeated / f"seed{seed}", 1), expected, rtol=0, atol=0)


def test_seeds_report_their_mean(train, capsys):
    directory = train("model.name tiny train.seeds 1,2").directory
    first, second = (read_map(directory / f"seed{seed}") for seed in (1, 2))
    assert first != second and read_map(directory) == pytest.approx((first + second) / 2)
    assert (
        f"{(first + second) / 2:.1f} ± {abs(first - second) / 2**0.5:.1f}"
        in capsys.readouterr().out
    )


def test_seeds_resume_unfinished_and_missing_seeds(train):
    keys = "model.name tiny train.max_epoch 2 test.eval_freq 1 train.seeds 1,2,3"
    uninterrupted = train(keys)
    expected = uninterrupted.results
    shutil.rmtree(uninterrupted.directory / "seed3")
    (uninterrupted.directory / "seed2/model/model.pth.tar-2").unlink()
    (uninterrupted.directory / "results.json").unlink()
    resumed = train(f"{keys} model.resume auto data.save_dir {uninterrupted.directory}")
    assert resumed.results == expected


def test_saved_config_tests_each_seed_again(train):
    run = train("model.name tiny train.seeds 1,2")
    expected, (config_path,) = run.results, run.directory.glob("train-*.yaml")
    (run.directory / "results.json").unlink()
    cli.main(f"train --config-file {config_path} test.evaluate True model.resume auto".split())
    assert run.results == expected


@pytest.mark.usefixtures("fast_rounds")
def test_seeds_nest_stages_and_folds(train, busy_root, tmp_path, monkeypatch, capsys):
    class Folded(Simulated):
        def __init__(self, split_id, **kwargs):
            super().__init__(**kwargs)
            self.query = self.query[split_id::2]

    monkeypatch.setitem(DATASETS["image"], "simulated", Folded)
    directory = tmp_path / "run"
    keys = f"""model.name tiny data.root {busy_root} data.save_dir {directory} train.seeds 1,2
        data.folds 2 adapt.method rank adapt.rounds_after_source 1 fusion.method paper"""
    train(keys)
    final_maps = [*map(read_map, directory.glob("seed*/adapted/fold*"))]
    assert len({*final_maps}) == 4 and read_map(directory) == pytest.approx(fmean(final_maps))

    (directory / "results.json").unlink()
    train(f"{keys} test.evaluate True model.resume auto")
    assert read_map(directory) == pytest.approx(fmean(final_maps))

    capsys.readouterr()
    cli.main(["compare", str(directory), "--format", "csv"])
    assert f"{directory}/adapted,simulated,visual,2,2," in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("train.seeds 1,1", "must not repeat"),
        ("train.seeds 1,-2", "at least 0"),
        ("train.seeds 1,x", "an integer"),
        ("train.seeds 1,2 train.seed 3", "train.seed has no effect"),
        ("train.seeds 1,2 test.evaluate True", "model.resume auto"),
    ],
)
def test_seeds_reject_invalid_keys(get_train_error, keys, message):
    assert message in get_train_error(keys)


def test_seeds_reject_a_single_checkpoint(train, get_train_error):
    path = train("model.name tiny").path(1)
    assert "model.resume auto" in get_train_error(
        f"model.name tiny train.seeds 1,2 model.resume {path}"
    )


def test_seeds_reject_the_directory_of_a_single_run(train, get_train_error):
    keys = f"model.name tiny train.seeds 1,2 data.save_dir {train('model.name tiny').directory}"
    assert "without train.seeds" in get_train_error(keys)


def test_history_keeps_every_test_of_every_target(train):
    keys = "model.name tiny data.targets simulated,simulated_source"
    run = train(f"{keys} train.max_epoch 3 test.eval_freq 2")
    expected = [
        {"epoch": epoch, "target": target} | result
        for epoch, results in ((2, train(f"{keys} train.max_epoch 2").results), (3, run.results))
        for target, result in results.items()
    ]
    assert read_json(run.directory / "results_history.json") == expected


def test_history_continues_across_resumes_without_duplicates(train, tmp_path):
    keys = f"model.name tiny test.eval_freq 1 model.resume auto data.save_dir {tmp_path}"
    for extra in (
        "train.max_epoch 2",
        "train.max_epoch 3",
        "train.max_epoch 3",
        "test.evaluate True",
    ):
        train(f"{keys} {extra}")
    assert read_tested_epochs(tmp_path) == [1, 2, 3]


def test_history_of_a_restarted_run_drops_the_earlier_tests(train, tmp_path):
    keys = f"model.name tiny train.max_epoch 2 data.save_dir {tmp_path}"
    train(f"{keys} test.eval_freq 1")
    shutil.rmtree(tmp_path / "model")
    assert read_tested_epochs(train(keys).directory) == [2]


@pytest.mark.usefixtures("fast_rounds")
def test_history_of_adaptation_starts_at_epoch_0(train, busy_root):
    run = train(f"model.name tiny data.root {busy_root} adapt.method contrast")
    assert read_tested_epochs(run.directory) == [0, 1]


def test_history_is_kept_by_the_evaluator_in_a_torchreid_engine(engine, tmp_path):
    class MixedEngine(FusionEvaluator, torchreid.engine.ImageTripletEngine):
        precision = "float32"

    source = engine("model.name tiny")
    mixed = MixedEngine(
        source.datamanager,
        source.model,
        source.optimizer,
        scheduler=source.scheduler,
        use_gpu=False,
    )
    mixed.run(str(tmp_path / "log"), max_epoch=2, eval_freq=1)
    assert read_tested_epochs(tmp_path / "log") == [1, 2]
