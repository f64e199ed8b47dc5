"""The mean and standard deviation of a run's results over its seeds and folds."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from tfusion_plugin.errors import InputError
from tfusion_plugin.evaluation.results import (
    FOLD_PREFIX,
    RESULTS_NAME,
    SECOND_STAGE_DIRECTORY,
    SEED_PREFIX,
    Results,
    read_history,
    read_results,
)

METRIC_TITLES = {
    "rank1": "rank-1",
    "rank5": "rank-5",
    "rank10": "rank-10",
    "mAP": "mAP",
    "mINP": "mINP",
}
"""The column title of each metric of `results.json`."""


def summarize_runs(directories: Sequence[Path]) -> pd.DataFrame:
    """Summarize the output directories of `tfusion train`.

    Returns:
        The rows of `summarize_results` for each directory, after a column `run` with its path. The
        second stage of a run gets rows of its own, under `<directory>/adapted`.
    """
    tables = []
    for directory in directories:
        if not directory.is_dir():
            raise InputError(f"{directory} is not a directory. Pass the data.save_dir of a run.")
        stages = {name: _read_stage(directory, name) for name in ("", SECOND_STAGE_DIRECTORY)}
        if not any(stages.values()):
            raise InputError(
                f"{directory} has no {RESULTS_NAME}, nor do its {SEED_PREFIX}<n> or "
                f"{FOLD_PREFIX}<n> directories. Pass the data.save_dir of a run that was tested."
            )
        for name, results_by_seed in stages.items():
            if results_by_seed:
                tables.append(summarize_results(results_by_seed))
                tables[-1].insert(0, "run", (directory / name).as_posix())
    return pd.concat(tables, ignore_index=True)


def summarize_results(results_by_seed: Sequence[Sequence[Results]]) -> pd.DataFrame:
    """Compute each metric's mean and sample standard deviation.

    With several seeds, each seed's folds are averaged first, and the deviation is over the seeds.
    With one seed, it is over the folds.

    Args:
        results_by_seed: For each seed, the results of each fold.

    Returns:
        One row per target and method, with the columns `target`, `method`, `seeds`, `folds`, and
        `<metric>` and `<metric> std` for each of `METRIC_TITLES`. A deviation of a single value is
        NaN, and so is a metric that one of the results lacks.
    """
    records = pd.DataFrame(
        _iterate_rows(results_by_seed), columns=["seed", "target", "method", *METRIC_TITLES]
    )
    rows = []
    for (target, method), group in records.groupby(["target", "method"], sort=False):
        fold_counts = group["seed"].value_counts()
        samples = group[[*METRIC_TITLES]].astype(float)
        if len(fold_counts) > 1:
            samples = samples.groupby(group["seed"]).mean(skipna=False)
        row = {"target": target, "method": method}
        row |= {"seeds": len(fold_counts), "folds": fold_counts.min()}
        for name, title in METRIC_TITLES.items():
            row[title] = samples[name].mean(skipna=False)
            row[f"{title} std"] = samples[name].std(skipna=False)
        rows.append(row)
    return pd.DataFrame(rows)


def _iterate_rows(results_by_seed: Sequence[Sequence[Results]]) -> Iterator[dict[str, Any]]:
    for seed_index, fold_results in enumerate(results_by_seed):
        for results in fold_results:
            for target, result in results.items():
                for method, row in result["rows"].items():
                    yield row | {"seed": seed_index, "target": target, "method": method}


def _read_stage(directory: Path, stage_name: str) -> list[list[Results]]:
    """Read one stage's results by seed and fold. Unfinished seeds are skipped with a warning."""
    tested_by_seed = {}
    for seed_directory in _list_numbered_directories(directory, SEED_PREFIX):
        folds = _list_numbered_directories(seed_directory / stage_name, FOLD_PREFIX)
        tested_by_seed[seed_directory / stage_name] = [
            fold for fold in folds if (fold / RESULTS_NAME).exists()
        ]
    if not (fold_count := max(map(len, tested_by_seed.values()))):
        return []
    complete_seeds = []
    for stage_directory, folds in tested_by_seed.items():
        if len(folds) < fold_count:
            logging.warning(
                "%s is left out, because some of its results are missing.", stage_directory
            )
            continue
        if not (stage_directory / RESULTS_NAME).exists():  # it is written after the last fold
            logging.warning("%s is unfinished: %d folds have results.", stage_directory, fold_count)
        complete_seeds.append(folds)
    _warn_of_different_epochs(directory / stage_name, [*chain.from_iterable(complete_seeds)])
    return [[read_results(fold / RESULTS_NAME) for fold in folds] for folds in complete_seeds]


def _warn_of_different_epochs(run_name: Path, directories: Sequence[Path]) -> None:
    """An unfinished run that tests periodically has a `results.json` of an early epoch."""
    epochs = {history[-1]["epoch"] for history in map(read_history, directories) if history}
    if len(epochs) > 1:
        logging.warning(
            "%s averages tests after different numbers of epochs (%s). A seed or fold may be "
            "unfinished, or may have stopped early.",
            run_name,
            ", ".join(map(str, sorted(epochs))),
        )


def _list_numbered_directories(directory: Path, prefix: str) -> list[Path]:
    """Return the subdirectories `<prefix><n>`, or `directory` itself if it has none."""
    paths = sorted(directory.glob(f"{prefix}*/"))
    return [path for path in paths if re.fullmatch(rf"{prefix}\d+", path.name)] or [directory]
