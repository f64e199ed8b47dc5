"""The detector, the network and the frame rate, which recorded and live processing share."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from tfusion_plugin.errors import InputError
from tfusion_plugin.host import distributed
from tfusion_plugin.host.config.loading import reject_unused_options
from tfusion_plugin.host.workflows.embedder import Embedder
from tfusion_plugin.host.workflows.resolving import (
    RUN_WEIGHTS,
    resolve_device,
    resolve_inference_config,
)
from tfusion_plugin.pipeline.detection import Detector, OnnxDetector
from tfusion_plugin.settings import DEFAULT_FRAME_RATE


class PipelineSettings:
    """Validates the arguments that `extract_videos` documents, and loads the two networks."""

    def __init__(
        self,
        weights: str | Path | None = None,
        detector: str | Path | Detector | None = None,
        classes: Sequence[int | str] = (),
        frame_rate: float = DEFAULT_FRAME_RATE,
        options: Sequence[object] = (),
    ) -> None:
        if not 0 < frame_rate < math.inf:
            raise InputError(f"frame_rate is {frame_rate}, but must be above 0.")
        if classes and callable(detector):
            raise InputError("classes applies only to an ONNX file. Select them in the function.")
        pairs = [*map(str, options)]
        reject_unused_options(pairs, "run")
        pairs = ["model.load_weights", str(weights or RUN_WEIGHTS), *pairs]
        self._config = resolve_inference_config("", pairs)
        self._detector, self.frame_rate = detector, frame_rate
        self._classes = [classes] if isinstance(classes, str) else classes
        self.device = resolve_device(self._config)
        self.date_format: str = self._config.data.date_format
        self.registry_network: str | None = None
        """The network of the registry's features, which `load_embedder` requires if it is set."""

    def load_detector(self, classes: Sequence[int | str] = ()) -> Detector:
        """Load the detector, for these `classes` if any are given."""
        if callable(self._detector):
            return self._detector
        return OnnxDetector(self._detector, classes or self._classes, self.device)

    def load_embedder(self, image_count: float = math.inf) -> Embedder:
        """Load the re-identification network, for about `image_count` crops."""
        embedder = Embedder.from_config(self._config, image_count)
        if self.registry_network and self.registry_network != embedder.network:
            raise InputError(
                f"The registry holds features of the network {self.registry_network}, but these "
                f"weights are {embedder.network}. Use the same weights, or a new registry."
            )
        return embedder

    def join_processes(self) -> AbstractContextManager[None]:
        """Join the other processes for the length of a block, if torchrun started this one."""
        return distributed.join_process_group(self._config.use_gpu)
