"""`tfusion robustness`: Σ-net's protocols of corrupted queries, for any network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor
from yacs.config import CfgNode

from tfusion_plugin.data.corruptions import PROTOCOLS, Corruption
from tfusion_plugin.errors import InputError
from tfusion_plugin.evaluation.robustness import (
    corrupt_half,
    evaluate_queries,
    measure_variance_gain,
)
from tfusion_plugin.host.config.loading import reject_unused_options
from tfusion_plugin.host.data.items import check_files, check_testable, get_target_splits, has_times
from tfusion_plugin.host.engine.testing import TestEngine
from tfusion_plugin.host.models.weights import get_training_keys, read_checkpoint
from tfusion_plugin.host.patches import enable_cudnn_benchmark
from tfusion_plugin.host.workflows.extract import build_quiet_engine, resolve_model_config
from tfusion_plugin.losses.gaussian import Gaussian
from tfusion_plugin.report.formats import format_table, write_table
from tfusion_plugin.report.uncertainty import (
    draw_corruption_curves,
    draw_extreme_images,
    draw_gaussians,
)
from tfusion_plugin.storage.outputs import PLOT, ROBUSTNESS, check_output

Rows = list[dict[str, Any]]


@enable_cudnn_benchmark()
def run_robustness(
    models: Sequence[str],
    target: str,
    root: str,
    corruption_types: Sequence[str],
    out: Path,
    options: Sequence[str],
) -> None:
    """Print a table for each corruption type, and write the metrics and plots to `out`."""
    if unknown_types := {*corruption_types} - {*PROTOCOLS}:
        raise InputError(f"There is no damage {min(unknown_types)}. Use {', '.join(PROTOCOLS)}.")
    reject_unused_options(options, "robustness")
    check_output(out / "robustness.csv", ROBUSTNESS)
    check_output(out / "robustness.png", PLOT)
    for directory in (out / f"model{index + 1}" for index in range(len(models))):
        check_output(directory / "fusion.csv", ROBUSTNESS)
        for name in ("extremes.png", "gaussians.png"):
            check_output(directory / name, PLOT)
    configs = {model: resolve_model_config(model, target, root, options) for model in models}
    engines = {model: build_quiet_engine(cfg) for model, cfg in configs.items()}
    datamanager = engines[models[0]].datamanager
    check_testable(datamanager, target)
    check_files(datamanager, training=False, with_train=has_times(target), timed=has_times(target))

    rows: Rows = []
    for number, (model, cfg) in enumerate(configs.items(), 1):
        print(f"=> {number}: {model}")
        model_rows = _evaluate_model(
            engines[model], cfg, target, corruption_types or [*PROTOCOLS], out / f"model{number}"
        )
        rows += [{"model": f"{number}: {cfg.model.name}"} | row for row in model_rows]
        write_table(pd.DataFrame(rows), "csv", out / "robustness.csv")
    table = pd.DataFrame(rows)
    print("By appearance alone:\n")
    for _, group in table.groupby("damage", sort=False):
        print(
            format_table(group.round({"rank-1": 1, "mAP": 1, "variance": 3, "AUROC": 2}), "table")
        )
    draw_corruption_curves(table, out / "robustness.png")
    print(f"See {out}")


def _evaluate_model(
    engine: TestEngine, cfg: CfgNode, target: str, corruption_types: Sequence[str], out: Path
) -> Rows:
    """Evaluate the clean queries and each corruption level, and plot a Σ-net's variances."""
    with_times = has_times(target)
    splits = get_target_splits(engine.datamanager, target, with_times)
    checkpoint = read_checkpoint(cfg.model.load_weights)
    transforms = get_training_keys(checkpoint).get("data.transforms", [])
    if "erasing" in corruption_types and "random_erase" in transforms:
        print("This network was trained with random_erase, so the erasing test is left out.")
        corruption_types = [
            corruption_type for corruption_type in corruption_types if corruption_type != "erasing"
        ]
    query, gallery = (
        engine.extract_items(target, {name: splits[name]}, with_times)
        for name in ("query", "gallery")
    )
    corrupted_queries = {
        (corruption_type, level): engine.extract_items(
            target,
            {"query": splits["query"]},
            with_times,
            Corruption(corruption_type, level, cfg.train.seed),
        )
        for corruption_type in corruption_types
        for level in PROTOCOLS[corruption_type][1]
    }
    if query.variance is not None:
        draw_extreme_images(query, out / "extremes.png")
        draw_gaussians(_read_priors(checkpoint["state_dict"]), gallery, out / "gaussians.png")
        if splits.get("train") and corrupted_queries:
            mixed_queries = corrupt_half(query, [*corrupted_queries.values()], cfg.train.seed)
            train = engine.extract_items(target, {"train": splits["train"]}, with_times)
            gains = measure_variance_gain(
                train, {"clean": query, "half damaged": mixed_queries}, gallery, engine.device
            )
            print(format_table(pd.DataFrame(gains).round(2), "table"))
            write_table(pd.DataFrame(gains), "csv", out / "fusion.csv")
    return [
        {"damage": corruption_type, "level": level}
        | evaluate_queries(
            queries, gallery, cfg.test.dist_metric, cfg.test.normalize_feature, engine.device
        )
        for (corruption_type, level), queries in (
            {("none", 0.0): query} | corrupted_queries
        ).items()
    ]


def _read_priors(tensors: dict[str, Tensor]) -> Gaussian | None:
    """Read the class priors from the checkpoint, since a test rebuilds the classifier."""
    if "classifier.mean" not in tensors:
        return None
    return Gaussian(tensors["classifier.mean"], tensors["classifier.log_variance"].exp())
