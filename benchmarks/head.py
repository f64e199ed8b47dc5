"""The time that Σ-net's head and loss add to a training step of ResNet-50 with last stride 1.

python benchmarks/head.py [--batch 64] [--rounds 5] [KEY VALUE…]
"""

import argparse
from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch

from tfusion_plugin import register
from tfusion_plugin.device import retain_freed_memory
from tfusion_plugin.host.inference.precision import FastPath
from tfusion_plugin.host.objectives.gaussian import Distribution
from tfusion_plugin.host.objectives.supervised import Softmax
from tfusion_plugin.host.workflows.network import build_configured_network
from tfusion_plugin.host.workflows.resolving import resolve_device, resolve_run_config

CLASS_COUNT = 751
SIGMA_OPTIONS = "model.name sigma_resnet50 loss.name distribution"
OPTIONS_BY_VARIANT = {
    "baseline": "",
    "default": SIGMA_OPTIONS,
    "published": f"{SIGMA_OPTIONS} sigma.published True",
}


def build_step_timer(options: list[str], batch_size: int) -> Callable[[], float]:
    """Return a function that runs one training step and returns its duration in seconds."""
    cfg = resolve_run_config(
        "", ["model.pretrained", "False", "model.last_stride", "1", *options], {}
    )
    network = build_configured_network(cfg, CLASS_COUNT, resolve_device(cfg))
    objective = Distribution(network) if cfg.loss.name == "distribution" else Softmax(network, 0.1)
    fast_path = FastPath.from_hardware(network, (256, 128), cfg.engine.precision)
    optimizer = torch.optim.Adam(
        objective.to(fast_path.device).train().parameters(), 3e-4, fused=True
    )
    images, labels = torch.randn(batch_size, 3, 256, 128), torch.randint(CLASS_COUNT, (batch_size,))

    def step() -> float:
        start = perf_counter()
        optimizer.zero_grad()
        loss = sum(
            weight * value for value, weight in objective(images, labels, fast_path).values()
        )
        loss.backward()
        optimizer.step()
        next(objective.parameters()).sum().item()  # waits for a GPU
        return perf_counter() - start

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args, options = parser.parse_known_args()
    register()
    steps = [
        build_step_timer(variant_options.split() + options, args.batch)
        for variant_options in OPTIONS_BY_VARIANT.values()
    ]
    with retain_freed_memory():
        _, *rounds = ([step() for step in steps] for _ in range(1 + args.rounds))
    seconds = [median(column) for column in zip(*rounds, strict=True)]
    for name, step_seconds in zip(OPTIONS_BY_VARIANT, seconds, strict=True):
        print(f"{name}: {step_seconds:.3f} s, {step_seconds / seconds[0] - 1:+.1%}")


if __name__ == "__main__":
    main()
