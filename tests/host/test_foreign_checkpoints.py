"""Checkpoints of reid-strong-baseline and fast-reid, against naive versions of their networks."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torchreid import models

from tfusion_plugin import Embedder, InputError, register_backbone
from tfusion_plugin.host.models.building import build_network
from tfusion_plugin.host.models.foreign import infer_foreign_keys
from tfusion_plugin.host.models.weights import compute_fingerprint, load_weights
from tfusion_plugin.host.patches import MODELS

CROPS = np.random.default_rng(0).integers(0, 256, (2, 64, 32, 3), np.uint8)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
KEYS = ["data.height", 64, "data.width", 32, "engine.precision", "float32"]
PREFIXES = {
    "strong_baseline": ("base.", "bottleneck.", "classifier.weight"),
    "fast_reid": ("backbone.", "heads.bottleneck.0.", "heads.weight"),
    "old_fast_reid": ("backbone.", "heads.bnneck.", "heads.classifier.weight"),
}


@cache
def build_backbone_tensors(name):
    """Both libraries name a backbone's tensors as torchreid does, and have none of its heads."""
    torch.manual_seed(0)
    tensors = models.build_model(name, 1, pretrained=False).state_dict()
    return {key: value for key, value in tensors.items() if not key.startswith(("fc.", "class"))}


def build_state_dict(library, name, dimension):
    backbone, neck, classifier = PREFIXES[library]
    generator = torch.Generator().manual_seed(1)
    tensors = {backbone + key: value for key, value in build_backbone_tensors(name).items()}
    for key in ("weight", "bias", "running_mean", "running_var"):
        tensors[neck + key] = 0.5 + torch.rand(dimension, generator=generator)
    return tensors | {classifier: torch.zeros(7, dimension)}


