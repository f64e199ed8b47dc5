import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from tfusion_plugin import FusionModel, Sightings, cli
from tfusion_plugin.data.drawing import DrawnCrop

UNTRAINED = "model.name tiny model.pretrained False data.height 64 data.width 32"
UNTRAINED += " engine.precision float32"


@pytest.fixture
def manifest(root, tmp_path):
    """The simulated site as a manifest with date-times and named cameras, in random order."""

    def write_manifest(dropped_columns=(), root=root):
        paths = sorted((root / "simulated").glob("*/*.png"))
        table = pd.DataFrame(map(DrawnCrop.from_path, paths)).drop(columns="recording")
        table = table.assign(path=paths, split=[path.parent.name for path in paths])
        table["camera"] = "door " + table["camera"].astype(str)
        table["time"] = pd.Timestamp("2026-03-04") + pd.to_timedelta(table["time"], "s").dt.round(
            "us"
        )
        table = table.sample(frac=1, random_state=0).drop(columns=list(dropped_columns))
        table.to_csv(tmp_path / "site.csv", index=False)
        return tmp_path / "site.csv", table

    return write_manifest


def run_cli(command):
    cli.main(command.split())


def run_failing_cli(command, capsys):
    with pytest.raises(SystemExit) as stop:
        run_cli(command)
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_manifest_target_matches_the_dataset_results(manifest, train, busy_root):
    path, _ = manifest(root=busy_root)
    extra = f"model.name tiny test.evaluate True fusion.enabled True data.root {busy_root}"
    actual = train(f"{extra} data.targets {path}").results[str(path)]["rows"]
    expected = train(extra).results["simulated"]["rows"]
    for row in ("visual", "fused"):
        assert actual[row]["mAP"] == pytest.approx(expected[row]["mAP"], abs=1)


@pytest.mark.parametrize("second_path", ["other/site.csv", "other/SITE.csv", "site.tsv"])
def test_manifests_with_equal_stems_write_separate_files(manifest, train, tmp_path, second_path):
    path, table = manifest()
    (tmp_path / "other").mkdir()
    table.assign(camera="far " + table["camera"]).to_csv(tmp_path / second_path, index=False)
    keys = "model.name tiny test.evaluate True fusion.enabled True test.visrank True"
    run = train(f"{keys} test.visrank_topk 1 data.targets {path},{tmp_path / second_path}")
    models = map(FusionModel.load, sorted(run.directory.glob("fusion_*.npz")))
    assert [min(model.fusion.cameras) for model in models] == ["door 0", "far door 0"]
    assert len([*run.directory.glob("visrank_*")]) == 2


def test_extract_keeps_manifest_rows_order_and_columns(manifest, tmp_path):
    path, table = manifest(dropped_columns=["person", "split"])
    table = pd.concat([table, table[:1].assign(camera="again")])
    table.to_csv(path, index=False)
    run_cli(f"extract {path} --out {tmp_path / 'site.npz'} {UNTRAINED}")
    site = Sightings.load(tmp_path / "site.npz")
    assert site.get_columns().keys() == {"features", "path", "camera", "time", "track"}
    for name in ("camera", "time", "track"):
        np.testing.assert_array_equal(site.get_columns()[name], table[name].to_numpy())
    np.testing.assert_allclose(site.features[0], site.features[-1], atol=1e-5)


def test_train_skips_unlabelled_rows_and_needs_no_test_split(manifest, options, engine, capsys):
    path, table = manifest(dropped_columns=["split"])
    table.assign(person=(3 * table["person"]).where(table["person"] > 3)).to_csv(path, index=False)
    keys = "sampler.train_sampler SpatioTemporalSampler fusion.enabled True"
    cli.main(["train", *options(f"{keys} data.sources {path} data.targets {path}")])
    assert "is not tested" in capsys.readouterr().out
    dataset = engine(f"data.sources {path}").train_loader.dataset
    assert len(dataset) == (table["person"] > 3).sum()
    assert pickle.loads(pickle.dumps(dataset)).data[5][0].row == dataset.data[5][0].row


