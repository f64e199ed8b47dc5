"""The valid values of config keys and the rules between keys, checked before any work starts."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from tfusion_plugin.errors import InputError
from tfusion_plugin.settings import METHODS

TORCHREID_SAMPLERS = (
    "RandomSampler",
    "SequentialSampler",
    "RandomIdentitySampler",
    "RandomDomainSampler",
    "RandomDatasetSampler",
)
GAUSSIAN_LOSSES = ("distribution", "gm", "distnet")
ADAPTATION_METHOD_KEYS = {
    "contrast": ("memory_update", "momentum"),
    "rank": ("top", "tolerance", "published", "triplets", "frozen_fraction"),
}

CHOICES: dict[str, tuple[Any, ...]] = {
    "adapt.memory_update": ("mean", "hard"),
    "adapt.method": ("", "contrast", "rank"),
    "data.transforms": (
        "random_flip",
        "random_crop",
        "random_patch",
        "color_jitter",
        "random_erase",
    ),
    "data.type": ("image", "video"),
    "engine.precision": ("auto", "float32", "bfloat16", "float16"),
    "model.last_stride": (1, 2),
    "model.pooling": ("avg", "gem"),
    "model.variant": ("", "strong_baseline", "fast_reid"),
    "sampler.train_sampler": (*TORCHREID_SAMPLERS, "PairSampler", "SpatioTemporalSampler"),
    "sampler.train_sampler_t": TORCHREID_SAMPLERS,
    "test.multi_query": ("", "avg", "max"),
    "train.lr_scheduler": ("single_step", "multi_step", "cosine"),
    "train.optim": ("adam", "adamw", "muon", "amsgrad", "sgd", "rmsprop", "radam"),
    "video.pooling_method": ("avg", "max"),
    "video.sample_method": ("evenly", "random", "all"),
}

RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "above 0": (
        lambda value: 0 < value < math.inf,
        """adapt.top data.folds data.height data.k_tfm data.norm_std data.width
        sampler.num_instances test.batch_size test.visrank_topk train.batch_size train.print_freq
        train.stepsize video.seq_len model.gem_exponent""",
    ),
    "at least 0": (
        lambda value: 0 <= value < math.inf,
        """adapt.rounds_after_source adapt.tolerance data.split_id data.workers loss.triplet.margin
        loss.triplet.weight_t loss.triplet.weight_x rmsprop.alpha sgd.dampening sgd.momentum
        train.base_lr_mult train.fixbase_epoch train.gamma train.lr train.max_epoch train.seed
        train.seeds fusion.seed engine.cache_gib
        train.start_epoch train.warmup_epoch train.weight_decay loss.distribution.weight_kl
        loss.distribution.weight_t loss.soft_labels.after_epoch loss.soft_labels.temperature
        adapt.triplets loss.siamese.softmax_epochs loss.siamese.weight_id
        loss.siamese.pairs_per_epoch""",
    ),
    "at least 0 and below 1": (
        lambda value: 0 <= value < 1,
        """adam.beta1 adam.beta2 adapt.half_size data.label_noise adapt.momentum
        adapt.frozen_fraction loss.siamese.dropout loss.siamese.softmax_dropout
        loss.siamese.positive_fraction""",
    ),
}

_TRAIN_COMMAND_PREFIXES = (
    "adapt.",
    "data.folds",
    "data.label_noise",
    "engine.cache_gib",
    "engine.compile",
    "test.multi_query",
    "test.visrank",
    "train.seeds",
)
_EXTRACT_PREFIXES = *_TRAIN_COMMAND_PREFIXES, "fusion.", "k_reciprocal.", "test.rerank"
UNUSED_KEY_PREFIXES: dict[str, tuple[str, ...]] = {
    "train": (),
    "zoo benchmark": _TRAIN_COMMAND_PREFIXES,
    "extract": _EXTRACT_PREFIXES,
    "export": (*_EXTRACT_PREFIXES, "test.flip"),
}
"""The prefixes of the keys that each command ignores. Unlisted commands ignore `extract`'s."""


