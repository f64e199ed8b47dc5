"""Recognizing the checkpoints of reid-strong-baseline and fast-reid, and renaming their tensors."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tfusion_plugin.errors import InputError
from tfusion_plugin.host.patches import MODELS
from tfusion_plugin.models.variants import FAST_REID, STRONG_BASELINE


@dataclass(frozen=True)
class _Layout:
    """A library's `model.variant`, and the prefixes of its backbone and neck tensors."""

    variant: str
    backbone: str
    neck: str


_LAYOUTS = (
    _Layout(STRONG_BASELINE, "base.", "bottleneck."),
    _Layout(FAST_REID, "backbone.", "heads.bottleneck.0."),
    _Layout(FAST_REID, "backbone.", "heads.bnneck."),  # older releases
)
_CLASSIFIER_PREFIXES = "classifier.", "heads.weight", "heads.classifier."
_GEM_EXPONENT = "heads.pool_layer.p"
_NORMALIZATION = {"pixel_mean": "data.norm_mean", "pixel_std": "data.norm_std"}
"""Buffers of older fast-reid releases, for pixels from 0 to 255. The default is ImageNet's."""
_RESNET_DEPTHS = {(False, 2): 18, (False, 6): 34, (True, 6): 50, (True, 23): 101, (True, 36): 152}
"""By whether the blocks are bottlenecks, and by the block count of `layer3`."""
_OSNET_WIDTHS = {512: "x1_0", 384: "x0_75", 256: "x0_5", 128: "x0_25"}


def infer_foreign_keys(tensors: Mapping[str, Tensor], model_name: str = "") -> dict[str, Any]:
    """Return the config keys that rebuild the network of `tensors`.

    The result is empty if neither library wrote them, if torchreid lacks their backbone, or if the
    explicit `model_name` is another network, such as a user's own with the same tensor names.
    """
    if not (layout := _detect_layout(tensors)):
        return {}
    converted = _rename_tensors(tensors, layout)
    name = _infer_model_name(converted)
    requested_name = model_name.removeprefix("sigma_").removeprefix("siamese_")
    if _find_unsupported_part(converted) or requested_name not in ("", name):
        return {}
    keys = {"model.name": name, "model.variant": layout.variant, "model.neck": True}
    keys["model.pooling"] = "gem" if _GEM_EXPONENT in tensors else "avg"
    if "layer4.0.conv1.weight" in converted:
        keys["model.last_stride"] = 1  # not stored, but the default of both libraries
    for buffer in _NORMALIZATION.keys() & tensors.keys():
        values = tensors[buffer].flatten().tolist()
        keys[_NORMALIZATION[buffer]] = [round(value / 255, 6) for value in values]
    return keys


def convert_foreign_tensors(
    tensors: Mapping[str, Tensor], expected_names: Iterable[str], path: str | Path
) -> Mapping[str, Tensor]:
    """Rename the `tensors` of the file at `path`, if one of the two libraries wrote it.

    They are returned unchanged if the network's `expected_names` use the library's layout too.
    """
    layout = _detect_layout(tensors)
    if not layout or any(f".{layout.backbone}" in f".{name}" for name in expected_names):
        return tensors
    converted = _rename_tensors(tensors, layout)
    if part := _find_unsupported_part(converted):
        raise InputError(
            f"{path} has {part}, which torchreid lacks. Export the model to ONNX with its own "
            "library, and pass that file as model.load_weights."
        )
    return converted


def _detect_layout(tensors: Mapping[str, Tensor]) -> _Layout | None:
    for layout in _LAYOUTS:
        has_backbone = any(name.startswith(layout.backbone) for name in tensors)
        if has_backbone and f"{layout.neck}weight" in tensors:
            return layout
    return None


def _rename_tensors(tensors: Mapping[str, Tensor], layout: _Layout) -> dict[str, Tensor]:
    """Drop the classifier and the normalization. Unknown tensors stay, so that loading fails."""
    converted = {}
    for name, tensor in tensors.items():
        if name == _GEM_EXPONENT:
            converted["gem.exponent"] = tensor
        elif name.startswith(layout.neck):
            converted["neck." + name.removeprefix(layout.neck)] = tensor
        elif not name.startswith((*_CLASSIFIER_PREFIXES, *_NORMALIZATION)):
            converted[name.removeprefix(layout.backbone)] = tensor
    return converted


def _find_unsupported_part(tensors: Mapping[str, Tensor]) -> str:
    """Describe a part of the renamed `tensors` that no torchreid backbone has, or return ""."""
    model_name = _infer_model_name(tensors)
    parts = {
        "non-local blocks": any(name.startswith("NL_") for name in tensors),
        "a projection before its neck": tensors["neck.weight"].ndim != 1,
        "fast-reid's squeeze-and-excitation blocks": any(".se." in name for name in tensors),
        f"{model_name or 'an unknown backbone'}": model_name not in MODELS,
    }
    return next((part for part, is_present in parts.items() if is_present), "")


def _infer_model_name(tensors: Mapping[str, Tensor]) -> str:
    return _infer_osnet_name(tensors) or _infer_resnet_name(tensors)


def _infer_osnet_name(tensors: Mapping[str, Tensor]) -> str:
    if "conv5.conv.weight" not in tensors:
        return ""
    width = _OSNET_WIDTHS.get(len(tensors["conv5.conv.weight"]), "")
    return f"osnet_ibn_{width}" if "conv2.0.IN.weight" in tensors else f"osnet_{width}"


def _infer_resnet_name(tensors: Mapping[str, Tensor]) -> str:
    block_count = sum(bool(re.fullmatch(r"layer3\.\d+\.conv1\.weight", name)) for name in tensors)
    if not (depth := _RESNET_DEPTHS.get(("layer1.0.conv3.weight" in tensors, block_count))):
        return ""
    if "layer0.conv1.weight" in tensors:
        out_channels, in_channels = tensors["layer1.0.conv2.weight"].shape[:2]
        return f"se_resnet{depth}" if out_channels == in_channels else f"se_resnext{depth}_32x4d"
    return f"resnet{depth}" + "_ibn_a" * ("layer1.0.bn1.IN.weight" in tensors)
