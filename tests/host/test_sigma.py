import numpy as np
import pandas as pd
import pytest
import torch
import torchreid
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity
from torch.testing import assert_close

from tfusion_plugin import InputError, Sightings, cli
from tfusion_plugin.host.engine import adaptation
from tfusion_plugin.host.models.weights import load_weights

SIGMA = "model.name sigma_tiny loss.name distribution train.lr 0.02"
VIDEO = "data.type video data.sources simulated_video data.targets simulated_video video.seq_len 2"


def build_untrained(name, loss="softmax"):
    return torchreid.models.build_model(name, 5, loss, pretrained=False)


@pytest.mark.parametrize(
    "backbone",
    ["resnet18", "osnet_x0_25", "squeezenet1_0_fc512", "densenet121", "mobilenetv2_x1_0"],
)
def test_sigma_network_with_plain_weights_returns_plain_features(backbone, tmp_path):
    plain, sigma = build_untrained(backbone).eval(), build_untrained(f"sigma_{backbone}").eval()
    torch.save(plain.state_dict(), tmp_path / "plain.pth")
    load_weights(sigma, tmp_path / "plain.pth")
    images = torch.randn(2, 3, 64, 32)
    assert_close(sigma(images), plain(images), rtol=1e-4, atol=1e-5)
    assert sigma.gaussian(images).variance.unique().numel() == 1


@pytest.mark.parametrize(("backbone", "dimension"), [("pcb_p4", 2048), ("mudeep", 256)])
def test_sigma_network_falls_back_to_the_feature_map_mean(backbone, dimension):
    assert build_untrained(f"sigma_{backbone}").eval()(torch.randn(1, 3, 256, 128)).shape == (
        1,
        dimension,
    )


@pytest.mark.parametrize("backbone", ["shufflenet", "hacnn", "nasnsetmobile"])
def test_sigma_network_rejects_a_backbone_without_a_feature_map(backbone):
    with pytest.raises(InputError, match="does not expose its feature map"):
        build_untrained(f"sigma_{backbone}")


def test_sigma_checkpoint_works_in_torchreid_feature_extractor(train):
    run = train("model.name sigma_squeezenet1_1 loss.name distribution")
    path = str(run.path(1))
    extractor = torchreid.utils.FeatureExtractor("sigma_squeezenet1_1", path, device="cpu")
    assert extractor(torch.randn(2, 3, 64, 32)).shape == (2, 512)
    assert_close(extractor.model.posterior.norm.bias, run.weights(1)["posterior.norm.bias"])
    logits, features = build_untrained("sigma_squeezenet1_1", "triplet")(torch.randn(2, 3, 64, 32))
    assert (logits.shape, features.shape) == ((2, 5), (2, 512))


@pytest.mark.parametrize(
    "extra",
    [
        "",
        "train.staged_lr True train.base_lr_mult 0",
        "train.fixbase_epoch 9",
        "engine.precision bfloat16",
        pytest.param("use_gpu True engine.precision auto", marks=pytest.mark.gpu),
    ],
)
def test_training_updates_priors_and_variance_head(engine, train, extra):
    extra = f"{SIGMA} train.weight_decay 0 {extra}"
    start, end = engine(extra).model.cpu().state_dict(), train(extra).weights(1)
    for name in ("classifier.mean", "classifier.log_variance", "posterior.head.branches.0.weight"):
        assert not torch.equal(start[name], end[name].cpu())


@pytest.mark.parametrize(
    "variant",
    [
        "sigma.published True",
        "sigma.head mlp",
        "sigma.head bilinear loss.distribution.weight_t 1",
        "sigma.head none loss.name gm",
        "sigma.head distnet sigma.priors False sigma.published True loss.name distnet",
        f"{VIDEO} sigma.head none sigma.priors False loss.name triplet loss.triplet.weight_x 1",
        f"{VIDEO} sigma.head temporal sigma.priors False sigma.published True loss.name softmax",
        f"{VIDEO} sigma.head temporal sigma.published True loss.name gm",
        f"{VIDEO} loss.distribution.weight_t 1",
    ],
)
def test_every_variant_fits_the_training_identities(engine, variant):
    extra = f"{SIGMA} sampler.train_sampler RandomIdentitySampler sampler.num_instances 2 {variant}"
    trainer = engine(extra)
    batch = torch.utils.data.default_collate([trainer.train_loader.dataset[i] for i in range(24)])
    assert trainer.fast and trainer.objective.train()
    steps = [trainer.forward_backward(batch) for _ in range(25)]
    assert steps[0]["acc"] < 50 < 90 < steps[-1]["acc"]


def test_resume_is_exact_during_soft_labels(train, tmp_path):
    soft = f"{SIGMA} loss.soft_labels.after_epoch 1 data.label_noise 0.1"
    hard = f"{SIGMA} data.label_noise 0.1"
    uninterrupted, hard = (train(f"{keys} train.max_epoch 3").weights(3) for keys in (soft, hard))
    train(f"{soft} train.max_epoch 2 data.save_dir {tmp_path / 'cut'}")
    resumed = train(f"{soft} train.max_epoch 3 data.save_dir {tmp_path / 'cut'} model.resume auto")
    assert_close(resumed.weights(3), uninterrupted, rtol=0, atol=0)
    assert not torch.equal(hard["classifier.mean"], uninterrupted["classifier.mean"])


