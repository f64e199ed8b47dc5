"""The optional test protocols: flip averaging and multi-query evaluation."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchreid
from PIL import Image, ImageOps
from torch.testing import assert_close

from tfusion_plugin import Embedder, FusionModel, InputError, Sightings, cli
from tfusion_plugin.host.multi_query import pool_query_features

SQUEEZENET = "model.name sigma_squeezenet1_1 test.evaluate True"
TINY = "model.name tiny test.evaluate True"


def embed_naively(test_engine, paths, mirror=False):
    """Run the network on torchreid's own transform of each image."""
    images = [Image.open(path).convert("RGB") for path in paths]
    images = [*map(ImageOps.mirror, images)] if mirror else images
    batch = torch.stack([*map(test_engine.datamanager.transform_te, images)])
    with torch.no_grad():
        return {name: rows.numpy() for name, rows in test_engine.embed(batch).items()}


@pytest.mark.parametrize("keys", [TINY, SQUEEZENET])
def test_flip_averages_each_output_with_that_of_the_mirror_image(engine, keys):
    test_engine = engine(f"{keys} test.flip True")
    query = test_engine.extract_sightings("simulated", False, False).part("query")
    plain, mirrored = (embed_naively(test_engine, query.path, mirror) for mirror in (False, True))
    assert not np.allclose(plain["features"], mirrored["features"], atol=1e-3)
    for name in plain:
        assert_close(getattr(query, name), (plain[name] + mirrored[name]) / 2, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_flip_mirrors_every_frame_of_a_tracklet(engine):
    keys = f"{TINY} data.type video data.targets simulated_video video.seq_len 2"
    actual = engine(f"{keys} test.flip True use_gpu True").extract_sightings(
        "simulated_video", False, False
    )
    plain_engine = engine(keys)
    tracklets = next(iter(plain_engine.test_loader["simulated_video"]["query"]))["img"]
    plain_engine.model.eval()
    expected = sum(map(plain_engine.extract_features, (tracklets, tracklets.flip(4)))) / 2
    assert_close(actual.features[: len(expected)], expected.detach().numpy(), atol=1e-2, rtol=0)


def test_flip_gives_the_embedder_the_features_and_fingerprint_of_the_engine(train, engine):
    path = train("model.name tiny").path(1)
    test_engine = engine(f"{TINY} test.flip True model.load_weights {path}")
    expected = test_engine.extract_sightings("simulated", False, False)
    embedder = Embedder(path, ["test.flip", True, "use_gpu", False, "engine.precision", "float32"])
    assert embedder.network == expected.network
    assert_close(embedder(expected.path), expected.features, atol=1e-4, rtol=1e-4)


def test_flip_features_are_rejected_by_a_model_of_plain_features(engine):
    plain, flipped = (
        engine(f"{TINY} test.flip {flip}").extract_sightings("simulated", True, True)
        for flip in (False, True)
    )
    assert flipped.network == f"{plain.network}-flip"
    with pytest.raises(InputError, match="-flip"):
        FusionModel.fit(plain, method="paper").index(flipped)


def test_export_rejects_flip(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["export", "--out", str(tmp_path / "net.onnx"), "test.flip", "True"])
    assert "test.flip has no effect on `tfusion export`" in capsys.readouterr().err


@pytest.fixture
def market_keys(market, tmp_path):
    """Keys of a Market-1501 whose `gt_bbox` holds a copy of every image."""
    keys = market(tmp_path)
    (directory,) = (tmp_path / "market1501").iterdir()
    paths = sorted(directory.glob("*/*.jpg"))
    (directory / "gt_bbox").mkdir()
    for path in paths:
        shutil.copy(path, directory / "gt_bbox")
    return f"{keys} {TINY}"


@pytest.mark.parametrize(("pooling", "function"), [("avg", np.mean), ("max", np.max)])
def test_multi_query_equals_torchreid_metrics_of_pooled_gt_bbox(
    engine, market_keys, tmp_path, pooling, function
):
    test_engine = engine(f"{market_keys} test.multi_query {pooling}")
    test_engine.run(tmp_path / "log", test_only=True)

    query, gallery = test_engine.datamanager.fetch_test_loaders("market1501")
    pooled_features = []
    for path, person, camera, _ in query:
        paths = Path(path).parents[1].glob(f"gt_bbox/{person:04d}_c{camera + 1}s*.jpg")
        pooled_features.append(function(embed_naively(test_engine, paths)["features"], axis=0))
    gallery_features = embed_naively(test_engine, [item[0] for item in gallery])["features"]
    distances = np.linalg.norm(np.array(pooled_features)[:, None] - gallery_features, axis=2)
    labels = [np.array([item[i] for item in items]) for i in (1, 2) for items in (query, gallery)]
    cmc, mean_ap = torchreid.metrics.evaluate_rank(distances, *labels, 5, use_cython=False)

    single, multi = (result["rows"]["visual"] for result in test_engine.results.values())
    assert [multi["rank1"], multi["mAP"]] == pytest.approx([100 * cmc[0], 100 * mean_ap], abs=1e-3)
    assert multi["mAP"] != single["mAP"]


def test_multi_query_adds_a_target_and_keeps_the_single_query_results(train, market_keys):
    keys = f"{market_keys} fusion.enabled True"
    plain, both = train(keys).results, train(f"{keys} test.multi_query avg").results
    assert "fused" in both.pop("market1501 (multi-query)")["rows"]
    assert both == plain


def test_multi_query_reports_a_missing_gt_bbox_before_training(get_train_error, market, tmp_path):
    assert "Extract gt_bbox" in get_train_error(
        f"{market(tmp_path)} model.name tiny test.multi_query avg"
    )
    assert not any(tmp_path.glob("run*/model"))


def test_multi_query_of_other_datasets_pools_their_queries(engine, tmp_path):
    test_engine = engine(f"{TINY} test.multi_query avg")
    query, gallery = test_engine.datamanager.fetch_test_loaders("simulated")
    query_keys = {item[1:3] for item in query}
    query += [item for item in gallery if item[1:3] in query_keys]
    test_engine.run(tmp_path / "log", test_only=True)
    single, multi = test_engine.results.values()
    assert multi["queries"] == single["queries"] > len(query_keys)
    assert multi["rows"]["visual"]["mAP"] != single["rows"]["visual"]["mAP"]


def test_pool_query_features_pools_only_labelled_queries_of_one_person_and_camera():
    values = np.array([[1.0], [3.0], [5.0], [7.0], [9.0], [11.0]])
    sightings = Sightings(
        values,
        variance=values,
        person=[1, 1, 1, -1, -1, 1],
        camera=[0, 0, 1, 0, 0, 0],
        split=["query"] * 5 + ["gallery"],
    )
    pooled = pool_query_features(sightings, sightings.part("query"), "max")
    assert pooled.features.ravel().tolist() == [3, 3, 5, 7, 9, 11]
    assert pooled.variance.ravel().tolist() == [2, 2, 5, 7, 9, 11]
