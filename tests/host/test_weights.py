import hashlib
import os
import zipfile
from argparse import Namespace
from collections import defaultdict
from datetime import UTC, date, datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close
from torchreid import models, utils
from yacs.config import CfgNode

from tfusion_plugin.errors import InputError
from tfusion_plugin.host.models.building import build_network
from tfusion_plugin.host.models.weights import compute_fingerprint, load_weights
from tfusion_plugin.host.workflows.resolving import resolve_inference_config, resolve_run_config
from tfusion_plugin.host.workflows.train import run_training as run_train
from tfusion_plugin.models.last_stride import remove_last_stride
from tfusion_plugin.settings import SigmaSettings


def build_untrained(name="osnet_x0_25", classes=5):
    return models.build_model(name, classes, pretrained=False)


def save_with_torchreid(tensors, path):
    state = {"state_dict": tensors, "epoch": 1, "rank1": np.float32(0.5)}
    utils.save_checkpoint(state, str(path.parent))
    (path.parent / "model.pth.tar-1").rename(path)


SAVERS = {
    "plain.pth": torch.save,
    "host.pth.tar": save_with_torchreid,
    "parallel.pth": lambda t, path: torch.save({f"module.{k}": v for k, v in t.items()}, path),
    "old.pth": lambda t, path: torch.save(
        {k: v for k, v in t.items() if "num_batches" not in k},
        path,
        _use_new_zipfile_serialization=False,
    ),
    "w.safetensors": safetensors.torch.save_file,
}


def add_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


LAYOUTS = {
    "model": lambda t: {"model": t, "ema": add_prefix("x", t), "epoch": np.int64(3)},
    "model_state_dict": lambda t: {"model_state_dict": t, "best": np.bool_(1), "cmc": np.ones(3)},
    "any one key": lambda t: {"encoder": t, "optimizer": {"state": {}}, "loss": torch.ones(())},
    "nested": lambda t: {"model": {"state_dict": t}, "args": Namespace(root=Path("data"))},
    "flat": lambda t: {**t, "epoch": np.int32(3)},
    "compiled": lambda t: add_prefix("_orig_mod.module.", t),
    "compiled in parallel": lambda t: add_prefix("module._orig_mod.", t),
    "Lightning": lambda t: {
        "state_dict": add_prefix("model.", t) | {"loss.centres": torch.ones(2)}
    },
    "averaged": lambda t: {"n_averaged": torch.tensor(4), **add_prefix("module.", t)},
    "with notes": lambda t: {
        "state_dict": t,
        "torch": torch.__version__,
        "saved": (datetime.now(UTC), date.today(), range(3)),
        "history": defaultdict(list, loss=[0.5]),
        "config": CfgNode({"model": {"name": "another"}}),
        "args": SimpleNamespace(root=Path("data")),
    },
    "any child": lambda t: add_prefix("net.backbone.", t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_weights_accepts_every_checkpoint_layout(tmp_path, layout):
    saved, loaded = build_untrained("squeezenet1_1"), build_untrained("squeezenet1_1")
    torch.save(LAYOUTS[layout](saved.state_dict()), tmp_path / "w.ckpt")
    load_weights(loaded, tmp_path / "w.ckpt")
    assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (lambda t: {"student": t, "teacher": t}, "several state dicts: student, teacher"),
        (lambda t: add_prefix("backbone.", t) | {"neck.weight": torch.ones(2)}, "an excess of"),
        (lambda t: {"state_dict": t, "head": torch.nn.ReLU()}, r"pickled objects \(.*ReLU\)"),
        (lambda t: {"epoch": 3}, "holds no state dict"),
    ],
)
def test_load_weights_rejects_an_ambiguous_checkpoint(tmp_path, layout, message):
    torch.save(layout(build_untrained("squeezenet1_1").state_dict()), tmp_path / "w.pth")
    with pytest.raises(InputError, match=message):
        load_weights(build_untrained("squeezenet1_1"), tmp_path / "w.pth")


def test_load_weights_identifies_torchscript(tmp_path):
    torch.save((layer := torch.nn.Linear(2, 2)).state_dict(), tmp_path / "w.pt")
    with zipfile.ZipFile(tmp_path / "w.pt", "a") as archive:  # torch no longer writes TorchScript
        archive.writestr("w/constants.pkl", b"\x80\x02).")
    with pytest.raises(InputError, match="is a TorchScript file"):
        load_weights(layer, tmp_path / "w.pt")


@pytest.mark.parametrize("suffix", [".pt", ".pth", ".pth.tar"])
def test_zoo_file_name_sets_the_architecture(tmp_path, suffix):
    torch.save({"w": torch.ones(1)}, path := tmp_path / f"osnet_x0_25_msmt17{suffix}")
    assert (
        resolve_inference_config("", ["model.load_weights", str(path)]).model.name == "osnet_x0_25"
    )


def test_fingerprint_format_is_stable_under_default_settings():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    digest = hashlib.sha256(np.float32([0.5, 0.25, 1]).tobytes()).hexdigest()[:12]
    assert compute_fingerprint(layer, (8, 4), [0.5, 0.25]) == f"Linear-{digest}-8x4"
    assert compute_fingerprint(layer, (8, 4), [0.5, 0.25], "max") != f"Linear-{digest}-8x4"