def test_adaptation_does_not_read_manifest_labels(manifest, train, busy_root, fast_rounds):
    weights = []
    for dropped_columns in (["person", "split"], ["split"]):
        path, _ = manifest(dropped_columns, busy_root)
        run = train(f"model.name tiny adapt.method contrast data.targets {path}")
        weights.append(run.weights(1))
    assert run.rounds[1]["loss"] > 0
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data.sources {path}", "adapt.method contrast"),
        ("data.targets {path} test.evaluate True", "needs `person` and `split`"),
        ("data.targets missing.csv test.evaluate True", "cannot read it"),
    ],
)
def test_train_rejects_an_unsuitable_manifest(manifest, get_train_error, keys, message):
    path, _ = manifest(dropped_columns=["person"])
    assert message in get_train_error(keys.format(path=path))


def test_extract_requires_weights(manifest, capsys, tmp_path):
    command = f"extract {manifest()[0]} --out {tmp_path / 'x.npz'}"
    assert "tfusion zoo list" in run_failing_cli(command, capsys)


def test_extract_does_not_overwrite_its_manifest(manifest, capsys):
    path, _ = manifest()
    assert "the input itself" in run_failing_cli(f"extract {path} --out {path} {UNTRAINED}", capsys)


def test_extract_asks_for_date_format_on_ambiguous_dates(manifest, tmp_path, capsys):
    path, table = manifest()
    table[:5].to_csv(path, index=False, date_format="%d/%m/%Y %H:%M")
    command = f"extract {path} --out {tmp_path / 'site.npz'} {UNTRAINED}"
    assert "--date-format" in run_failing_cli(command, capsys)
    cli.main([*command.split(), "--date-format", "%d/%m/%Y %H:%M"])
    assert str(Sightings.load(tmp_path / "site.npz").time[0]).startswith("2026-03-04")


@pytest.fixture
def extracted(manifest, tmp_path):
    """The feature file of the manifest, and the manifest's first row."""
    path, table = manifest()
    run_cli(f"extract {path} --out {tmp_path / 'site.npz'} {UNTRAINED}")
    return tmp_path / "site.npz", next(table.itertuples())


def test_search_by_image_matches_search_by_row(extracted, capsys):
    features, row = extracted
    search = f"search {features} --other-cameras --format json -k 3"
    image = ["--image", str(row.path), "--camera", row.camera, "--time", str(row.time)]
    matches = []
    for query in (["--row", "0"], image + UNTRAINED.split()):
        capsys.readouterr()
        cli.main(search.split() + query)
        matches.append(pd.DataFrame(json.loads(capsys.readouterr().out)))
    assert len(matches[0]) == 3
    pd.testing.assert_frame_equal(*matches, atol=0.01)


def test_search_by_image_without_a_camera_ignores_time(extracted, capsys, caplog):
    features, row = extracted
    capsys.readouterr()
    run_cli(f"search {features} --format json --image {row.path} {UNTRAINED}")
    matches = pd.DataFrame(json.loads(capsys.readouterr().out))
    assert 0 in matches["row"].tolist() and "has not seen" not in caplog.text
    assert (matches["timing"] == 0).all() and matches["gap"].isna().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("2026-03-04 train.seed 2", "same weights"),
        ("2026-03-04 data.height 128", "image size"),
        ("2026-03-04T08:00+01:00", "without a time zone"),
        ("12.5", "Give --time in that form"),
    ],
)
def test_search_by_image_rejects_a_query_unlike_the_file(extracted, capsys, arguments, message):
    features, row = extracted
    command = f"search {features} --image {row.path} --camera x {UNTRAINED} --time {arguments}"
    assert message in run_failing_cli(command, capsys)


def test_link_does_not_overwrite_a_manifest(extracted, capsys, tmp_path):
    command = f"link {extracted[0]} --out {tmp_path / 'site.csv'}"
    assert "is a manifest" in run_failing_cli(command, capsys)
