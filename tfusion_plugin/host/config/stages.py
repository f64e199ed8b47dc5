"""Splitting one config into the configs and output directories of its stages and folds."""

from pathlib import Path

from yacs.config import CfgNode

from tfusion_plugin.evaluation.results import FOLD_PREFIX, SECOND_STAGE_DIRECTORY
from tfusion_plugin.host.config.loading import build_config, flatten_config

SOURCE_ONLY_PREFIXES = (
    "train.",
    "sampler.",
    "loss.",
    "data.transforms",
    "data.label_noise",
    "test.eval_freq",
    "test.start_eval",
)
"""Under `adapt.rounds_after_source`, these keys configure only the training on the sources."""


def has_stages(cfg: CfgNode) -> bool:
    """Return whether adaptation follows a first stage: source training, or half-size rounds."""
    has_first_stage = cfg.adapt.rounds_after_source or _count_half_size_rounds(cfg)
    return bool(cfg.adapt.method and has_first_stage)


def split_stages(cfg: CfgNode) -> tuple[CfgNode, CfgNode]:
    """Return the configs of both stages. The caller sets the second's `model.load_weights`."""
    values = dict(flatten_config(cfg)) | {"adapt.rounds_after_source": 0, "adapt.half_size": 0.0}
    second_keys = {"data.save_dir": str(Path(cfg.data.save_dir, SECOND_STAGE_DIRECTORY))}
    if round_count := _count_half_size_rounds(cfg):
        first_keys = {f"data.{side}": cfg.data[side] // 2 for side in ("height", "width")}
        first_keys["train.max_epoch"] = round_count
        second_keys["train.max_epoch"] = cfg.train.max_epoch - round_count
        return build_config(values | first_keys), build_config(values | second_keys)
    shared_keys = {
        key: value for key, value in values.items() if not key.startswith(SOURCE_ONLY_PREFIXES)
    }
    second_keys |= {"train.seed": cfg.train.seed, "train.max_epoch": cfg.adapt.rounds_after_source}
    return build_config(values | {"adapt.method": ""}), build_config(shared_keys | second_keys)


def get_fold_directory(cfg: CfgNode, split_id: int) -> Path:
    """Return a fold's output directory, which is `data.save_dir` itself for a single fold."""
    return Path(cfg.data.save_dir, f"{FOLD_PREFIX}{split_id}" if cfg.data.folds > 1 else "")


def _count_half_size_rounds(cfg: CfgNode) -> int:
    return int(cfg.adapt.half_size * cfg.train.max_epoch)
