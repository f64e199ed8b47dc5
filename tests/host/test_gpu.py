"""Choosing and using a GPU. `make gpu` runs the tests that are marked `gpu` on a real one."""

from functools import partial

import pytest
import torch

from tfusion_plugin import TrainingEngine, cli
from tfusion_plugin.data.simulator import Site, simulate

needs_fake_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="inspects the fake GPU")
FUSED = "model.name tiny fusion.enabled True fusion.rerank True test.rerank True"


@pytest.mark.gpu
def test_gpu_raises_on_mixed_devices():
    gpu_tensor, cpu_tensor = torch.ones(2, device="cuda"), torch.ones(2)
    assert (
        2 * gpu_tensor[cpu_tensor.long()][:1]
    ).device.type == "cuda" and gpu_tensor.cpu().device.type == "cpu"
    with pytest.raises(RuntimeError, match="same device"):
        gpu_tensor + cpu_tensor
    with pytest.raises(TypeError, match="can't convert"):
        gpu_tensor.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, device="cuda", generator=torch.Generator())


@pytest.mark.gpu
def test_gpu_run_matches_the_cpu_results(train):
    on_cpu, on_gpu = (train(f"{FUSED} use_gpu {gpu}").results for gpu in (False, True))
    for method, row in on_cpu["simulated"]["rows"].items():
        assert on_gpu["simulated"]["rows"][method]["mAP"] == pytest.approx(row["mAP"], abs=3)


@pytest.mark.gpu
def test_run_resumes_across_cpu_and_gpu(train):
    keys, run = "model.name sigma_tiny loss.name distribution loss.soft_labels.after_epoch 1", None
    for epoch, gpu in enumerate((False, True, False), 1):
        resume = f"model.resume {run.path(epoch - 1)}" if run else ""
        run = train(f"{keys} train.max_epoch {epoch} use_gpu {gpu} {resume}")
    steps = {float(s["step"]) for s in torch.load(run.path(3))["optimizer"]["state"].values()}
    assert len(steps) == 1 and steps.pop() % 3 == 0


@needs_fake_gpu
@pytest.mark.parametrize("keys", ["use_gpu False", "use_gpu True engine.device cpu"])
def test_cpu_keys_keep_fusion_off_the_gpu(fake_cuda, train, keys):
    train(f"{FUSED} {keys}")
    assert not fake_cuda
    train(f"{FUSED} use_gpu True test.evaluate True")
    assert {"conv2d", "topk"} <= fake_cuda


@needs_fake_gpu
def test_cpu_keys_apply_to_feature_file_commands(fake_cuda, tmp_path):
    simulate(Site(cameras=3, people=24)).save(path := tmp_path / "site.npz")
    cli.main(f"fit {path} use_gpu False fusion.method paper".split())
    cli.main(f"evaluate {path} engine.device cpu fusion.rerank True".split())
    assert not fake_cuda


@needs_fake_gpu
@pytest.mark.usefixtures("fast_rounds")
def test_cpu_keys_apply_to_adaptation_and_benchmarks(fake_cuda, train, root, busy_root, tmp_path):
    weights = train(f"model.name sigma_tiny adapt.method contrast data.root {busy_root}").path(1)
    for command in ("zoo benchmark", "robustness --damage erasing"):
        flags = f"-t simulated --root {root} --out {tmp_path / command[:3]} --device cpu"
        cli.main([*command.split(), *flags.split(), str(weights)])
    assert not fake_cuda


@needs_fake_gpu
def test_unsupported_gpu_falls_back_to_the_cpu(fake_cuda, train, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1))
    train(f"{FUSED} use_gpu True")
    assert not fake_cuda and caplog.text.count("has no kernels") == 1


@needs_fake_gpu
@pytest.mark.parametrize("gpu_count", [1, 4])
def test_unused_gpus_trigger_a_torchrun_hint(fake_cuda, train, monkeypatch, caplog, gpu_count):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    train("model.name tiny use_gpu True")
    assert ("torchrun --nproc-per-node 4" in caplog.text) == (gpu_count == 4)


@pytest.mark.gpu
def test_float32_disables_tf32_only_during_the_run(engine, tmp_path, request):
    backends, flags_by_mode = (torch.backends.cudnn, torch.backends.cuda.matmul), set()
    for backend in backends:
        request.addfinalizer(partial(setattr, backend, "allow_tf32", backend.allow_tf32))
        backend.allow_tf32 = True
    training_engine = engine("model.name tiny use_gpu True engine.precision float32")

    def record_flags(network, inputs):
        if inputs[0].any():  # probes of the network use blank images, and discard the outputs
            flags_by_mode.add((network.training, any(backend.allow_tf32 for backend in backends)))

    training_engine.model.register_forward_pre_hook(record_flags)
    training_engine.run(tmp_path / "log", 1)
    assert flags_by_mode == {(True, False), (False, False)}
    assert all(backend.allow_tf32 for backend in backends)


def test_train_enables_cudnn_benchmark_only_during_the_run(train, monkeypatch):
    flags = []
    monkeypatch.setattr(
        TrainingEngine, "run", lambda *args, **kwargs: flags.append(torch.backends.cudnn.benchmark)
    )
    train("model.name tiny")
    assert (flags, torch.backends.cudnn.benchmark) == ([True], False)


@pytest.mark.gpu
def test_world_size_without_torchrun_must_be_1(train, get_train_error, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert train("model.name tiny use_gpu True").results
    monkeypatch.setenv("WORLD_SIZE", "2")
    for gpu in (True, False):
        assert "LOCAL_RANK" in get_train_error(f"use_gpu {gpu}")
