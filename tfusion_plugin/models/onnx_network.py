"""An ONNX graph that onnxruntime runs, as a torch module for inference."""

import hashlib
import os
import re
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tfusion_plugin.errors import InputError

CPU_BATCH_PIXELS = 256 * 128
"""Pixels per call on a CPU. Larger batches exceed a core's cache and are slower."""
INPUT_DTYPES = {"float": np.float32, "float16": np.float16, "double": np.float64, "uint8": np.uint8}
FEATURE_NAMES = "features", "feature", "feat", "embeddings", "embedding"
"""Output names that identify the features among other outputs, such as logits."""


def import_onnxruntime() -> ModuleType:
    """Import onnxruntime with telemetry disabled. It reads the variable only at import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def choose_cpu_batch_size(height: int, width: int) -> int:
    """Return how many images of this size fit into `CPU_BATCH_PIXELS`, and at least 1."""
    return max(1, CPU_BATCH_PIXELS // (height * width))


class OnnxNetwork(nn.Module):
    """Maps images [B, 3, H, W] to features [B, D], whatever the graph's batch, layout and dtype.

    Each call uses one core, and several threads may call concurrently.

    Args:
        graph: The serialized ONNX model.
        source: Names the graph in error messages.
        cuda: Index of the GPU to use if onnxruntime has a CUDA provider.
    """

    def __init__(self, graph: bytes, source: str = "The graph", cuda: int | None = None) -> None:
        super().__init__()
        self.source, self.session = source, create_session(graph, source, cuda)
        self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map
        self.on_cpu = self.session.get_providers() == ["CPUExecutionProvider"]
        self._inspect_input()
        self.outputs = self._select_outputs()
        # As in any module, a parameter gives the device, and the state dict identifies the weights.
        digest = torch.tensor([*hashlib.sha256(graph).digest()], dtype=torch.float32)
        self.digest = nn.Parameter(digest, requires_grad=False)

    @property
    def fingerprint(self) -> str:
        """The original network's fingerprint if `tfusion export` wrote the file, and else ""."""
        stored = self.metadata.get("network", "")
        return stored if re.search(r"-[0-9a-f]{12}-\d+x\d+", stored) else ""

    def forward(self, images: Tensor) -> Tensor:
        """Compute the features [B, D] of `images` [B, 3, H, W]."""
        return self.compute_columns(images)["features"]

    def compute_columns(self, images: Tensor) -> dict[str, Tensor]:
        """Compute `features` and, if the graph has that output, `variance`."""
        pixels = images.numpy(force=True)
        pixels = (255 * pixels).round() if self.input_dtype == np.uint8 else pixels
        pixels = np.moveaxis(pixels, 1, 3) if self.channels_last else pixels
        batch_size = self.batch or (
            choose_cpu_batch_size(*images.shape[2:]) if self.on_cpu else len(images)
        )
        parts = [
            self._run_batch(pixels[start : start + batch_size])
            for start in range(0, len(pixels), batch_size)
        ]
        return {
            name: torch.from_numpy(np.concatenate(rows, dtype=np.float32))
            for name, *rows in zip(self.outputs, *parts, strict=True)
        }

    def _run_batch(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Run one batch, padded to the graph's fixed batch size if it has one."""
        count = len(pixels)
        if count < self.batch:
            pixels = np.resize(pixels, (self.batch, *pixels.shape[1:]))
        feed = {self.input: np.ascontiguousarray(pixels, self.input_dtype)}
        try:
            outputs = self.session.run([*self.outputs.values()], feed)
        except Exception as error:  # onnxruntime's errors have no common base class
            raise InputError(f"{self.source} fails on {[*pixels.shape]}: {error}") from error
        for rows in outputs:
            if rows.ndim < 2 or len(rows) != len(pixels) or rows[0].squeeze().ndim > 1:
                raise InputError(
                    f"{self.source} gives {[*rows.shape]} for {len(pixels)} images, and not one "
                    "vector each. Export the network in eval mode, with its pooling."
                )
        return [rows[:count].reshape(count, -1) for rows in outputs]

    def _inspect_input(self) -> None:
        """Validate the graph's input, and store its name, dtype, layout and size."""
        inputs = self.session.get_inputs()
        shape = [n if isinstance(n, int) and n > 0 else 0 for node in inputs for n in node.shape]
        type_name = (
            inputs[0].type.removeprefix("tensor(").removesuffix(")") if len(inputs) == 1 else ""
        )
        if (
            type_name not in INPUT_DTYPES
            or len(shape) != 4
            or not (shape[1] in (0, 3) or shape[3] == 3)
        ):
            description = ", ".join(f"{node.name} {node.shape} of {node.type}" for node in inputs)
            raise InputError(
                f"{self.source} takes {description}, but must take RGB images [B, 3, H, W] alone. "
                "Export it with that single input."
            )
        self.input, self.input_dtype, self.batch = inputs[0].name, INPUT_DTYPES[type_name], shape[0]
        self.channels_last = shape[3] == 3
        self.size = shape[1:3] if self.channels_last else shape[2:]
        """Input height and width, with 0 for a dynamic axis."""

    def _select_outputs(self) -> dict[str, str]:
        """Map the column names `features` and `variance` to the graph's output names."""
        names = [output.name for output in self.session.get_outputs()]
        candidates = names if len(names) == 1 else [n for n in names if n.lower() in FEATURE_NAMES]
        if len(candidates) != 1:
            raise InputError(
                f"{self.source} gives {', '.join(names)}. Export the features alone, or under the "
                "name `features`."
            )
        return {"features": candidates[0]} | (
            {"variance": "variance"} if "variance" in names else {}
        )


def create_session(graph: bytes, source: str, cuda: int | None) -> Any:
    """Load `graph` for one core, or for GPU number `cuda`. `source` names it in an error."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # errors are raised instead
    providers: list[Any] = ["CPUExecutionProvider"]
    if cuda is not None and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": cuda}))
    try:
        return runtime.InferenceSession(graph, options, providers, enable_fallback=False)
    except Exception as error:
        raise InputError(
            f"{source} cannot be run by onnxruntime {runtime.__version__} ({error}). "
            "Export it again, or upgrade onnxruntime."
        ) from error