def test_resume_keeps_the_original_kl_weight(train, tmp_path):
    low, save_dir_key = (
        f"{SIGMA} loss.distribution.weight_kl 0.001",
        f"data.save_dir {tmp_path / 'cut'}",
    )
    train(f"{low} {save_dir_key}")
    for epochs in (2, 3):
        resumed = train(f"{SIGMA} {save_dir_key} train.max_epoch {epochs} model.resume auto")
    assert_close(resumed.weights(3), train(f"{low} train.max_epoch 3").weights(3), rtol=0, atol=0)


def test_soft_labels_start_after_their_epoch(train):
    soft, hard = (
        train(f"{SIGMA} train.max_epoch 2 test.eval_freq 1 loss.soft_labels.after_epoch {epoch}")
        for epoch in (1, 0)
    )
    assert_close(soft.weights(1), hard.weights(1))
    assert not torch.equal(*(run.weights(2)["classifier.mean"] for run in (soft, hard)))


def test_label_noise_changes_the_requested_fraction(engine):
    clean, noisy = (engine(f"data.label_noise {n}").train_loader.dataset.data for n in (0, 0.25))
    assert len({*clean} - {*noisy}) == round(len(clean) / 4)


@pytest.mark.parametrize(
    ("variant", "dimension"), [("sigma.head mlp", 64), ("sigma.published True", 128)]
)
def test_extract_uses_the_checkpoint_variant_and_writes_variance(
    train, root, tmp_path, variant, dimension
):
    weights, out = train(f"{SIGMA} {variant}").path(1), tmp_path / "site.npz"
    cli.main(f"extract simulated --root {root} --out {out} model.load_weights {weights}".split())
    site = Sightings.load(out)
    assert (site.features.shape[1], site.variance.shape[1]) == (dimension, 64)
    assert site.variance.min() > 0 < site.compute_uncertainty().std()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("loss.name distribution", "model.name sigma_squeezenet1_1"),
        (f"{SIGMA} sigma.head none", "needs a variance"),
        (f"{SIGMA} sigma.head temporal", "needs tracklets"),
        (f"{SIGMA} sigma.priors False", "needs priors"),
        (f"{SIGMA} sigma.head deep", "must be one of"),
        ("loss.soft_labels.after_epoch 2", "needs priors"),
    ],
)
def test_train_rejects_contradictory_sigma_keys(get_train_error, extra, message):
    assert message in get_train_error(extra)


@pytest.mark.parametrize("method", ["contrast", "rank"])
def test_adaptation_trains_the_variance_only_under_contrast(
    engine, train, busy_root, monkeypatch, fast_rounds, method
):
    monkeypatch.setattr(adaptation, "detect_regression", lambda *rounds: "")
    extra = f"model.name sigma_tiny data.root {busy_root} adapt.method {method} train.batch_size 24"
    start, end = engine(extra).model.state_dict(), train(extra).weights(1)
    changed = {name for name in start if not torch.equal(start[name], end[name])}
    assert "stem.0.weight" in changed
    assert ("posterior.head.first_order.bias" in changed) == (method == "contrast")


def compute_reference_auroc(run, root, directory):
    """How often a wrongly matched query has a larger variance than a rightly matched one."""
    keys = f"model.load_weights {run.path(1)} engine.precision float32"
    cli.main(f"extract simulated --root {root} --out {directory / 'site.npz'} {keys}".split())
    site = Sightings.load(directory / "site.npz")
    query, gallery = (site.take(site.split == split) for split in ("query", "gallery"))
    same = query.person[:, None] == gallery.person
    ignored = same & (query.camera[:, None] == gallery.camera)
    first = np.where(ignored, -2, cosine_similarity(query.features, gallery.features)).argmax(1)
    wrong, matched = gallery.person[first] != query.person, (same & ~ignored).any(1)
    return roc_auc_score(wrong[matched], query.compute_uncertainty()[matched])


def test_robustness_evaluates_each_model_and_skips_trained_erasing(train, root, tmp_path):
    runs = (
        train(f"{SIGMA} test.dist_metric cosine"),
        train("model.name tiny data.transforms random_erase"),
    )
    models, out = " ".join(str(run.path(1)) for run in runs), tmp_path / "out"
    flags = f"-t simulated --root {root} --out {out} --damage gaussian_blur erasing"
    cli.main(f"robustness {models} {flags} engine.precision float32".split())
    table = pd.read_csv(out / "robustness.csv")
    assert table["model"].value_counts().tolist() == [1 + 3 + 4, 1 + 3]
    trained = [run.results["simulated"]["rows"]["visual"]["mAP"] for run in runs]
    np.testing.assert_allclose(table["mAP"][table["damage"] == "none"], trained, atol=1)
    assert table["variance"][:8].nunique() == 8
    assert table["AUROC"][0] == pytest.approx(
        compute_reference_auroc(runs[0], root, tmp_path), abs=1e-3
    )
    file_names = {path.name for path in out.rglob("*.*")}
    assert {"robustness.png", "gaussians.png", "extremes.png", "fusion.csv"} < file_names
