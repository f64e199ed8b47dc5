"""The plugin in a user's own script, and the manual's programs that show it."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchreid
from PIL import Image
from tiny_networks import Tiny
from torch import nn
from torch.testing import assert_close

import tfusion_plugin as tf
from tfusion_plugin import cli
from tfusion_plugin.data.drawing import DrawnCrop
from tfusion_plugin.data.images import read_image
from tfusion_plugin.data.names import _PARSERS
from tfusion_plugin.host.data.datasets import DATASETS
from tfusion_plugin.host.workflows.building import LOSSES
from tfusion_plugin.models.last_stride import remove_last_stride

MANUAL = (Path(__file__).parents[2] / "docs" / "torchreid.md").read_text("utf-8")


def find_example(word):
    """Return the manual's first Python example that contains `word`."""
    return next(p for p in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if word in p)


@pytest.fixture
def data(root):
    def build_datamanager(root=root, sources="simulated_source", batch=24):
        sizes = {"height": 64, "width": 32, "batch_size_train": batch, "workers": 0}
        return torchreid.data.ImageDataManager(str(root), sources, "simulated", **sizes)

    return build_datamanager


def build_components(data, name, loss="softmax", seed=1):
    """Return the data manager, model and optimizer that a torchreid script passes to an engine."""
    torchreid.utils.set_random_seed(seed)
    model = torchreid.models.build_model(name, data.num_train_pids, loss, pretrained=False)
    return data, model, torchreid.optim.build_optimizer(model, adam_beta2=0.999)


