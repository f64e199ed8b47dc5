"""Loading weights strictly, and computing the fingerprint that identifies a network's features."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tfusion_plugin.errors import InputError
from tfusion_plugin.host.config.loading import flatten_config
from tfusion_plugin.host.models.files import read_checkpoint
from tfusion_plugin.host.models.foreign import convert_foreign_tensors
from tfusion_plugin.host.models.zoo import fetch_weights, find_zoo_model, is_zoo_name, load_zoo
from tfusion_plugin.models.backbone import GEM, NECK, POSTERIOR, Backbone
from tfusion_plugin.models.last_stride import has_changed_last_stride
from tfusion_plugin.models.variants import get_variant

HEAD_PREFIXES = ("classifier", "verifier")
"""Prefixes of the tensors that only training uses."""
FOREIGN_HEAD_PREFIXES = (
    "fc.weight",
    "fc.bias",
    "last_linear.",
    "head.",
    "head_dist.",
    "criterion",
    "loss",
)
"""Prefixes of training-only tensors in other tools' files: ImageNet classifiers and losses."""
_ADDED_LAYER_FIXES = {NECK: "Set model.neck True.", GEM: "Set model.pooling gem."}


def resolve_weights_file(name: str) -> str:
    """Return the cached file of the zoo model `name`, downloading it if needed, or a path as is."""
    if is_zoo_name(name) and (model := find_zoo_model(name)):
        return str(fetch_weights(model, check=read_checkpoint))
    return name


def find_imagenet_weights(model_name: str) -> str:
    """Return the zoo's ImageNet file for a `model.name`, or "" if its builder fetches its own.

    torchreid's builders load nothing for MobileNetV2, MLFN and ShuffleNet, and know only Google
    Drive for OSNet. A file that they have downloaded already is used.
    """
    name = model_name.removeprefix("sigma_").removeprefix("siamese_") + "_imagenet"
    if name not in load_zoo():
        return ""
    torch_home = Path(torch.hub.get_dir()).parent
    cached_path = torch_home / "checkpoints" / f"{name}.pth"
    return str(
        cached_path
        if cached_path.is_file()
        else fetch_weights(load_zoo()[name], check=read_checkpoint)
    )


def load_weights(
    network: nn.Module, path: str | Path, new_layers: Collection[str] = (), stride: int = 0
) -> None:
    """Load every backbone tensor from `path`, and the heads' tensors where their shapes match.

    Args:
        network: Receives the tensors.
        path: A weights file.
        new_layers: Submodules that the file may lack or have in another shape.
        stride: If not 0, the last stride that a checkpoint of the plugin must have been trained
            with.
    """
    checkpoint = read_checkpoint(path)
    trained_stride = get_training_keys(checkpoint).get("model.last_stride", stride)
    if stride and trained_stride != stride:
        raise InputError(
            f"{path} was trained with model.last_stride {trained_stride}. Set that too."
        )
    backbone = Backbone.from_network(network)
    expected = backbone.network.state_dict()
    loaded = _align_names(
        convert_foreign_tensors(checkpoint["state_dict"], expected, path), expected
    )
    # The submodules that the plugin adds start untrained if the file has none of their tensors.
    absent_layers = [
        layer
        for layer in backbone.new_layers
        if not any(name.startswith(f"{layer}.") for name in loaded)
    ]
    if backbone.is_gaussian:
        loaded = {re.sub(rf"^{NECK}\.", f"{POSTERIOR}.norm.", n): t for n, t in loaded.items()}
    matching = {
        name: tensor
        for name, tensor in loaded.items()
        if name in expected and tensor.shape == expected[name].shape
    }
    optional_prefixes = tuple(f"{layer}." for layer in (*new_layers, *absent_layers))
    missing = [
        name
        for name in _select_backbone_tensors(expected)
        if not (name in matching or name.startswith(optional_prefixes))
    ]
    # A deeper network's file has every tensor of a shallower one, so surplus must be an error.
    unexpected = [
        name
        for name in _select_backbone_tensors(loaded)
        if name not in expected
        and not name.startswith(FOREIGN_HEAD_PREFIXES)
        and ".running_" not in name
    ]
    for names, problem in (
        (missing, "lacks or has in another shape"),
        (unexpected, "has an excess of"),
    ):
        if names:
            fix = _ADDED_LAYER_FIXES.get(names[0].partition(".")[0], "")
            fix = fix if names is unexpected else ""
            raise InputError(
                f"{path} does not fit this {backbone.name}: it {problem} {len(names)} "
                f"tensors, such as {names[0]}. "
                + (fix or "Set model.name to the network that it is from.")
            )
    if non_finite_name := find_non_finite_tensor(matching):
        raise InputError(
            f"{path}: {non_finite_name} is NaN or infinite. Use weights from before that."
        )
    backbone.network.load_state_dict(expected | matching)


