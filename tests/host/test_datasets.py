import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image
from torch.testing import assert_close
from torchreid import data

from tfusion_plugin import register_time_parser
from tfusion_plugin.data.drawing import DrawnCrop
from tfusion_plugin.host.data.datasets import normalize_dataset
from tfusion_plugin.host.data.items import get_first_paths, get_target_splits
from tfusion_plugin.host.data.simulated import Simulated, parse_simulated_time
from tfusion_plugin.host.patches import DATASETS


def test_load_dataset_reports_the_layout_after_a_failed_download(get_train_error, tmp_path):
    message = get_train_error(f"data.root {tmp_path} data.sources market1501")
    assert "the tests are offline" in message
    assert f"{tmp_path}/market1501/Market-1501-v15.09.15/{{bounding_box_train" in message
    assert not (tmp_path / "market1501").exists()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("data.targets msmt17", "msmt17/MSMT17_V1"),
        ("data.targets market", "Did you mean market1501"),
        ("data.targets mars", "another data.type"),
        ("train.batch_size 4096", "cannot fill a batch"),
        ("train.batch_size 64 sampler.train_sampler RandomIdentitySampler", "cannot fill a batch"),
    ],
)
def test_train_rejects_a_missing_or_small_dataset(get_train_error, extra, message):
    assert message in get_train_error(extra)


@pytest.mark.parametrize("directory", ["exp1_c3", "run-_c9"])
def test_load_dataset_rejects_a_root_that_parses_as_a_label(
    get_train_error, market, tmp_path, directory
):
    assert "as the person and camera" in get_train_error(market(tmp_path / directory))


def test_load_dataset_rejects_an_empty_split(get_train_error, market, tmp_path):
    extra = market(tmp_path)
    for path in tmp_path.glob("market1501/*/query/*"):
        path.unlink()
    assert "split is empty" in get_train_error(extra)


@pytest.mark.parametrize("split", ["bounding_box_train", "query", "bounding_box_test"])
@pytest.mark.parametrize("truncated_bytes", [30, 10_000])
def test_train_names_a_corrupt_image_before_training(
    get_train_error, market, tmp_path, split, truncated_bytes
):
    extra = market(tmp_path)
    image = next(tmp_path.glob(f"market1501/*/{split}/*"))
    os.truncate(image, max(0, image.stat().st_size - truncated_bytes))
    assert str(image) in get_train_error(extra)
    assert not list(tmp_path.glob("run*/model"))


def test_evaluation_names_a_corrupt_tracklet_frame(get_train_error, root, tmp_path):
    shutil.copytree(root / "simulated", tmp_path / "simulated")
    frame = max(tmp_path.glob("simulated/gallery/*"))
    frame.write_text("no image")
    extra = f"data.root {tmp_path} data.type video data.targets simulated_video test.evaluate True"
    assert str(frame) in get_train_error(extra)


def test_train_gives_visual_rows_to_a_target_without_times_among_others(train, monkeypatch):
    monkeypatch.setitem(DATASETS["image"], "untimed", Simulated)
    results = train("model.name tiny data.targets untimed,simulated fusion.enabled True").results
    assert results["untimed"]["rows"] == {"visual": results["simulated"]["rows"]["visual"]}
    assert "fused" in results["simulated"]["rows"]


def test_fusion_rejects_a_dataset_without_times_before_training(
    get_train_error, tmp_path, monkeypatch
):
    monkeypatch.setitem(DATASETS["image"], "untimed", Simulated)
    assert "untimed has none" in get_train_error("data.targets untimed fusion.enabled True")
    assert not list(tmp_path.glob("run*/model"))


def test_train_rejects_non_contiguous_labels(get_train_error, monkeypatch):
    class NonContiguous(Simulated):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.train[:] = [(path, 2 * person, *rest) for path, person, *rest in self.train]

    monkeypatch.setitem(DATASETS["image"], "non_contiguous", NonContiguous)
    assert "not numbered from 0" in get_train_error("data.sources non_contiguous")


