import errno
import os
import random
import re
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchreid
from child_processes import kill_during_save, kill_during_step, run_command
from torch import nn
from torch.testing import assert_close

from tfusion_plugin import InputError
from tfusion_plugin.host.data import workers
from tfusion_plugin.host.objectives.supervised import Softmax, Term
from tfusion_plugin.host.registration import MODELS
from tfusion_plugin.host.workflows import building

KILL_COUNT = int(os.environ.get("KILLS", 4))
# Every stateful part: batch norm, Adam, a chained schedule, a sampler and a patch pool.
STATEFUL_KEYS = """
    model.name tiny  data.height 32  data.width 16  engine.precision auto
    train.max_epoch 4  train.warmup_epoch 3  train.lr_scheduler cosine  train.fixbase_epoch 1
    loss.name triplet  loss.triplet.weight_x 1  sampler.train_sampler RandomIdentitySampler
    data.transforms random_flip,random_crop,random_patch,color_jitter,random_erase
"""


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("keys", ["", "train.warmup_epoch 3"])
def test_resume_stretches_an_extended_cosine_schedule(train, keys):
    keys += " model.name tiny train.lr_scheduler cosine test.eval_freq 1"
    short, long = (train(f"{keys} train.max_epoch {epochs}") for epochs in (2, 4))
    extended = train(f"{keys} train.max_epoch 4 model.resume {short.path(2)}")
    saved = (torch.load(run.path(3))["optimizer"]["param_groups"] for run in (long, extended))
    expected, actual = (groups[0]["lr"] for groups in saved)
    assert actual == pytest.approx(expected) and actual < 0.0001


