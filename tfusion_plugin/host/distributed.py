"""Collective operations between torchrun's processes. Each also works in a single process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tfusion_plugin.device import Device, choose_device
from tfusion_plugin.errors import InputError

COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""How long the other processes wait while rank 0 downloads, validates or evaluates."""
LAUNCH_VARIABLES = "WORLD_SIZE", "RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"


def choose_process_device(name: Device) -> torch.device:
    """Return the device `name` or, for a GPU under torchrun, the GPU of this process's rank."""
    device = choose_device(name)
    if device.type == "cuda" and _is_launched_by_torchrun():
        return choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    return device


def _is_launched_by_torchrun() -> bool:
    """Return whether torchrun started this process. Schedulers may set WORLD_SIZE=1 without it."""
    missing_names = [name for name in LAUNCH_VARIABLES if name not in os.environ]
    if missing_names and (world_size := os.environ.get("WORLD_SIZE", "")) not in ("", "1"):
        raise InputError(
            f"WORLD_SIZE is {world_size}, but {', '.join(missing_names)} is not set. Start the "
            "processes with torchrun, or unset WORLD_SIZE to run one."
        )
    return not missing_names


def init_process_group(use_gpu: bool) -> bool:
    """Initialize the process group under torchrun. Return whether this call initialized it."""
    if dist.is_initialized() or not _is_launched_by_torchrun():
        return False
    if use_gpu:
        torch.cuda.set_device(choose_process_device("cuda"))
    dist.init_process_group("nccl" if use_gpu else "gloo", timeout=COLLECTIVE_TIMEOUT)
    return True


@contextmanager
def join_process_group(use_gpu: bool) -> Iterator[None]:
    """Initialize the process group if needed, and destroy it on exit if it was created here."""
    is_owner = init_process_group(use_gpu)
    try:
        yield
    finally:
        if is_owner:
            dist.destroy_process_group()


def get_rank() -> int:
    """Return this process's rank, which is 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_process_count() -> int:
    """Return the number of processes, which is 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    """Return whether this is rank 0, the only process that prints and writes files."""
    return get_rank() == 0


def is_progress_hidden() -> bool | None:
    """Return tqdm's `disable` argument: only rank 0 draws bars, and only on a terminal."""
    return None if is_main() else True


def gather_from_all[Value](value: Value) -> list[Value]:
    """Gather `value` from every process, in rank order."""
    values = [value] * get_process_count()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def broadcast_from_main[Value](value: Value) -> Value:
    """Return rank 0's `value` in every process."""
    return gather_from_all(value)[0]


def run_on_main[Value](function: Callable[[], Value]) -> Value:
    """Call `function` on rank 0 only. Every process gets its result or raises its InputError."""
    result: Any = None
    if is_main():
        try:
            result = function()
        except InputError as error:
            result = error
    if isinstance(result := broadcast_from_main(result), InputError):
        raise result
    return result


@contextmanager
def run_main_process_first() -> Iterator[None]:
    """Run the block on rank 0 before the other ranks, so that they find the files it creates."""
    if not is_main():
        gather_from_all(None)
    yield
    if is_main():
        gather_from_all(None)


def replicate_module(module: nn.Module) -> nn.Module:
    """Wrap `module` so that its gradients are averaged over the processes."""
    if not dist.is_initialized():
        return module
    # Frozen layers, and a classifier under a pure triplet loss, get no gradient.
    return DistributedDataParallel(module, find_unused_parameters=True)


def broadcast_buffers(module: nn.Module) -> None:
    """Copy rank 0's buffers, such as batch-norm statistics, to every process."""
    if dist.is_initialized():
        for buffer in module.buffers():
            dist.broadcast(buffer, src=0)


def gather_batch(shard: Tensor) -> Tensor:
    """Concatenate every process's rows, so that a loss has the gradient of a single process."""
    return _AllGather.apply(shard) if dist.is_initialized() else shard


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor) -> Tensor:
        shard = shard.contiguous()
        shards = [torch.empty_like(shard) for _ in range(get_process_count())]
        dist.all_gather(shards, shard)
        return torch.cat(shards)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # The shards' gradients must be summed, but DistributedDataParallel averages them.
        return gradient.chunk(get_process_count())[get_rank()] * get_process_count()