def test_evaluation_needs_no_source_on_disk(train):
    assert list(train("data.sources msmt17 test.evaluate True").results) == ["simulated"]


def test_get_target_splits_excludes_test_images_under_combineall(engine, root):
    splits = get_target_splits(engine("data.combineall True").datamanager, "simulated", True)
    assert set(get_first_paths(splits["train"])) == set(map(str, root.glob("simulated/train/*")))


def register_modified_dataset(monkeypatch, change):
    """Register `modified`: the simulated site with `change` applied to every item."""

    class Modified(Simulated):
        def __init__(self, **kwargs):
            plain = Simulated(**kwargs | {"verbose": False, "combineall": False})
            splits = plain.train, plain.query, plain.gallery
            data.ImageDataset.__init__(
                self, *([change(*i[:3]) for i in s] for s in splits), **kwargs
            )

    monkeypatch.setitem(DATASETS["image"], "modified", Modified)
    register_time_parser("modified", parse_simulated_time)
    return "model.name tiny data.targets modified"


@pytest.mark.parametrize(
    "change",
    [
        lambda path, person, camera: (Path(path), person, camera),
        lambda path, person, camera: (path, f"id{person:03d}", f"door {camera}"),
        lambda path, person, camera: (
            path,
            person if "train" in Path(path).parts else str(person),
            camera,
        ),
        lambda path, *ids: (path.encode(), *map(torch.tensor, ids)),
    ],
    ids=["paths", "text", "text in tests", "bytes and tensors"],
)
def test_normalize_dataset_does_not_change_results(train, monkeypatch, change):
    keys = f"{register_modified_dataset(monkeypatch, change)} fusion.enabled True"
    keys += " sampler.train_sampler SpatioTemporalSampler"
    actual = train(f"{keys} data.sources modified,simulated_source").results["modified"]
    plain = train(f"{keys} data.sources simulated,simulated_source data.targets simulated")
    assert actual == plain.results["simulated"]


def test_normalize_dataset_maps_every_unknown_label_to_minus_one():
    ids = [None, "", "-2", "nan", float("nan"), float("nan"), "unknown", -1.0, "ann", "bob"]
    items = [("a.jpg", person, 0) for person in ids]
    dataset = normalize_dataset(data.ImageDataset(items, items, items, mode="query", verbose=False))
    assert [item[1] for item in dataset.query] == [-1] * 8 + [0, 1]


def test_normalize_dataset_numbers_string_ids_contiguously_under_combineall(engine, monkeypatch):
    keys = register_modified_dataset(
        monkeypatch, lambda path, person, camera: (path, f"id{person}", camera)
    )
    items = engine(f"{keys} data.sources modified data.combineall True").train_loader.dataset.data
    pairs = {(person, DrawnCrop.from_path(Path(path)).person) for path, person, *_ in items}
    assert sorted(person for person, _ in pairs) == list(range(len({true for _, true in pairs})))


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (lambda path, person, camera: (path, person, 0), "", "all from one camera"),
        (lambda path, person, camera: (path, person, 0), "test.evaluate True", "from one camera"),
        (lambda path, person, camera: (path, person, person), "", "no query has a match"),
        (lambda path, person, camera: (path, 0, camera), "data.sources modified", "has one person"),
        (
            lambda path, person, camera: (path, person - 1, camera),
            "data.sources modified",
            "unknown",
        ),
        (None, "train.batch_size 1", "batch norm needs two images"),
        (None, "sampler.train_sampler RandomIdentitySampler train.batch_size 36", "has 8 people"),
        (None, "sampler.train_sampler RandomIdentitySampler train.batch_size 2", "at least 4"),
        (None, "sampler.train_sampler RandomDomainSampler sampler.num_cams 4", "at most 3"),
        (None, "sampler.train_sampler RandomDatasetSampler sampler.num_datasets 2", "at most 1"),
        (None, "loss.name tripplet", "one of: softmax"),
        (lambda path, person, camera: (path, -1, 0), "adapt.method contrast", "camera"),
        (None, "data.folds 2 model.name resnet51", "Did you mean"),
        (None, "data.folds 2", "simulated has only one split"),
    ],
)
def test_train_reports_the_root_cause_and_writes_nothing(
    get_train_error, monkeypatch, tmp_path, change, keys, message
):
    dataset_keys = register_modified_dataset(monkeypatch, change) if change else "model.name tiny"
    assert message in get_train_error(
        f"{dataset_keys} {keys} data.save_dir {tmp_path / 'log' / 'run'}"
    )
    assert not (tmp_path / "log").exists()


