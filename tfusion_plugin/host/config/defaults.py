"""Every config key with its default: those of torchreid's script, then the plugin's.

torchreid does not install its `scripts/main.py`, so that script's keys are repeated here.
"""

from dataclasses import asdict
from typing import Any

from tfusion_plugin.host.config.siamese import SiameseSettings
from tfusion_plugin.settings import FusionSettings, KReciprocalSettings, SigmaSettings

TORCHREID_DEFAULTS: dict[str, Any] = {
    "model": {"name": "resnet50", "pretrained": True, "load_weights": "", "resume": ""},
    "data": {
        "type": "image",
        "root": "reid-data",
        "sources": ["market1501"],
        "targets": ["market1501"],
        "workers": 4,
        "split_id": 0,
        "height": 256,
        "width": 128,
        "combineall": False,
        "transforms": ["random_flip"],
        "k_tfm": 1,
        "norm_mean": [0.485, 0.456, 0.406],
        "norm_std": [0.229, 0.224, 0.225],
        "save_dir": "log",
        "load_train_targets": False,
    },
    "market1501": {"use_500k_distractors": False},
    "cuhk03": {"labeled_images": False, "classic_split": False, "use_metric_cuhk03": False},
    "sampler": {
        "train_sampler": "RandomSampler",
        "train_sampler_t": "RandomSampler",
        "num_instances": 4,
        "num_cams": 1,
        "num_datasets": 1,
    },
    "video": {"seq_len": 15, "sample_method": "evenly", "pooling_method": "avg"},
    "train": {
        "optim": "adam",
        "lr": 0.0003,
        "weight_decay": 0.0005,
        "max_epoch": 60,
        "start_epoch": 0,
        "batch_size": 32,
        "fixbase_epoch": 0,
        "open_layers": ["classifier"],
        "staged_lr": False,
        "new_layers": ["classifier"],
        "base_lr_mult": 0.1,
        "lr_scheduler": "single_step",
        "stepsize": [20],
        "gamma": 0.1,
        "print_freq": 20,
        "seed": 1,
    },
    "sgd": {"momentum": 0.9, "dampening": 0.0, "nesterov": False},
    "rmsprop": {"alpha": 0.99},
    "adam": {"beta1": 0.9, "beta2": 0.999},
    "loss": {
        "name": "softmax",
        "softmax": {"label_smooth": True},
        "triplet": {"margin": 0.3, "weight_t": 1.0, "weight_x": 0.0},
    },
    "test": {
        "batch_size": 100,
        "dist_metric": "euclidean",
        "normalize_feature": False,
        "ranks": [1, 5, 10, 20],
        "evaluate": False,
        "eval_freq": -1,
        "start_eval": 0,
        "rerank": False,
        "visrank": False,
        "visrank_topk": 10,
    },
    "use_gpu": True,
}

PLUGIN_DEFAULTS: dict[str, Any] = {
    "model": {
        "last_stride": 2,
        "neck": False,
        "pooling": "avg",
        "gem_exponent": 3.0,
        "variant": "",
    },
    "data": {"folds": 1, "label_noise": 0.0, "date_format": ""},
    "train": {"warmup_epoch": 0, "seeds": []},
    "test": {"flip": False, "multi_query": ""},
    "engine": {"device": "auto", "precision": "auto", "compile": False, "cache_gib": "auto"},
    "fusion": {"enabled": False, "seed": 0, **asdict(FusionSettings())},
    "k_reciprocal": asdict(KReciprocalSettings()),
    "sigma": asdict(SigmaSettings()),
    "loss": {
        "distribution": {"weight_kl": "auto", "weight_t": 0.0},
        "siamese": asdict(SiameseSettings()),
        "soft_labels": {"after_epoch": 0, "temperature": 0.0},
    },
    "adapt": {
        "method": "",
        "top": 25,
        "tolerance": 0.0001,
        "rounds_after_source": 0,
        "half_size": 0.0,
        "memory_update": "mean",
        "momentum": 0.5,
        "published": False,
        "triplets": 0,
        "frozen_fraction": 0.0,
    },
}

ADAPTATION_TEST_DEFAULTS = {"test.dist_metric": "cosine", "fusion.enabled": True}
"""The defaults under any `adapt.method`, including the source training that may precede it."""

_ROUND_DEFAULTS = {
    "sampler.train_sampler": "SpatioTemporalSampler",
    "train.lr_scheduler": "cosine",
    "train.print_freq": 100,
}
_CONTRAST_DEFAULTS = {
    "data.transforms": ["random_flip", "random_crop", "random_erase"],
    "train.max_epoch": 12,
    "train.batch_size": 64,
    "train.lr": "auto",
    "train.optim": "muon",
    "sampler.num_instances": 1,
    "loss.softmax.label_smooth": False,
}
_RANK_DEFAULTS = {
    "data.transforms": ["random_flip", "random_crop"],
    "train.max_epoch": 3,
    "train.batch_size": 48,
    "train.lr": 0.0002,
    "train.weight_decay": 0.0,  # the loss's gradient is small, so weight decay would dominate Adam
    "test.eval_freq": 1,
}
ADAPTATION_DEFAULTS: dict[str, dict[str, Any]] = {
    "contrast": _ROUND_DEFAULTS | _CONTRAST_DEFAULTS,
    "rank": _ROUND_DEFAULTS | _RANK_DEFAULTS,
}
"""The training defaults of each `adapt.method`. One epoch is one adaptation round."""

PUBLISHED_RANK_DEFAULTS: dict[str, Any] = {
    "data.transforms": [],
    "train.optim": "sgd",
    "train.lr": 0.001,
    "train.lr_scheduler": "single_step",
}
"""The TFusion authors' settings, which replace those of `rank` under `adapt.published`."""
