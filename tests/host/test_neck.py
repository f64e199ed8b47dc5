"""`model.neck` and `model.pooling gem`."""

import pickle

import numpy as np
import pytest
import torch
from narrow_resnet import substitute_narrow_resnet
from torch import nn
from torch.testing import assert_close

from tfusion_plugin import Embedder, InputError, cli
from tfusion_plugin.host.models.building import build_network
from tfusion_plugin.host.models.weights import compute_fingerprint, infer_model_keys
from tfusion_plugin.models.backbone import Backbone
from tfusion_plugin.models.neck import GeMPooling

SIZE = 64, 32
IMAGES = torch.randn(4, 3, *SIZE, generator=torch.Generator().manual_seed(0))
CROPS = list(np.random.default_rng(0).integers(0, 256, (3, *SIZE, 3), np.uint8))
NECK_AND_GEM = "model.name resnet50 model.neck True model.pooling gem"


@pytest.fixture(autouse=True)
def narrow_resnet(offline, monkeypatch):
    substitute_narrow_resnet(monkeypatch)


def build_seeded(name="resnet50", **options):
    torch.manual_seed(0)
    return build_network(name, 5, size=SIZE, **options)


@pytest.mark.parametrize("exponent", [1, 2.5])
def test_gem_pooling_is_the_power_mean(exponent):
    maps = torch.tensor([[[[1.0, 2], [4, -3]]]])
    expected = ((1 + 2**exponent + 4**exponent) / 4) ** (1 / exponent)
    assert GeMPooling(1, exponent)(maps).item() == pytest.approx(expected)


def test_gem_pooling_does_not_overflow_float16():
    assert GeMPooling(1, 3)(torch.full((1, 1, 2, 2), 500.0).half()).item() == pytest.approx(500)


@pytest.mark.parametrize("name", ["resnet50", "osnet_x0_25", "shufflenet", "timm_test_vit"])
def test_neck_normalizes_the_embedding_of_any_backbone(name):
    plain, network = build_seeded(name), build_seeded(name, neck=True)
    network.neck.running_mean += 1
    network.neck.running_var *= 4
    assert_close(network(IMAGES), (plain(IMAGES) - 1) / 2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["resnet50", "sigma_resnet50", "timm_test_resnet"])
def test_gem_pooling_replaces_the_average(name):
    maps, _ = Backbone(build_seeded(name)).encode_images(IMAGES)
    expected = maps.pow(3).mean((2, 3)).pow(1 / 3)
    assert_close(build_seeded(name, pooling="gem")(IMAGES), expected, rtol=1e-4, atol=1e-5)


def test_gem_pooling_precedes_the_fully_connected_layer():
    network = build_seeded("osnet_x0_25", pooling="gem", gem_exponent=2)
    pooled = network.featuremaps(IMAGES).clamp(min=1e-6).square().mean((2, 3)).sqrt()
    assert_close(network(IMAGES), network.fc(pooled))


@pytest.mark.parametrize(
    ("loss", "is_after_neck"), [("triplet", False), ("features", True), ("siamese", True)]
)
def test_neck_training_features_depend_on_the_loss(loss, is_after_neck):
    network = build_seeded("siamese_resnet50", neck=True, loss=loss).train()
    logits, features = network(IMAGES)
    embeddings = network.featuremaps(IMAGES).mean((2, 3))
    normalized = nn.functional.batch_norm(embeddings, None, None, training=True)
    assert_close(features, normalized if is_after_neck else embeddings, rtol=1e-4, atol=1e-4)
    assert_close(logits, normalized @ network.classifier.weight.T)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("hacnn", {"neck": True}, "several embeddings"),
        ("shufflenet", {"pooling": "gem"}, "not an accessible pooled feature map"),
        ("timm_test_mambaout", {"pooling": "gem"}, "not an accessible pooled feature map"),
    ],
)
def test_build_network_rejects_an_unsuitable_backbone(name, options, message):
    with pytest.raises(InputError, match=message):
        build_seeded(name, **options)


def test_neck_and_pooling_change_the_fingerprint():
    networks = [build_seeded(neck=n, pooling=p) for n in (False, True) for p in ("avg", "gem")]
    assert len({*map(compute_fingerprint, networks)}) == 4


def test_neck_network_survives_pickling():
    network = build_seeded(neck=True, pooling="gem")
    assert_close(pickle.loads(pickle.dumps(network))(IMAGES), network(IMAGES))


def test_infer_model_keys_reports_neck_and_pooling():
    keys = infer_model_keys(build_seeded(neck=True, pooling="gem"))
    assert (keys["neck"], keys["pooling"]) == (True, "gem")


def test_plain_weights_load_into_a_network_with_neck_and_gem(tmp_path):
    plain = build_network("resnet50", size=SIZE)
    torch.save(plain.state_dict(), tmp_path / "w.pth")
    network = build_seeded(neck=True, pooling="gem", gem_exponent=1, weights=tmp_path / "w.pth")
    assert_close(network(IMAGES), plain(IMAGES), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"neck": True}, "Set model.neck True"), ({"pooling": "gem"}, "Set model.pooling gem")],
)
def test_load_weights_names_the_key_that_a_state_dict_needs(tmp_path, options, message):
    torch.save(build_seeded(**options).state_dict(), tmp_path / "w.pth")
    with pytest.raises(InputError, match=message):
        build_seeded(weights=tmp_path / "w.pth")


def test_training_updates_neck_scale_and_exponent_but_not_neck_bias(train):
    weights = train(f"{NECK_AND_GEM} train.fixbase_epoch 1 train.weight_decay 0").weights(1)
    assert (weights["neck.weight"] != 1).any() and weights["gem.exponent"] != 3
    assert not weights["neck.bias"].any()


def test_checkpoint_restores_neck_and_gem_and_exports_to_onnx(train, tmp_path):
    path = train(f"{NECK_AND_GEM} engine.precision bfloat16").path(1)
    cli.main(f"export --out {tmp_path / 'net.onnx'} model.load_weights {path}".split())
    original = Embedder(path, ["engine.precision", "float32"])
    exported = Embedder(tmp_path / "net.onnx")
    assert original.network == exported.network and original.network.startswith("Neck")
    assert_close(exported(CROPS), original(CROPS), rtol=1e-3, atol=1e-3)
