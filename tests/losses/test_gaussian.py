import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from tfusion_plugin.losses.distnet import DistNetLoss
from tfusion_plugin.losses.distribution import DistributionLoss, GMLoss
from tfusion_plugin.losses.gaussian import (
    Gaussian,
    PredictiveGaussian,
    compute_wasserstein_distances,
    gaussian_kl,
    gaussian_nll,
)
from tfusion_plugin.losses.residual import residual_loss
from tfusion_plugin.losses.soft_labels import soft_labels

PEOPLE = torch.tensor([0, 2, 2, 1])


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def draw_gaussians(count, dimension=6, scale=1.0):
    return Gaussian(scale * torch.randn(count, dimension), torch.randn(count, dimension).exp())


def compute_reference_kl(posterior, prior):
    q, p = (Normal(g.mean.double(), g.variance.double().sqrt()) for g in (posterior, prior))
    return kl_divergence(Normal(q.loc[:, None], q.scale[:, None]), p).sum(2).float()


@pytest.mark.parametrize("dimension", [1, 6, 2048])
def test_gaussian_kl_matches_torch_under_autocast(dimension):
    posterior, prior = draw_gaussians(4, dimension), draw_gaussians(3, dimension)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(
            gaussian_kl(posterior, prior),
            compute_reference_kl(posterior, prior),
            rtol=1e-4,
            atol=1e-4,
        )


def test_gaussian_kl_does_not_overflow_on_float16():
    posterior = Gaussian(*(part.half() for part in draw_gaussians(4, 2048, scale=300)))
    prior = draw_gaussians(3, 2048)
    assert_close(
        gaussian_kl(posterior, prior), compute_reference_kl(posterior, prior), rtol=1e-4, atol=0
    )


def test_gaussian_nll_matches_torch():
    points, prior = torch.randn(4, 6), draw_gaussians(3)
    expected = -Normal(prior.mean, prior.variance.sqrt()).log_prob(points[:, None]).sum(2)
    assert_close(gaussian_nll(points, prior), expected)


def test_distribution_loss_matches_equation_7():
    posterior, priors = draw_gaussians(4), draw_gaussians(3)
    kl, total = compute_reference_kl(posterior, priors), 0
    for row, person in zip(kl, PEOPLE, strict=True):
        log_p = -row - (-row).exp().sum().log()
        total += -(0.9 * log_p[person] + 0.1 * log_p.mean()) + 0.3 * row[person]
    assert_close(DistributionLoss(weight=0.3)(posterior, priors, PEOPLE), total / 4)


@pytest.mark.parametrize(("dimension", "weight"), [(512, 0.08), (2048, 0.02)])
def test_distribution_loss_scales_default_weight_with_dimension(dimension, weight):
    batch = draw_gaussians(4, dimension), draw_gaussians(3, dimension), PEOPLE
    assert_close(DistributionLoss()(*batch), DistributionLoss(weight)(*batch))


@pytest.mark.parametrize("loss", [DistributionLoss(0.3), GMLoss(0.3)])
def test_distribution_loss_trains_predictive_variance_only_by_residual(loss):
    parts, priors = [part.requires_grad_() for part in draw_gaussians(4)], draw_gaussians(3)
    actual = torch.autograd.grad(loss(PredictiveGaussian(*parts), priors, PEOPLE), parts)
    at_unit_variance = loss(Gaussian(parts[0], torch.ones_like(parts[1])), priors, PEOPLE)
    (mean_gradient,) = torch.autograd.grad(at_unit_variance, parts[0])
    residual = residual_loss(Gaussian(*parts), priors.mean[PEOPLE])
    assert_close(actual, (mean_gradient, *torch.autograd.grad(residual, parts[1])))


def test_distribution_logits_ignore_predictive_variance():
    (mean, variance), priors = draw_gaussians(4), draw_gaussians(3)
    low, high = (PredictiveGaussian(mean, scale * variance) for scale in (0.5, 2))
    assert_close(*(DistributionLoss().compute_terms(g, priors, PEOPLE).logits for g in (low, high)))


def test_gm_loss_is_the_zero_variance_limit_up_to_a_constant():
    mean, priors, tiny = torch.randn(4, 6), draw_gaussians(3), 1e-8
    limit = DistributionLoss(0.3)(Gaussian(mean, torch.full_like(mean, tiny)), priors, PEOPLE)
    entropy = 6 * math.log(math.tau * math.e * tiny) / 2
    assert_close(GMLoss(0.3)(mean, priors, PEOPLE), limit + 0.3 * entropy, atol=1e-4, rtol=0)


def test_soft_labels_match_equations_8_and_9():
    priors = Gaussian(torch.tensor([[0.0, 0], [1, 2]]), torch.tensor([[1.0, 4], [9, 4]]))
    assert_close(compute_wasserstein_distances(priors), torch.tensor([[0.0, 9], [9, 0]]))
    peak = 1 / (1 + math.exp(-3))
    assert_close(soft_labels(priors, 3), torch.tensor([[peak, 1 - peak], [1 - peak, peak]]))


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_soft_labels_solve_temperature_for_peak_of_0_9(scale):
    labels = soft_labels(Gaussian(scale * torch.randn(50, 32), torch.ones(50, 32)))
    assert labels.diagonal().mean() == pytest.approx(0.9, abs=1e-3)


def test_soft_labels_of_one_identity_are_one_hot():
    assert soft_labels(draw_gaussians(1)).tolist() == [[1]]


def test_distribution_loss_uses_soft_labels_instead_of_smoothing():
    posterior, priors, loss = draw_gaussians(4), draw_gaussians(3), DistributionLoss(weight=0)
    loss.soft_labels = torch.rand(3, 3).softmax(1)
    log_p = (-compute_reference_kl(posterior, priors)).log_softmax(1)
    assert_close(loss(posterior, priors, PEOPLE), -(loss.soft_labels[PEOPLE] * log_p).sum() / 4)


def test_residual_loss_is_minimal_at_squared_error_and_detaches_mean():
    mean, centre = torch.tensor([[3.0, 0]], requires_grad=True), torch.tensor([[0.0, 5]])
    variance = torch.tensor([[2.0, 1]], requires_grad=True)  # each error is 2
    residual_loss(Gaussian(mean, variance), centre).backward()
    assert mean.grad is None
    assert variance.grad[0, 0] == 0 > variance.grad[0, 1]


@pytest.mark.parametrize(("variance", "entropy_deficit"), [(1, math.log(5)), (36, 0)])
def test_distnet_loss_rewards_entropy_up_to_a_bound(variance, entropy_deficit):
    posterior = Gaussian(torch.randn(4, 6), torch.full((4, 6), float(variance)))
    loss = DistNetLoss()(posterior, lambda features: torch.zeros(4, 3), PEOPLE)
    assert loss.item() == pytest.approx(1.1 * math.log(3) + 0.001 * entropy_deficit)
