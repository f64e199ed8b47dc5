"""Loading an ONNX file as `model.load_weights`, and deriving the preprocessing that it needs."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tfusion_plugin.device import Device
from tfusion_plugin.errors import InputError
from tfusion_plugin.host.models.zoo import find_zoo_model
from tfusion_plugin.models.onnx_network import OnnxNetwork

IDENTITY_NORMALIZATION = {"data.norm_mean": [0.0] * 3, "data.norm_std": [1.0] * 3}
"""The keys that leave pixels unchanged, for a graph that normalizes them itself."""


def read_onnx(path: str | Path, device: Device = "cpu") -> OnnxNetwork:
    """Load the ONNX file at `path`. It runs on `device` if onnxruntime supports that."""
    import onnx

    path, device = Path(path).expanduser(), torch.device(device)
    if not path.is_file():
        raise InputError(f"{path}: there is no such weights file. Check the path.")
    try:
        graph = onnx.load(path, "protobuf").SerializeToString()  # inlines external tensor data
    except Exception as error:  # a corrupt file can fail anywhere in the reader
        raise InputError(
            f"{path} is no ONNX file, is damaged or above 2 GB, or lacks its file of tensors "
            f"({error}). Copy or export it again."
        ) from error
    cuda = (device.index or 0) if device.type == "cuda" else None
    return OnnxNetwork(graph, str(path), cuda).to(device)


def derive_onnx_keys(path: str | Path, explicit_keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config keys that the file fixes. Raise if `explicit_keys` contradict them."""
    network = read_onnx(path)
    sides = zip(("data.height", "data.width"), network.size, strict=True)
    keys: dict[str, Any] = {key: pixels for key, pixels in sides if pixels}
    builtin_normalization = {
        key: json.loads(network.metadata[key])
        for key in IDENTITY_NORMALIZATION
        if key in network.metadata
    }
    builtin_normalization = (
        IDENTITY_NORMALIZATION if network.input_dtype == np.uint8 else builtin_normalization
    )
    for key, value in (keys | builtin_normalization).items():
        if explicit_keys.get(key, value) not in (value, IDENTITY_NORMALIZATION.get(key)):
            raise InputError(f"{path} has {key} {value} built in. Leave that key out.")
    if network.fingerprint or builtin_normalization:
        keys |= IDENTITY_NORMALIZATION
    elif not explicit_keys.keys() >= IDENTITY_NORMALIZATION.keys():
        if not find_zoo_model(str(path)):
            raise InputError(
                f"{path} does not say how its images are normalised. Add the values that it was "
                "trained with, for RGB from 0 to 1. Common values are:\n"
                "  torchreid, boxmot:     data.norm_mean 0.485,0.456,0.406 "
                "data.norm_std 0.229,0.224,0.225\n"
                "  TransReID, CLIP-ReID:  data.norm_mean 0.5,0.5,0.5 data.norm_std 0.5,0.5,0.5\n"
                "  fast-reid (0 to 255):  data.norm_mean 0,0,0 "
                "data.norm_std 0.0039216,0.0039216,0.0039216"
            )
        logging.warning("%s is named after a zoo model, and gets torchreid's normalisation.", path)
    return keys | {"model.name": Path(path).name}
