import pytest
import torch
from narrow_resnet import substitute_narrow_resnet
from torch.testing import assert_close
from torchreid import models

from tfusion_plugin.host.inference.precision import FastPath


def test_build_network_downloads_nothing_when_weights_are_given(
    engine, get_train_error, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    assert "Cannot download the ImageNet weights" in get_train_error("model.pretrained True")
    saved = models.build_model("squeezenet1_1", 3, pretrained=False)
    torch.save(saved.state_dict(), tmp_path / "w.pth")
    loaded = engine(f"model.pretrained True model.load_weights {tmp_path / 'w.pth'}").model
    assert_close(loaded.features.state_dict(), saved.features.state_dict())


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("model.name resnet51", "Did you mean resnet50"),
        ("model.load_weights nowhere.pth", "nowhere.pth: there is no such"),
        ("model.resume nowhere.pth", "nowhere.pth: there is no such"),
        ("model.resume auto test.evaluate True", "holds no checkpoint"),
        ("model.last_stride 1", "is for ResNets"),
        ("model.name hacnn", "cannot take images of 64 x 32"),
        ("model.name siamese_hacnn", "several embeddings"),
        ("train.fixbase_epoch 1 train.open_layers clasifier", "must be among: "),
    ],
)
def test_train_rejects_a_network_that_cannot_be_built(get_train_error, extra, message):
    assert message in get_train_error(extra)


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "se_resnet50", "resnet50_ibn_a"])
def test_last_stride_1_doubles_the_feature_map(engine, name):
    network = engine(f"model.name {name} model.last_stride 1").model
    assert network.featuremaps(torch.zeros(1, 3, 64, 32)).shape[2:] == (4, 2)


def test_evaluation_rejects_another_last_stride(train, get_train_error, monkeypatch):
    substitute_narrow_resnet(monkeypatch, "resnet18")
    weights = train("model.name resnet18 model.last_stride 1").path(1)
    extra = f"model.name resnet18 test.evaluate True model.load_weights {weights}"
    assert "was trained with model.last_stride 1" in get_train_error(f"{extra} model.last_stride 2")
    assert train(extra).results


@pytest.mark.parametrize("extras", [{}, {"config": {}}, {"config": "another tool's"}])
def test_load_weights_accepts_a_checkpoint_without_config(engine, tmp_path, extras):
    tensors = models.build_model("squeezenet1_1", 12, pretrained=False).state_dict()
    torch.save({"state_dict": tensors, "format_version": 1, **extras}, tmp_path / "w.pth")
    loaded = engine(f"test.evaluate True model.load_weights {tmp_path / 'w.pth'}").model
    assert_close(loaded.state_dict(), tensors)


def test_siamese_network_follows_torchreid_conventions():
    network = models.build_model("siamese_osnet_x0_25", num_classes=7, pretrained=False)
    images = torch.randn(2, 3, 64, 32)
    assert network.train()(images).shape == (2, 7)
    features = network.eval()(images)
    assert features.shape == (2, 512)
    assert network.verifier(features, features.flip(0)).shape == (2,)


def test_fast_path_supports_a_network_that_views_its_feature_map():
    class Viewing(torch.nn.Conv2d):
        def forward(self, images):
            return super().forward(images).view(len(images), -1)

    network, images = Viewing(3, 4, 3), torch.randn(2, 3, 8, 8)
    fast = FastPath.from_hardware(network, (8, 8), "float32")
    assert_close(network(fast.move_to_device(images)), network(images))


@pytest.mark.parametrize("size", [(32, 16), (64, 32), (96, 48), (128, 64)])
def test_fast_path_bfloat16_is_accurate_at_every_input_size(size):
    network, images = models.build_model("resnet18", 2, pretrained=False), torch.randn(4, 3, *size)
    fast = FastPath.from_hardware(network.eval(), size, "bfloat16")
    with fast.autocast():
        features = network(fast.move_to_device(images))
    assert (features - network(images)).norm() < 0.02 * network(images).norm()
    assert (fast.dtype == torch.bfloat16) == (size[1] > 32)
