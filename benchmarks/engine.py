"""Time the plugin's engine against torchreid's, on the same data, network and machine.

    python benchmarks/engine.py --root DATA [--fraction 0.1] [--models NAME…] [--epochs 3]
        [KEY VALUE…]

Each engine does a whole `run`: its epochs, a test and its checkpoints. `--fraction` keeps that
fraction of every split. The engines alternate for `--rounds` rounds, so that drift in the machine's
speed affects both, and each time is the median. With several `--epochs`, the later ones are also
compared with the bare network on one resident batch, which is their lower bound.
`--peer-warm-up STEPS` then saves time by shortening torchreid's first epoch, which is not reported.
"""

import argparse
import io
import math
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from copy import deepcopy
from functools import wraps
from itertools import islice
from statistics import median
from typing import Any

import torch
import torchreid
from tabulate import tabulate
from torch.nn.functional import cross_entropy
from torch.utils.data import RandomSampler

from tfusion_plugin.device import retain_freed_memory
from tfusion_plugin.host.config.loading import load_config
from tfusion_plugin.host.data.loaders import replace_sampler
from tfusion_plugin.host.patches import enable_cudnn_benchmark
from tfusion_plugin.host.workflows.building import build_engine
from tfusion_plugin.models.global_average import use_channels_last_pooling

Clock = Callable[[], float]
BARE_STEP_COUNT = 30


def subsample_splits(datamanager: Any, fraction: float) -> None:
    """Keep the last identities of each split, in place."""
    splits = [datamanager.train_loader.dataset.data]
    for name, loaders in datamanager.test_loader.items():
        splits += datamanager.fetch_test_loaders(name)
        splits += [loader.dataset.data for loader in loaders.values()]
    for items in {id(items): items for items in splits}.values():  # some lists are shared
        items[:] = sorted(items, key=lambda item: -item[1])[: round(fraction * len(items))]
    loader = datamanager.train_loader
    datamanager.train_loader = replace_sampler(loader, RandomSampler(loader.dataset))


def time_call(function: Callable[[], object], clock: Clock = time.perf_counter) -> float:
    """Return the seconds of `function`, including the GPU work that it has queued."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = clock()
    function()
    synchronize()
    return clock() - start


def time_run(engine: Any, epoch_count: int, print_freq: int, clock: Clock) -> dict[str, float]:
    """Return the seconds of the stages of one `run`."""
    durations, train, test, rank1 = defaultdict(list), engine.train, engine.test, []

    @wraps(train)  # the plugin would save synchronously for an overridden `train`
    def time_train(**options: Any) -> None:
        durations["train"].append(time_call(lambda: train(**options), clock))

    def time_test(**options: Any) -> float:
        durations["test"].append(time_call(lambda: rank1.append(test(**options)), clock))
        return rank1[-1]

    engine.train, engine.test = time_train, time_test
    with tempfile.TemporaryDirectory() as directory:
        total = time_call(lambda: engine.run(directory, epoch_count, print_freq=print_freq), clock)
    (first_epoch, *later_epochs), (test_seconds,) = durations["train"], durations["test"]
    stages = {
        "checks, cache and last checkpoint": total - sum(durations["train"]) - test_seconds,
        "first epoch": first_epoch,
        "test": test_seconds,
        "a run of one epoch": total - sum(later_epochs),
    }
    if later_epochs:
        stages["later epoch"] = median(later_epochs)
        stages["later epoch and test"] = median(later_epochs) + test_seconds
    print(type(engine).__name__, {k: round(v, 2) for k, v in stages.items()}, file=sys.stderr)
    return stages


def shorten_first_epoch(engine: Any, step_count: int) -> None:
    """Make the first epoch of torchreid's `engine` stop after `step_count` steps."""
    train, loader = engine.train, engine.train_loader

    def train_epoch(**options: Any) -> None:
        engine.train_loader = loader if engine.epoch else [*islice(loader, step_count)]
        train(**options)

    engine.train = train_epoch