def find_missing_prerequisite(key: str, values: Mapping[str, Any]) -> str:
    """Return the setting that `key` requires and `values` lack, or "" if `key` takes effect."""
    group, _, name = key.partition(".")
    if group == "fusion" and name not in ("enabled", "seed"):
        methods = [method for method, entry in METHODS.items() if name in (*entry.keys, "method")]
        if not values["fusion.enabled"]:
            return "fusion.enabled True"
        return "" if values["fusion.method"] in methods else f"fusion.method {methods[0]}"
    if key == "train.seed" and values["train.seeds"]:
        return "train.seeds []"
    if group == "k_reciprocal" and not values["test.rerank"]:
        return "test.rerank True"
    for method, names in ADAPTATION_METHOD_KEYS.items():
        if group == "adapt" and name in names and values["adapt.method"] != method:
            return f"adapt.method {method}"
    if key.startswith("loss.siamese.") and values["loss.name"] != "siamese":
        return "loss.name siamese"
    if key == "model.gem_exponent" and values["model.pooling"] != "gem":
        return "model.pooling gem"
    if group == "adapt" and not values["adapt.method"]:
        return "adapt.method"
    if group == "sigma" and not values["model.name"].startswith("sigma_"):
        return "a sigma_ model.name"
    return ""


def validate_values(values: Mapping[str, Any]) -> None:
    """Raise an InputError for a value that is out of range, or for keys that conflict."""
    for key, choices in CHOICES.items():
        for value in _wrap_in_list(values[key]):
            if value not in choices:
                choice_list = ", ".join(str(choice) for choice in choices if choice)
                raise InputError(f"{key} has {value!r}, but must be one of: {choice_list}.")
    for requirement, (is_in_range, keys) in RANGES.items():
        for key in keys.split():
            if values[key] != "auto" and not all(map(is_in_range, _wrap_in_list(values[key]))):
                raise InputError(f"{key} is {values[key]!r}, but must be {requirement}.")
    for evaluate_rules in (_evaluate_run_rules, _evaluate_sigma_rules, _evaluate_adaptation_rules):
        for message, is_violated in evaluate_rules(values).items():
            if is_violated:
                raise InputError(message)


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_supervised(values: Mapping[str, Any]) -> bool:
    """Return whether the run, or its first stage, trains on labelled sources."""
    trains_on_sources = values["adapt.rounds_after_source"] or not values["adapt.method"]
    return not values["test.evaluate"] and trains_on_sources


def _evaluate_run_rules(values: Mapping[str, Any]) -> dict[str, bool]:
    """Map each rule's error message to whether `values` violate the rule."""
    is_training = not values["test.evaluate"]
    is_triplet = _is_supervised(values) and values["loss.name"] == "triplet"
    is_siamese = _is_supervised(values) and values["loss.name"] == "siamese"
    has_stages = (
        values["adapt.rounds_after_source"]
        or values["adapt.half_size"] * values["train.max_epoch"] >= 1
    )
    return {
        "data.sources and data.targets must each name a dataset.": (
            not values["data.sources"] or not values["data.targets"]
        ),
        "A checkpoint belongs to one fold or stage, and this run has several. "
        "Set model.resume auto.": (
            is_training
            and values["model.resume"] not in ("", "auto")
            and (values["data.folds"] > 1 or (values["adapt.method"] and has_stages))
        ),
        f"train.seeds is {values['train.seeds']}, but must not repeat a seed.": (
            len({*values["train.seeds"]}) < len(values["train.seeds"])
        ),
        "data.norm_mean and data.norm_std must each have three numbers.": (
            len(values["data.norm_mean"]) != 3 or len(values["data.norm_std"]) != 3
        ),
        "fusion.rerank re-ranks fused scores. Set fusion.enabled True, or fusion.rerank False.": (
            values["fusion.rerank"] and not values["fusion.enabled"]
        ),
        "test.visrank works in test-only runs. Set test.evaluate True as well.": (
            values["test.visrank"] and is_training
        ),
        "train.stepsize must name an epoch, unless train.lr_scheduler is cosine.": (
            not values["train.stepsize"] and values["train.lr_scheduler"] != "cosine"
        ),
        "sgd.nesterov needs an sgd.momentum above 0 and an sgd.dampening of 0.": (
            values["sgd.nesterov"] and (not values["sgd.momentum"] or values["sgd.dampening"] > 0)
        ),
        "video.sample_method all needs a test.batch_size and a train.batch_size of 1.": (
            values["data.type"] == "video"
            and values["video.sample_method"] == "all"
            and (values["test.batch_size"] > 1 or (is_training and values["train.batch_size"] > 1))
        ),
        "One of loss.triplet.weight_t and loss.triplet.weight_x must be above 0.": (
            is_triplet
            and not values["loss.triplet.weight_t"]
            and not values["loss.triplet.weight_x"]
        ),
        "train.fixbase_epoch trains the classifier, so loss.triplet.weight_x must be above 0.": (
            is_triplet and values["train.fixbase_epoch"] > 0 and not values["loss.triplet.weight_x"]
        ),
        "A triplet needs two people: make train.batch_size at least 2 * sampler.num_instances.": (
            is_triplet
            and values["sampler.train_sampler"]
            in ("RandomIdentitySampler", "SpatioTemporalSampler")
            and values["train.batch_size"] < 2 * values["sampler.num_instances"]
        ),
        f"loss.name siamese needs its head. Set model.name siamese_{values['model.name']}.": (
            is_siamese and not values["model.name"].startswith("siamese_")
        ),
        "loss.name siamese trains on pairs. Set sampler.train_sampler PairSampler.": (
            is_siamese and values["sampler.train_sampler"] != "PairSampler"
        ),
    }


