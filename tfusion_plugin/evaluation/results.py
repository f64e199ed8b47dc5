"""Reading, writing and averaging a run's `results.json` and `results_history.json`."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from tfusion_plugin.errors import InputError
from tfusion_plugin.storage.atomic import write_json
from tfusion_plugin.storage.outputs import RESULTS, OutputType, build_header_matcher, check_output

RESULTS_NAME = "results.json"
HISTORY_NAME = "results_history.json"
HISTORY = OutputType("history of results", (".json",), build_header_matcher(rb'\[\s*\{\s*"epoch":'))

# A run's subdirectories nest in this order, as in `seed1/adapted/fold0`.
SEED_PREFIX = "seed"
SECOND_STAGE_DIRECTORY = "adapted"
FOLD_PREFIX = "fold"

Results = dict[str, Any]
"""The content of `results.json`: for each target, its query counts and one row for each method."""


def write_results(results: Results, directory: Path) -> None:
    """Write `results.json` in `directory`, unless that would overwrite a file of another type."""
    check_output(directory / RESULTS_NAME, RESULTS)
    write_json(results, directory / RESULTS_NAME)


def read_results(path: Path) -> Results:
    """Read a `results.json`, and check that every method's row has a rank-1 and an mAP."""
    results = _read_json(path)
    try:
        rows = [row for result in results.values() for row in result["rows"].values()]
        values = [row[name] for row in rows for name in ("rank1", "mAP")]
        values += [value for row in rows for value in row.values() if not isinstance(value, dict)]
        is_valid = rows and all(map(math.isfinite, values))
    except AttributeError, KeyError, TypeError:
        is_valid = False
    if not is_valid:
        raise InputError(
            f"{path} is not a results file of `tfusion train`: each target needs `rows`, and each "
            "row needs the numbers `rank1` and `mAP`. Run the test again to rewrite it."
        )
    return results


def average_results(trees: Sequence[Any]) -> Any:
    """Average the numbers of equally nested dicts, such as the results of several folds."""
    if isinstance(trees[0], dict):
        return {key: average_results([tree[key] for tree in trees]) for key in trees[0]}
    return fmean(trees)


def read_history(directory: Path) -> list[dict[str, Any]]:
    """Return the entries of `results_history.json`, or none if the file is missing."""
    if not (path := directory / HISTORY_NAME).exists():
        return []
    entries = _read_json(path)
    if not isinstance(entries, list) or not all(map(_is_history_entry, entries)):
        raise InputError(f"{path} is not a list of tests with `epoch` and `target`. Remove it.")
    return entries


class ResultHistory:
    """Every test of one training run, mirrored in `results_history.json`.

    Args:
        directory: The run's output directory.
        start_epoch: The number of epochs that had finished when the run started or resumed. Stored
            tests of later epochs are discarded, since their weights are being replaced.
    """

    def __init__(self, directory: Path, start_epoch: int) -> None:
        self.directory = directory
        stored_entries = read_history(directory) if start_epoch else []
        self.entries = [entry for entry in stored_entries if entry["epoch"] <= start_epoch]

    def add_result(self, epoch: int, target: str, result: dict[str, Any]) -> None:
        """Record the test of `target` after `epoch` epochs, replacing an earlier record of it."""
        self.entries = [
            entry
            for entry in self.entries
            if entry["epoch"] < epoch or (entry["epoch"] == epoch and entry["target"] != target)
        ]
        self.entries.append({"epoch": epoch, "target": target} | result)
        write_json(self.entries, self.directory / HISTORY_NAME)


def _is_history_entry(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("epoch"), int) and "target" in entry


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore or remove it.") from error
