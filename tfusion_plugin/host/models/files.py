"""Reading weights files of torch, torchreid, Lightning or timm without executing their code."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from tfusion_plugin.errors import InputError
from tfusion_plugin.models.legacy_files import repack_legacy_file

STATE_KEYS = "state_dict", "model_state_dict", "model", "net", "network"
"""Keys of the network in a checkpoint with several state dicts, in order of priority."""

_METADATA_CLASSES = """
    argparse.Namespace types.SimpleNamespace yacs.config.CfgNode easydict.EasyDict
    lightning.fabric.utilities.data.AttributeDict lightning_fabric.utilities.data.AttributeDict
    torch.torch_version.TorchVersion datetime.datetime datetime.date datetime.timedelta
    datetime.timezone pathlib.PosixPath pathlib.WindowsPath pathlib._local.PosixPath
    pathlib._local.WindowsPath collections.defaultdict builtins.list builtins.int builtins.float
    builtins.range"""
"""Classes that checkpoints commonly store beside the tensors: settings, versions and dates."""


class _MetadataStub:
    """Unpickles any of `_METADATA_CLASSES` as a dictionary, without importing or running it."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


# Epochs and scores are often NumPy scalars, whose pickled names depend on NumPy's version.
_NUMPY_FUNCTIONS = {
    "scalar": np.float32(0).__reduce__()[0],
    "_reconstruct": np.zeros(0).__reduce__()[0],
}
_SAFE_GLOBALS: list[Any] = [
    *(
        (function, f"numpy.{core}.multiarray.{name}")
        for name, function in _NUMPY_FUNCTIONS.items()
        for core in ("core", "_core")
    ),
    *{type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
    np.dtype,
    np.ndarray,
    *((_MetadataStub, name) for name in _METADATA_CLASSES.split()),
]


def is_onnx(weights: str | Path) -> bool:
    """Return whether the path `weights` has the suffix `.onnx`."""
    return Path(weights).suffix.lower() == ".onnx"


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Read a weights file. Return its tensors under "state_dict", without wrapper prefixes."""
    content = _load_file(path := Path(path).expanduser())
    if (tensors := _find_state_dict(content, path)) is None:
        raise InputError(f"{path} holds no state dict. Save one with model.state_dict().")
    metadata = {key: value for key, value in content.items() if not torch.is_tensor(value)}
    return metadata | {
        "state_dict": {_strip_wrapper_prefixes(name): tensor for name, tensor in tensors.items()}
    }


def _load_file(path: Path) -> Any:
    if not path.is_file():
        raise InputError(
            f"{path}: there is no such weights file. Check the path, or see `tfusion zoo list`."
        )
    if is_onnx(path):
        raise InputError(
            f"{path} is an ONNX file, which serves extract, search and test.evaluate True only. "
            "Name the checkpoint that it was exported from."
        )
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if not (program_format := _detect_program_format(path)):
            with torch.serialization.safe_globals(_SAFE_GLOBALS), warnings.catch_warnings():
                # Files from Python 2 need the encoding, which torch uses though it warns otherwise.
                warnings.filterwarnings("ignore", "pickle_load_args|Detected pickle protocol")
                return torch.load(
                    repack_legacy_file(path), "cpu", weights_only=True, encoding="latin1"
                )
    except pickle.UnpicklingError as error:
        example = "".join(f" ({name})" for name in re.findall(r"GLOBAL ([\w.]+)", str(error))[:1])
        raise InputError(
            f"{path} is not a weights file, or holds pickled objects{example}, which are never "
            "loaded. Save the tensors alone: torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # a corrupt file can fail anywhere in the readers
        raise InputError(f"{path} is truncated or damaged. Fetch or save it again.") from error
    raise InputError(
        f"{path} is a {program_format} file, whose code is never run. Save the tensors with "
        "torch.save(model.state_dict(), path), or export it to ONNX."
    )


def _detect_program_format(path: Path) -> str:
    """Return "TorchScript" or "torch.export" if `path` is such an archive, and else ""."""
    if not zipfile.is_zipfile(path):
        return ""
    with zipfile.ZipFile(path) as archive:
        names = {Path(name).name for name in archive.namelist()}
    format_by_member = {"constants.pkl": "TorchScript", "archive_format": "torch.export"}
    return next(
        (format_name for name, format_name in format_by_member.items() if name in names), ""
    )


def _find_state_dict(content: Any, path: Path) -> dict[str, Tensor] | None:
    """Find the network's tensors in `content`, under `STATE_KEYS` or in its only state dict."""
    if not isinstance(content, Mapping):
        return None
    for key in STATE_KEYS:
        if nested := _find_state_dict(content.get(key), path):
            return nested
    state_dicts = {key: value for key, value in content.items() if _is_state_dict(value)}
    if len(state_dicts) > 1:
        raise InputError(
            f"{path} holds several state dicts: {', '.join(map(str, state_dicts))}. "
            "Save the network's state dict to a file of its own."
        )
    tensors = next(iter(state_dicts.values()), content)
    return {k: v for k, v in tensors.items() if isinstance(k, str) and torch.is_tensor(v)} or None


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and {*map(torch.is_tensor, value.values())} == {True}


def _strip_wrapper_prefixes(name: str) -> str:
    """Remove the prefixes that `torch.compile` and `DataParallel` add to a tensor's name."""
    return name.replace("_orig_mod.", "").removeprefix("module.")