@pytest.mark.parametrize(
    ("name", "changes"), [("resnet18", True), ("timm_resnet18", True), ("resnet50_fc512", False)]
)
def test_fingerprint_changes_with_last_stride_only_if_features_do(name, changes):
    model = build_untrained(name).eval()
    images = torch.randn(1, 3, 64, 32)
    before, features = compute_fingerprint(model), model(images)
    remove_last_stride(model)
    assert (compute_fingerprint(model) != before) == (not model(images).equal(features)) == changes
    assert "stride" not in before


def test_fingerprint_distinguishes_sigma_variants_with_equal_tensors():
    variants = ("none", False), ("none", True), ("temporal", True)
    names = set()
    for head, published in variants:
        torch.manual_seed(0)
        sigma = SigmaSettings(head, published=published)
        names.add(compute_fingerprint(build_network("sigma_tiny", size=(64, 32), sigma=sigma)))
    assert len(names) == len(variants)


@pytest.mark.parametrize("name", SAVERS)
def test_load_weights_accepts_every_file_format(tmp_path, name):
    saved, loaded = build_untrained(), build_untrained()
    SAVERS[name](saved.state_dict(), tmp_path / name)
    load_weights(loaded, tmp_path / name)
    assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("fraction", [0, 0.001, 0.5])
def test_load_weights_rejects_a_truncated_file(tmp_path, name, fraction):
    SAVERS[name](build_untrained("squeezenet1_1").state_dict(), path := tmp_path / name)
    os.truncate(path, int(fraction * path.stat().st_size))
    with pytest.raises(InputError, match=name):
        load_weights(build_untrained("squeezenet1_1"), path)


@pytest.mark.parametrize(("saved", "loaded"), [("", "siamese_"), ("siamese_", "")])
def test_load_weights_and_fingerprint_ignore_heads(tmp_path, saved, loaded):
    first, second = (
        build_untrained(f"{saved}osnet_x0_25", 5),
        build_untrained(f"{loaded}osnet_x0_25", 9),
    )
    assert compute_fingerprint(first) != compute_fingerprint(second)
    torch.save(first.state_dict(), tmp_path / "w.pth")
    load_weights(second, tmp_path / "w.pth")
    assert compute_fingerprint(first) == compute_fingerprint(second)


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        ("osnet_x0_5", "osnet_x0_25", "another shape"),
        ("resnet18", "resnet34", "lacks"),
        ("resnet34", "resnet18", "an excess of"),
    ],
)
def test_load_weights_rejects_another_architecture(tmp_path, saved, loaded, message):
    torch.save(build_untrained(saved).state_dict(), tmp_path / "w.pth")
    with pytest.raises(InputError, match=message):
        load_weights(build_untrained(loaded), tmp_path / "w.pth")


def test_load_weights_allows_only_new_layers_to_be_missing(tmp_path):
    saved, loaded = build_untrained(), build_untrained()
    torch.save({k: v for k, v in saved.state_dict().items() if k[:3] != "fc."}, tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"fc\.0\.weight"):
        load_weights(loaded, tmp_path / "w.pth")
    load_weights(loaded, tmp_path / "w.pth", new_layers=["fc"])
    assert_close(loaded.conv1.state_dict(), saved.conv1.state_dict())


@pytest.mark.parametrize("zipped", [True, False])
def test_load_weights_never_executes_a_pickled_object(tmp_path, zipped):
    class MakesADirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in ({"state_dict": MakesADirectory()}, torch.nn.Linear(2, 2)):
        torch.save(content, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
        with pytest.raises(InputError, match="pickled"):
            load_weights(build_untrained(), tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


def test_load_weights_rejects_nan(tmp_path):
    tensors = build_untrained().state_dict()
    tensors["fc.0.bias"][3] = torch.nan
    torch.save(tensors, tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"fc\.0\.bias is NaN"):
        load_weights(build_untrained(), tmp_path / "w.pth")


def test_evaluation_defaults_to_the_checkpoint_image_size(train, options):
    run = train()
    for size, is_equal in (([], True), (["data.height", "96"], False)):
        keys = options(f"test.evaluate True model.load_weights {run.path(1)}")
        index = keys.index("data.height")
        keys[index : index + 4] = size
        assert (run_train(options=keys) == run.results) == is_equal


@pytest.mark.parametrize(
    "keys", ["model.resume {path}", "model.resume auto data.save_dir {directory}"]
)
def test_inference_config_takes_the_network_from_model_resume(train, keys):
    run = train("model.name tiny")
    cfg = resolve_inference_config(
        "", keys.format(path=run.path(1), directory=run.directory).split()
    )
    assert (cfg.model.name, cfg.data.height) == ("tiny", 64)
    assert cfg.model.load_weights == str(run.path(1))


@pytest.mark.parametrize(("name", "loss"), [("sigma_tiny", "gm"), ("siamese_tiny", "siamese")])
def test_checkpoint_sets_the_model_name_that_its_loss_needs(train, name, loss):
    weights = train(f"model.name {name} loss.name {loss}").path(1)
    cfg = resolve_run_config("", ["model.load_weights", str(weights), "loss.name", loss], {})
    assert cfg.model.name == name


@pytest.mark.parametrize("name", ["osnet_x0_25", "sigma_osnet_x0_25"])
def test_build_network_loads_a_legacy_imagenet_file(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "checkpoints").mkdir()
    saved = build_untrained(classes=1000)
    SAVERS["old.pth"](saved.state_dict(), tmp_path / "checkpoints/osnet_x0_25_imagenet.pth")
    assert build_network(name, pretrained=True).conv1.conv.weight.equal(saved.conv1.conv.weight)
