"""The arguments that several commands share, and loading the files and settings they name."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfusion_plugin.errors import InputError
from tfusion_plugin.settings import DEFAULT_FRAME_RATE

if TYPE_CHECKING:
    from tfusion_plugin import FusionModel, Sightings
    from tfusion_plugin.settings import EvaluationSettings
    from tfusion_plugin.storage.outputs import OutputType

ParserFactory = Callable[[str, Callable[[Namespace], None], str, str], ArgumentParser]
"""Creates a command's parser from its name, handler, summary and example arguments."""

EXAMPLE_WEIGHTS = "model.load_weights osnet_x0_25_msmt17"
SOURCE_ARGUMENTS = "features", "--model", "--known", "--since", "--until"
"""The arguments that `sources.open_source` reads."""
DETECTION_ARGUMENTS = "--detector", "--classes", "--frame-rate"

_FILE_SUFFIXES = "csv|tsv|txt|pt|pth|tar|safetensors|onnx|mp4|mov|mkv|avi|webm|ts|h264|hevc|dav"
_CONFIG_KEY_PATTERN = rf"use_gpu|[a-z_\d]+(\.(?!({_FILE_SUFFIXES})\b)[a-z_\d]+)+"
_SHARED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "features": {"type": Path, "help": "a feature file"},
    "options": {"nargs": "*", "default": [], "metavar": "KEY VALUE", "help": "config keys"},
    "--classes": {
        "type": lambda text: text.split(","),
        "default": [],
        "help": "the detector's classes to keep, as in 2,7 or car,truck (default: people)",
    },
    "--detector": {
        "type": Path,
        "metavar": "FILE.onnx",
        "help": "an object detector (default: YOLOX-Nano, which is downloaded once)",
    },
    "--frame-rate": {
        "type": float,
        "default": DEFAULT_FRAME_RATE,
        "metavar": "RATE",
        "help": "the frames of each second to examine (default: %(default)g)",
    },
    "--config-file": {"default": "", "help": "a YAML config"},
    "--date-format": {"help": 'the manifest\'s date format, as in "%%d/%%m/%%Y %%H:%%M"'},
    "--device": {"default": "auto", "help": "cpu, cuda or cuda:N (default: a GPU if there is one)"},
    "--known": {
        "type": Path,
        "metavar": "KNOWN.csv",
        "help": "names and corrections: a CSV with `row` and `name`, or one that the report saved",
    },
    "--model": {"type": Path, "help": "a fusion model written by `tfusion fit`"},
    "--root": {"default": "", "help": "the directory that holds torchreid's datasets"},
    "--since": {"metavar": "TIME", "help": "read a registry's tracks from this time on"},
    "--until": {"metavar": "TIME", "help": "read a registry's tracks up to this time"},
}


def add_shared_arguments(parser: ArgumentParser, *names: str) -> None:
    """Add the shared arguments `names`, such as "features" or "--model", to `parser`."""
    for name in names:
        parser.add_argument(name, **_SHARED_ARGUMENTS[name])


def collect_config_pairs(args: Namespace, *variadic_arguments: list[str] | None) -> list[str]:
    """Collect the KEY VALUE pairs, and convert `--date-format` and `--device` to such pairs.

    Args:
        args: The parsed arguments.
        *variadic_arguments: The values of arguments with `nargs="+"`. argparse appends the pairs
            that follow such an argument to its list, so they are removed from it in place.

    Returns:
        Alternating config keys and values.
    """
    pairs: list[str] = []
    for values in filter(None, variadic_arguments):
        key_indices = (index for index in range(1, len(values)) if _is_config_key(values[index]))
        first_key_index = next(key_indices, len(values))
        pairs += values[first_key_index:]
        del values[first_key_index:]
    pairs += getattr(args, "options", [])
    if date_format := getattr(args, "date_format", None):
        pairs += ["data.date_format", date_format]
    return pairs + ["engine.device", args.device] * (args.device != "auto")


def _is_config_key(value: str) -> bool:
    return bool(re.fullmatch(_CONFIG_KEY_PATTERN, value)) and not Path(value).exists()


def load_evaluation_settings(args: Namespace, command: str) -> EvaluationSettings:
    """Parse the KEY VALUE pairs of `command`, and store the device they select in `args.device`."""
    from tfusion_plugin.host.config.loading import load_config, parse_evaluation_options

    settings = parse_evaluation_options(args.options, command)
    cfg = load_config(options=["fusion.enabled", "True", *collect_config_pairs(args)])
    args.device = cfg.engine.device if cfg.use_gpu else "cpu"
    return settings


def derive_sibling_path(path: Path, suffix: str) -> Path:
    """Replace the last suffix of `path` by `suffix`, which may have several parts."""
    return path.parent / (path.stem + suffix)


def load_sightings(args: Namespace, outputs: Mapping[Path, OutputType]) -> Sightings:
    """Check that the command may write its outputs, and then load `args.features`.

    Args:
        args: The parsed arguments.
        outputs: The type of each file that the command will write.

    Raises:
        InputError: An output would replace an input or a file of another type, or `args.features`
            is a registry, is empty or has invalid features.
    """
    from tfusion_plugin import Sightings
    from tfusion_plugin.registry.file import is_registry
    from tfusion_plugin.sightings import check_features
    from tfusion_plugin.storage.outputs import check_output

    if is_registry(args.features):
        raise InputError(
            f"{args.features} is a registry, which only link, search and report read. "
            "Give a feature file."
        )
    for path, output_type in outputs.items():
        check_output(path, output_type, *map(vars(args).get, ("features", "model", "known")))
    if not len(sightings := Sightings.load(args.features)):
        raise InputError(f"{args.features} holds no sightings. Extract some first.")
    try:
        check_features(sightings, must_vary=True)
    except InputError as error:
        raise InputError(f"{args.features}: {error}") from error
    return sightings


def load_or_fit_model(args: Namespace, sightings: Sightings) -> FusionModel:
    """Load the model that `--model` names, or fit one on `sightings` without that flag."""
    from tfusion_plugin import FusionModel

    if args.model:
        return FusionModel.load(args.model, args.device)
    return FusionModel.fit(sightings, device=args.device)
