"""Feature extraction for crops that are in memory, such as those of a live stream."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import batched
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from yacs.config import CfgNode

from tfusion_plugin.data.preprocessing import Crop, Preprocessing, cut_frame, resize_crops
from tfusion_plugin.device import retain_freed_memory
from tfusion_plugin.errors import InputError
from tfusion_plugin.host.inference.flipping import FINGERPRINT_SUFFIX, embed_images
from tfusion_plugin.host.inference.precision import FastPath
from tfusion_plugin.host.inference.runtime import Columns, Runtime, concatenate_batches
from tfusion_plugin.host.models.weights import compute_fingerprint
from tfusion_plugin.host.workflows.network import build_configured_network
from tfusion_plugin.host.workflows.resolving import resolve_device, resolve_inference_config
from tfusion_plugin.models.backbone import Backbone
from tfusion_plugin.sightings import Sightings


class Embedder:
    """A trained network that computes the same features as `tfusion extract`.

    A crop is an RGB array [H, W, 3] of uint8, a PIL image or an image's path. Crops may differ in
    size. An iterator of crops is consumed batch by batch, so it need not fit in memory.

    Args:
        weights: A checkpoint, a zoo name or an ONNX file.
        options: Config KEY VALUE pairs, such as `["engine.device", "cpu"]`.

    Attributes:
        network: The fingerprint of the weights and preprocessing, as in `Sightings.network`.
        size: The height and width in pixels to which crops are resized.

    Raises:
        InputError: `weights` cannot be loaded, or `options` holds an invalid key or value.

    Examples:
        Untrained weights keep this example offline. Pass a checkpoint or a zoo name instead.

        >>> options = ["model.name", "squeezenet1_1", "model.pretrained", False]
        >>> options += ["engine.device", "cpu", "data.height", 64, "data.width", 32]
        >>> embedder = Embedder("", options)
        >>> embedder([np.zeros((120, 50, 3), np.uint8)]).shape
        (1, 512)
    """

    network: str
    size: tuple[int, int]

    def __init__(self, weights: str | Path, options: Sequence[object] = ()) -> None:
        pairs = ["model.load_weights", str(weights), *map(str, options)]
        self._load_network(resolve_inference_config("", pairs), math.inf)

    @classmethod
    def from_config(cls, cfg: CfgNode, image_count: float = math.inf) -> Self:
        """Create an embedder from a resolved inference config.

        Args:
            cfg: The config, as `resolve_inference_config` returns it.
            image_count: The expected number of crops. For few, onnxruntime's start-up costs more
                than it saves, and the network runs in torch.

        Returns:
            The embedder.
        """
        embedder = cls.__new__(cls)
        embedder._load_network(cfg, image_count)
        return embedder

    def __call__(self, crops: Iterable[Crop]) -> np.ndarray:
        """Compute the features of crops.

        Args:
            crops: The person crops.

        Returns:
            The features, shape [crop_count, D].
        """
        return self.compute_columns(crops)["features"]

    cut_frame = staticmethod(cut_frame)

    def embed_frame(self, frame: Crop, boxes: Iterable[ArrayLike]) -> np.ndarray:
        """Compute the features of the people in one frame.

        Args:
            frame: An RGB array [H, W, 3] of uint8, a PIL image, or an image's path.
            boxes: Left, top, width and height in pixels, shape [box_count, 4]. They may be
                fractional and extend past the frame's edge.

        Returns:
            The features, shape [box_count, D].

        Raises:
            InputError: A box covers no pixel of the frame.
        """
        crops = cut_frame(frame, boxes)
        if empty_indices := [index for index, crop in enumerate(crops) if crop is None]:
            raise InputError(
                f"boxes[{empty_indices[0]}] covers no pixel of the frame. Give left, top, width "
                "and height in pixels, and leave out boxes for which `cut_frame` gives None."
            )
        return self(crop for crop in crops if crop is not None)

    def compute_columns(self, crops: Iterable[Crop]) -> dict[str, np.ndarray]:
        """Compute every output of the network.

        Args:
            crops: The person crops.

        Returns:
            `features`, shape [crop_count, D], and for a Σ-net also `variance`, one row per crop.

        Raises:
            InputError: `crops` is a single image or path instead of an iterable of them.
        """
        if isinstance(crops, str | os.PathLike | Image.Image):
            raise InputError(
                f"crops is a single {type(crops).__name__}, but an Embedder takes a list of "
                "crops. Put it in brackets."
            )
        batches = map(list, batched(crops, self._batch_size, strict=False))
        # onnxruntime has its own allocator, and releasing memory would slow a live loop.
        with nullcontext() if self._backbone.is_onnx else retain_freed_memory():
            outputs = self._runtime.map_batches(self._embed_batch, batches)
        if outputs:
            return {name: rows.numpy() for name, rows in concatenate_batches(outputs).items()}
        # One blank crop gives the column shapes of the empty result.
        blank_columns = self.compute_columns([np.zeros((1, 1, 3), np.uint8)])
        return {name: rows[:0] for name, rows in blank_columns.items()}

    def sightings(self, crops: Iterable[Crop], **columns: Any) -> Sightings:
        """Embed crops and combine the features with their metadata.

        Args:
            crops: The person crops.
            **columns: The other columns of `Sightings`, such as `camera`, `time` and `track`,
                with one value per crop.

        Returns:
            One sighting per crop, with this network's fingerprint.
        """
        outputs: dict[str, Any] = self.compute_columns(crops)
        return Sightings(**outputs, **columns, network=self.network)

    def _load_network(self, cfg: CfgNode, image_count: float) -> None:
        # Seeded, so that layers missing from the weights are initialized identically in every run.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(cfg.train.seed)
            network = build_configured_network(cfg, device=resolve_device(cfg))
        mean, std, precision = cfg.data.norm_mean, cfg.data.norm_std, cfg.engine.precision
        self.size = cfg.data.height, cfg.data.width
        self.network = compute_fingerprint(network, self.size, [*mean, *std])
        self._flip = cfg.test.flip
        if self._flip:
            self.network += FINGERPRINT_SUFFIX
            image_count *= 2
        self._preprocessing = Preprocessing(self.size, mean, std)
        fast_path = FastPath.from_hardware(network, self.size, precision)
        self._runtime = Runtime.from_workload(network, fast_path, self.size, image_count, precision)
        self._backbone = Backbone(self._runtime.network)
        self._batch_size = self._runtime.choose_batch_size(cfg.test.batch_size)

    def _embed_batch(self, crops: list[Crop]) -> Columns:
        fast_path = self._runtime.fast
        pixels = resize_crops(crops, self.size).to(fast_path.device, non_blocking=True)
        images = self._preprocessing.normalize_pixels(pixels)
        return embed_images(self._backbone.compute_columns, images, fast_path, self._flip)
