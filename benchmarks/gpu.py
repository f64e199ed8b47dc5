"""Test and time the plugin on a GPU, and write one Markdown file of results.

    python benchmarks/gpu.py [--root DATA --weights FILE] [--sections NAME…] [--out FILE]

`--root` holds Market-1501, and `--weights` are those of an `osnet_x0_25`. Without them, the
networks run on the simulated dataset, which is too small to show an epoch's steady state. Progress
goes to stderr, and each section is written as soon as it ends.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import tasks
import torch
from speed import MARKET_ROW_COUNTS, RERANKING_TASKS, write_site
from tabulate import tabulate

from tfusion_plugin import Sightings

REPOSITORY = Path(__file__).parents[1]
RETRIEVAL_TASKS = {
    "fit": tasks.prepare_fit,
    "search": tasks.prepare_search,
    **{name: task for name, task, _ in RERANKING_TASKS},
    "link": tasks.prepare_link,
}
BYTES_PER_TEST_PROCESS = 2**31
"""Of the GPU's memory: every test process has a CUDA context of its own."""
MAX_TEST_PROCESSES = 8
ACCURACY_VARIANTS = {
    "GPU": "engine.device cuda",
    "GPU, float32": "engine.device cuda engine.precision float32",
    "CPU, float32": "engine.device cpu engine.precision float32",
}


def run_python(*arguments: object, **variables: str) -> str:
    """Run Python in the repository and return its stdout, which is also streamed to stderr."""
    command, lines = [sys.executable, "-u", *map(str, arguments)], []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=REPOSITORY, env=os.environ | variables
    ) as process:
        for line in process.stdout or ():
            sys.stderr.write(line)
            lines.append(line)
    if process.returncode:
        raise RuntimeError(f"exit code {process.returncode}\n{''.join(lines)[-8000:]}")
    return "".join(lines)


def run_tests(args: argparse.Namespace) -> str:
    """Run the tests that are marked `gpu`, and return pytest's summary."""
    memory_limit = torch.cuda.get_device_properties().total_memory // BYTES_PER_TEST_PROCESS
    limit = max(1, min(memory_limit, MAX_TEST_PROCESSES))
    flags = f"-m gpu -q --tb=short --numprocesses auto --maxprocesses {limit} --dist worksteal"
    return run_python("-m", "pytest", *flags.split(), OMP_NUM_THREADS="1").splitlines()[-1]


def compare_accuracy(args: argparse.Namespace) -> str:
    """Run the README's test command, with re-ranking, in all `ACCURACY_VARIANTS` concurrently."""
    dataset = "market1501" if args.root else "simulated"
    keys = "model.name osnet_x0_25 model.pretrained False test.evaluate True test.rerank True"
    keys += " test.dist_metric cosine fusion.enabled True fusion.rerank True"
    weights = ["model.load_weights", args.weights.resolve()] if args.weights else []
    thread_count = str(max(1, torch.get_num_threads() // len(ACCURACY_VARIANTS)))

    def test_variant(variant: str) -> dict[str, str]:
        with tempfile.TemporaryDirectory() as directory:
            data = "-s", dataset, "-t", dataset, "--root", args.root or directory
            options = *f"{keys} {ACCURACY_VARIANTS[variant]}".split(), *weights
            arguments = *data, *options, "data.save_dir", directory
            run_python("tools/train.py", *arguments, OMP_NUM_THREADS=thread_count)
            methods = json.loads(Path(directory, "results.json").read_text())[dataset]["rows"]
        metrics = {name: f"{row['rank1']:.2f} / {row['mAP']:.2f}" for name, row in methods.items()}
        return {f"rank-1 / mAP on {dataset}": variant, **metrics}

    with ThreadPoolExecutor() as pool:
        return tabulate([*pool.map(test_variant, ACCURACY_VARIANTS)], "keys", "github")


def run_benchmark(script: str, flags: str, args: argparse.Namespace) -> str:
    """Run `script` of `benchmarks/` on Market-1501, or else on the simulated dataset."""
    simulated = "data.sources", "simulated", "data.targets", "simulated"
    data = ("--root", args.root) if args.root else simulated
    return run_python(f"benchmarks/{script}", *flags.split(), *data)


def time_retrieval(args: argparse.Namespace) -> str:
    """Time each task on simulated features. The first, unreported pass loads the GPU's kernels."""
    seconds: dict[int, dict[str, object]] = {}
    with tempfile.TemporaryDirectory() as directory:
        for scale in (1, 1, 10):
            if not (path := Path(directory, f"{scale}.npz")).exists():
                write_site(tuple(scale * count for count in MARKET_ROW_COUNTS), 6, path)
            sightings = Sightings.load(path)
            seconds[scale] = {"seconds, by rows": f"{len(sightings):,}"}
            for name, task in RETRIEVAL_TASKS.items():
                run_task, start = task(sightings, path), time.perf_counter()
                run_task()
                torch.cuda.synchronize()
                seconds[scale][name] = duration = time.perf_counter() - start
                print(f"{name} at {scale}x: {duration:.2f} s", file=sys.stderr)
    return tabulate(seconds.values(), "keys", "github", floatfmt=".2f")


ENGINE_FLAGS = "--models resnet50 osnet_x1_0 --epochs 3 --peer-warm-up 3"
SECTIONS: dict[str, Callable[[argparse.Namespace], str]] = {
    "tests": run_tests,
    "accuracy": compare_accuracy,
    "engine": partial(run_benchmark, "engine.py", ENGINE_FLAGS),
    "data": partial(run_benchmark, "data_path.py", ""),
    "retrieval": time_retrieval,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=lambda text: Path(text).resolve())
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=[*SECTIONS])
    parser.add_argument("--out", type=Path, default=Path("log/gpu-results.md"))
    args, failed_sections = parser.parse_args(), []
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device. Run this on a machine with one.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", encoding="utf-8") as file:

        def write_paragraph(text: str) -> None:
            for stream in (file, sys.stdout):
                print(text.strip(), end="\n\n", file=stream, flush=True)

        write_paragraph(
            f"# {torch.cuda.get_device_name()}, {os.cpu_count()} CPU cores, "
            f"Python {platform.python_version()}, torch {torch.__version__}"
        )
        for name in args.sections:
            start = time.perf_counter()
            try:
                text = SECTIONS[name](args)
            except Exception as error:  # the other sections still run
                text = f"Failed:\n```\n{type(error).__name__}: {error}\n```"
                failed_sections.append(name)
            write_paragraph(f"## {name} ({time.perf_counter() - start:.0f} s)\n\n{text}")
    print(f"Wrote {args.out}")
    sys.exit(f"These sections failed: {', '.join(failed_sections)}." if failed_sections else 0)


if __name__ == "__main__":
    main()
