"""Completing a config from its weights file, its checkpoints and the available hardware."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from tfusion_plugin.errors import InputError
from tfusion_plugin.evaluation.results import SECOND_STAGE_DIRECTORY
from tfusion_plugin.host import distributed
from tfusion_plugin.host.config.loading import (
    DEFAULTS,
    build_config,
    flatten_config,
    read_explicit_keys,
)
from tfusion_plugin.host.config.stages import (
    get_fold_directory,
    has_stages,
    split_stages,
)
from tfusion_plugin.host.engine.checkpoints import Checkpoints
from tfusion_plugin.host.models.files import is_onnx
from tfusion_plugin.host.models.foreign import infer_foreign_keys
from tfusion_plugin.host.models.onnx_files import derive_onnx_keys
from tfusion_plugin.host.models.weights import (
    get_training_keys,
    read_checkpoint,
    resolve_weights_file,
)
from tfusion_plugin.host.models.zoo import find_zoo_model, is_zoo_name
from tfusion_plugin.models.timm_network import get_pretrained_normalization

NETWORK_KEYS = (
    "model.name",
    "model.last_stride",
    "model.neck",
    "model.pooling",
    "model.variant",
    "data.height",
    "data.width",
    "data.norm_mean",
    "data.norm_std",
    "sigma.head",
    "sigma.priors",
    "sigma.published",
)
"""The keys that default to the values stored with the weights."""
RESUMED_KEYS = "train.optim", "sampler.num_instances", "loss.distribution.weight_kl"
"""The keys that a resumed run reads from its checkpoint, whose release had other defaults."""
RECOMMENDED_WEIGHTS = "osnet_ain_x1_0_msmt17_combineall"
RUN_WEIGHTS = "osnet_x0_25_msmt17"
"""The default of `run` and `live`, which is small enough for several streams on two cores."""
"""The zoo's best model on unseen cameras, of those not trained on the withdrawn DukeMTMC."""


def resolve_run_config(
    config_file: str | Path,
    options: Sequence[str],
    data: Mapping[str, Any],
    fallbacks: Mapping[str, Any] | None = None,
) -> CfgNode:
    """Load a config, and complete it with the keys stored in its weights.

    A zoo name in `model.load_weights` is downloaded and replaced by the file's path.

    Args:
        config_file: A YAML config, or "" for none.
        options: KEY VALUE pairs, which override everything else.
        data: Values of `data.*` keys from command-line flags, without the prefix.
        fallbacks: Further keys to read from the weights, each with the value to use if the
            weights do not store it.
    """
    flags = {f"data.{name}": value for name, value in data.items()}
    explicit_keys = read_explicit_keys(config_file, options, flags)
    values = DEFAULTS | explicit_keys
    stored_keys = {}
    if is_onnx(values["model.load_weights"]) and values["test.evaluate"]:
        explicit_keys |= derive_onnx_keys(values["model.load_weights"], explicit_keys)
    else:
        stored_keys = _read_weights_keys(values, explicit_keys.get("model.name", ""))
    defaults = dict(fallbacks or {})
    defaults |= {key: stored_keys[key] for key in (*NETWORK_KEYS, *defaults) if key in stored_keys}
    cfg = restore_resumed_keys(build_config(defaults | explicit_keys), explicit_keys)
    cfg.model.load_weights = resolve_weights_file(cfg.model.load_weights)
    cfg.use_gpu = resolve_device(cfg).type == "cuda"
    if cfg.test.evaluate and has_stages(cfg) and cfg.model.resume == "auto" and not cfg.train.seeds:
        return split_stages(cfg)[1]  # the second stage has the newest weights
    return cfg


