"""Reading a config: defaults, then a YAML file, then KEY VALUE pairs. Imports no torch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from tfusion_plugin.errors import InputError, suggest_name
from tfusion_plugin.host.config.defaults import (
    ADAPTATION_DEFAULTS,
    ADAPTATION_TEST_DEFAULTS,
    PLUGIN_DEFAULTS,
    PUBLISHED_RANK_DEFAULTS,
    TORCHREID_DEFAULTS,
)
from tfusion_plugin.host.config.validation import (
    UNUSED_KEY_PREFIXES,
    find_missing_prerequisite,
    validate_values,
)
from tfusion_plugin.settings import (
    EvaluationSettings,
    FusionSettings,
    KReciprocalSettings,
    SigmaSettings,
)

TYPE_DESCRIPTIONS = {bool: "True or False", int: "an integer", float: "a number", str: "text"}
AUTO_OR_FLOAT_KEYS = "train.lr", "loss.distribution.weight_kl", "engine.cache_gib"
EMPTY_LIST_ITEM_TYPES = {"train.seeds": int}
"""The item types of the keys whose default is an empty list."""
DEVICE_KEYS = "use_gpu", "engine.device"


def flatten_config(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of a nested config."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from flatten_config(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


DEFAULTS = dict(flatten_config(TORCHREID_DEFAULTS)) | dict(flatten_config(PLUGIN_DEFAULTS))


def load_config(
    config_file: str | Path = "",
    options: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
) -> CfgNode:
    """Read and validate a config.

    Args:
        config_file: A YAML file, or "" for none.
        options: KEY VALUE pairs, which override `flags`.
        flags: Values by dotted key, which override the file. Empty values are ignored.
    """
    return build_config(read_explicit_keys(config_file, options, flags))


def read_explicit_keys(
    config_file: str | Path, options: Sequence[str], flags: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the keys that the user set, converted to their types but not yet validated."""
    values: dict[str, Any] = {}
    if config_file:
        try:
            entries = _read_yaml(_find_config_file(config_file))
            values |= {key: _parse_value(key, value) for key, value in entries}
        except InputError as error:
            raise InputError(f"{config_file}: {error}") from error
    values |= {key: _parse_value(key, value) for key, value in (flags or {}).items() if value}
    return values | {key: _parse_value(key, text) for key, text in _split_pairs(options)}


def build_config(explicit_keys: Mapping[str, Any]) -> CfgNode:
    """Build and validate a config from `explicit_keys`, with defaults for all other keys."""
    values = dict(DEFAULTS)
    if method := explicit_keys.get("adapt.method"):
        values |= ADAPTATION_TEST_DEFAULTS
        if not explicit_keys.get("adapt.rounds_after_source"):
            values |= ADAPTATION_DEFAULTS.get(method, {})
            if method == "rank" and explicit_keys.get("adapt.published"):
                values |= PUBLISHED_RANK_DEFAULTS
    values = deepcopy(values | dict(explicit_keys))
    if values["loss.name"] == "siamese" and values["sampler.train_sampler"] == "RandomSampler":
        values["sampler.train_sampler"] = "PairSampler"
    validate_values(values)

    cfg = CfgNode()
    for key, value in values.items():
        *groups, name = key.split(".")
        node = cfg
        for group in groups:
            node = node.setdefault(group, CfgNode())
        node[name] = value
    # The settings classes validate their fields on construction.
    build_evaluation_settings(cfg)
    SigmaSettings(**cfg.sigma)
    return cfg


def build_evaluation_settings(cfg: CfgNode) -> EvaluationSettings:
    """Build the evaluation settings from the `test.*`, `fusion.*` and `k_reciprocal.*` keys."""
    fusion = FusionSettings.from_config(cfg.fusion)
    k_reciprocal = KReciprocalSettings(**cfg.k_reciprocal)
    return EvaluationSettings(
        metric=cfg.test.dist_metric,
        normalize=cfg.test.normalize_feature,
        ranks=tuple(cfg.test.ranks),
        single_shot=cfg.cuhk03.use_metric_cuhk03,
        fusion=fusion if cfg.fusion.enabled else None,
        k_reciprocal=k_reciprocal if cfg.test.rerank else None,
    )


