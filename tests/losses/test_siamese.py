import math

import pytest
import torch

from tfusion_plugin.losses.siamese import identification_loss, verification_loss

PEOPLE = torch.tensor([0, 0, 2, 1, 1, 1])


def test_verification_loss_is_equation_13():
    logits = torch.tensor([0.3, 1.2, -2.0])
    expected = 0
    for q, q_hat in zip([1, 0, 1], logits.sigmoid().tolist(), strict=True):
        expected += -q * math.log(q_hat) - (1 - q) * math.log(1 - q_hat)
    assert verification_loss(logits, PEOPLE).item() == pytest.approx(expected / 3)


def test_identification_loss_is_equation_15():
    logits = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
    expected = sum(-math.log(p[t]) for p, t in zip(logits.softmax(1), PEOPLE, strict=True))
    assert identification_loss(logits, PEOPLE).item() == pytest.approx(expected / 3)
