from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tfusion_plugin.host.engine.muon import UPDATE_RMS, Muon, orthogonalize_matrices
from tfusion_plugin.host.engine.optimization import prepare_optimizer


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e4])
def test_orthogonalize_matrices_keeps_singular_vectors_and_normalizes_values(shape, scale):
    matrix = scale * torch.randn(shape)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize_matrices(matrix[None])[0] @ right.T
    assert_close(core, core.diagonal().diag(), atol=0.1, rtol=0)
    assert ((core.diagonal() > 0.6) & (core.diagonal() < 1.25)).all()


def test_step_has_fixed_rms_for_convolutions_and_follows_adamw_otherwise():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, groups=4))
    reference, start = deepcopy(network), network[0].weight.detach().clone()
    images, options = torch.randn(2, 3, 8, 8), {"lr": 0.01, "weight_decay": 0.5}
    muon = Muon(network.parameters(), **options)
    for model, optimizer in (
        (network, muon),
        (reference, torch.optim.AdamW(reference.parameters(), **options)),
    ):
        model(images).square().sum().backward()
        optimizer.step()
    (weight, *rest), (_, *expected) = network.parameters(), reference.parameters()
    assert_close(rest, expected)
    step = weight.detach() - (1 - 0.01 * 0.5) * start
    assert step.square().mean().sqrt() == pytest.approx(UPDATE_RMS * 0.01, rel=1e-3)
    assert (step * weight.grad).sum() < 0


def test_step_ignores_a_zero_gradient():
    layer = nn.Linear(3, 3, bias=False)
    start, layer.weight.grad = layer.weight.detach().clone(), torch.zeros(3, 3)
    Muon(layer.parameters(), weight_decay=0).step()
    assert_close(layer.weight.detach(), start)


def test_grad_scaler_skips_an_overflowing_step_of_fused_muon():
    layer, scaler = nn.Linear(3, 3), torch.GradScaler("cpu")
    muon, start = Muon(layer.parameters()), deepcopy(layer.state_dict())
    prepare_optimizer(muon, layer, layer)
    scaler.scale(layer(torch.ones(3)).sum()).backward()
    layer.weight.grad[0, 0] = torch.inf
    scaler.step(muon)
    assert_close(layer.state_dict(), start)


def test_resume_rejects_another_optimizer(train, get_train_error):
    path = train("model.name tiny train.optim muon").path(1)
    keys = f"model.name tiny train.optim adamw train.max_epoch 2 model.resume {path}"
    assert "optimiser" in get_train_error(keys)
    state = torch.load(path)
    del state["config"]["train"]["optim"]
    torch.save(state, path)
    assert "optimiser" in get_train_error(keys)


def test_step_on_layers_of_one_shape_equals_separate_steps():
    together = [nn.Parameter(torch.randn(shape)) for shape in [(8, 4, 1, 1), (4, 6), (8, 4, 1, 1)]]
    separate = deepcopy(together)
    for scale, (first, second) in enumerate(zip(together, separate, strict=True)):
        first.grad = second.grad = 100**scale * torch.randn_like(first)
        Muon([second], lr=1).step()
    Muon(together, lr=1).step()
    assert_close(together, separate, atol=0.03, rtol=0)