def normalize_crops(mean, std):
    pixels = torch.from_numpy(CROPS).permute(0, 3, 1, 2) / 255
    return (pixels - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def apply_batch_norm(tensors, prefix, x):
    if f"{prefix}IN.weight" in tensors:
        first, second = x.chunk(2, 1)
        affine = {key: tensors[f"{prefix}IN.{key}"] for key in ("weight", "bias")}
        halves = (
            functional.instance_norm(first, **affine),
            apply_batch_norm(tensors, f"{prefix}BN.", second),
        )
        return torch.cat(halves, 1)
    keys = "running_mean", "running_var", "weight", "bias"
    return functional.batch_norm(x, *(tensors[prefix + key] for key in keys))


def apply_conv_norm(tensors, conv, norm, x, stride=1):
    weight = tensors[f"{conv}.weight"]
    x = functional.conv2d(x, weight, stride=stride, padding=weight.shape[2] // 2)
    return apply_batch_norm(tensors, f"{norm}.", x)


def apply_residual_block(tensors, block, x, stride):
    layer_count = 3 if f"{block}conv3.weight" in tensors else 2
    y = x
    for index in range(1, layer_count + 1):
        layer_stride = stride if index == layer_count - 1 else 1
        y = apply_conv_norm(tensors, f"{block}conv{index}", f"{block}bn{index}", y, layer_stride)
        y = y.relu() if index < layer_count else y
    if f"{block}downsample.0.weight" in tensors:
        x = apply_conv_norm(tensors, f"{block}downsample.0", f"{block}downsample.1", x, stride)
    return (x + y).relu()


def compute_resnet_features(library, tensors, images, last_stride=1):
    backbone, neck, _ = PREFIXES[library]
    x = apply_conv_norm(tensors, f"{backbone}conv1", f"{backbone}bn1", images, 2)
    if library != "strong_baseline":
        x = functional.max_pool2d(x.relu(), 3, 2, ceil_mode=True)
    else:  # only its IBN network has a ReLU here
        is_ibn = "base.layer1.0.bn1.IN.weight" in tensors
        x = functional.max_pool2d(x.relu() if is_ibn else x, 3, 2, padding=1)
    for stage, stride in enumerate((1, 2, 2, last_stride), 1):
        index = 0
        while f"{(block := f'{backbone}layer{stage}.{index}.')}conv1.weight" in tensors:
            x = apply_residual_block(tensors, block, x, 1 if index else stride)
            index += 1
    exponent = tensors.get("heads.pool_layer.p", 1)
    pooled = x.clamp(min=1e-6).pow(exponent).mean((2, 3)).pow(1 / exponent)
    return apply_batch_norm(tensors, neck, pooled)


def assert_features_equal(actual, expected):
    assert_close(torch.as_tensor(actual), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@pytest.fixture
def save_checkpoint(tmp_path):
    def save(tensors):
        torch.save({"model": tensors, "epoch": 3}, tmp_path / "model_final.pth")
        return tmp_path / "model_final.pth"

    return save


@pytest.mark.parametrize(
    ("library", "name", "dimension", "extra_tensors"),
    [
        ("strong_baseline", "resnet18", 512, {}),
        ("strong_baseline", "resnet50_ibn_a", 2048, {}),
        ("fast_reid", "resnet18", 512, {"heads.pool_layer.p": torch.tensor([2.5])}),
        ("fast_reid", "resnet50_ibn_a", 2048, {}),
    ],
)
def test_embedder_matches_the_library_without_model_keys(
    save_checkpoint, library, name, dimension, extra_tensors
):
    tensors = build_state_dict(library, name, dimension) | extra_tensors
    expected = compute_resnet_features(library, tensors, normalize_crops(*IMAGENET))
    assert_features_equal(Embedder(save_checkpoint(tensors), KEYS)(list(CROPS)), expected)


def test_embedder_uses_the_normalization_in_an_old_fast_reid_file(save_checkpoint):
    tensors = build_state_dict("old_fast_reid", "resnet18", 512)
    tensors |= {
        "pixel_mean": torch.full((1, 3, 1, 1), 102.0),
        "pixel_std": torch.full((1, 3, 1, 1), 51.0),
    }
    images = normalize_crops([0.4] * 3, [0.2] * 3)
    expected = compute_resnet_features("old_fast_reid", tensors, images)
    assert_features_equal(Embedder(save_checkpoint(tensors), KEYS)(list(CROPS)), expected)


@pytest.mark.parametrize(
    ("keys", "last_stride"), [(["model.last_stride", 2], 2), (["model.name", "sigma_resnet18"], 1)]
)
def test_explicit_keys_override_the_inferred_ones(save_checkpoint, keys, last_stride):
    tensors = build_state_dict("strong_baseline", "resnet18", 512)
    images = normalize_crops(*IMAGENET)
    expected = compute_resnet_features("strong_baseline", tensors, images, last_stride)
    assert_features_equal(Embedder(save_checkpoint(tensors), KEYS + keys)(list(CROPS)), expected)


@pytest.mark.parametrize("prefix", ["", "sigma_", "siamese_"])
def test_fast_reid_osnet_has_no_fully_connected_layer(save_checkpoint, prefix):
    tensors = build_state_dict("fast_reid", "osnet_x0_25", 128)
    reference = models.build_model("osnet_x0_25", 1, pretrained=False).eval()
    reference.load_state_dict(build_backbone_tensors("osnet_x0_25"), strict=False)
    pooled = reference.featuremaps(normalize_crops(*IMAGENET)).mean((2, 3)).detach()
    embedder = Embedder(save_checkpoint(tensors), [*KEYS, "model.name", f"{prefix}osnet_x0_25"])
    expected = apply_batch_norm(tensors, "heads.bottleneck.0.", pooled)
    assert_features_equal(embedder(list(CROPS)), expected)


@pytest.mark.parametrize(
    "name",
    ["resnet34", "resnet152", "se_resnet50", "se_resnext50_32x4d", "osnet_x0_5", "osnet_ibn_x1_0"],
)
def test_infer_foreign_keys_names_the_backbone(name):
    with torch.device("meta"):
        backbone = models.build_model(name, 1, pretrained=False).state_dict()
    tensors = {f"base.{key}": value for key, value in backbone.items()}
    assert infer_foreign_keys(tensors | {"bottleneck.weight": torch.ones(1)})["model.name"] == name


@pytest.mark.parametrize(
    ("extra_tensors", "message"),
    [
        ({"backbone.NL_2.0.g.weight": torch.ones(1)}, "non-local blocks"),
        ({"heads.bottleneck.0.weight": torch.ones(8, 128, 1, 1)}, "a projection before its neck"),
        ({"backbone.conv2.0.se.fc.0.weight": torch.ones(1)}, "squeeze-and-excitation"),
        ({"backbone.conv5.conv.weight": torch.ones(5)}, "which torchreid lacks"),
        ({"heads.attention.weight": torch.ones(1)}, "has an excess of"),
    ],
)
def test_embedder_rejects_parts_that_torchreid_lacks(save_checkpoint, extra_tensors, message):
    path = save_checkpoint(build_state_dict("fast_reid", "osnet_x0_25", 128) | extra_tensors)
    with pytest.raises(InputError, match=message):
        Embedder(path, [*KEYS, "model.name", "osnet_x0_25"])


def test_custom_network_with_the_same_tensor_names_loads_unconverted(save_checkpoint, monkeypatch):
    def build_body():
        body = nn.Sequential()
        body.base, body.bottleneck = nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8)
        return body

    for prefix in ("", "sigma_", "siamese_"):
        monkeypatch.setitem(MODELS, f"{prefix}custom", None)
    monkeypatch.delitem(MODELS, "custom")
    register_backbone("custom", build_body)
    saved, network = build_body(), build_network("custom")
    load_weights(network, save_checkpoint(saved.state_dict()))
    assert_close(network.body.state_dict(), saved.state_dict())


def test_variant_changes_the_fingerprint():
    fingerprints = set()
    for variant in ("", "strong_baseline", "fast_reid"):
        torch.manual_seed(0)
        fingerprints.add(
            compute_fingerprint(build_network("resnet18", size=(32, 16), variant=variant))
        )
    assert len(fingerprints) == 3


def test_fine_tuned_checkpoint_keeps_the_variant(save_checkpoint, engine, tmp_path):
    path = save_checkpoint(build_state_dict("fast_reid", "osnet_x0_25", 128))
    run_keys = "model.name osnet_x0_25 model.variant fast_reid model.neck True"
    trainer = engine(f"{run_keys} model.load_weights {path}")
    trainer.save_model(0, save_dir=tmp_path / "run")
    assert Embedder(tmp_path / "run/model/model.pth.tar-1", KEYS).network.endswith("-fast_reid")
