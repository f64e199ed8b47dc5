"""The test-only engine, which is also the base class of the training engines."""

import atexit
import logging
from inspect import signature
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torchreid import engine

from tfusion_plugin.device import Device
from tfusion_plugin.host import distributed
from tfusion_plugin.host.data.items import check_files, check_testable
from tfusion_plugin.host.engine.progress import NullWriter
from tfusion_plugin.host.evaluator import FusionEvaluator
from tfusion_plugin.models.backbone import Backbone


class TestEngine(FusionEvaluator):
    """Moves a network to its device and tests it there, on images or tracklets.

    Args:
        datamanager: torchreid's image or video data manager.
        model: The network. A `DataParallel` or compiled wrapper is removed.
        use_gpu: False forces the CPU, whatever `device` is.
        device: `auto` is the GPU that `model` is on, or else any available GPU, or else the CPU.
        pooling_method: `avg` or `max`, for the frame features of a tracklet.
        **options: The settings of `FusionEvaluator`.
    """

    def __init__(
        self,
        datamanager: Any,
        model: nn.Module,
        use_gpu: bool = True,
        *,
        device: Device = "auto",
        pooling_method: str = "avg",
        **options: Any,
    ) -> None:
        network = Backbone.from_network(model).network
        model_device = next(network.parameters()).device
        if device == "auto" and model_device.type == "cuda":
            device = model_device
        device = distributed.choose_process_device(device if use_gpu else "cpu")
        super().__init__(datamanager, use_gpu=device.type == "cuda", **options)
        self.model, self.pooling_method = network.to(device), pooling_method
        self.register_model("model", network)

    @property
    def device(self) -> torch.device:
        """The device of the network and of fusion."""
        return self.fast.device

    def extract_features(self, images: Tensor) -> Tensor:
        """Compute the features of one batch.

        Args:
            images: Normalized images [B, C, H, W], or tracklets [B, S, C, H, W].

        Returns:
            The features, shape [B, D]. A tracklet's frames are pooled by `pooling_method`.
        """
        frame_features = self.model(images.flatten(0, -4)).float().unflatten(0, (len(images), -1))
        return frame_features.mean(1) if self.pooling_method == "avg" else frame_features.amax(1)

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Validate the data and the output paths, then run torchreid's `Engine.run`.

        Args:
            *args: The arguments of `Engine.run`: `save_dir`, `max_epoch`, `start_epoch` and so on.
            **kwargs: Its keyword arguments.

        Raises:
            InputError: The data cannot be used, or `save_dir` holds another run.
        """
        run_options = signature(MethodType(engine.Engine.run, self)).bind(*args, **kwargs)
        run_options.apply_defaults()
        # The group lives until exit, because a script may call `run` several times.
        if distributed.init_process_group(self.use_gpu):
            atexit.register(torch.distributed.destroy_process_group)
        self.writer = self.writer if distributed.is_main() else NullWriter()
        self._validate_run(run_options.arguments)
        print(f"The network runs on {self.device} in {self.fast.dtype}")
        if self.use_gpu and distributed.get_process_count() == 1 < (
            gpu_count := torch.cuda.device_count()
        ):
            logging.warning(
                "This run uses 1 of %d GPUs. To use all, start it with: torchrun "
                "--nproc-per-node %d SCRIPT ARGUMENTS (for a command: -m tfusion_plugin …)",
                gpu_count,
                gpu_count,
            )
        self._execute_run(run_options.arguments)

    def _validate_run(self, run_options: dict[str, Any]) -> None:
        for target in self.test_loader:
            check_testable(self.datamanager, target)
        self._check_files(run_options, is_training=False)

    def _check_files(self, run_options: dict[str, Any], is_training: bool) -> None:
        """Check the images that the run will read and the paths that it will write."""
        uses_fusion = self.fusion is not None
        self._check_outputs(run_options["save_dir"])
        for target in self.test_loader:
            self._find_ground_truth_items(target)
        check_files(
            self.datamanager, is_training, uses_fusion, timed=uses_fusion, decoded=self.image_cache
        )

    def _execute_run(self, run_options: dict[str, Any]) -> None:
        engine.Engine.run(self, **run_options)
