"""Muon (Jordan et al., 2024): an optimizer that orthogonalizes each layer's momentum."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, foreach
from torch.optim import AdamW
from torch.optim.optimizer import ParamsT

from tfusion_plugin.device import choose_fast_dtype

MOMENTUM = 0.95
UPDATE_RMS = 0.25
"""The RMS of an update divided by the learning rate. It matches Adam's, so one rate suits both."""
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
ITERATION_COUNT = 5
"""This many Newton-Schulz iterations bring all singular values to between about 0.7 and 1.2."""


class Muon(AdamW):
    """Muon for convolutions and linear layers, and AdamW for biases, norms and depthwise kernels.

    `torch.optim.Muon` takes only matrices, and needs a second optimizer and schedule for the rest.

    Args:
        params: The parameters or parameter groups to optimize.
        lr: The learning rate, on the same scale as Adam's.
        weight_decay: The decoupled weight decay, as in AdamW.

    Examples:
        >>> layer = torch.nn.Linear(4, 3)
        >>> optimizer = Muon(layer.parameters(), lr=0.01)
        >>> layer(torch.ones(4)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(self, params: ParamsT, lr: float = 0.001, weight_decay: float = 0.0) -> None:
        super().__init__(params, lr, weight_decay=weight_decay)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters.

        Args:
            param_group: `params`, and optionally `lr`, `weight_decay` and `muon` (the momentum).
        """
        super().add_param_group({"muon": MOMENTUM} | param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update all parameters that have a gradient.

        Args:
            closure: Recomputes the loss and its gradients.

        Returns:
            The result of `closure`, or None without one.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        gradients = {}
        for group in self.param_groups:
            weights = [w for w in group["params"] if _mixes_channels(w) and w.grad is not None]
            if weights:
                self._update_weights(weights, group)
            for weight in weights:
                gradients[weight], weight.grad = weight.grad, None  # so that AdamW skips it
        super().step()
        for weight, gradient in gradients.items():
            weight.grad = gradient
        return loss

    def _update_weights(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Apply Muon to `weights`. Layers of equal shape are batched to save kernel launches."""
        for weight in weights:
            if not (state := self.state[weight]):  # AdamW cannot load a state without `step`
                state.update(step=torch.zeros(()), momentum_buffer=torch.zeros_like(weight))
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        foreach.lerp_(momenta, gradients, 1 - group["muon"])
        nesterov_momenta = foreach.lerp(gradients, momenta, group["muon"])
        foreach.mul_(weights, 1 - group["lr"] * group["weight_decay"])
        indices_by_shape = defaultdict(list)
        for index, weight in enumerate(weights):
            indices_by_shape[weight.shape].append(index)
        for shape, indices in indices_by_shape.items():
            matrices = torch.stack([nesterov_momenta[index] for index in indices]).flatten(2)
            directions = _normalize_matrices(orthogonalize_matrices(matrices)).contiguous()
            update_norm = UPDATE_RMS * group["lr"] * shape.numel() ** 0.5
            same_shape = [weights[index] for index in indices]
            foreach.sub_(same_shape, directions.view(-1, *shape).unbind(), alpha=update_norm)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Approximate U Vᵀ for the SVD U S Vᵀ of each matrix, shape [count, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = _normalize_matrices(matrices).to(choose_fast_dtype(matrices.device))
    for _ in range(ITERATION_COUNT):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def _normalize_matrices(matrices: Tensor) -> Tensor:
    return matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-20)


def _mixes_channels(weight: Tensor) -> bool:
    """Return whether `weight` has several input and output channels, unlike a depthwise one."""
    return weight.ndim > 1 and min(weight.shape[:2]) > 1