def test_manual_script_trains_the_same_weights_as_the_command(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reid-data").symlink_to(root)
    exec(find_example("ImageDistributionEngine"), script := {"__name__": "__main__"})
    command = re.search(r"```\ntools/train.py ([^`]*sigma_osnet[^`]*)```", MANUAL)[1]
    cli.main(["train", *command.replace("\\", "").split()])
    from_script, from_command = (
        torch.load(f"log/{name}/model/model.pth.tar-2") for name in ("script", "keys")
    )
    assert_close(from_script["state_dict"], from_command["state_dict"], rtol=0, atol=0)
    assert from_script["optimizer"]["state"][0]["step"] > 0
    assert Path("log/script/results.json").read_text() == Path("log/keys/results.json").read_text()
    assert "fused" in script["engine"].results["simulated"]["rows"]


def test_manual_objective_is_trained_and_saved(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = dict(zip(("data", "model", "optimizer"), build_components(data(), "tiny"), strict=True))
    names["model"].feature_dim = 64
    text = find_example("tf.Objective")
    exec(text, names | {"tf": tf})
    assert torch.load("log/centre/model/model.pth.tar-2")["loss"]["centres"].any()
    assert len(text.splitlines()) < 20


def test_manual_objective_can_be_registered_as_a_loss_name(train, monkeypatch):
    monkeypatch.setitem(LOSSES, "centre", None)
    monkeypatch.setattr(Tiny, "feature_dim", 64, raising=False)
    definition = find_example("tf.Objective").partition("\nengine =")[0]
    exec(definition + find_example("LOSSES"), {"tf": tf})
    assert torch.load(train("model.name tiny loss.name centre").path(1))["loss"]["centres"].any()


def test_manual_dataset_script_runs_once_under_spawn(options, root, monkeypatch, tmp_path):
    for split in ("train", "query", "gallery"):
        (directory := root / "mall" / split).mkdir(parents=True, exist_ok=True)
        for path in (root / "simulated" / split).glob("*.png"):
            crop = DrawnCrop.from_path(path)
            Image.open(path).save(directory / f"p{crop.person}_c{crop.camera}_{crop.time}.jpg")
    monkeypatch.setitem(DATASETS["image"], "mall", None)
    monkeypatch.setattr(sys, "argv", ["mall.py", *options("model.name tiny data.targets mall")])
    for name in ("__mp_main__", "__main__"):
        del DATASETS["image"]["mall"]
        exec(find_example('"mall"'), {"__name__": name})
        assert any(tmp_path.glob("run*/results.json")) == (name == "__main__")


def test_manual_extractor_applies_last_stride_1(engine, tmp_path):
    network = torchreid.models.build_model("resnet18", 1, pretrained=False)
    torch.save(network.state_dict(), path := str(tmp_path / "weights.pth"))
    keys = f"model.name resnet18 model.last_stride 1 test.evaluate True model.load_weights {path}"
    sightings = engine(keys).extract_sightings("simulated", False, False)
    text = (
        find_example("FeatureExtractor")
        .replace("resnet50", "resnet18")
        .replace("256, 128", "64, 32")
    )
    exec(text, names := {"torch": torch, "torchreid": torchreid, "path": path})
    assert_close(
        names["extractor"](sightings.path.tolist()).numpy(),
        sightings.features,
        atol=1e-3,
        rtol=1e-3,
    )


def test_script_checkpoint_describes_its_network(data, tmp_path):
    manager, model, optimizer = build_components(data(), "siamese_resnet18")
    remove_last_stride(model)
    engine = tf.ImageSiameseEngine(manager, model, optimizer)
    engine.save_model(0, save_dir=tmp_path)
    embedder = tf.Embedder(tmp_path / "model" / "model.pth.tar-1", ["engine.precision", "bfloat16"])
    assert embedder.network == engine.compute_fingerprint()


def test_siamese_engine_samples_pairs_with_the_script_seed(data, train, tmp_path):
    grouped, seed = data(), 2
    engine = tf.ImageSiameseEngine(
        *build_components(grouped, "siamese_tiny", seed=seed), precision="float32"
    )
    engine.train_loader = tf.spatiotemporal_loader(grouped)
    engine.run(tmp_path / "script", 1)
    run = train(f"model.name siamese_tiny loss.name siamese train.batch_size 24 train.seed {seed}")
    assert_close(engine.model.cpu().state_dict(), run.weights(1), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("method", ["contrast", pytest.param("rank", marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("fast_rounds")
def test_adaptation_engine_keeps_the_softmax_outputs(
    data, busy_root, tmp_path, monkeypatch, method
):
    monkeypatch.setattr(
        "tfusion_plugin.host.engine.adaptation.detect_regression", lambda *rounds: ""
    )
    manager, model, optimizer = build_components(
        data(busy_root, batch=22), "sigma_tiny"
    )  # not a multiple of 3
    start = model.stem[0].weight.detach().clone()
    engine = tf.ImageAdaptationEngine(manager, model, optimizer, method=method)
    engine.run(save_dir=tmp_path, max_epoch=1, dist_metric="cosine")
    assert not torch.equal(model.stem[0].weight.cpu(), start)
    assert engine.rounds[1].rows == engine.results["simulated"]["rows"]
    assert model.train().cpu()(torch.zeros(2, 3, 64, 32)).shape == (2, manager.num_train_pids)


@pytest.mark.parametrize("resume_method", ["engine", "torchreid", "same engine"])
def test_script_resumes_exactly(data, tmp_path, resume_method):
    def build_engine(seed):
        manager, model, optimizer = build_components(data(), "sigma_tiny", "distribution", seed)
        wrapped = nn.DataParallel(model)
        return tf.ImageDistributionEngine(
            manager, wrapped, optimizer, use_gpu=False, soft_labels_after=1
        )

    (uninterrupted := build_engine(1)).run(tmp_path / "full", 3)
    (engine := build_engine(1)).run(directory := tmp_path / "resumed", 2)
    path, start = str(directory / "model" / "model.pth.tar-2"), 2
    if resume_method != "same engine":
        engine = build_engine(2)
        with pytest.raises(tf.InputError, match="already holds a run"):
            engine.run(directory, 3, start)
    if resume_method == "engine":
        start = engine.resume(path)
    elif resume_method == "torchreid":
        start = torchreid.utils.resume_from_checkpoint(path, engine.model, engine.optimizer)
    engine.run(directory, 3, start)
    assert_close(engine.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("engine_class", "options", "message"),
    [
        ("ImageDistributionEngine", {}, "sigma_"),
        ("ImageSiameseEngine", {}, "siamese_"),
        ("ImageAdaptationEngine", {"method": "cluster"}, "contrast, rank"),
        ("ImageAdaptationEngine", {"num_instances": 0}, "above 0"),
        ("ImageAdaptationEngine", {"fusion": True}, "FusionSettings"),
        ("ImageAdaptationEngine", {"k_reciprocal": {"k1": 5}}, "KReciprocalSettings"),
        ("ImageAdaptationEngine", {"precision": "half"}, "float16"),
        ("ImageAdaptationEngine", {"fusion": tf.FusionSettings("paper")}, "probabilities"),
    ],
)
def test_engine_rejects_invalid_arguments(data, engine_class, options, message):
    with pytest.raises(tf.InputError, match=message):
        getattr(tf, engine_class)(*build_components(data(), "tiny"), **options)


@pytest.mark.parametrize(
    ("engine_class", "name"),
    [("ImageDistributionEngine", "sigma_tiny"), ("ImageSiameseEngine", "siamese_tiny")],
)
def test_run_rejects_a_mismatched_optimizer_or_classifier(data, tmp_path, engine_class, name):
    manager, model, optimizer = build_components(data(), name)
    small = torchreid.models.build_model(name, 3)
    for network, network_optimizer, message in [
        (model, None, "optimiser"),
        (small, optimizer, "optimiser"),
        (small, torchreid.optim.build_optimizer(small), "not numbered from 0 to 2"),
    ]:
        with pytest.raises(tf.InputError, match=message):
            getattr(tf, engine_class)(manager, network, network_optimizer).run(tmp_path / "log", 1)
    assert not (tmp_path / "log").exists()


def test_torchreid_engine_workers_get_the_image_reader(data, monkeypatch):
    """A spawned worker re-imports torchreid, and so starts with torchreid's reader."""
    engine = MixedEngine(*build_components(data(), "tiny"))
    module = sys.modules[torchreid.data.ImageDataset.__module__]
    monkeypatch.setattr(module, "read_image", None)
    engine.train_loader.worker_init_fn(0)
    assert module.read_image is read_image


def test_spatiotemporal_loader_works_in_a_torchreid_engine(data):
    manager = data()
    manager.train_loader = tf.spatiotemporal_loader(manager, num_instances=2)
    loader = torchreid.engine.ImageTripletEngine(*build_components(manager, "tiny")).train_loader
    first, second = next(iter(loader)), next(iter(loader))
    assert first["impath"] != second["impath"]
    assert first["pid"][::2].equal(first["pid"][1::2])
    assert (first["camid"][::2] != first["camid"][1::2]).all()


class MixedEngine(tf.FusionEvaluator, torchreid.engine.ImageSoftmaxEngine):
    precision = "float32"


def extract_sightings(engine):
    return engine.extract_sightings("simulated", False, False)


def test_evaluator_rejects_a_target_without_times_before_training(data, tmp_path, monkeypatch):
    manager, model, optimizer = build_components(data(), "tiny")
    monkeypatch.delitem(_PARSERS, "simulated")
    with pytest.raises(tf.InputError, match="simulated has none"):
        MixedEngine(manager, model, optimizer, fusion=tf.FusionSettings()).run(tmp_path / "log", 1)
    assert not optimizer.state


@pytest.mark.gpu
def test_evaluator_unwraps_data_parallel(data):
    manager, model, _ = build_components(data(), "sigma_tiny")
    bare, wrapped = (
        extract_sightings(MixedEngine(manager, m, None)) for m in (model, nn.DataParallel(model))
    )
    assert wrapped.network == bare.network
    assert_close([wrapped.features, wrapped.variance], [bare.features, bare.variance])


def test_evaluator_needs_no_model_attribute(data, tmp_path):
    class TwoNetworkEngine(tf.FusionEvaluator):
        def __init__(self, datamanager, body, head):
            super().__init__(datamanager, use_gpu=False, fusion=tf.FusionSettings())
            self.body, self.head = body, head
            self.register_model("body", body)
            self.register_model("head", head)

        def extract_features(self, images):
            return self.head(self.body(images))

    manager, model, _ = build_components(data(), "tiny")
    evaluator = TwoNetworkEngine(manager, model.body[:-1], model.body[-1])
    evaluator.run(tmp_path, test_only=True)
    assert "fused" in evaluator.results["simulated"]["rows"]
    assert_close(
        extract_sightings(evaluator).features,
        extract_sightings(MixedEngine(manager, model, None)).features,
        atol=0.05,
        rtol=0,
    )


def test_evaluator_calls_an_overridden_parse_data_for_eval(data):
    class SingleChannelEngine(MixedEngine):
        def parse_data_for_eval(self, batch):
            return batch["img"][:, :1], batch["pid"] + 100, batch["camid"]

    manager, model, _ = build_components(data(), "tiny")
    model.body[0] = nn.Conv2d(1, 16, 4, 4)
    sightings, batch = (
        extract_sightings(SingleChannelEngine(manager, model, None)),
        next(iter(manager.test_loader["simulated"]["query"])),
    )
    rows = len(batch["pid"])
    assert_close(
        sightings.features[:rows], model(batch["img"][:, :1]).detach().numpy(), atol=1e-4, rtol=0
    )
    np.testing.assert_array_equal(sightings.person[:rows], batch["pid"] + 100)


def test_evaluator_calls_an_overridden_extract_features_of_a_sigma_network(data):
    class DoublingEngine(MixedEngine):
        def extract_features(self, images):
            return 2 * self.model.module(images)

    manager, model, _ = build_components(data(), "sigma_tiny")
    plain, doubled = (
        extract_sightings(k(manager, nn.DataParallel(model), None))
        for k in (MixedEngine, DoublingEngine)
    )
    assert_close(
        [doubled.features / 2, doubled.variance],
        [plain.features, plain.variance],
        atol=1e-4,
        rtol=0,
    )