def _evaluate_sigma_rules(values: Mapping[str, Any]) -> dict[str, bool]:
    if not _is_supervised(values):
        return {}
    loss = values["loss.name"]
    uses_priors = loss in ("distribution", "gm")
    return {
        f"loss.name {loss} needs Gaussians. Set model.name sigma_{values['model.name']}.": (
            loss in GAUSSIAN_LOSSES and not values["model.name"].startswith("sigma_")
        ),
        f"loss.name {loss} needs priors. Set sigma.priors True.": (
            uses_priors and not values["sigma.priors"]
        ),
        "loss.name distnet needs a linear classifier. Set sigma.priors False.": (
            loss == "distnet" and values["sigma.priors"]
        ),
        "loss.name distnet needs the published variance head. Set sigma.published True.": (
            loss == "distnet" and not values["sigma.published"]
        ),
        f"loss.name {loss} needs a variance. Choose another sigma.head, or loss.name gm.": (
            loss in ("distribution", "distnet") and values["sigma.head"] == "none"
        ),
        "sigma.head temporal needs tracklets. Set data.type video, or choose another head.": (
            values["sigma.head"] == "temporal" and values["data.type"] != "video"
        ),
        "loss.soft_labels needs priors. Set loss.name distribution or gm.": (
            values["loss.soft_labels.after_epoch"] > 0 and not uses_priors
        ),
    }


def _evaluate_adaptation_rules(values: Mapping[str, Any]) -> dict[str, bool]:
    if not values["adapt.method"] or values["test.evaluate"]:
        return {}
    after_source = values["adapt.rounds_after_source"] > 0
    return {
        "A network adapts to one site. Name one dataset in data.targets.": (
            len(values["data.targets"]) > 1
        ),
        "adapt.half_size excludes adapt.rounds_after_source and data.folds. Set it to 0.": (
            values["adapt.half_size"] > 0 and (after_source or values["data.folds"] > 1)
        ),
        "adapt.method gets its pseudo-labels from fusion. Set fusion.enabled True.": not values[
            "fusion.enabled"
        ],
        "adapt.method contrast needs probabilities. Set fusion.method calibrated.": (
            values["adapt.method"] == "contrast" and values["fusion.method"] == "paper"
        ),
        "train.fixbase_epoch trains a classifier, and adaptation has none. Set it to 0.": (
            not after_source and values["train.fixbase_epoch"] > 0
        ),
        "train.max_epoch is 0, but adapt.method needs at least one round.": (
            not values["train.max_epoch"]
        ),
    }
