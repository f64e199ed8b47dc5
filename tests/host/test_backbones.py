import copy
import pickle
import re
from pathlib import Path

import pytest
import timm
import torch
import torchreid
from torch import nn
from torch.testing import assert_close

from tfusion_plugin import InputError, register_backbone
from tfusion_plugin.host.models.building import build_network
from tfusion_plugin.host.models.weights import compute_fingerprint
from tfusion_plugin.host.patches import MODELS
from tfusion_plugin.host.workflows.resolving import resolve_run_config
from tfusion_plugin.models.backbone import Backbone

IMAGES = torch.randn(2, 3, 64, 32, generator=torch.manual_seed(0))


@pytest.fixture(autouse=True)
def unregister_backbone():
    yield
    for prefix in ("", "sigma_", "siamese_"):
        MODELS.pop(f"{prefix}mine", None)


def build_body():
    return nn.Sequential(nn.Conv2d(3, 12, 8, 8), nn.BatchNorm2d(12))


class TransformedConv(nn.Conv2d):
    def __init__(self, transform):
        super().__init__(3, 12, 8, 8)
        self.transform = transform

    def forward(self, images):
        return self.transform(super().forward(images))


def test_documented_backbone_trains_with_every_head(train):
    page = (Path(__file__).parents[2] / "docs/backbones.md").read_text()
    example, names = re.findall(r"```python\n(.*?)```", page, re.S)[0], {}
    exec(example, names)
    assert len(example.splitlines()) < 20
    assert names["model"](IMAGES).variance.shape == (2, 32)
    for prefix, loss in (("", "triplet"), ("sigma_", "distribution"), ("siamese_", "siamese")):
        run = train(f"model.name {prefix}mine loss.name {loss}")
        assert run.weights(1)["body.1.num_batches_tracked"] > 0


@pytest.mark.parametrize(
    "transform",
    [
        lambda maps: maps,
        lambda maps: maps.movedim(1, 3),
        lambda maps: [maps[:, :3], maps],
        lambda maps: maps.mean((2, 3), keepdim=True),
        lambda maps: maps.view(-1, 12, 28, 28) if maps.shape[2] > 8 else maps,
    ],
    ids=["plain", "channels last", "stages", "pooled", "of fixed sizes"],
)
def test_registered_backbone_embedding_is_the_channel_mean(transform):
    register_backbone("mine", lambda: TransformedConv(transform))
    network = build_network("mine", size=(64, 32))
    assert_close(network(IMAGES), nn.Conv2d.forward(network.body, IMAGES).mean((2, 3)))


def test_register_backbone_requires_an_uncommon_input_size():
    def require_size_40(maps):
        return maps.view(len(maps), 12, 5, 5)

    register_backbone("mine", lambda: TransformedConv(require_size_40))
    with pytest.raises(InputError, match=r"size=\(height, width\)"):
        build_network("mine", size=(40, 40))
    register_backbone("mine", lambda: TransformedConv(require_size_40), size=(40, 40))
    assert build_network("sigma_mine", size=(40, 40)).feature_dim == 12


def test_build_network_rejects_a_backbone_without_a_feature_map():
    register_backbone("mine", lambda: TransformedConv(lambda maps: maps.flatten(2)))
    with pytest.raises(InputError, match="must give a feature map"):
        build_network("mine")


def test_register_backbone_rejects_a_builtin_name():
    with pytest.raises(InputError, match="is taken"):
        register_backbone("resnet50", build_body)


def test_register_backbone_rejects_a_module_instance():
    with pytest.raises(InputError, match="makes a new module"):
        register_backbone("mine", build_body())


@pytest.mark.parametrize(
    ("name", "grid"),
    [("test_vit", (4, 2)), ("test_resnet", (2, 1)), ("test_mambaout", (2, 1))],
)
def test_timm_model_loads_timm_weights_and_matches_its_features(name, grid, tmp_path):
    reference = timm.create_model(name).eval()
    torch.save(reference.state_dict(), tmp_path / "w.pth")
    reference.reset_classifier(0)
    native = torch.randn(2, *reference.pretrained_cfg["input_size"])
    for prefix in ("", "sigma_", "siamese_"):
        network = build_network(f"{prefix}timm_{name}", size=(64, 32), weights=tmp_path / "w.pth")
        assert_close(network(native), reference(native), rtol=1e-4, atol=1e-5)
        assert Backbone(network).encode_images(IMAGES)[0].shape == (
            2,
            reference.num_features,
            *grid,
        )


