import math
from copy import deepcopy

import numpy as np
import pytest
import torch
import torchreid
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from tfusion_plugin.host.config.loading import load_config

VIDEO = "data.type video data.sources simulated_video data.targets simulated_video video.seq_len 2"
TRIPLET = "loss.name triplet loss.triplet.weight_x 1 sampler.train_sampler RandomIdentitySampler"
SIAMESE = "model.name siamese_squeezenet1_1 loss.name siamese"
TINY_SIAMESE = "model.name siamese_tiny loss.name siamese"
HACNN = "model.name hacnn data.height 160 data.width 64 train.batch_size 32"  # has two heads

ENGINES = {
    "ImageSoftmaxEngine": "",
    "ImageTripletEngine": TRIPLET,
    "VideoSoftmaxEngine": VIDEO,
    "VideoTripletEngine": f"{VIDEO} {TRIPLET}",
}


@pytest.mark.parametrize("name", ENGINES)
def test_forward_backward_equals_torchreid_step(engine, name):
    plugin_engine = engine(f"{ENGINES[name]} train.optim sgd train.lr 0.1")
    network = deepcopy(plugin_engine.model.train())
    optimizer = torchreid.optim.build_optimizer(network, "sgd", lr=0.1)
    torchreid_engine = getattr(torchreid.engine, name)(
        plugin_engine.datamanager, network, optimizer, use_gpu=False
    )
    batch = next(iter(plugin_engine.train_loader))
    assert plugin_engine.forward_backward(batch) == pytest.approx(
        torchreid_engine.forward_backward(batch), rel=1e-4
    )
    assert_close(plugin_engine.model.state_dict(), network.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "extra",
    [
        "engine.precision auto fusion.enabled True",
        *(
            f"model.name tiny {extra} engine.precision auto fusion.enabled True"
            for extra in (TRIPLET, VIDEO, f"{VIDEO} {TRIPLET}")
        ),
        *(f"model.name tiny train.optim {name}" for name in ("amsgrad", "rmsprop", "radam")),
        "model.name tiny sampler.train_sampler RandomDomainSampler sampler.num_cams 2",
        "model.name tiny sampler.train_sampler RandomDatasetSampler",
        f"{VIDEO} {TINY_SIAMESE}",
        "model.name tiny engine.precision float16 train.batch_size 32",
        "model.name tiny data.k_tfm 2",
        "model.name tiny data.sources simulated,simulated_source",
        *(
            pytest.param(f"{extra} use_gpu True", marks=pytest.mark.gpu)
            for extra in (
                HACNN,
                f"model.name tiny {VIDEO} {TRIPLET} engine.precision auto",
                f"{TINY_SIAMESE} engine.precision float16 train.batch_size 32",
            )
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Default grid_sample")
def test_epoch_changes_the_weights_and_reports_their_map(engine, train, extra):
    before, run = engine(extra).model.cpu().state_dict(), train(extra)
    name = next(iter(before))
    assert not torch.equal(run.weights(1)[name].cpu(), before[name])
    test_engine = engine(f"{extra} test.evaluate True model.load_weights {run.path(1)}")
    ((target, result),) = run.results.items()
    sightings = test_engine.extract_sightings(target, False, False)
    expected = compute_naive_map(sightings.part("query"), sightings.part("gallery"))
    assert result["rows"]["visual"]["mAP"] == pytest.approx(expected, abs=1)


def compute_naive_map(query, gallery):
    averages = []
    for features, person, camera in zip(query.features, query.person, query.camera, strict=True):
        others = gallery.take((gallery.person != person) | (gallery.camera != camera))
        ranked = others.person[np.linalg.norm(others.features - features, axis=1).argsort()]
        if len(ranks := 1 + np.flatnonzero(ranked == person)):
            averages.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    return 100 * np.mean(averages)


def test_training_raises_the_accuracy(train, busy_root):
    keys = f"model.name tiny data.root {busy_root} data.sources simulated {TRIPLET}"
    before, after = (
        train(f"{keys} {more}").results["simulated"]["rows"]["visual"]["mAP"]
        for more in ("test.evaluate True", "train.lr 0.003 train.max_epoch 3")
    )
    assert after > 1.3 * before


def test_compile_traces_one_graph_and_keeps_the_weights(train):
    graphs = []

    def record_graph(graph, inputs):  # replaces the code generator, which takes minutes
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=record_graph):
        compiled = train("engine.compile True").weights(1)
    assert len(graphs) == 1
    assert_close(compiled, train().weights(1))


def test_fixbase_epochs_train_only_the_open_layers(engine, train):
    before, after = engine().model.state_dict(), train("train.fixbase_epoch 1").weights(1)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"classifier.weight", "classifier.bias"}


def test_siamese_step_scores_equal_images_above_different_ones(engine):
    plugin_engine = engine(SIAMESE)
    first, second = torch.randn(2, 3, 64, 32)
    batch = {"img": torch.stack([first, first, first, second]), "pid": torch.tensor([0, 0, 0, 1])}
    plugin_engine.objective.train()
    assert plugin_engine.forward_backward(batch)["loss_v"] == pytest.approx(math.log(2))
    same, different = plugin_engine.model.verifier(
        *plugin_engine.model.eval()(batch["img"]).view(2, 2, -1).unbind(1)
    )
    assert same > different


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("multi_step train.stepsize 2,5", [1 / 4, 2 / 4, 0.1 * 3 / 4, 0.1, 0.1, 0.01]),
        ("cosine", [1 / 4, 0.933013 * 2 / 4, 0.75 * 3 / 4, 0.5, 0.25, 0.066987]),
    ],
)
def test_warmup_scales_the_schedule(engine, schedule, factors):
    plugin_engine = engine(
        f"train.lr 1 train.max_epoch 6 train.warmup_epoch 4 train.lr_scheduler {schedule}"
    )
    for factor in factors:
        assert plugin_engine.get_current_lr() == pytest.approx(factor, rel=1e-4)
        plugin_engine.optimizer.step()
        plugin_engine.update_lr()


def test_non_finite_loss_stops_the_run_and_is_named(get_train_error, tmp_path):
    assert "The term `loss_t` is nan" in get_train_error(f"{TRIPLET} train.lr 1e30")
    assert not list(tmp_path.glob("run*/model/*"))


def test_run_writes_its_config_log_and_scalars(train):
    run = train(f"{TINY_SIAMESE} fusion.enabled True")
    (config,), (log,) = run.directory.glob("train-*.yaml"), run.directory.glob("train-*.log")
    assert load_config(config).sampler.train_sampler == "PairSampler"
    assert "time left" in log.read_text()
    tags = EventAccumulator(str(run.directory)).Reload().Tags()["scalars"]
    assert {"Train/loss_v", "Train/loss_id", "Train/lr", "Test/simulated/fused/mAP"} <= set(tags)
