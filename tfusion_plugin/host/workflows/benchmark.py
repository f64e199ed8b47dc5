"""`tfusion zoo benchmark`: evaluating networks on targets, next to their published results."""

import hashlib
import json
import logging
import operator
import os
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from yacs.config import CfgNode

from tfusion_plugin.errors import InputError
from tfusion_plugin.evaluation.methods import compare_methods
from tfusion_plugin.host.config.loading import (
    build_evaluation_settings,
    load_config,
    reject_unused_options,
)
from tfusion_plugin.host.data.items import (
    check_testable,
    get_frame_paths,
    get_target_splits,
    has_times,
)
from tfusion_plugin.host.engine.testing import TestEngine
from tfusion_plugin.host.models.zoo import find_zoo_model, get_cache_directory
from tfusion_plugin.host.workflows.extract import (
    build_quiet_engine,
    extract_dataset,
    resolve_model_config,
)
from tfusion_plugin.report.formats import format_table, write_table
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.storage.atomic import write_json, write_text
from tfusion_plugin.storage.outputs import BENCHMARK, check_output

METHODS = "published", "visual", "k_reciprocal", "fused", "reranked"
INFO_COLUMNS = ["images/s", "note", "setting"]
TOLERANCE = 0.5
"""The deviation from a published metric, in points, that rounding and tie order can explain."""


def run_benchmark(
    models: Sequence[str], targets: Sequence[str], root: str, out: Path, options: Sequence[str]
) -> pd.DataFrame:
    """Return one row per model and target. `benchmark.csv` and `.md` are rewritten after each."""
    reject_unused_options(options, "zoo benchmark")
    load_config(options=options)
    for name in ("benchmark.csv", "benchmark.md"):
        check_output(out / name, BENCHMARK)
    rows = []
    for model, target in product(models, targets):
        print(f"=> {model} on {target}")
        try:
            row = _evaluate_model(model, target, root, options)
        except (InputError, MemoryError, RuntimeError) as error:
            logging.warning("%s", error)
            row = {"note": f"failed: {(str(error) or repr(error)).splitlines()[0]}"}
        rows.append({"model": model, "target": target} | row)
        metric_columns = [
            f"{method} {metric}" for method in METHODS for metric in ("rank-1", "mAP")
        ]
        table = pd.DataFrame(rows, columns=["model", "target", *metric_columns, *INFO_COLUMNS])
        if table["visual mAP"].notna().any():  # failures alone must not overwrite an earlier table
            write_table(table, "csv", out / "benchmark.csv")
            write_text(format_benchmark_table(table, "markdown"), out / "benchmark.md")
    return table


def format_benchmark_table(table: pd.DataFrame, output_format: str) -> str:
    """Format as `markdown` or `table`, with one "rank-1 / mAP" column per method."""
    display_table = table[["model", "target"]].copy()
    for method in METHODS:
        pairs = table[[f"{method} rank-1", f"{method} mAP"]].to_numpy(float)
        display_table[method] = [
            "" if pd.isna(rank1) else f"{rank1:.1f} / {mean_ap:.1f}" for rank1, mean_ap in pairs
        ]
    display_table = display_table.join(table[INFO_COLUMNS])
    return f"{format_table(display_table, output_format)}\nFigures are rank-1 / mAP.\n"


def _evaluate_model(model: str, target: str, root: str, options: Sequence[str]) -> dict[str, Any]:
    cfg = resolve_model_config(model, target, root, options)
    entry, engine = find_zoo_model(cfg.model.load_weights), build_quiet_engine(cfg)
    check_testable(engine.datamanager, target)
    sightings, speed = _load_or_extract_features(engine, cfg, target)
    cfg.test.rerank, cfg.fusion.enabled = True, has_times(target)
    cfg.fusion.rerank = cfg.fusion.method == "calibrated"
    results = compare_methods(
        sightings, build_evaluation_settings(cfg), device=engine.device, seed=cfg.fusion.seed
    ).rows

    metrics = {method: (result.rank1, result.mAP) for method, result in results.items()}
    setting = f"{cfg.data.height}x{cfg.data.width} {cfg.test.dist_metric}"
    setting += " flip" if cfg.test.flip else ""
    row: dict[str, Any] = {"images/s": round(speed), "note": "", "setting": setting}
    if published := entry and entry.published.get(target):
        metrics["published"] = published
        deviation = max(map(operator.sub, metrics["visual"], published, strict=True), key=abs)
        if abs(deviation) > TOLERANCE:
            row["note"] = f"visual misses the published figure by {deviation:+.1f}"
    for method, (rank1, mean_ap) in metrics.items():
        row |= {f"{method} rank-1": round(rank1, 2), f"{method} mAP": round(mean_ap, 2)}
    return row


def _load_or_extract_features(
    engine: TestEngine, cfg: CfgNode, target: str
) -> tuple[Sightings, float]:
    """Return the target's sightings, from the cache if possible, and the images/s of extraction."""
    features_path = (
        get_cache_directory() / "features" / f"{_compute_cache_key(engine, cfg, target)}.npz"
    )
    speed_path = features_path.with_suffix(".json")
    if not (features_path.exists() and speed_path.exists()):
        start = time.perf_counter()
        sightings = extract_dataset(engine, target)
        speed = len(sightings) / (time.perf_counter() - start)
        sightings.save(features_path)
        write_json({"images_per_second": speed}, speed_path)
    return Sightings.load(features_path), json.loads(speed_path.read_text())["images_per_second"]


def _compute_cache_key(engine: TestEngine, cfg: CfgNode, target: str) -> str:
    """Hash the weights, the preprocessing, and every image's path, labels, size and mtime."""
    splits = get_target_splits(engine.datamanager, target, with_train=True)
    images = [
        (split, path, *item[1:3], *_get_file_signature(path))
        for split, items in splits.items()
        for item in items
        for path in get_frame_paths(item)
    ]
    data = cfg.data.date_format, cfg.video
    network = engine.compute_fingerprint(), cfg.model.name, cfg.model.last_stride, cfg.sigma
    manifest = _get_file_signature(target) if os.path.isfile(target) else None
    inputs = network, str(engine.fast.dtype), data, manifest, sorted(images)
    return hashlib.sha256(json.dumps(inputs, default=int).encode()).hexdigest()[:24]


def _get_file_signature(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
