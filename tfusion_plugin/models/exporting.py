"""Exporting a torch network as an ONNX graph, and verifying that their outputs agree."""

import io
import logging
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tfusion_plugin.models.backbone import Backbone
from tfusion_plugin.models.onnx_network import OnnxNetwork

TOLERANCE = 1e-3
"""Largest accepted error, as a fraction of the largest absolute output."""
OPSET = 18


class ExportWrapper(nn.Module):
    """Wraps a network for export, so that it returns the columns of a feature file.

    Args:
        network: The network to export.
        size: Input height and width.
        norm: Per-channel mean and standard deviation to build into the graph, if any.
    """

    def __init__(
        self, network: nn.Module, size: Sequence[int], norm: Sequence[Sequence[float]] = ()
    ) -> None:
        super().__init__()
        self.network, self.norm = network, [torch.tensor(part).view(3, 1, 1) for part in norm]
        self.probes = torch.rand(3, 3, *size, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            self.expected = self.eval()(self.probes)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Compute `features` and any `variance` for `images` [B, 3, H, W]."""
        if self.norm:
            images = (images - self.norm[0]) / self.norm[1]
        return Backbone(self.network).compute_columns(images)

    def trace_graph(self, batch: int = 0) -> bytes:
        """Export with TorchScript's tracer, which is fast but lacks a few operators.

        A `batch` above 0 fixes the batch size, which more networks support than a dynamic one.
        """
        file, names = io.BytesIO(), ["images", *self.expected]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                self,
                (torch.zeros(batch or 2, *self.probes.shape[1:]),),
                file,  # type: ignore[arg-type]
                input_names=names[:1],
                output_names=names[1:],
                dynamic_axes={name: {0: "batch"} for name in names if not batch},
                opset_version=OPSET,
                dynamo=False,
            )
        return file.getvalue()

    def compile_graph(self) -> bytes:
        """Export with `torch.export` and onnxscript, which takes many seconds."""
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                self,
                (self.probes[:2],),
                input_names=["images"],
                output_names=[*self.expected],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        return program.model_proto.SerializeToString()

    def verify_graph(self, graph: bytes) -> OnnxNetwork:
        """Load `graph`. Raise `ValueError` unless it matches torch on inputs not yet traced."""
        network = OnnxNetwork(graph)
        for name, actual in network.compute_columns(self.probes).items():
            error = (actual - self.expected[name]).abs().max()
            if not error <= TOLERANCE * self.expected[name].abs().max():
                raise ValueError(f"onnxruntime differs from torch by {error:.1e}")
        return network
