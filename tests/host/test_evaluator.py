import json

import numpy as np
import pytest
import torch
import torchreid
from torch.testing import assert_close

from tfusion_plugin import InputError, Sightings, cli
from tfusion_plugin.host.evaluator import FusionEvaluator
from tfusion_plugin.host.workflows.extract import extract_features
from tfusion_plugin.settings import FusionSettings

VIDEO = "data.type video data.targets simulated_video video.seq_len 2"


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    ("extra", "engine_name", "arguments"),
    [
        ("", "ImageSoftmaxEngine", {}),
        (VIDEO, "VideoSoftmaxEngine", {}),
        (f"{VIDEO} video.pooling_method max", "VideoSoftmaxEngine", {"pooling_method": "max"}),
    ],
)
def test_visual_row_equals_torchreid_metrics(
    engine, tmp_path, metric, extra, engine_name, arguments
):
    plugin_engine = engine(f"model.name tiny test.evaluate True {extra}")
    plugin_engine.test(dist_metric=metric, save_dir=tmp_path)
    ((target, result),) = plugin_engine.results.items()

    torchreid_engine = getattr(torchreid.engine, engine_name)(
        plugin_engine.datamanager, plugin_engine.model, None, use_gpu=False, **arguments
    )
    query, gallery = (
        torch.cat([torchreid_engine.extract_features(batch["img"]) for batch in loader]).detach()
        for loader in torchreid_engine.test_loader[target].values()
    )
    labels = [
        np.array([item[1:3] for item in s]).T
        for s in plugin_engine.datamanager.fetch_test_loaders(target)
    ]
    (query_ids, query_cameras), (gallery_ids, gallery_cameras) = labels
    distances = torchreid.metrics.compute_distance_matrix(query, gallery, metric).numpy()
    cmc, mean_ap = torchreid.metrics.evaluate_rank(
        distances, query_ids, gallery_ids, query_cameras, gallery_cameras, 5, use_cython=False
    )
    visual = result["rows"]["visual"]
    assert [visual["rank1"], visual["rank5"], visual["mAP"]] == pytest.approx(
        [100 * cmc[0], 100 * cmc[4], 100 * mean_ap], abs=1e-3
    )


def test_results_json_has_the_rows_of_every_target(train):
    run = train(
        "model.name tiny test.evaluate True data.targets simulated,simulated_source "
        "fusion.enabled True fusion.rerank True test.rerank True"
    )
    rows = {"visual", "k_reciprocal", "without_time", "fused", "reranked"}
    assert {target: set(result["rows"]) for target, result in run.results.items()} == {
        "simulated": rows,
        "simulated_source": rows,
    }


def test_results_ignore_the_training_labels(train, market, tmp_path):
    original = market(tmp_path / "original")
    scrambled = market(tmp_path / "scrambled", relabel=lambda person, row: row * 7 % 12)
    first, second = (
        train(
            f"{dataset} model.name tiny test.evaluate True fusion.enabled True test.batch_size 1"
        ).results
        for dataset in (original, scrambled)
    )
    assert first == second


def test_training_row_order_does_not_follow_the_labels(engine):
    train = (
        engine("model.name tiny test.evaluate True")
        .extract_sightings("simulated", True, True)
        .part("train")
    )
    assert (train.person[1:] == train.person[:-1]).mean() < 0.25


def test_visrank_draws_every_query(train, root):
    run = train("model.name tiny test.evaluate True test.visrank True fusion.enabled True")
    drawn_names = {path.stem for path in (run.directory / "visrank_simulated").iterdir()}
    assert drawn_names == {path.stem for path in root.glob("simulated/query/*")}


def test_cuhk03_metric_changes_cmc_but_not_map(train):
    multi_shot, single_shot = (
        train(f"test.evaluate True cuhk03.use_metric_cuhk03 {on}").results["simulated"]["rows"]
        for on in (False, True)
    )
    assert single_shot["visual"]["mAP"] == multi_shot["visual"]["mAP"]
    assert single_shot["visual"]["rank5"] != multi_shot["visual"]["rank5"]


def test_evaluator_mixes_into_a_torchreid_engine(engine, tmp_path):
    class MixedEngine(FusionEvaluator, torchreid.engine.ImageSoftmaxEngine):
        fusion = FusionSettings()
        precision = "float32"

    plugin_engine = engine("model.name tiny test.evaluate True fusion.enabled True")
    plugin_engine.test(save_dir=tmp_path / "plugin")
    MixedEngine(plugin_engine.datamanager, plugin_engine.model, None, use_gpu=False).run(
        tmp_path, test_only=True
    )
    assert json.loads((tmp_path / "results.json").read_text()) == plugin_engine.results


def test_evaluate_command_matches_the_engine_results(options, train, tmp_path, capsys):
    cli.main(
        ["extract", "simulated", "--out", str(tmp_path / "f.npz"), *options("model.name tiny")]
    )
    assert set(Sightings.load(tmp_path / "f.npz").split) == {"train", "query", "gallery"}
    run = train("model.name tiny test.evaluate True test.dist_metric cosine fusion.enabled True")
    capsys.readouterr()
    cli.main(["evaluate", str(tmp_path / "f.npz"), "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert printed == run.results["simulated"]


@pytest.mark.parametrize("out", ["", "file/f.npz"])
def test_extract_features_checks_the_output_path_first(tmp_path, out):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Name a file|writable place"):
        extract_features("missing dataset", tmp_path / out)


@pytest.mark.parametrize(
    "extra",
    [
        "engine.precision bfloat16",
        pytest.param("engine.precision auto use_gpu True", marks=pytest.mark.gpu),
    ],
)
def test_half_precision_features_keep_their_direction(engine, extra):
    plain, fast = (
        torch.from_numpy(
            engine(f"test.evaluate True {e}").extract_sightings("simulated", False, False).features
        )
        for e in ("", extra)
    )
    assert not torch.equal(plain, fast)
    assert_close(torch.cosine_similarity(plain, fast), torch.ones(len(plain)), atol=1e-3, rtol=0)


def test_evaluator_accepts_all_zero_features(engine, tmp_path):
    test_engine = engine("model.name tiny test.evaluate True fusion.enabled True")
    extract_original = test_engine.extract_features

    def zero_first_row(images):
        return extract_original(images) * (torch.arange(len(images)) > 0)[:, None]

    test_engine.extract_features = zero_first_row
    test_engine.run(save_dir=tmp_path / "run", test_only=True)
    assert test_engine.results["simulated"]["rows"]["fused"]["mAP"] > 0