def parse_evaluation_options(
    options: Sequence[str], command: str = "evaluate"
) -> EvaluationSettings:
    """Parse the KEY VALUE pairs of a `command` that reads a feature file.

    Unlike in a training run, fusion is enabled by default and the default metric is cosine.
    """
    _check_pairs(options)  # before the default pair is added, so that an error omits that pair
    defaults = EvaluationSettings()
    flags = {"test.dist_metric": defaults.metric, "test.ranks": list(defaults.ranks)}
    flags["fusion.method"] = "paper" if command == "sweep" else ""
    cfg = load_config(options=["fusion.enabled", "True", *options], flags=flags)
    settings = build_evaluation_settings(cfg)
    settings.check_keys([key for key in options[::2] if key not in DEVICE_KEYS], command)
    return settings


def reject_unused_options(options: Sequence[str], command: str, cfg: CfgNode | None = None) -> None:
    """Raise if a KEY VALUE pair is ignored by `command`, or configures a method disabled in `cfg`.

    Config files are not checked, because one file serves training, tests and extraction.
    """
    unused_prefixes = UNUSED_KEY_PREFIXES.get(command, UNUSED_KEY_PREFIXES["extract"])
    for key, text in _split_pairs(options):
        if _parse_value(key, text) == DEFAULTS[key]:
            continue
        if key.startswith(unused_prefixes):
            raise InputError(f"{key} has no effect on `tfusion {command}`. Leave it out.")
        if cfg and (prerequisite := find_missing_prerequisite(key, dict(flatten_config(cfg)))):
            raise InputError(
                f"{key} has no effect without {prerequisite}. Set that, or leave it out."
            )


class _StrictLoader(yaml.BaseLoader):
    """A YAML loader that keeps every scalar as a string and rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML keeps the last duplicate, so a second `train:` would silently discard the first.
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                line_number = key.start_mark.line + 1
                raise InputError(f"line {line_number} repeats `{key.value}`. Merge the two.")
        return super().construct_mapping(node, deep)


def _find_config_file(name: str | Path) -> Path:
    """Return `name` if it exists, or else the packaged config that `configs/NAME.yaml` names."""
    package_directory, path = Path(__file__).parents[2], Path(name)
    candidates = [path]
    if path.parent == Path("configs"):
        candidates += [package_directory / path, package_directory.parent / path]
    return next(filter(Path.exists, candidates), path)


def _read_yaml(path: str | Path) -> Iterator[tuple[str, Any]]:
    try:
        with open(path, "rb") as file:
            tree = yaml.load(file, _StrictLoader)
    except OSError as error:
        raise InputError(f"cannot read it ({error.strerror}). Check the path.") from error
    except yaml.YAMLError as error:
        description = " ".join(str(error).split())
        raise InputError(f"{description}. Save it as UTF-8 YAML, indented by spaces.") from error
    if not isinstance(tree, dict):
        raise InputError("it holds no `key: value` lines. Pass a YAML config.")
    return flatten_config({name: group for name, group in tree.items() if group != ""})


def _check_pairs(options: Sequence[str]) -> None:
    if len(options) % 2:
        raise InputError(f"Options come in KEY VALUE pairs, and these do not: {' '.join(options)}")


def _split_pairs(options: Sequence[str]) -> Iterator[tuple[str, str]]:
    _check_pairs(options)
    return zip(options[::2], options[1::2], strict=True)


def _parse_value(key: str, value: Any) -> Any:
    """Convert `value` to the type of the default of `key`."""
    if key not in DEFAULTS:
        suffix = "." + key.rpartition(".")[2]
        candidates = [candidate for candidate in DEFAULTS if candidate.endswith(suffix)]
        suggestion = suggest_name(key.lower(), candidates or DEFAULTS)
        raise InputError(f"There is no config key {key}. Did you mean {suggestion}?")
    if key in AUTO_OR_FLOAT_KEYS:
        return "auto" if str(value).lower() == "auto" else _parse_scalar(key, value, float)
    default = DEFAULTS[key]
    if not isinstance(default, list):
        return _parse_scalar(key, value, type(default))
    if isinstance(value, str):
        value = [item.strip(" '\"") for item in value.strip("[]() ").split(",") if item.strip()]
    item_type = EMPTY_LIST_ITEM_TYPES.get(key) or type(default[0])
    return [_parse_scalar(key, item, item_type) for item in value]


def _parse_scalar(key: str, value: Any, value_type: type) -> Any:
    if not isinstance(value, list | dict):
        text = str(value)
        if value_type is str:  # torchreid's users add quotes to keep yacs from evaluating a value
            return text[1:-1] if text[:1] == text[-1:] and text[:1] in "'\"" else text
        with suppress(KeyError, ValueError):
            if value_type is bool:
                return yaml.SafeLoader.bool_values[text.lower()]
            return value_type(text)
    raise InputError(f"{key} is {value!r}, but must be {TYPE_DESCRIPTIONS[value_type]}.")
