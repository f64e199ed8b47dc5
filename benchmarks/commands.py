"""Time and peak memory of every command, start-up included, on simulated sites.

python benchmarks/commands.py [--rows 1000 100000] [--images 1000 10000] [--manifest 1000000]
    [--only link report]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from tabulate import tabulate

IMAGE_SIZE_OPTIONS = "data.height 64 data.width 32"
NETWORK_OPTIONS = f"model.name osnet_x0_25 model.load_weights network.pth {IMAGE_SIZE_OPTIONS}"
QUERY_FLAGS = "--camera 0 --time 1 --recording 0"
STANDALONE_COMMANDS = {"--help": "--help", "zoo list": "zoo list", "demo": "demo"}
FEATURE_COMMANDS = {
    "fit": "fit site.npz",
    "search": "search site.npz --row 0 --model site.fusion.npz",
    "link": "link site.npz --out identities.csv",
    "report": "report site.npz --model site.fusion.npz",
    "evaluate": "evaluate split.npz",
    "sweep": "sweep split.npz",
}
IMAGE_COMMANDS = {
    "extract": f"extract site.csv --out site.npz {NETWORK_OPTIONS}",
    "search --image": f"search site.npz --image new.png {QUERY_FLAGS} {NETWORK_OPTIONS}",
    "train": f"train -s site.csv -t site.csv train.max_epoch 1 {NETWORK_OPTIONS}",
    "robustness": f"robustness osnet_x0_25=network.pth -t site.csv {IMAGE_SIZE_OPTIONS}",
    "zoo benchmark": f"zoo benchmark osnet_x0_25=network.pth -t site.csv {IMAGE_SIZE_OPTIONS}",
    "export": f"export --out network.onnx {NETWORK_OPTIONS}",
}
PREREQUISITES = {"fit", "extract"}
READ_MANIFEST_PROGRAM = (
    "from tfusion_plugin.data.manifest import read_manifest; read_manifest('site.csv')"
)


def measure_process(directory: str, *arguments: str) -> list[float]:
    """Return the seconds and peak GiB of a Python process, which inherits this one's small peak."""
    start, environment = perf_counter(), os.environ | {"TFUSION_CACHE": directory}
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    return [perf_counter() - start, usage.ru_maxrss / 2**20]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1000, 100_000])
    parser.add_argument("--images", type=int, nargs="*", default=[1000, 10_000])
    parser.add_argument("--manifest", type=int, default=1_000_000, help="rows; 0 skips it")
    names = [*STANDALONE_COMMANDS, *FEATURE_COMMANDS, *IMAGE_COMMANDS]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()

    def select_commands(commands: dict[str, str]) -> dict[str, list[str]]:
        requested = {*args.only, *PREREQUISITES} if commands.keys() & {*args.only} else set()
        return {
            name: ["-m", "tfusion_plugin", *commands[name].split()]
            for name in commands
            if name in requested
        }

    jobs = [("", None, select_commands(STANDALONE_COMMANDS))]
    jobs += [("features", rows, select_commands(FEATURE_COMMANDS)) for rows in args.rows]
    jobs += [("images", count, select_commands(IMAGE_COMMANDS)) for count in args.images]
    jobs += [("manifest", args.manifest, {"reading": ["-c", READ_MANIFEST_PROGRAM]})] * bool(
        args.manifest
    )
    rows = []
    for input_type, size, commands in jobs:
        with tempfile.TemporaryDirectory() as directory:
            if input_type and commands:
                measure_process(
                    directory,
                    str(Path(__file__).absolute().with_name("inputs.py")),
                    input_type,
                    str(size),
                )
            for name, arguments in commands.items():
                rows.append([name, input_type, size, *measure_process(directory, *arguments)])
                print(*rows[-1], sep="\t", file=sys.stderr)
            if "report" in commands:
                byte_count = Path(directory, "site.html").stat().st_size
                print(f"{size} rows: a report of {byte_count:,} bytes")
    print(tabulate(rows, ["command", "input", "size", "s", "GiB"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
