from math import exp, log
from statistics import fmean

import pytest
import torch

from tfusion_plugin.losses.ranking import RankingLoss


def compute_preference(j, k):
    return exp(j - k) / (1 + exp(j - k))


def test_ranking_loss_matches_section_4_6():
    predicted, target = torch.rand(2, 5, 2, generator=torch.Generator().manual_seed(0))
    pairs = [
        (compute_preference(*p), compute_preference(*t))
        for p, t in zip(predicted, target, strict=True)
    ]
    expected = fmean(-p * log(estimate) - (1 - p) * log(1 - estimate) for estimate, p in pairs)
    assert RankingLoss()(predicted, target).item() == pytest.approx(expected)


def test_ranking_loss_has_zero_gradient_where_differences_agree():
    predicted = torch.tensor([[0.9, 0.2]], requires_grad=True)
    RankingLoss()(predicted, torch.tensor([[0.7, 0.0]])).backward()
    assert predicted.grad.abs().max() < 1e-6
