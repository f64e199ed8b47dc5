"""Time and peak memory of ranking, re-ranking, search and fitting, beside torchreid in one run.

python benchmarks/speed.py [--features MARKET.npz] [--only 1x 10x …] [--out TABLE.md]

Every measurement has a fresh process. Its peak memory includes Python, torch and the features.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from time import perf_counter

import numpy as np
import tasks
from tabulate import tabulate

from tfusion_plugin import Sightings
from tfusion_plugin.data.simulator import Site, simulate

MARKET_ROW_COUNTS = 12_936, 3368, 15_913
RERANKING_TASKS = [
    ("k-reciprocal", tasks.prepare_k_reciprocal, None),
    ("fused re-ranking", tasks.prepare_rerank, None),
]
# Each size has its rows (train, query, gallery), its cameras, and each task with its baseline.
SIZES = {
    "1x": (MARKET_ROW_COUNTS, 6, [
        ("CMC and mAP", tasks.prepare_metrics, tasks.prepare_torchreid_metrics),
        ("k-reciprocal", tasks.prepare_k_reciprocal, tasks.prepare_torchreid_reranking),
        ("fit", tasks.prepare_fit, None),
        ("search", tasks.prepare_search, tasks.prepare_plain_top_k),
        ("score", tasks.prepare_score, None),
        ("save and load", tasks.prepare_save_and_load, None),
        ("fused re-ranking", tasks.prepare_rerank, None),
        ("fused re-ranking, as for a large set", tasks.prepare_approximate_rerank, None),
        ("`tfusion evaluate`, re-ranked", tasks.prepare_evaluate_command, None),
    ]),
    "10x": (tuple(10 * n for n in MARKET_ROW_COUNTS), 6, [
        ("fit", tasks.prepare_fit, None),
        ("search", tasks.prepare_search, tasks.prepare_plain_top_k),
        ("save and load", tasks.prepare_save_and_load, None),
        *RERANKING_TASKS,
    ]),
    "msmt17": ((30_248, 11_659, 82_161), 15, RERANKING_TASKS),
    "million": ((20_000, 1000, 1_000_000), 20, [
        ("search", tasks.prepare_search, tasks.prepare_plain_top_k),
        ("search, gallery indexed before", tasks.prepare_indexed_search, None),
        ("fit on the gallery", tasks.prepare_gallery_fit, None),
    ]),
    "distractors": (
        (12_936, 3368, 515_913),
        6,
        [("fused, with mAP", tasks.prepare_distractors, None)],
    ),
}  # fmt: skip


def write_site(rows: tuple[int, int, int], cameras: int, path: Path) -> None:
    """Write a simulated feature file with `rows` per split, and Market's images per person."""
    train, query_count, gallery = rows
    people = sum(rows) // 18
    site = Site(cameras, people, visits=4, images=5, duration=12 * people, dimensions=512, noise=2)
    sightings = simulate(site)
    sightings = sightings.take(np.argsort(sightings.person)[: sum(rows)])
    test = np.random.default_rng(0).permutation(
        np.repeat(["query", "gallery"], [query_count, gallery])
    )
    split = np.append(np.repeat("train", train), test)
    replace(sightings, split=split).take(split.argsort()).save(path)


def measure_task(task: Callable[[Sightings, Path], Callable[[], object]], path: Path) -> list[str]:
    """Return the task's seconds, its peak GiB, and its result if that is text."""
    timed_function = task(Sightings.load(path), path)
    start = perf_counter()
    note = timed_function()
    seconds = perf_counter() - start
    peak = max(getrusage(who).ru_maxrss for who in (RUSAGE_SELF, RUSAGE_CHILDREN)) / 2**20
    return [f"{seconds:.2f}", f"{peak:.2f}", note if isinstance(note, str) else ""]


def run_in_new_process(function: Callable[..., list[str] | None], *arguments: object) -> list[str]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result() or []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=Path, help="a real feature file to use for 1x")
    parser.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--out", type=Path, help="a Markdown file to write the table to")
    args = parser.parse_args()
    table_rows = []
    for size in args.only:
        rows, cameras, jobs = SIZES[size]
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "site.npz")
            if size == "1x" and args.features:
                path = args.features
            else:
                run_in_new_process(write_site, rows, cameras, path)
            for name, task, peer in jobs:
                *figures, note = run_in_new_process(measure_task, task, path)
                *peer_figures, peer_note = (
                    run_in_new_process(measure_task, peer, path) if peer else ["", "", ""]
                )
                table_rows.append(
                    [
                        size,
                        name,
                        *figures,
                        *peer_figures,
                        "; ".join(filter(None, [note, peer_note])),
                    ]
                )
                print(*table_rows[-1], sep="\t", file=sys.stderr)
    headers = ["size", "task", "s", "GiB", "baseline s", "baseline GiB", ""]
    table = tabulate(table_rows, headers, "github", disable_numparse=True)
    print(table)
    if args.out:
        args.out.write_text(table + "\n")


if __name__ == "__main__":
    main()
