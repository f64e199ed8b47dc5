import subprocess
import sys

import pytest

from tfusion_plugin import InputError, cli
from tfusion_plugin.host.config.loading import (
    build_evaluation_settings,
    load_config,
    parse_evaluation_options,
)
from tfusion_plugin.settings import EvaluationSettings, FusionSettings, KReciprocalSettings

CONFIG_TEXT = "# Über\ntrain:\n  lr: 1e-3\n  max_epoch: 7\ndata:\n  sources: ['viper', grid]\n"


def test_load_config_prefers_pairs_to_flags_and_flags_to_the_file(tmp_path):
    (path := tmp_path / "c.yaml").write_text("data: {root: file, height: 1, width: 1}")
    cfg = load_config(path, ["data.width", "3"], {"data.height": 2, "data.width": 2})
    assert (cfg.data.root, cfg.data.height, cfg.data.width) == ("file", 2, 3)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("test.evaluate", "true", True),
        ("model.pretrained", "False", False),
        ("train.lr", "1", 1.0),
        ("train.lr", "3e-4", 0.0003),
        ("train.lr", "Auto", "auto"),
        ("data.save_dir", "2027", "2027"),
        ("data.save_dir", "'quoted'", "quoted"),
        ("model.resume", "", ""),
        ("data.sources", "['viper', 'grid']", ["viper", "grid"]),
        ("data.sources", "viper", ["viper"]),
        ("train.stepsize", "(30, 50)", [30, 50]),
        ("data.transforms", "[]", []),
    ],
)
def test_load_config_converts_values_to_the_key_type(key, text, expected):
    group, name = key.split(".")
    assert repr(load_config(options=[key, text])[group][name]) == repr(expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_load_config_accepts_any_encoding_and_newline(tmp_path, encoding, newline):
    (path := tmp_path / "c.yaml").write_text(CONFIG_TEXT, encoding, newline=newline)
    cfg = load_config(path)
    assert (cfg.train.lr, cfg.train.max_epoch, cfg.data.sources) == (0.001, 7, ["viper", "grid"])


def test_load_config_round_trips_a_dumped_config(tmp_path):
    cfg = load_config(options=["train.lr", "1e-8", "data.transforms", "[]", "data.root", "a: b"])
    (path := tmp_path / "c.yaml").write_text(cfg.dump())
    assert load_config(path) == cfg


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("fusion.enable True", "Did you mean fusion.enabled"),
        ("lr 0.1", "Did you mean train.lr"),
        ("fusion.alpha 0.5 fusion.beta 0.5", "below 1"),
        ("train.max_epoch 1.5", "an integer"),
        ("test.evaluate maybe", "True or False"),
        ("train.lr nan", "at least 0"),
        ("train.batch_size 0", "above 0"),
        ("test.ranks [0]", "test.ranks"),
        ("data.transforms random_flop", "random_flop"),
        ("train.lr", "pairs"),
        ("test.visrank True", "test.evaluate True"),
        ("fusion.rerank True", "fusion.enabled True"),
        ("loss.name siamese", "siamese_resnet50"),
        ("loss.name triplet train.fixbase_epoch 1", "weight_x"),
    ],
)
def test_load_config_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        load_config(options=options.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n  lr: 1\ntrain:\n  seed: 2\n", "line 3 repeats `train`"),
        ("train:\n\tlr: 1\n", "line 2"),
        ("train:\n  lr: 0,1\n", "train.lr is '0,1'"),
        ("train:\n  lr: [1]\n", "a number"),
        ("trian:\n  lr: 1\n", "Did you mean train.lr"),
        ("just words", "key: value"),
        ("", "key: value"),
        (None, "cannot read"),
    ],
)
def test_load_config_names_the_file_and_its_error(tmp_path, content, message):
    path = tmp_path / "c.yaml"
    if content is not None:
        path.write_text(content)
    with pytest.raises(InputError, match=f"c.yaml: .*{message}"):
        load_config(path)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train fusion.method paper", "without fusion.enabled True"),
        ("train fusion.enabled True fusion.alpha 0.5", "without fusion.method paper"),
        ("train k_reciprocal.k1 5", "without test.rerank True"),
        ("train adapt.method contrast adapt.top 5", "without adapt.method rank"),
        ("train adapt.rounds_after_source 2", "without adapt.method"),
        ("train sigma.head mlp", "without a sigma_ model.name"),
        ("extract simulated --out f.npz fusion.enabled True", "on `tfusion extract`"),
        ("export --out n.onnx adapt.method rank", "on `tfusion export`"),
        ("robustness a.pth test.rerank True", "on `tfusion robustness`"),
        ("zoo benchmark a.pth data.folds 2", "on `tfusion zoo benchmark`"),
    ],
)
def test_command_rejects_a_key_without_effect(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        cli.main(command.split())
    assert f"has no effect {message}" in capsys.readouterr().err


def test_build_evaluation_settings_disables_methods_by_default():
    assert build_evaluation_settings(load_config()) == EvaluationSettings(
        "euclidean", ranks=(1, 5, 10, 20)
    )


def test_parse_evaluation_options_enables_fusion_and_requested_methods():
    assert parse_evaluation_options(["test.rerank", "True", "k_reciprocal.k1", "9"]) == (
        EvaluationSettings(fusion=FusionSettings(), k_reciprocal=KReciprocalSettings(k1=9))
    )


def test_config_loading_does_not_import_torch():
    code = "import sys, tfusion_plugin.host.config.loading; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_load_config_prefers_a_local_file_to_the_packaged_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("configs/sigma_mars.yaml").data.type == "video"
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "sigma_mars.yaml").write_text("data: {type: image}")
    assert load_config("configs/sigma_mars.yaml").data.type == "image"