@pytest.mark.parametrize(
    ("name", "shape"), [("swin_tiny_patch4_window7_224", (768, 2, 1)), ("levit_128s", (384, 4, 4))]
)
def test_timm_fixed_size_transformer_returns_all_channels(name, shape):
    network = torchreid.models.build_model(f"timm_{name}", 3, pretrained=False).eval()
    maps, embeddings = Backbone(network).encode_images(IMAGES[:1])
    assert (maps.shape[1:], embeddings.shape[1]) == (shape, shape[0])


@pytest.mark.parametrize("name", ["sigma_squeezenet1_1", "sigma_timm_test_vit", "siamese_mine"])
def test_network_survives_pickle_and_deepcopy(name):
    register_backbone("mine", build_body)
    network = build_network(name, size=(64, 32))
    for duplicate in (pickle.loads(pickle.dumps(network)), copy.deepcopy(network)):
        assert type(duplicate) is type(network)
        assert_close(
            Backbone(duplicate).compute_columns(IMAGES), Backbone(network).compute_columns(IMAGES)
        )
        assert next(duplicate.parameters()).data_ptr() != next(network.parameters()).data_ptr()


def test_wrappers_change_neither_columns_nor_fingerprint():
    network = build_network("sigma_timm_test_resnet", size=(64, 32))
    wrapped = nn.DataParallel(nn.Module())
    wrapped.module._orig_mod = network  # as `torch.compile` holds it, which takes seconds to import
    assert Backbone.from_network(wrapped).compute_columns(IMAGES).keys() == {"features", "variance"}
    assert compute_fingerprint(wrapped) == compute_fingerprint(network)


@pytest.mark.parametrize(
    ("engine", "name", "loss", "is_rejected"),
    [
        ("ImageSoftmaxEngine", "sigma_mine", "distribution", True),
        ("ImageTripletEngine", "sigma_mine", "distribution", True),
        ("ImageSoftmaxEngine", "siamese_mine", "siamese", True),
        ("ImageSoftmaxEngine", "sigma_mine", "softmax", False),
        ("ImageTripletEngine", "sigma_mine", "triplet", False),
    ],
)
def test_torchreid_engines_reject_outputs_that_are_not_logits(engine, name, loss, is_rejected):
    register_backbone("mine", build_body)
    model = torchreid.models.build_model(name, 2, loss)
    data = type("Data", (), {"train_loader": None, "test_loader": None, "num_train_pids": 2})
    optimizer = torchreid.optim.build_optimizer(model)
    host_engine = getattr(torchreid.engine, engine)(data, model, optimizer, use_gpu=False)
    batch = {"img": IMAGES, "pid": torch.tensor([0, 1])}
    if is_rejected:
        with pytest.raises(InputError, match="built for another loss"):
            host_engine.forward_backward(batch)
    else:
        assert "acc" in host_engine.forward_backward(batch)


def test_compute_loss_rejects_a_gaussian():
    register_backbone("mine", build_body)
    compute, people = torchreid.engine.Engine.compute_loss, torch.tensor([0, 1])
    criterion = nn.functional.cross_entropy
    gaussian = torchreid.models.build_model("sigma_mine", 2, "distribution")(IMAGES)
    with pytest.raises(InputError, match="for logits"):
        compute(None, criterion, gaussian, people)
    assert compute(None, criterion, (gaussian.mean,), people) == criterion(gaussian.mean, people)


@pytest.mark.parametrize(("pretrained", "mean"), [("True", 0.5), ("False", 0.485)])
def test_timm_pretrained_weights_set_the_normalization(pretrained, mean):
    keys = ["model.name", "sigma_timm_vit_tiny_patch16_224", "model.pretrained", pretrained]
    assert resolve_run_config("", keys, {}).data.norm_mean[0] == mean


@pytest.mark.parametrize("prefix", ["", "sigma_", "siamese_"])
def test_timm_transformer_returns_features_for_adaptation(prefix):
    network = build_network(f"{prefix}timm_test_vit", loss="features", size=(64, 32)).train()
    features = Backbone(network).compute_features(network(IMAGES))
    assert features.shape == (2, 64) and features.requires_grad