def test_rejected_run_does_not_modify_existing_files(train, get_train_error):
    directory = train("model.name tiny").directory
    before = {path: path.read_bytes() for path in directory.rglob("*.*")}
    get_train_error(f"model.name tiny data.save_dir {directory}")
    (directory / "results.json").write_text('["user notes"]')
    assert "would replace it" in get_train_error(f"test.evaluate True data.save_dir {directory}")
    before[directory / "results.json"] = b'["user notes"]'
    assert {path: path.read_bytes() for path in directory.rglob("*.*")} == before


def test_visrank_draws_queries_with_equal_file_names(train, monkeypatch, tmp_path):
    def copy_to_separate_directory(path, person, camera):
        (directory := tmp_path / Path(path).stem).mkdir(exist_ok=True)
        return str(shutil.copy(path, directory / "0000.png")), person, camera

    keys = register_modified_dataset(monkeypatch, copy_to_separate_directory)
    run = train(f"{keys} test.evaluate True test.visrank True test.visrank_topk 1")
    images = [Image.open(path) for path in (run.directory / "visrank_modified").iterdir()]
    assert len(images) == run.results["modified"]["queries"] > 1
    corners = [image.getpixel((image.width - 16, 0)) for image in images]
    assert sum(green > red for red, green, _ in corners) == count_rank1_matches(
        run.results["modified"]
    )


def count_rank1_matches(result):
    return round(
        (result["queries"] - result["skipped_queries"]) * result["rows"]["visual"]["rank1"] / 100
    )


def test_visrank_copies_the_matches_of_each_tracklet(train):
    keys = "data.type video data.targets simulated_video video.seq_len 2 model.name tiny"
    run = train(f"{keys} test.evaluate True test.visrank True test.visrank_topk 1")
    true_matches = [*run.directory.glob("visrank_*/*/gallery_top001_TRUE")]
    assert len(true_matches) == count_rank1_matches(run.results["simulated_video"]) > 0


def test_image_reader_applies_exif_orientation(train, monkeypatch, tmp_path):
    def save_rotated(path, person, camera):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
        copy = tmp_path / Path(path).name
        Image.open(path).transpose(Image.Transpose.ROTATE_90).save(copy, exif=exif)
        return str(copy), person, camera

    actual = train(f"{register_modified_dataset(monkeypatch, save_rotated)} data.sources modified")
    plain = train("model.name tiny data.sources simulated")
    assert_close(actual.weights(1), plain.weights(1), rtol=0, atol=0)
    assert actual.results["modified"] == plain.results["simulated"]


def test_documented_dataset_class_trains_and_fuses(train, root, tmp_path, monkeypatch):
    for path in root.glob("simulated/*/*.png"):
        crop, directory = DrawnCrop.from_path(path), tmp_path / "mall" / path.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(directory / f"{7 * crop.person}_door{crop.camera}_{crop.time}.jpg")
    page = (Path(__file__).parents[2] / "docs/torchreid.md").read_text("utf-8")
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "Mall" in code)
    monkeypatch.setitem(DATASETS["image"], "mall", None)  # unregisters it after the test
    del DATASETS["image"]["mall"]
    exec(example, {"__name__": "example"})
    keys = f"data.root {tmp_path} data.sources mall data.targets mall fusion.enabled True"
    assert "fused" in train(f"model.name tiny {keys}").results["mall"]["rows"]
