"""How many worker processes a data loader has, and how they start."""

import multiprocessing
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader

CORES_PER_DECODER = 4
"""On a CPU, decoding is a fraction of the work, and each worker takes a core from the network."""


def count_decoding_workers(max_workers: int, device: torch.device) -> int:
    """Return how many of `max_workers` processes decode while a network runs on `device`."""
    if device.type == "cuda":
        return max_workers
    return min(max_workers, torch.get_num_threads() // CORES_PER_DECODER)


def fork_workers(loader: Any) -> None:
    """Make `loader` fork its workers on Linux, unless it or the program sets a start method.

    Under Python's default, a fork server, every epoch's workers would import torch and the script
    again.
    """
    if sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) == "spawn":
        return
    if isinstance(loader, DataLoader) and loader.num_workers:
        loader.multiprocessing_context = loader.multiprocessing_context or "fork"
