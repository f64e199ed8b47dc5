"""Building the network that a config describes, with its weights."""

import logging

import torch
from torch import nn
from yacs.config import CfgNode

from tfusion_plugin.device import Device
from tfusion_plugin.errors import InputError
from tfusion_plugin.host.config.validation import GAUSSIAN_LOSSES
from tfusion_plugin.host.models.building import build_network, check_input_size
from tfusion_plugin.host.models.files import is_onnx
from tfusion_plugin.host.models.onnx_files import read_onnx
from tfusion_plugin.settings import SigmaSettings


def build_configured_network(cfg: CfgNode, classes: int = 1, device: Device = "cpu") -> nn.Module:
    """Build the network of `cfg` on `device`, with a classifier of `classes` identities."""
    is_training, weights = not cfg.test.evaluate, cfg.model.resume or cfg.model.load_weights
    if is_onnx(weights) and not is_training:
        size = cfg.data.height, cfg.data.width
        onnx_network = read_onnx(weights, device)
        if onnx_network.on_cpu and torch.device(device).type == "cuda":
            _report_cpu_fallback(weights, cfg.engine.device)
        return check_input_size(onnx_network, weights, size)
    is_adapting = is_training and bool(cfg.adapt.method)
    # An objective that a script has added to `LOSSES` selects the network's outputs itself.
    has_builtin_loss = cfg.loss.name in ("softmax", "triplet", "siamese", *GAUSSIAN_LOSSES)
    output_mode = cfg.loss.name if is_training and has_builtin_loss else "softmax"
    network = build_network(
        cfg.model.name,
        1 if cfg.adapt.method else classes,  # even the identity count is label information
        loss="features" if is_adapting else output_mode,
        size=(cfg.data.height, cfg.data.width),
        pretrained=cfg.model.pretrained,
        weights=weights,
        new_layers=cfg.train.new_layers if is_training else (),
        fine_tuning=is_training and not (cfg.model.resume or is_adapting),
        last_stride=cfg.model.last_stride,
        neck=cfg.model.neck,
        pooling=cfg.model.pooling,
        gem_exponent=cfg.model.gem_exponent,
        variant=cfg.model.variant,
        sigma=SigmaSettings(**cfg.sigma),
        device=device,
    )
    if is_training:
        _check_layers(network, cfg)
    elif not weights:
        logging.warning(
            "%s has no re-identification weights: set model.load_weights.", cfg.model.name
        )
    return network


def _report_cpu_fallback(weights: str, requested_device: str) -> None:
    explanation = (
        f"onnxruntime has no working CUDA provider, so {weights} cannot run on the GPU. Replace "
        "onnxruntime with onnxruntime-gpu, use the torch checkpoint, or set engine.device cpu."
    )
    if requested_device != "auto":
        raise InputError(f"engine.device is {requested_device}, but {explanation}")
    logging.warning("The network runs on the CPU: %s", explanation)


def _check_layers(network: nn.Module, cfg: CfgNode) -> None:
    """Raise if `train.open_layers` or `train.new_layers` is in use and names an unknown layer."""
    layers = dict(network.named_children())
    for key, is_used in (
        ("open_layers", cfg.train.fixbase_epoch),
        ("new_layers", cfg.train.staged_lr),
    ):
        if is_used and not (cfg.train[key] and set(cfg.train[key]) <= set(layers)):
            raise InputError(
                f"train.{key} is {cfg.train[key]}, but must be among: {', '.join(layers)}."
            )
