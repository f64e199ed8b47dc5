"""Choosing the dtype and the memory format in which a network runs on its device."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from tfusion_plugin.device import choose_fast_dtype
from tfusion_plugin.errors import InputError
from tfusion_plugin.host.data.loaders import copy_loader
from tfusion_plugin.host.data.workers import count_decoding_workers
from tfusion_plugin.host.patches import disable_tf32
from tfusion_plugin.models.modes import use_eval_mode

PRECISIONS = "auto", "float32", "bfloat16", "float16"
LAYOUTS = torch.channels_last, torch.contiguous_format


@dataclass(frozen=True)
class FastPath:
    """How a network is run. Its weights are not converted: autocast and the input layout apply.

    Attributes:
        device: The network's device.
        dtype: The dtype of convolutions and matrix products.
        layout: The memory format of the input images.
        allow_tf32: Whether a GPU may compute float32 operations in TF32.
    """

    device: torch.device
    dtype: torch.dtype
    layout: torch.memory_format
    allow_tf32: bool = True

    @classmethod
    @torch.no_grad()
    def from_hardware(
        cls,
        network: nn.Module,
        size: tuple[int, int],
        precision: str = "auto",
        forward: Callable[[Tensor], object] | None = None,
    ) -> Self:
        """Choose the fastest dtype and layout that work for `network` on its current device.

        Args:
            network: Is run once or twice on zeros, in eval mode.
            size: Input height and width.
            precision: One of `PRECISIONS`.
            forward: Runs the network, if calling `network` does not.
        """
        if precision not in PRECISIONS:
            raise InputError(f"precision is {precision!r}, but must be one of {PRECISIONS}.")
        device, forward = next(network.parameters()).device, forward or network
        dtype = choose_fast_dtype(device) if precision == "auto" else getattr(torch, precision)
        images = torch.zeros(2, 3, *size, device=device)
        with use_eval_mode(network), _record_strided_widths(network) as widths:
            # PCB and MuDeep call `view` on a feature map, and a user's network may take any input.
            layout = next(
                (option for option in LAYOUTS if _accepts_layout(forward, images, option)),
                LAYOUTS[-1],
            )
        # In half precision, torch 2.14 computes a convolution of one column wrongly with AMX.
        if device.type == "cpu" and dtype != torch.float32 and 1 in widths:
            logging.warning("Images of %d x %d are too narrow for %s: using float32.", *size, dtype)
            dtype = torch.float32
        return cls(device, dtype, layout, precision != "float32" or device.type != "cuda")

    def move_to_device(self, images: Tensor) -> Tensor:
        """Move `images` [..., C, H, W] to `device` in the memory format `layout`."""
        images = images.to(self.device, non_blocking=True)
        return images.flatten(0, -4).contiguous(memory_format=self.layout).view(images.shape)

    def restrict_tf32(self) -> AbstractContextManager[None]:
        """Disable TF32 unless `allow_tf32`. Enter it around the forward and backward passes."""
        return nullcontext() if self.allow_tf32 else disable_tf32()

    def autocast(self) -> torch.autocast:
        """Return the autocast context for `dtype`, which is disabled for float32."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def build_loader(
        self, template_loader: DataLoader[Any], dataset: Any, batches: list[list[int]]
    ) -> DataLoader:
        """Build a loader for `batches` of `dataset`, with at most the template's workers."""
        on_gpu = self.device.type == "cuda"
        worker_count = count_decoding_workers(template_loader.num_workers, self.device)
        return copy_loader(
            template_loader,
            dataset=dataset,
            batch_sampler=batches,
            num_workers=worker_count,
            pin_memory=on_gpu,
        )


def _accepts_layout(
    forward: Callable[[Tensor], object], images: Tensor, layout: torch.memory_format
) -> bool:
    try:
        forward(images.contiguous(memory_format=layout))
    except Exception:  # an error unrelated to the layout is raised again by the first batch
        return False
    return True


@contextmanager
def _record_strided_widths(network: nn.Module) -> Iterator[list[int]]:
    """Collect the output width of each strided convolution that runs within the context."""
    widths: list[int] = []
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d) and max(layer.stride) > 1:
                hook = layer.register_forward_hook(lambda _, __, out: widths.append(out.shape[-1]))
                hooks.enter_context(hook)
        yield widths