def time_bare_epoch(engine: Any) -> dict[str, float]:
    """Return the seconds of an epoch's steps on one resident batch, without any of the engine."""
    network, fast, manager = deepcopy(engine.model).train(), engine.fast, engine.datamanager
    batch_size, on_gpu = engine.train_loader.batch_size, fast.device.type == "cuda"
    images = fast.move_to_device(torch.randn(batch_size, 3, manager.height, manager.width))
    labels = torch.randint(manager.num_train_pids, (batch_size,), device=fast.device)
    optimizer = torch.optim.Adam(network.parameters(), 3e-4, fused=True, capturable=on_gpu)

    def take_step() -> None:
        optimizer.zero_grad()
        with fast.autocast():
            logits = network(images)
        cross_entropy(logits.float(), labels).backward()
        optimizer.step()

    def time_epoch(step: Callable[[], None]) -> float:
        step()
        durations = [time_call(lambda: [step() for _ in range(BARE_STEP_COUNT)]) for _ in range(2)]
        return min(durations) * len(engine.train_loader) / BARE_STEP_COUNT

    with retain_freed_memory(), use_channels_last_pooling(network):
        if not on_gpu:
            return {"eager": time_epoch(take_step)}
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            take_step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            take_step()
        return {"as a CUDA graph": time_epoch(graph.replay)}


def time_engines(model: str, args: argparse.Namespace) -> dict[tuple[str, str], list[float]]:
    """Return the peer's and the plugin's seconds, by configuration and stage, for one round."""
    with tempfile.TemporaryDirectory() as directory:
        flags = {"data.root": args.root or directory, "data.save_dir": directory}
        cfg = load_config(
            "", ["model.pretrained", "False", "model.name", model, *args.options], flags
        )
        plugin = build_engine(cfg)
        subsample_splits(plugin.datamanager, args.fraction)
        plugin.train_loader = plugin.datamanager.train_loader
        network = deepcopy(plugin.model)
        optimizer = torchreid.optim.build_optimizer(network)
        scheduler = torchreid.optim.build_lr_scheduler(optimizer, stepsize=20)
        peer_engine = torchreid.engine.ImageSoftmaxEngine(
            plugin.datamanager, network, optimizer, scheduler, use_gpu=plugin.use_gpu
        )
        if args.peer_warm_up:
            shorten_first_epoch(peer_engine, args.peer_warm_up)
        clock = time.process_time if args.cpu_time else time.perf_counter
        peer_stages, plugin_stages = (
            time_run(engine, epoch_count, cfg.train.print_freq, clock)
            for engine, epoch_count in ((peer_engine, min(args.epochs, 2)), (plugin, args.epochs))
        )
    if args.peer_warm_up:
        peer_stages |= dict.fromkeys(["first epoch", "a run of one epoch"], math.nan)
    title = f"{model} on {plugin.device} in {plugin.fast.dtype}"
    rows = {(title, stage): [peer_stages[stage], plugin_stages[stage]] for stage in peer_stages}
    for mode, seconds in time_bare_epoch(plugin).items() if args.epochs > 1 else ():
        rows[title, f"later epoch; peer: bare network, {mode}"] = [
            seconds,
            plugin_stages["later epoch"],
        ]
    return rows


@enable_cudnn_benchmark()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="not needed for the simulated datasets")
    parser.add_argument("--models", nargs="+", default=["osnet_x0_25", "resnet50"])
    parser.add_argument("--fraction", "--share", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--peer-warm-up", type=int, default=0, metavar="STEPS")
    parser.add_argument("--cpu-time", action="store_true", help="on a busy CPU; add data.workers 0")
    parser.add_argument("options", nargs="*")
    args, rows = parser.parse_intermixed_args(), []
    if args.peer_warm_up and args.epochs < 2:
        parser.error(f"--peer-warm-up needs --epochs of at least 2, got {args.epochs}")
    for model in args.models:
        with redirect_stdout(io.StringIO()):
            rounds = [time_engines(model, args) for _ in range(args.rounds)]
        for key in rounds[0]:
            peer, plugin = (median(seconds[key][side] for seconds in rounds) for side in (0, 1))
            rows.append([*key, peer, plugin, peer / plugin])
    evaluator = "Cython" if torchreid.metrics.rank.IS_CYTHON_AVAI else "Python"
    peer_name = f"peer: torchreid {torchreid.__version__} with its {evaluator} evaluator"
    headers = [peer_name, "stage", "peer, s", "plugin, s", "speed-up"]
    print(tabulate(rows, headers, "github", floatfmt=".2f").replace(" nan ", "     "))


if __name__ == "__main__":
    main()
