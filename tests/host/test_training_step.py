"""What a training step costs the host: synchronizations, uploads and checkpoints."""

import threading

import pytest
import torch
from torch.testing import assert_close

from tfusion_plugin import InputError, TrainingEngine
from tfusion_plugin.host.engine import adaptation, checkpoints

needs_fake_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="counts on the fake GPU")
ON_GPU = "use_gpu True data.transforms random_flip,random_crop,color_jitter,random_erase"
OBJECTIVES = [
    "model.name sigma_tiny",
    "model.name tiny loss.name triplet sampler.train_sampler RandomIdentitySampler",
    "model.name siamese_tiny loss.name siamese train.optim muon",
    "model.name sigma_tiny loss.name distribution loss.soft_labels.after_epoch 1",
    "model.name sigma_tiny adapt.method contrast",
    "model.name tiny adapt.method rank train.batch_size 24",
]


@pytest.fixture
def site_keys(busy_root, fast_rounds, monkeypatch):
    """A dataset of many steps, on which adaptation keeps every round."""
    monkeypatch.setattr(adaptation, "detect_regression", lambda *rounds: "")
    return f"{ON_GPU} data.root {busy_root} data.sources simulated train.max_epoch 2"


@needs_fake_gpu
def test_fake_gpu_counts_synchronizations_and_uploads(fake_gpu):
    values = torch.ones(4).to("cuda", non_blocking=True)
    assert (fake_gpu.synchronization_count, fake_gpu.uploaded_bytes) == (0, 16)
    values.sum().item(), values[values > 0], values.cpu(), torch.ones(2).cuda()
    assert (fake_gpu.synchronization_count, fake_gpu.uploaded_bytes) == (4, 24)


@needs_fake_gpu
@pytest.mark.parametrize("keys", OBJECTIVES)
def test_epoch_synchronizes_only_to_print(fake_gpu, train, site_keys, monkeypatch, keys):
    costs, train_epoch = [], TrainingEngine._train_epoch

    def measure_epoch(engine, loader, print_freq):
        fake_gpu.synchronization_count = fake_gpu.uploaded_bytes = 0
        means = train_epoch(engine, loader, print_freq)
        bytes_per_image = fake_gpu.uploaded_bytes / (len(loader) * loader.batch_size)
        costs.append((len(loader), fake_gpu.synchronization_count, bytes_per_image))
        return means

    monkeypatch.setattr(TrainingEngine, "_train_epoch", measure_epoch)
    train(f"{site_keys} {keys} train.print_freq 4")
    step_count, synchronization_count, bytes_per_image = costs[-1]
    assert synchronization_count == -(-step_count // 4) < step_count
    assert bytes_per_image < 100


def test_epoch_calls_an_overridden_forward_backward(engine, tmp_path):
    training_engine, paths = engine("model.name tiny"), []
    take_step = training_engine.forward_backward
    training_engine.forward_backward = lambda batch: (
        paths.extend(batch["impath"]) or take_step(batch)
    )
    training_engine.run(tmp_path / "log", 1)
    assert len(paths) == len(training_engine.train_loader) * training_engine.train_loader.batch_size


def test_checkpoint_is_a_snapshot_written_during_the_next_epoch(engine, tmp_path, monkeypatch):
    training_engine, second_epoch_done = engine("model.name tiny"), threading.Event()
    train_epoch, write_state = training_engine._train_epoch, checkpoints.Checkpoints._write_state
    trained_weights, written_weights = [], []

    def record_epoch(*arguments):
        means = train_epoch(*arguments)
        trained_weights.append(training_engine.model.classifier.weight.detach().clone())
        if training_engine.epoch == 1:
            second_epoch_done.set()
        return means

    def delay_write(self, state, path):
        assert second_epoch_done.wait(timeout=60)
        write_state(self, state, path)
        written_weights.append(torch.load(path)["state_dict"]["classifier.weight"])

    training_engine._train_epoch = record_epoch
    monkeypatch.setattr(checkpoints.Checkpoints, "_write_state", delay_write)
    training_engine.run(tmp_path / "log", 2)
    assert_close(written_weights[:2], trained_weights, rtol=0, atol=0)


def test_overridden_train_finds_its_checkpoint_on_disk(engine, tmp_path):
    training_engine, saved_epochs = engine("model.name tiny"), []
    train_epoch = training_engine.train

    def train_and_load(**options):
        train_epoch(**options)
        saved_epochs.append(
            torch.load(training_engine.checkpoints.get_path(training_engine.epoch + 1))["epoch"]
        )

    training_engine.train = train_and_load
    training_engine.run(tmp_path / "log", 2)
    assert saved_epochs == [1, 2]


def test_failed_background_write_stops_the_run(engine, tmp_path, monkeypatch):
    def fail_write(self, state, path):
        raise InputError(f"epoch {state['epoch']}: no space left")

    monkeypatch.setattr(checkpoints.Checkpoints, "_write_state", fail_write)
    with pytest.raises(InputError, match="epoch 1: no space left"):
        (training_engine := engine("model.name tiny")).run(tmp_path / "log", 5)
    assert training_engine.epoch == 1