def resolve_inference_config(
    config_file: str | Path,
    options: Sequence[str],
    data: Mapping[str, object] | None = None,
    fallbacks: Mapping[str, object] | None = None,
) -> CfgNode:
    """Return a test-only config whose weights are in `model.load_weights`.

    The arguments are those of `resolve_run_config`. Missing weights are an error, unless
    `model.pretrained False` explicitly requests an untrained network.
    """
    cfg = resolve_run_config(
        config_file, [*options, "test.evaluate", "True"], data or {}, fallbacks
    )
    resolve_resume_path(cfg)
    cfg.model.load_weights, cfg.model.resume = cfg.model.resume or cfg.model.load_weights, ""
    if cfg.model.pretrained and not cfg.model.load_weights:
        raise InputError(
            "This command needs re-identification weights. Set model.load_weights to a file or "
            f"to a name from `tfusion zoo list`, such as: model.load_weights {RECOMMENDED_WEIGHTS}"
            f". To search the output of `tfusion run`, give its weights: by default {RUN_WEIGHTS}."
        )
    return cfg


def resolve_device(cfg: CfgNode) -> torch.device:
    """Return this process's device, from `engine.device` and `use_gpu`."""
    return distributed.choose_process_device(cfg.engine.device if cfg.use_gpu else "cpu")


def resolve_resume_path(cfg: CfgNode) -> None:
    """Replace `model.resume auto` in place by the newest checkpoint's path, or by "" if none."""
    if cfg.model.resume == "auto":
        newest_path = Checkpoints(Path(cfg.data.save_dir)).find_newest()
        cfg.model.resume = str(distributed.broadcast_from_main(newest_path) or "")
        if cfg.test.evaluate and not cfg.model.resume:
            raise InputError(f"{cfg.data.save_dir} holds no checkpoint. Check data.save_dir.")


def restore_resumed_keys(cfg: CfgNode, explicit_keys: Container[str] = ()) -> CfgNode:
    """Return `cfg` with the resumed checkpoint's `RESUMED_KEYS`, except for `explicit_keys`."""
    resume_path = cfg.model.resume
    if resume_path == "auto":
        resume_path = Checkpoints(get_fold_directory(cfg, cfg.data.split_id)).find_newest()
    if cfg.test.evaluate or not resume_path:
        return cfg
    stored_keys = get_training_keys(read_checkpoint(resume_path))
    stored_optimizer = stored_keys.get("train.optim", cfg.train.optim)
    if "train.optim" in explicit_keys and stored_optimizer != cfg.train.optim:
        raise InputError(
            f"{resume_path} is from a run whose optimiser is {stored_optimizer}. Resume it with "
            f"train.optim {stored_optimizer}, or start a new run from it with model.load_weights."
        )
    restored_keys = {
        key: stored_keys[key]
        for key in RESUMED_KEYS
        if key in stored_keys and key not in explicit_keys
    }
    return build_config(dict(flatten_config(cfg)) | restored_keys)


def _read_weights_keys(values: Mapping[str, Any], explicit_name: str) -> dict[str, Any]:
    """Read the config keys stored with `model.load_weights` or, in a test, `model.resume`."""
    resume_path = values["model.resume"] if values["test.evaluate"] else ""
    if resume_path == "auto":
        save_directory = Path(values["data.save_dir"])
        second_stage = Checkpoints(save_directory / SECOND_STAGE_DIRECTORY)
        resume_path = values["adapt.half_size"] and second_stage.find_newest()
        resume_path = resume_path or Checkpoints(save_directory).find_newest()
    if weights := str(resume_path or values["model.load_weights"]):
        checkpoint = {"state_dict": {}} if is_zoo_name(weights) else read_checkpoint(weights)
        stored_keys = get_training_keys(checkpoint) or infer_foreign_keys(
            checkpoint["state_dict"], explicit_name
        )
        return stored_keys or (
            entry.get_config_keys() if (entry := find_zoo_model(weights)) else {}
        )
    if not values["model.pretrained"]:
        return {}
    mean, std = get_pretrained_normalization(values["model.name"])
    return {"data.norm_mean": mean, "data.norm_std": std} if mean else {}
