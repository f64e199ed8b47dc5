import importlib

import numpy as np
import pytest
import torch
import torchreid

from tfusion_plugin import Embedder, InputError
from tfusion_plugin.host.registration import MODELS
from tfusion_plugin.host.workflows.network import build_configured_network
from tfusion_plugin.host.workflows.resolving import resolve_inference_config
from tfusion_plugin.models.onnx_network import import_onnxruntime

FRAME = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
OPTIONS = ["data.height", "64", "data.width", "32"]


@pytest.fixture
def embedder(tmp_path):
    torch.save(MODELS["tiny"](3).state_dict(), tmp_path / "w.pth")
    return Embedder(tmp_path / "w.pth", ["model.name", "tiny", "engine.device", "cpu", *OPTIONS])


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor, iter])
def test_embed_frame_rounds_and_clips_boxes(embedder, convert):
    boxes = [(10.2, 4.7, 20.1, 40.4), (-6.0, -3.0, 16.0, 33.0), (70.0, 30.0, 25.0, 50.0)]
    expected = embedder([FRAME[5:45, 10:30], FRAME[:30, :10], FRAME[30:, 70:]])
    np.testing.assert_array_equal(embedder.embed_frame(FRAME, convert(boxes)), expected)


def test_embed_frame_accepts_a_frame_without_boxes(embedder):
    assert embedder.embed_frame(FRAME, []).shape == (0, 64)


def test_embed_frame_names_a_box_outside_the_frame(embedder):
    boxes = [(0, 0, 9, 9), (-30, 0, 20, 40)]
    assert embedder.cut_frame(FRAME, boxes)[1] is None
    with pytest.raises(InputError, match=r"boxes\[1\] covers no pixel"):
        embedder.embed_frame(FRAME, boxes)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_build_configured_network_reports_onnx_cpu_fallback(tmp_path, monkeypatch, caplog):
    path, images = str(tmp_path / "osnet_x0_25_msmt17.onnx"), torch.zeros(2, 3, 64, 32)
    torch.onnx.export(MODELS["tiny"](3).eval(), images, path, dynamo=False)
    monkeypatch.setattr(
        import_onnxruntime(), "get_available_providers", lambda: ["CPUExecutionProvider"]
    )
    cfg = resolve_inference_config("", ["model.load_weights", path])
    build_configured_network(cfg, device="cuda")
    assert "runs on the CPU" in caplog.text
    cfg.engine.device = "cuda"
    with pytest.raises(InputError, match=r"engine\.device is cuda.*onnxruntime-gpu"):
        build_configured_network(cfg, device="cuda")


@pytest.mark.parametrize("name", ["utils", "utils.torchtools", "data.datasets", "models.osnet"])
def test_register_makes_upstream_module_paths_importable(name):
    expected = torchreid
    for part in name.split("."):
        expected = getattr(expected, part)
    assert importlib.import_module(f"torchreid.{name}") is expected
