"""Running batches of images through a network, in onnxruntime or in torch."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Event, Lock
from typing import Any, Self

import torch
from torch import Tensor, nn

from tfusion_plugin.host.inference.precision import FastPath
from tfusion_plugin.host.patches import silence_onnx_log
from tfusion_plugin.models.exporting import ExportWrapper
from tfusion_plugin.models.folding import fold_batch_norms
from tfusion_plugin.models.onnx_network import OnnxNetwork, choose_cpu_batch_size

TORCH_BATCH_SIZE, ONNX_BATCH_SIZE = 32, 8
"""Batch sizes on a CPU. Larger batches exceed its cache and are slower."""
MAX_TORCH_WORKERS = 4
"""Concurrent batches on a CPU. Threads that share one batch synchronize at every layer."""
MIN_EXPORT_ACTIVATIONS = 3e9
"""Total activations per core from which onnxruntime's speed repays its one second of startup."""
COMPUTE_BOUND_INTENSITY = 200
"""Multiplications per activation above which a network is compute-bound, so that torch's bfloat16
beats onnxruntime's float32. OSNet has 30 to 80, and ResNet-50 has 370."""
ZERO_FEATURE_VALUE = 1e-6

Columns = dict[str, Tensor]
"""A network's outputs, under the names that they have in `Sightings`."""


@dataclass(frozen=True)
class Runtime:
    """A network that is prepared for inference, with its device, dtype and layout."""

    network: nn.Module
    fast: FastPath

    @classmethod
    def from_workload(
        cls,
        network: nn.Module,
        fast: FastPath,
        size: tuple[int, int],
        image_count: float,
        precision: str,
    ) -> Self:
        """Choose the faster runtime for `image_count` images of `size`.

        The work is counted instead of timed, so that repeated runs give identical results.
        """
        if not isinstance(network, OnnxNetwork):
            network = fold_batch_norms(network)
            if image_count and fast.device.type == "cpu" and precision in ("auto", "float32"):
                network = _export_if_faster(network, size, image_count, fast.dtype)
        if isinstance(network, OnnxNetwork):
            fast = FastPath(torch.device("cpu"), torch.float32, torch.contiguous_format)
        return cls(network, fast)

    def choose_batch_size(self, max_size: int) -> int:
        """Return the fastest batch size for this runtime, given the loader's `max_size`."""
        if isinstance(self.network, OnnxNetwork):
            preferred, graph_batch_size = (
                ONNX_BATCH_SIZE if self.network.on_cpu else max_size,
                self.network.batch or 1,
            )
            return (
                max(1, preferred // graph_batch_size) * graph_batch_size if max_size > 1 else 1
            )  # tracklets of any length
        return min(max_size, TORCH_BATCH_SIZE) if self.fast.device.type == "cpu" else max_size

    def map_batches(self, embed: Callable[[Any], Columns], batches: Iterable[Any]) -> list[Columns]:
        """Apply `embed` to each of `batches`. Return the results in order, as CPU float32."""

        def embed_batch(batch: Any) -> Columns:
            with torch.inference_mode(), self.fast.autocast():
                columns = embed(batch).items()
                return {n: (c.float() if c.is_floating_point() else c).cpu() for n, c in columns}

        worker_count = torch.get_num_threads()
        if not isinstance(self.network, OnnxNetwork):
            worker_count = (
                min(worker_count, MAX_TORCH_WORKERS) if self.fast.device.type == "cpu" else 1
            )
        with self.fast.restrict_tf32():
            return _map_in_threads(embed_batch, batches, worker_count)


def concatenate_batches(batches: list[Columns]) -> Columns:
    """Concatenate the columns of `batches`, and give all-zero features a direction for fusion."""
    columns = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    columns["features"][~columns["features"].any(1)] = ZERO_FEATURE_VALUE
    return columns


def _export_if_faster(
    network: nn.Module, size: tuple[int, int], image_count: float, dtype: torch.dtype
) -> nn.Module:
    """Return `network` as a verified `OnnxNetwork` if that is faster, and else unchanged."""
    try:
        activations, products = _count_operations(network, size)
        is_large_enough = (
            image_count * activations >= MIN_EXPORT_ACTIVATIONS * torch.get_num_threads()
        )
        if is_large_enough and (
            dtype == torch.float32 or products < COMPUTE_BOUND_INTENSITY * activations
        ):
            exported = ExportWrapper(network, size)
            with silence_onnx_log():
                return exported.verify_graph(exported.trace_graph(choose_cpu_batch_size(*size)))
    except Exception as error:  # export can fail on arbitrary code, which torch still runs
        logging.getLogger(__name__).info("torch runs the network, not onnxruntime: %s", error)
    return network


@torch.no_grad()
def _count_operations(network: nn.Module, size: tuple[int, int]) -> tuple[int, int]:
    """Count the activations and multiplications of one image's convolutions and linear layers."""
    layers: list[tuple[int, int]] = []

    def record_layer(layer: Any, _: Any, output: Tensor) -> None:
        layers.append((output.numel(), layer.weight[0].numel()))

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(record_layer))
        network(torch.zeros(1, 3, *size))
    return sum(outputs for outputs, _ in layers), sum(
        outputs * fan_in for outputs, fan_in in layers
    )


def _map_in_threads(
    function: Callable[[Any], Columns], batches: Iterable[Any], worker_count: int
) -> list[Columns]:
    """Map `function` over `batches` in order, in worker threads that divide torch's threads."""
    if worker_count == 1:
        return [*map(function, batches)]
    indexed_batches, lock, stop, thread_count = (
        enumerate(batches),
        Lock(),
        Event(),
        torch.get_num_threads(),
    )
    results: dict[int, Columns] = {}

    def run_worker(_: int) -> None:
        try:
            while not stop.is_set():
                with lock:
                    index, batch = next(indexed_batches, (-1, None))
                if index < 0:
                    break
                results[index] = function(batch)
        except BaseException:
            stop.set()
            raise

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, thread_count)
        torch.set_num_threads(thread_count // worker_count)
        pool = stack.enter_context(ThreadPoolExecutor(worker_count))
        stack.callback(stop.set)  # so that Ctrl-C does not wait for the rest
        [*pool.map(run_worker, range(worker_count))]
    return [results[index] for index in range(len(results))]
