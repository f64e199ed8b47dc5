"""Temporarily switching a network to eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def use_eval_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` into eval mode, and restore each submodule's previous mode on exit."""
    modes = {layer: layer.training for layer in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training
