"""Extensions of torchreid's optimizers and learning rate schedules."""

import warnings
from statistics import median
from typing import Any

from torch import nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LinearLR, LRScheduler
from torchreid import optim

from tfusion_plugin.errors import InputError
from tfusion_plugin.host.engine.muon import Muon
from tfusion_plugin.models.backbone import Backbone

AUTO_LR_FRACTION = 0.025
"""The learning rate of `train.lr auto`, as a fraction of the median per-layer RMS weight."""


def build_optimizer(
    network: nn.Module, name: str, lr: float | str, new_layers: list[str], **options: Any
) -> Optimizer:
    """Build torchreid's optimizer for all parameters. Also accept `adamw`, `muon` and lr `auto`."""
    optimizer = optim.build_optimizer(
        network,
        optim="adam" if name in ("adamw", "muon") else name,
        lr=estimate_learning_rate(network) if lr == "auto" else lr,
        new_layers=[*new_layers, *Backbone.from_network(network).new_layers],
        **options,
    )
    # Under `staged_lr`, torchreid misses the parameters that belong to no child.
    if missing_parameters := _find_missing_parameters(optimizer, network):
        optimizer.add_param_group({"params": missing_parameters})
    if name in ("adamw", "muon"):
        for group in optimizer.param_groups:
            group["decoupled_weight_decay"] = True
    return (
        Muon(optimizer.param_groups, lr=optimizer.defaults["lr"]) if name == "muon" else optimizer
    )


def estimate_learning_rate(network: nn.Module) -> float:
    """Return a learning rate proportional to the weights' scale, rounded to one significant digit.

    Batch norm makes the output invariant to that scale, which differs severalfold between
    checkpoints. Adam's step size ignores it, so no fixed rate suits both large and small weights.
    """
    weights = (weight.detach() for weight in network.parameters() if weight.ndim > 1)
    median_rms = median(float(weight.square().mean().sqrt()) for weight in weights)
    return float(f"{AUTO_LR_FRACTION * median_rms:.0e}")


def prepare_optimizer(optimizer: Optimizer, objective: nn.Module, network: nn.Module) -> None:
    """Add the parameters that `objective` has beyond `network`, and enable Adam's fused kernel."""
    loss_parameters = {*objective.parameters()} - {*network.parameters()}
    # They join the last group, because a scheduler has already counted the groups.
    optimizer.param_groups[-1]["params"] += [
        parameter
        for parameter in _find_missing_parameters(optimizer, objective)
        if parameter in loss_parameters
    ]
    for group in optimizer.param_groups if type(optimizer) in (Adam, AdamW, Muon) else ():
        if group["fused"] is None and group["foreach"] is None:
            group["fused"] = True
    if optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())  # moves it to the parameters' device


def check_optimizer(optimizer: Optimizer | None, network: nn.Module) -> None:
    """Raise if `optimizer` has no parameter of `network`, so that training would change nothing."""
    if optimizer is None or len(_find_missing_parameters(optimizer, network)) == len(
        [*network.parameters()]
    ):
        raise InputError("The optimiser has none of the model's parameters. Build it from those.")


def _find_missing_parameters(optimizer: Optimizer, module: nn.Module) -> list[nn.Parameter]:
    optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    return [parameter for parameter in module.parameters() if parameter not in optimized]


def add_warmup(schedule: LRScheduler, epoch_count: int) -> LRScheduler:
    """Multiply `schedule` by 1/n, 2/n, …, 1 over the first n = `epoch_count` epochs."""
    if not epoch_count:
        return schedule
    warmup = LinearLR(schedule.optimizer, 1 / epoch_count, total_iters=epoch_count - 1)
    return ChainedScheduler([schedule, warmup])


def restore_optimization(
    optimizer: Optimizer, scheduler: LRScheduler | None, state: dict[str, Any], factor: float
) -> None:
    """Load the optimizer and scheduler of the checkpoint `state`. Raise if their types differ.

    If a cosine schedule has been extended, its stored learning rate may already be 0. It is then
    recomputed as if the schedule had always had the new length, and multiplied by `factor`.
    """
    saved, current = state.get("scheduler", {}), scheduler.state_dict() if scheduler else {}
    _check_same_type(state["optimizer"]["param_groups"][0], optimizer.param_groups[0])
    _check_same_type(saved, current)
    optimizer.load_state_dict(state["optimizer"])
    if scheduler and _get_cosine_length(saved) < _get_cosine_length(current):
        for group, lr in zip(optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = factor * lr  # the scheduler has optimized no step yet
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that the optimizer has not stepped
            for _ in range(state["epoch"]):
                scheduler.step()
    elif scheduler:
        scheduler.load_state_dict(saved)


def _get_cosine_length(schedule: dict[str, Any]) -> float:
    """Return the epochs of a cosine schedule, which may be chained to a warm-up, or else 0."""
    return schedule.get("_schedulers", [schedule])[0].get("T_max", 0)


def _check_same_type(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Compare type-specific keys, since torch silently loads one type's state into another."""
    type_keys = {"betas", "muon", "dampening", "alpha"}
    type_keys |= {"step_size", "milestones", "T_max", "_schedulers"}
    if type_keys & saved.keys() != type_keys & current.keys():
        raise ValueError("the optimizer or scheduler types differ")
