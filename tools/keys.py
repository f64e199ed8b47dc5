#!/usr/bin/env python
"""Write the tables of docs/configuration.md from the defaults in the code and `DESCRIPTIONS`."""

import re
from pathlib import Path

from tfusion_plugin.host.config.defaults import PLUGIN_DEFAULTS
from tfusion_plugin.host.config.loading import flatten_config

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
DESCRIPTIONS = {
    "Fusion and re-ranking": {
        "fusion.enabled": (
            "Fit a fusion model on each target's training split, without reading its labels, "
            "and add the rows `without_time` and `fused`"
        ),
        "fusion.method": "`calibrated`, or `paper` for TFusion's Eq. 11 as published",
        "fusion.rerank": (
            "Add the row `reranked`: re-ranking on the fused neighbour graph. Needs `calibrated`"
        ),
        "fusion.seed": "The random seed of the fusion model's fit and of re-ranking",
        "fusion.alpha": "α of Eq. 11 (`paper` only). α + β must be below 1",
        "fusion.beta": "β of Eq. 11 (`paper` only)",
        "fusion.top": (
            "How many of an image's nearest neighbours in other cameras count as matches (`paper`"
            " only)"
        ),
        "fusion.window": (
            "Pairs whose time delta is within this distance of a given delta are counted for it, "
            "in the dataset's time unit (`paper` only)"
        ),
        "k_reciprocal.k1": "With `test.rerank True`: the size of the reciprocal neighbourhood",
        "k_reciprocal.k2": "The number of neighbours in the query expansion",
        "k_reciprocal.lambda_value": "The weight of the original distance, from 0 to 1",
    },
    "Training": {
        "engine.device": (
            "`auto`, `cpu`, `cuda` or `cuda:N`, for the network and the fusion. `--device` sets it"
        ),
        "engine.precision": (
            "`auto` uses half precision if the hardware accelerates it. `float32`, "
            "`bfloat16` and `float16` force that type"
        ),
        "engine.compile": "Train through `torch.compile`. Needs a C++ compiler on a CPU",
        "engine.cache_gib": (
            "The memory for [decoded images](training.md#the-data-path), in GiB. `auto` is an "
            "eighth of a GPU's memory, or 2 on a CPU"
        ),
        "model.last_stride": (
            "`1` removes the stride of a ResNet's last stage; `2` leaves the network as torchreid"
            " builds it"
        ),
        "model.neck": "Add a [batch-norm neck](backbones.md#neck-and-pooling) to any backbone",
        "model.pooling": "`avg` keeps the average pooling, and `gem` uses a trainable power mean",
        "model.gem_exponent": "GeM's initial exponent, unless the loaded weights have one",
        "model.variant": (
            "`strong_baseline` or `fast_reid`: build [that library's version]"
            "(backbones.md#checkpoints-of-other-libraries) of the backbone"
        ),
        "loss.siamese.softmax_epochs": (
            "With `loss.name siamese`: initial epochs that train identification alone"
        ),
        "loss.siamese.softmax_dropout": "The dropout before the classifier in those epochs",
        "loss.siamese.dropout": "The dropout before both heads in the epochs on pairs",
        "loss.siamese.weight_id": "The weight of the identification loss in the epochs on pairs",
        "loss.siamese.positive_fraction": "The fraction of the pairs that show one identity",
        "loss.siamese.pairs_per_epoch": "The pairs per epoch. 0 means half the number of images",
        "train.warmup_epoch": "Over the first n epochs, scale the learning rate by 1/n, 2/n, …, 1",
        "train.seeds": "[Repeat the run](training.md#seeds) with each as `train.seed`",
        "data.folds": "Run this many splits, from `data.split_id` on, and report their mean",
        "data.date_format": (
            "The `strptime` format of a [manifest's dates](manifest.md#times). "
            "`--date-format` sets it"
        ),
    },
    "Testing": {
        "test.flip": (
            "[Average the features](training.md#flip-averaging) of each image and its mirror image"
        ),
        "test.multi_query": (
            "`avg` or `max`: add a [multi-query test](training.md#multi-query-evaluation) with "
            "that pooling"
        ),
    },
    "Adaptation": {
        "adapt.method": (
            "`contrast` or `rank`: [train on the target without its labels](adaptation.md). Each "
            "changes [some defaults](adaptation.md#defaults)"
        ),
        "adapt.top": (
            "The paper's n: a triplet takes one of the top n and one of the next n (`rank` only)"
        ),
        "adapt.tolerance": "Stop once a round changes the mean loss by less (`rank` only)",
        "adapt.published": (
            "Use the TFusion authors' optimiser and no augmentation in the rounds (`rank` only)"
        ),
        "adapt.triplets": "The minimum number of triplets in a round (`rank` only)",
        "adapt.frozen_fraction": (
            "Freeze this fraction of the backbone's layers, counted from the input (`rank` only)"
        ),
        "adapt.memory_update": (
            "Move a centroid towards the `mean` of its images in the batch, or towards the least "
            "similar one with `hard` (`contrast` only)"
        ),
        "adapt.momentum": "The fraction of a centroid that an update retains (`contrast` only)",
        "adapt.half_size": (
            "The fraction of the rounds that [run first at half the image size]"
            "(adaptation.md#from-imagenet-weights)"
        ),
        "adapt.rounds_after_source": (
            "Above 0: first train on the sources with their labels, then adapt for this many rounds"
        ),
    },
    "Σ-net": {
        "sigma.head": (
            "The variance head of a `sigma_<backbone>`: `sigma`, `bilinear`, `mlp`, "
            "`distnet`, `temporal` or `none`"
        ),
        "sigma.priors": "`False` replaces the class priors with a linear classifier",
        "sigma.published": "Define the variance [as the paper does](sigma.md#the-variance)",
        "loss.distribution.weight_kl": (
            "λ of Eq. 7, also in the GM loss. `auto` is 40.96 / the feature dimension"
        ),
        "loss.distribution.weight_t": (
            "The weight of an additional triplet loss, whose margin is `loss.triplet.margin`"
        ),
        "loss.soft_labels.after_epoch": (
            "Above 0: after this many epochs, soft labels replace the smoothed ones"
        ),
        "loss.soft_labels.temperature": (
            "τ of Eq. 9. 0 chooses τ for a peak probability of 0.9; the paper uses 0.17"
        ),
        "data.label_noise": (
            "The fraction of training images that get a wrong label, sampled with `train.seed`"
        ),
    },
}


def regenerate_tables(page: str) -> str:
    """Return the text of `page` with its tables of the plugin's keys regenerated."""
    defaults, tables = dict(flatten_config(PLUGIN_DEFAULTS)), ""
    for title, descriptions in DESCRIPTIONS.items():
        tables += f"## {title}\n\n| key | default | meaning |\n|---|---|---|\n"
        for key, description in descriptions.items():
            default = defaults.pop(key)
            tables += f"| `{key}` | `{default if default != '' else repr('')}` | {description} |\n"
        tables += "\n"
    if defaults:
        raise KeyError(f"Add {', '.join(defaults)} to DESCRIPTIONS.")
    return re.sub(r"(?s)(?<=<!-- tools/keys.py -->\n\n).*(?=<!-- end -->)", lambda _: tables, page)


if __name__ == "__main__":
    PAGE.write_text(regenerate_tables(PAGE.read_text("utf-8")), "utf-8")
