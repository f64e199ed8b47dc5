from math import exp, log, sqrt

import pytest
import torch
from torch.testing import assert_close

from tfusion_plugin.losses.contrast import CameraContrast, ClusterContrast


@pytest.fixture
def contrast():
    """Centres along the two axes."""
    contrast = ClusterContrast(temperature=0.5, momentum=0.5)
    contrast.reset(torch.tensor([[3.0, 4], [6, -8], [0, 2]]), torch.tensor([0, 0, 1]))
    return contrast


def test_cluster_contrast_is_cross_entropy_of_centroid_cosines(contrast):
    loss = contrast.eval()(torch.tensor([[4.0, 3]]), torch.tensor([0]))
    assert loss.item() == pytest.approx(-log(exp(1.6) / (exp(1.6) + exp(1.2))))
    assert_close(contrast.centres, torch.eye(2))


def test_cluster_contrast_applies_label_smoothing(contrast):
    contrast.smoothing = 0.2
    loss = contrast(torch.tensor([[4.0, 3]]), torch.tensor([0]))
    assert loss.item() == pytest.approx(log(exp(1.6) + exp(1.2)) - 0.9 * 1.6 - 0.1 * 1.2)


def test_cluster_contrast_ignores_features_with_zero_weight(contrast):
    assert contrast(torch.tensor([[0.0, 5]]), torch.tensor([0]), torch.zeros(1)) == 0
    assert_close(contrast.centres, torch.eye(2))


def test_cluster_contrast_updates_only_centroids_in_the_batch(contrast):
    contrast(torch.tensor([[0.0, 5]]), torch.tensor([0]))
    assert_close(contrast.centres, torch.tensor([[sqrt(0.5), sqrt(0.5)], [0, 1]]))


@pytest.fixture
def by_camera():
    """Cluster 0 lies along x in camera 0 and along y in camera 2; cluster 1 along -x."""
    contrast = CameraContrast(temperature=0.5, momentum=0.5)
    features = torch.tensor([[0.0, 3], [-1, 0], [2, 0]])
    contrast.reset(features, torch.tensor([0, 1, 0]), torch.tensor([2, 2, 0]))
    return contrast


def test_camera_contrast_uses_only_other_clusters_as_negatives(by_camera):
    loss = by_camera.eval()(torch.tensor([[4.0, 3]]), torch.tensor([0]), torch.tensor([0]))
    losses = [-log(exp(logit) / (exp(logit) + exp(-1.6))) for logit in (1.6, 1.2)]
    assert loss.item() == pytest.approx(sum(losses) / 2)


def test_camera_contrast_updates_only_the_proxy_of_the_images_camera(by_camera):
    by_camera(torch.tensor([[5.0, 0]]), torch.tensor([0]), torch.tensor([2]))
    assert_close(by_camera.proxies, torch.tensor([[1, 0], [sqrt(0.5), sqrt(0.5)], [-1, 0]]))


def test_camera_contrast_of_one_cluster_is_zero_with_zero_gradient():
    contrast, features, zeros = CameraContrast(), torch.randn(3, 4), torch.zeros(3, dtype=int)
    contrast.reset(features, zeros, zeros)
    loss = contrast(features.requires_grad_(), zeros, zeros)
    assert loss == 0 and not torch.autograd.grad(loss, features)[0].any()


@pytest.mark.parametrize(("weight", "direction"), [(None, [0.0, 1]), ([1.0, 0, 1], [0.6, 0.8])])
def test_cluster_contrast_hard_update_follows_the_least_similar_feature(
    contrast, weight, direction
):
    contrast.hard_update, contrast.momentum = True, 0.1
    features = torch.tensor([[3.0, 4], [0, 2], [-5, 0]])
    contrast(features, torch.tensor([0, 0, 1]), weight and torch.tensor(weight))
    expected = 0.1 * torch.eye(2) + 0.9 * torch.tensor([direction, [-1, 0]])
    assert_close(contrast.centres, expected / expected.norm(dim=1, keepdim=True))