@pytest.mark.parametrize("kill_index", range(KILL_COUNT))
def test_killed_run_resumes_to_the_same_weights(train, options, tmp_path, kill_index):
    """Every second kill is during a save. `KILLS=20 pytest -k killed` tries more kill points."""
    keys, directory = f"{STATEFUL_KEYS} model.resume auto", tmp_path / "killed"
    uninterrupted, rng = train(keys), random.Random(kill_index)
    step_count = int(torch.load(uninterrupted.path(4))["optimizer"]["state"][0]["step"])
    during_save = kill_index % 2
    setup = (
        partial(kill_during_save, rng.randrange(4))
        if during_save
        else partial(kill_during_step, rng.randrange(step_count // 2, step_count))
    )
    keys += f" data.save_dir {directory}"
    assert run_command(["train", *options(keys)], setup).returncode == -signal.SIGKILL
    assert not during_save or any(directory.glob("model/.model.pth.tar-*.partial"))
    assert_equal(train(keys).weights(4), uninterrupted.weights(4))


@pytest.mark.parametrize("extra", ["data.workers 0", "data.workers 1", "engine.precision float16"])
def test_checkpoint_holds_all_state_of_the_next_epoch(train, monkeypatch, extra):
    monkeypatch.setattr(workers, "CORES_PER_DECODER", 1)
    uninterrupted = train(f"{STATEFUL_KEYS} {extra} test.eval_freq 3")
    resumed = train(f"{STATEFUL_KEYS} {extra} train.seed 99 model.resume {uninterrupted.path(3)}")
    assert_equal(resumed.weights(4), uninterrupted.weights(4))
    assert torch.load(resumed.path(4))["scaler"] == torch.load(uninterrupted.path(4))["scaler"]


def test_loss_parameters_are_trained_saved_and_resumed(train, monkeypatch):
    class SoftmaxWithOffset(Softmax):
        def __init__(self, network, smoothing):
            super().__init__(network, smoothing)
            self.offset = torch.nn.Parameter(torch.zeros(()))

        def terms(self, outputs, people):
            return super().terms(outputs, people) | {"offset": Term((self.offset - 1) ** 2)}

    monkeypatch.setattr(building, "Softmax", SoftmaxWithOffset)
    uninterrupted = train("model.name tiny train.max_epoch 2 test.eval_freq 1")
    resumed = train(f"model.name tiny train.max_epoch 2 model.resume {uninterrupted.path(1)}")
    offsets = [
        torch.load(p)["loss"]["offset"] for p in (*map(uninterrupted.path, (1, 2)), resumed.path(2))
    ]
    assert 0 < offsets[0] < offsets[1] == offsets[2]


def test_checkpoints_keep_the_newest_and_the_tested_epochs(train):
    run = train("model.name tiny train.max_epoch 5 test.eval_freq 2")
    assert set(run.path(1).parent.iterdir()) == set(map(run.path, (2, 4, 5)))


def test_train_rejects_the_directory_of_another_run(train, get_train_error):
    first = train("model.name tiny train.max_epoch 2 test.eval_freq 1")
    before = first.path(2).read_bytes()
    for resume in ("", f"model.resume {first.path(1)}"):
        assert "already holds a run" in get_train_error(
            f"model.name tiny data.save_dir {first.directory} {resume}"
        )
    assert first.path(2).read_bytes() == before


def test_save_model_rejects_a_file_of_a_concurrent_run(engine, tmp_path):
    first, second = engine("model.name tiny"), engine("model.name tiny")
    first.save_model(0, save_dir=tmp_path)
    with pytest.raises(InputError, match="Another run has written"):
        second.save_model(0, save_dir=tmp_path)


@pytest.mark.parametrize("error", ["No space left", "NaN"])
def test_failed_save_keeps_the_previous_checkpoint(engine, tmp_path, monkeypatch, error):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    plugin_engine = engine("model.name tiny")
    plugin_engine.save_model(0, save_dir=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("model/*")}
    if error == "NaN":
        plugin_engine.model.classifier.bias.data[0] = torch.nan
    else:
        monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match=error):
        plugin_engine.save_model(1)
    assert {path: path.read_bytes() for path in tmp_path.glob("model/*")} == before != {}


@pytest.mark.parametrize(
    "change", ["train.optim sgd", "train.lr_scheduler cosine", "data.sources simulated"]
)
def test_resume_rejects_an_incompatible_run(train, get_train_error, change):
    state = torch.load(path := train("model.name tiny").path(1))
    del state["config"]["train"][
        "optim"
    ]  # as in a script's checkpoint, only the optimizer state shows its type
    torch.save(state, path)
    assert "another model, source" in get_train_error(
        f"model.name tiny {change} model.resume {path}"
    )


def test_resume_rejects_a_newer_format(train, get_train_error, tmp_path):
    state = torch.load(train("model.name tiny").path(1))
    torch.save(state | {"format_version": 2}, path := tmp_path / "new.pth")
    assert "format version 2" in get_train_error(f"model.name tiny model.resume {path}")


def test_resume_rejects_a_bare_state_dict(train, get_train_error, tmp_path):
    torch.save(train("model.name tiny").weights(1), path := tmp_path / "bare.pth")
    assert "model.load_weights" in get_train_error(f"model.name tiny model.resume {path}")


def test_resume_accepts_a_torchreid_checkpoint(engine, train, tmp_path):
    plugin_engine = engine()
    optimizer = torchreid.optim.build_optimizer(plugin_engine.model)
    scheduler = torchreid.optim.build_lr_scheduler(optimizer)
    torchreid_engine = torchreid.engine.ImageSoftmaxEngine(
        plugin_engine.datamanager, plugin_engine.model, optimizer, scheduler, use_gpu=False
    )
    torchreid_engine.max_epoch = 1
    torchreid_engine.train()
    torchreid_engine.save_model(0, torch.zeros(1).numpy()[0], str(tmp_path))
    run = train(f"train.max_epoch 2 model.resume auto data.save_dir {tmp_path}")
    steps = torch.load(run.path(2))["optimizer"]["state"][0]["step"]
    assert steps == 2 * len(torchreid_engine.train_loader)


def test_torchreid_feature_extractor_reads_a_checkpoint(engine, train):
    path = str(train("model.name siamese_squeezenet1_1 loss.name siamese").path(1))
    sightings = engine(f"test.evaluate True model.load_weights {path}").extract_sightings(
        "simulated", False, False
    )
    extractor = torchreid.utils.FeatureExtractor(
        "squeezenet1_1", path, (64, 32), device="cpu", verbose=False
    )
    assert_close(
        extractor(sightings.path.tolist()).numpy(), sightings.features, atol=1e-4, rtol=1e-4
    )


class StoredNetwork(nn.Module):
    """The network of tests/stored/checkpoint-1.pt."""

    def __init__(self, num_classes, **options):
        super().__init__()
        layers = nn.Conv2d(3, 4, 2, 2), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d((2, 1))
        self.body, self.classifier = nn.Sequential(*layers, nn.Flatten()), nn.Linear(8, num_classes)

    def forward(self, images):
        return self.classifier(self.body(images)) if self.training else self.body(images)


def test_resume_restores_a_version_1_checkpoint(engine, train, monkeypatch):
    monkeypatch.setitem(MODELS, "least", StoredNetwork)
    path = Path(__file__).parents[1] / "stored" / "checkpoint-1.pt"
    keys = f"""model.name least model.resume {path} train.max_epoch 3 train.warmup_epoch 2
        train.lr_scheduler cosine"""
    stored, state = torch.load(path), engine(keys)._get_state()
    flags = r"(, )?'(_is_initial|verbose)': False"
    for name in ("state_dict", "loss", "optimizer", "scheduler", "scaler", "seed"):
        # Which flags a scheduler keeps depends on the release of torch.
        new, old = (re.sub(flags, "", repr(side[name])) for side in (state, stored))
        assert new == old
    assert_equal(state["state_dict"], stored["state_dict"])

    second = torch.load(train(f"{keys} test.eval_freq 1").path(2))
    assert second["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.01 / 4)
    assert not torch.equal(*(s["state_dict"]["body.0.weight"] for s in (stored, second)))


def test_resume_accepts_a_numpy_epoch(train, tmp_path):
    state = torch.load(train("model.name tiny").path(1))
    torch.save(state | {"epoch": np.int64(1)}, path := tmp_path / "saved.pth")
    assert train(f"model.name tiny train.max_epoch 2 model.resume {path}").path(2).exists()
