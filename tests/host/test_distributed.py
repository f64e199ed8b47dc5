"""Two processes on one node."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from child_processes import accept_every_round, run_two_ranks, save_tested_features
from torch.testing import assert_close

from tfusion_plugin import Sightings, cli
from tfusion_plugin.host.engine import adaptation

# No batch norm and no augmentation, so that each image's gradient is the same in any process.
# An epoch is one step.
TRAINING_KEYS = """data.transforms [] train.optim sgd train.lr 0.001 train.max_epoch 2
    train.batch_size 32"""


def compute_relative_error(actual, expected, initial):
    """Return the distance between two state dicts, divided by that of `expected` from `initial`."""
    actual_update, expected_update = (
        torch.cat([(weights[name] - initial[name]).flatten() for name in initial])
        for weights in (actual, expected)
    )
    return (actual_update - expected_update).norm() / expected_update.norm()


@pytest.mark.parametrize(
    "extra",
    [
        "loss.name triplet sampler.train_sampler RandomIdentitySampler",
        "model.name siamese_squeezenet1_1 loss.name siamese train.fixbase_epoch 1",
        pytest.param(
            "use_gpu True",
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs"),
            ],
        ),
    ],
)
def test_two_processes_train_the_same_weights_as_one(engine, train, options, tmp_path, extra):
    keys = f"{TRAINING_KEYS} {extra}"
    ranks = run_two_ranks(["train", *options(f"{keys} data.save_dir {tmp_path}")])
    initial, expected = engine(keys).model.state_dict(), train(keys).weights(2)
    actual = torch.load(tmp_path / "model" / "model.pth.tar-2")["state_dict"]
    assert compute_relative_error(actual, expected, initial) < 1e-3
    assert [rank.stdout.count("=> Final test") for rank in ranks] == [1, 0]
    assert len(list(tmp_path.glob("events.*"))) == 1


def test_two_processes_test_the_network_that_they_save(engine, options, tmp_path):
    """Batch-norm statistics differ between the processes until they are broadcast.

    Features are compared, because rounding alone can reorder an untrained network's matches.
    """
    keys = "model.name sigma_tiny loss.name distribution fusion.enabled True"
    setup = partial(save_tested_features, tmp_path / "features.npz")
    run_two_ranks(["train", *options(f"{keys} data.save_dir {tmp_path}")], setup)
    weights = tmp_path / "model" / "model.pth.tar-1"
    test_engine = engine(f"{keys} test.evaluate True model.load_weights {weights}")
    expected = test_engine.extract_sightings("simulated", True, True)
    actual = Sightings.load(tmp_path / "features.npz")
    assert actual.network == expected.network
    tolerance = 1e-3 * np.abs(expected.features).max()
    assert_close(actual.features, expected.features, atol=tolerance, rtol=0)
    assert_close(actual.variance, expected.variance, atol=1e-3, rtol=0)


def test_two_processes_extract_every_row_once(options, tmp_path):
    pairs = options("model.name tiny test.batch_size 7")
    run_two_ranks(["extract", "simulated", "--out", tmp_path / "two.npz", *pairs])
    cli.main(["extract", "simulated", "--out", str(tmp_path / "one.npz"), *pairs])
    expected, actual = (Sightings.load(tmp_path / name) for name in ("one.npz", "two.npz"))
    np.testing.assert_array_equal(actual.path, expected.path)
    assert_close(actual.features, expected.features)


@pytest.mark.parametrize("method", ["contrast", "rank"])
@pytest.mark.usefixtures("fast_rounds")
def test_two_processes_adapt_the_same_weights_as_one(
    engine, train, options, busy_root, tmp_path, monkeypatch, method
):
    """Regression detection is off, because its verdict on an untrained network is random."""
    monkeypatch.setattr(adaptation, "detect_regression", lambda *rounds: "")
    keys = f"""{TRAINING_KEYS} data.root {busy_root} adapt.method {method} train.batch_size 24
        train.max_epoch 1 train.lr 0.00001 train.weight_decay 0"""
    pairs = options(f"{keys} data.save_dir {tmp_path}")
    ranks = run_two_ranks(["train", *pairs], accept_every_round)
    actual = torch.load(tmp_path / "model" / "model.pth.tar-1")["state_dict"]
    initial = engine(keys).model.state_dict()
    assert compute_relative_error(actual, train(keys).weights(1), initial) < 0.05
    assert [rank.stdout.count("Round 1:") for rank in ranks] == [1, 0]


def test_two_processes_repeat_seeds_with_multi_query_tests(options, tmp_path):
    keys = f"model.name tiny train.seeds 1,2 test.multi_query avg data.save_dir {tmp_path}"
    ranks = run_two_ranks(["train", *options(keys)])
    assert [rank.stdout.count("the mean of 2 seeds") for rank in ranks] == [1, 0]
    history = json.loads((tmp_path / "seed2" / "results_history.json").read_text())
    assert [entry["target"] for entry in history] == ["simulated", "simulated (multi-query)"]
