"""Global average pooling whose gradient keeps the memory format of its input.

torch's gradient is always channels-first. Where a channel gate adds it to a channels-last gradient,
as in OSNet and SENet, the sum and the preceding layers run through slow strided kernels.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class _ChannelsLastGradient(torch.autograd.Function):
    """Returns the precomputed `average` of `maps`, and backpropagates to `maps` channels-last."""

    @staticmethod
    def forward(context: Any, maps: Tensor, average: Tensor) -> Tensor:
        context.shape = maps.shape
        return average.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        expanded = (gradient / context.shape[2:].numel()).expand(context.shape)
        return expanded.contiguous(memory_format=torch.channels_last), None


@contextmanager
def use_channels_last_pooling(network: nn.Module) -> Iterator[None]:
    """Within the context, the global average pools of `network` give channels-last gradients."""
    with ExitStack() as hooks:
        for layer in network.modules():
            if type(layer) is nn.AdaptiveAvgPool2d and layer.output_size in (1, (1, 1)):
                hooks.enter_context(layer.register_forward_hook(_replace_gradient))
        yield


def _replace_gradient(_: nn.Module, inputs: tuple[Tensor, ...], average: Tensor) -> Tensor:
    maps = inputs[0] if inputs else average
    if inputs and maps.ndim == 4 and maps.is_contiguous(memory_format=torch.channels_last):
        return _ChannelsLastGradient.apply(maps, average.detach())
    return average
