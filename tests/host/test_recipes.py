import json
from pathlib import Path
from statistics import fmean

import pytest
from narrow_resnet import substitute_narrow_resnet

from tfusion_plugin.host.config.loading import flatten_config, load_config
from tfusion_plugin.host.data.simulated import Simulated
from tfusion_plugin.host.patches import DATASETS
from tfusion_plugin.host.workflows.building import build_engine

REPOSITORY = Path(__file__).parents[2]
ADAPTATION_CONFIGS = sorted(REPOSITORY.glob("configs/adapt_*.yaml"))
SUPERVISED_CONFIGS = sorted({*REPOSITORY.glob("configs/*.yaml")} - {*ADAPTATION_CONFIGS})


@pytest.mark.parametrize("path", SUPERVISED_CONFIGS, ids=lambda path: path.stem)
def test_supervised_config_runs_a_step_on_the_simulator(train, monkeypatch, path):
    substitute_narrow_resnet(monkeypatch)
    cfg = load_config(path)
    assert {*cfg.data.sources, *cfg.data.targets} <= DATASETS[cfg.data.type].keys()
    one_step = "data.height 32 data.width 16 data.folds 1 data.combineall False train.batch_size 28"
    if cfg.loss.name == "siamese":
        one_step += " loss.siamese.softmax_epochs 0 loss.siamese.pairs_per_epoch 14"
    target = "simulated"
    if cfg.data.type == "video":
        target = "simulated_video"
        one_step += f" data.sources {target} data.targets {target} train.batch_size 16"
    run = train(f"{one_step} model.name {cfg.model.name} adapt.method ''", ["--config-file", path])
    assert ("fused" in run.results[target]["rows"]) == cfg.fusion.enabled


@pytest.mark.parametrize("path", ADAPTATION_CONFIGS, ids=lambda path: path.stem)
def test_adaptation_config_runs_a_round_on_the_simulator(
    train, busy_root, monkeypatch, fast_rounds, path
):
    substitute_narrow_resnet(monkeypatch)
    model = "resnet50" if load_config(path).model.pooling == "gem" else "tiny"
    run = train(f"data.root {busy_root} model.name {model}", ["--config-file", path])
    assert "reranked" in run.results["simulated"]["rows"]
    assert len(run.rounds) == 2


@pytest.mark.parametrize(("source", "training_count"), [("simulated_source", 1), ("folded", 3)])
def test_folds_are_averaged_and_retrained_only_if_the_source_differs(
    train, monkeypatch, capsys, source, training_count
):
    class Folded(Simulated):
        def __init__(self, split_id, **kwargs):
            super().__init__(**kwargs)
            self.query = self.query[split_id::3]

    monkeypatch.setitem(DATASETS["image"], "folded", Folded)
    run = train(f"data.sources {source} data.targets folded data.folds 3")
    folds = [json.loads(path.read_text()) for path in run.directory.glob("fold*/results.json")]
    fold_maps = {fold["folded"]["rows"]["visual"]["mAP"] for fold in folds}
    assert len(fold_maps) == 3
    assert run.results["folded"]["rows"]["visual"]["mAP"] == pytest.approx(fmean(fold_maps))
    assert f"{fmean(fold_maps):.1f}" in capsys.readouterr().out.split("the mean of 3 folds")[1]
    assert len(list(run.directory.glob("fold*/model"))) == training_count


def test_small_configs_differ_only_in_head_and_loss():
    paths = (f"configs/{name}_market1501_small.yaml" for name in ("sigma", "baseline"))
    sigma, baseline = (dict(flatten_config(load_config(REPOSITORY / path))) for path in paths)
    differing = {key for key in sigma if sigma[key] != baseline[key]}
    assert {key for key in differing if not key.startswith("loss.")} == {
        "model.name",
        "model.neck",  # a `sigma_` network has its own
        "data.save_dir",
    }


def test_long_adaptation_config_reaches_the_network_and_the_loss(options, monkeypatch):
    substitute_narrow_resnet(monkeypatch)
    path = REPOSITORY / "configs/adapt_market1501_long.yaml"
    trainer = build_engine(load_config(path, options("model.name resnet50")))
    assert trainer.backbone.has_neck and trainer.model.gem.exponent == 1.5
    assert (trainer.objective.contrast.hard_update, trainer.objective.contrast.momentum) == (
        True,
        0.1,
    )
