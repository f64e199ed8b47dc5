"""The parts of the TFusion authors' training recipe."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from narrow_resnet import NarrowResNet
from torch import nn
from torch.testing import assert_close

from tfusion_plugin.host.config.loading import load_config
from tfusion_plugin.host.config.siamese import SiameseSettings
from tfusion_plugin.host.config.stages import split_stages
from tfusion_plugin.host.data.pairs import MixedPairSampler
from tfusion_plugin.host.objectives.adaptation import Ranking
from tfusion_plugin.host.objectives.supervised import Siamese
from tfusion_plugin.models.siamese import add_verifier
from tfusion_plugin.retrieval.topk import Matches

LABELS = torch.tensor([0, 0, 1, 2])
SIAMESE = "model.name siamese_tiny loss.name siamese"


@pytest.mark.parametrize("labels", [[0, 0, 1], [0, 0, 1, 1, 2, 2, 2, 3, 3, 4, 4]])
@pytest.mark.parametrize(("fraction", "positive_count"), [(0.2, 20), (0.9, 90)])
def test_mixed_pair_sampler_draws_the_requested_pairs(labels, fraction, positive_count):
    sampler = MixedPairSampler(labels, 100, fraction)
    first, second = np.array(labels)[list(sampler)].reshape(100, 2).T
    assert len(sampler) == 200
    assert (first == second).sum() == positive_count


def compute_siamese_terms(settings, epoch):
    objective = Siamese(add_verifier(NarrowResNet(3)), 0.0, settings).train()
    objective.begin(epoch)
    head_inputs = []
    for head in (objective.network.classifier, objective.network.verifier.score):
        head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
    return objective.terms((torch.zeros(4, 3), 1 + torch.rand(4, 64)), LABELS), head_inputs


@pytest.mark.parametrize(("epoch", "weights"), [(1, (0, 0.5)), (2, (1, 0.25))])
def test_siamese_adds_verification_after_the_softmax_epochs(epoch, weights):
    terms, _ = compute_siamese_terms(SiameseSettings(softmax_epochs=2, weight_id=0.25), epoch)
    assert (terms["loss_v"].weight, terms["loss_id"].weight) == weights


@pytest.mark.parametrize(("epoch", "probability"), [(0, 0.5), (1, 0.9)])
def test_siamese_applies_each_stages_dropout_before_both_heads(epoch, probability):
    torch.manual_seed(0)
    settings = SiameseSettings(softmax_epochs=1, softmax_dropout=0.5, dropout=0.9)
    _, head_inputs = compute_siamese_terms(settings, epoch)
    zero_fractions = [float((features == 0).float().mean()) for features in head_inputs]
    assert zero_fractions == pytest.approx([probability] * 2, abs=0.15)


def test_siamese_engine_switches_from_shuffled_images_to_pairs(engine, tmp_path):
    keys = "loss.siamese.softmax_epochs 1 loss.siamese.pairs_per_epoch 40"
    trainer, labels = engine(f"{SIAMESE} {keys} loss.siamese.positive_fraction 0.2"), {0: [], 1: []}
    trainer.objective.register_forward_pre_hook(
        lambda _, inputs: labels[trainer.epoch].extend(inputs[1].tolist())
    )
    trainer.run(tmp_path / "log", 2)
    assert len(labels[0]) == len(trainer.train_loader.dataset) // 16 * 16
    assert len(labels[1]) == 80
    assert np.equal(labels[1][0::2], labels[1][1::2]).sum() == 8


def test_siamese_run_resumes_exactly_across_its_stages(train, tmp_path):
    keys = f"{SIAMESE} loss.siamese.softmax_epochs 1 loss.siamese.dropout 0.5"
    keys += " loss.siamese.pairs_per_epoch 24"
    train(f"{keys} data.save_dir {tmp_path / 'cut'}")
    resumed = train(f"{keys} data.save_dir {tmp_path / 'cut'} train.max_epoch 2 model.resume auto")
    assert_close(resumed.weights(2), train(f"{keys} train.max_epoch 2").weights(2), rtol=0, atol=0)


@pytest.mark.parametrize(("method", "divisor"), [("paper", 100), ("calibrated", 1)])
def test_ranking_divides_the_papers_scores_by_the_largest(method, divisor):
    scores = np.float32([[100, 20], [50, 10], [5, 0]])
    matches = Matches(scores, np.array([[1, 2], [0, 2], [0, 1]]))
    labels = SimpleNamespace(
        model=SimpleNamespace(method=method), rank_neighbours=lambda n: matches
    )
    objective = Ranking(NarrowResNet(1), 1)
    objective.set_pseudo_labels(labels, torch.device("cpu"))
    assert_close(objective.scores, torch.from_numpy(scores / divisor))


def test_ranking_freezes_parameters_and_statistics_of_the_first_layers():
    network = add_verifier(NarrowResNet(1))
    Ranking(network, 1, frozen_fraction=0.53).train()  # 18 of 34 layers: the stem and two stages
    for name, child in network.named_children():
        is_trained = name not in ("conv1", "bn1", "layer1", "layer2")
        assert all(parameter.requires_grad == is_trained for parameter in child.parameters())
        norms = [layer for layer in child.modules() if isinstance(layer, nn.BatchNorm2d)]
        assert all(layer.training == is_trained for layer in norms)


def test_tfusion_config_gives_the_rounds_the_authors_settings():
    _, rounds = split_stages(load_config("configs/tfusion_viper_to_market1501.yaml"))
    assert (rounds.train.optim, rounds.train.lr, rounds.data.transforms) == ("sgd", 0.001, [])
    assert (rounds.adapt.triplets, rounds.adapt.frozen_fraction) == (5 * 16500, 0.667)


def test_published_round_trains_the_requested_triplets_and_layers(engine, busy_root, fast_rounds):
    keys = "adapt.method rank adapt.published True adapt.triplets 600 adapt.frozen_fraction 0.7"
    trainer = engine(f"model.name siamese_tiny data.root {busy_root} train.batch_size 48 {keys}")
    loader = trainer._build_round_loader(trainer._compute_pseudo_labels())
    assert len(loader) == 38  # 600 triplets at 16 a batch
    assert isinstance(trainer.optimizer, torch.optim.SGD)
    assert [
        layer.weight.requires_grad for layer in trainer.model.body if hasattr(layer, "weight")
    ] == [False, False, True]
