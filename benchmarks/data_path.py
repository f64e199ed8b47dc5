"""Time the host's work for each training image: in torchreid's loader, and from the image cache.

    python benchmarks/data_path.py --root DATA [KEY VALUE…]

Both run in this process, without a network. On a CPU, the batched path's time includes its
arithmetic. On a GPU, it is the time that the host takes to queue that arithmetic.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Iterable
from contextlib import redirect_stdout
from itertools import islice
from typing import Any

from tabulate import tabulate

from tfusion_plugin.device import retain_freed_memory
from tfusion_plugin.host.config.loading import load_config
from tfusion_plugin.host.workflows.building import build_engine

TRANSFORM_LISTS = "random_flip", "random_flip,random_crop,color_jitter,random_erase"
LOADER_BATCH_COUNT = 20


def time_image(batches: Iterable[dict[str, Any]]) -> float:
    """Return the mean milliseconds for each image of `batches`."""
    start = time.perf_counter()
    image_count = sum(len(batch["img"]) for batch in batches)
    return 1000 * (time.perf_counter() - start) / image_count


def time_paths(transforms: str, args: argparse.Namespace) -> list[Any]:
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        flags = {"data.root": args.root or directory, "data.save_dir": directory}
        keys = f"model.pretrained False data.workers 0 data.transforms {transforms}"
        engine = build_engine(load_config("", [*keys.split(), *args.options], flags))
        with retain_freed_memory():
            loader_ms = time_image(islice(engine.train_loader, LOADER_BATCH_COUNT))
            # The first epoch fills the cache.
            _, cached_ms = (
                time_image(engine._draw_batches(engine.train_loader)[0]) for _ in range(2)
            )
    return [transforms, str(engine.device), loader_ms, cached_ms]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="not needed for the simulated datasets")
    parser.add_argument("options", nargs="*")
    args = parser.parse_intermixed_args()
    rows = [time_paths(transforms, args) for transforms in TRANSFORM_LISTS]
    headers = ["data.transforms", "device", "torchreid's loader, ms", "cached, ms"]
    print(tabulate(rows, headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