def _align_names(
    loaded: Mapping[str, Tensor], expected: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    """Rename the `loaded` tensors to the `expected` names, by aligning the first tensor's prefix.

    The network may have been saved as a submodule, such as Lightning's `model`, or the file may
    hold only a `body`. Tensors without a counterpart keep their names.
    """
    first = next(iter(expected))
    bare = first.removeprefix("body.")
    for suffix, prefix in ((first, ""), (bare, first.removesuffix(bare))):
        candidates = (name for name in loaded if f".{name}".endswith(f".{suffix}"))
        if match := min(candidates, key=len, default=""):
            names = (name.removeprefix(match.removesuffix(suffix)) for name in loaded)
            renamed = (prefix + name if prefix + name in expected else name for name in names)
            return dict(zip(renamed, loaded.values(), strict=True))
    return loaded


def get_training_keys(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config keys of the run that wrote `checkpoint`, or {} for another tool's."""
    match checkpoint:
        case {"format_version": int(), "config": dict(config)}:
            return dict(flatten_config(config))
    return {}


def infer_model_keys(network: nn.Module) -> dict[str, Any]:
    """Infer the `model.*` keys that rebuild a network which a script has built."""
    name_key = {"name": network.built_as} if hasattr(network, "built_as") else {}
    backbone = Backbone.from_network(network)
    return name_key | {
        "last_stride": 1 if has_changed_last_stride(network) else 2,
        "neck": backbone.has_neck,
        "pooling": "gem" if backbone.has_gem else "avg",
        "variant": get_variant(network),
    }


def find_non_finite_tensor(tensors: Mapping[str, Tensor]) -> str | None:
    """Return the name of the first of `tensors` that contains NaN or infinity, if any."""
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)


def compute_fingerprint(
    network: nn.Module, size: Sequence[int] = (), norm: Sequence[float] = (), pooling: str = "avg"
) -> str:
    """Compute a short string that identifies everything on which the features depend.

    Files store it, so it must stay stable: a setting appears only if it is not the default and no
    tensor reflects it.

    Args:
        network: Its backbone tensors are hashed.
        size: Input height and width.
        norm: The normalization's means followed by its standard deviations.
        pooling: How the frames of a tracklet are pooled.
    """
    backbone = Backbone.from_network(network)
    pooling_tags = [pooling] * (pooling != "avg" and not backbone.is_gaussian)
    if backbone.is_onnx and backbone.network.fingerprint:
        return "-".join([backbone.network.fingerprint, *pooling_tags])
    digest = hashlib.sha256(np.array(norm, np.float32).tobytes())
    for tensor in _select_backbone_tensors(backbone.network.state_dict()).values():
        digest.update(tensor.float().numpy(force=True).tobytes())
    settings = ["stride1"] * has_changed_last_stride(backbone.network) + pooling_tags
    if variant := get_variant(backbone.network):
        settings.append(variant)
    if backbone.is_gaussian:
        posterior = backbone.network.posterior
        if posterior.head is None and posterior.settings.published:
            settings += ["published", posterior.settings.head]
    return "-".join([backbone.name, digest.hexdigest()[:12], "x".join(map(str, size)), *settings])


def _select_backbone_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop the heads, and the step counters of batch norm and of weight averaging."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not name.startswith(HEAD_PREFIXES)
        and not name.endswith(("num_batches_tracked", "n_averaged"))
    }
