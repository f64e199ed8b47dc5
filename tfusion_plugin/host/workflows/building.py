"""Building the engine that a config describes: data, network, loss, optimizer and schedule."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torchreid import optim, utils
from yacs.config import CfgNode

from tfusion_plugin.errors import InputError
from tfusion_plugin.host import distributed
from tfusion_plugin.host.config.loading import build_evaluation_settings
from tfusion_plugin.host.config.siamese import SiameseSettings
from tfusion_plugin.host.data.datamanager import build_datamanager
from tfusion_plugin.host.data.items import mislabel_items
from tfusion_plugin.host.data.loaders import (
    build_pair_loader,
    build_torchreid_loader,
    spatiotemporal_loader,
)
from tfusion_plugin.host.engine.adaptation import ImageAdaptationEngine
from tfusion_plugin.host.engine.checkpoints import Checkpoints
from tfusion_plugin.host.engine.optimization import add_warmup, build_optimizer
from tfusion_plugin.host.engine.supervised import ImageDistributionEngine, ImageSiameseEngine
from tfusion_plugin.host.engine.testing import TestEngine
from tfusion_plugin.host.engine.training import TrainingEngine
from tfusion_plugin.host.objectives.gaussian import DistNet
from tfusion_plugin.host.objectives.supervised import SMOOTHING, Objective, Softmax, Triplet
from tfusion_plugin.host.registration import register_builtins
from tfusion_plugin.host.workflows.network import build_configured_network
from tfusion_plugin.host.workflows.resolving import resolve_device, resolve_resume_path
from tfusion_plugin.losses.distribution import DistributionLoss, GMLoss

EngineFactory = Callable[..., TrainingEngine]
"""Takes a data manager, a model, an optimizer and a scheduler, as torchreid's engines do."""


def _bind_objective(
    objective: Callable[..., Objective], *args: Any, **kwargs: Any
) -> EngineFactory:
    """Return a factory of engines that train `objective(model, *args, **kwargs)`."""
    return lambda datamanager, model, *engine_args, **options: TrainingEngine(
        datamanager, objective(model, *args, **kwargs), *engine_args, **options
    )


def _bind_distribution_loss(
    loss_class: type[DistributionLoss], keys: CfgNode, smoothing: float
) -> EngineFactory:
    """Return a factory of Σ-net engines that train `loss_class` under the `loss.*` `keys`."""
    weight = keys.distribution.weight_kl
    return partial(
        ImageDistributionEngine,
        loss=loss_class(None if weight == "auto" else weight, smoothing),
        weight_t=keys.distribution.weight_t,
        margin=keys.triplet.margin,
        soft_labels_after=keys.soft_labels.after_epoch,
        temperature=keys.soft_labels.temperature,
    )


LOSSES: dict[str, Callable[[CfgNode, float], EngineFactory]] = {
    "softmax": lambda keys, smoothing: _bind_objective(Softmax, smoothing),
    "triplet": lambda keys, smoothing: _bind_objective(Triplet, smoothing, **keys.triplet),
    "siamese": lambda keys, smoothing: partial(
        ImageSiameseEngine, label_smooth=smoothing > 0, settings=SiameseSettings(**keys.siamese)
    ),
    "distribution": partial(_bind_distribution_loss, DistributionLoss),
    "gm": partial(_bind_distribution_loss, GMLoss),
    "distnet": lambda keys, smoothing: _bind_objective(DistNet, smoothing),
}
"""For each `loss.name`, a function from the `loss.*` keys and the label smoothing to a factory."""


def build_engine(cfg: CfgNode) -> TestEngine:
    """Build the engine of a training or test-only run. Resuming sets `cfg.train.start_epoch`."""
    if cfg.loss.name not in LOSSES:
        raise InputError(
            f"loss.name is {cfg.loss.name!r}, but must be one of: {', '.join(LOSSES)}."
        )
    register_builtins()
    resolve_resume_path(cfg)
    _check_resumed_file(cfg.model.resume)
    config = yaml.safe_load(cfg.dump())
    device, settings = resolve_device(cfg), build_evaluation_settings(cfg)
    if not cfg.test.evaluate:  # the engine checks this too, but only after reading the data
        distributed.run_on_main(
            lambda: Checkpoints(Path(cfg.data.save_dir)).claim_directory(cfg.model.resume)
        )

    with distributed.run_main_process_first():
        utils.set_random_seed(cfg.train.seed)
        datamanager = _build_datamanager(cfg, device)
        utils.set_random_seed(cfg.train.seed)  # some datasets sample their splits on first use only
        network = build_configured_network(cfg, datamanager.num_train_pids, device)
    if cfg.model.resume:
        print(f"Resuming from {cfg.model.resume}")

    options = {
        "device": device,
        "precision": cfg.engine.precision,
        "pooling_method": cfg.video.pooling_method,
        "fusion": settings.fusion,
        "k_reciprocal": settings.k_reciprocal,
        "fusion_seed": cfg.fusion.seed,
        "flip": cfg.test.flip,
        "multi_query": cfg.test.multi_query,
    }
    if cfg.test.evaluate:
        return TestEngine(datamanager, network, **options)
    options |= {"seed": cfg.train.seed, "config": config, "cache_gib": cfg.engine.cache_gib}
    engine = _build_training_engine(cfg, datamanager, network, options)
    if cfg.engine.compile:
        network.compile()
    if cfg.model.resume:
        cfg.train.start_epoch = engine.resume(cfg.model.resume)
    elif cfg.train.lr == "auto":
        print(f"train.lr auto is {engine.optimizer.defaults['lr']:g} for these weights")
    return engine


def _check_resumed_file(path: str) -> None:
    """Raise if only some ranks can see the checkpoint, which rank 0 alone has written."""
    exists_by_rank = distributed.gather_from_all(not path or Path(path).expanduser().exists())
    if any(exists_by_rank) and not all(exists_by_rank):
        ranks = ", ".join(str(rank) for rank, exists in enumerate(exists_by_rank) if not exists)
        raise InputError(
            f"model.resume is {path}, but the processes of rank {ranks} cannot find it. Copy it "
            "to that path on their machines, or put data.save_dir on a shared file system."
        )


def _build_training_engine(
    cfg: CfgNode, datamanager: Any, network: nn.Module, options: dict[str, Any]
) -> TrainingEngine:
    engine_factory: EngineFactory
    if cfg.adapt.method:
        names = "method", "memory_update", "momentum", "top", "tolerance", "triplets"
        keys = {name: cfg.adapt[name] for name in (*names, "frozen_fraction")}
        keys["label_smooth"] = cfg.loss.softmax.label_smooth
        engine_factory = partial(
            ImageAdaptationEngine, num_instances=cfg.sampler.num_instances, **keys
        )
    else:
        engine_factory = LOSSES[cfg.loss.name](cfg.loss, SMOOTHING * cfg.loss.softmax.label_smooth)
        datamanager.train_loader = _build_train_loader(cfg, datamanager)
    optimizer, train = _build_optimizer(cfg, network), cfg.train
    schedule = optim.build_lr_scheduler(
        optimizer, train.lr_scheduler, train.stepsize, train.gamma, train.max_epoch
    )
    return engine_factory(
        datamanager, network, optimizer, add_warmup(schedule, train.warmup_epoch), **options
    )


def get_dataset_options(cfg: CfgNode) -> dict[str, Any]:
    """Return the keyword arguments of torchreid's datasets."""
    options = {"root": cfg.data.root, "split_id": cfg.data.split_id}
    if cfg.data.type == "video":
        options |= {"seq_len": cfg.video.seq_len, "sample_method": cfg.video.sample_method}
    else:
        options |= {
            "k_tfm": cfg.data.k_tfm,
            "cuhk03_labeled": cfg.cuhk03.labeled_images,
            "cuhk03_classic_split": cfg.cuhk03.classic_split,
            "market1501_500k": cfg.market1501.use_500k_distractors,
        }
    return options


def _build_datamanager(cfg: CfgNode, device: torch.device) -> Any:
    is_supervised = not cfg.test.evaluate and not cfg.adapt.method
    forwarded_keys = "height", "width", "transforms", "norm_mean", "norm_std", "workers"
    datamanager = build_datamanager(
        cfg.data.type,
        cfg.data.sources if is_supervised else [],
        cfg.data.targets,
        get_dataset_options(cfg),
        cfg.data.date_format,
        combineall=cfg.data.combineall and is_supervised,
        use_gpu=device.type == "cuda",
        batch_size_train=cfg.train.batch_size,
        batch_size_test=cfg.test.batch_size,
        **{name: cfg.data[name] for name in forwarded_keys},
    )
    datamanager.sources = cfg.data.sources
    return datamanager


def _build_train_loader(cfg: CfgNode, datamanager: Any) -> DataLoader[Any]:
    """Return the training loader with the configured label noise and sampler."""
    loader, keys = datamanager.train_loader, cfg.sampler
    if cfg.data.label_noise:
        loader.dataset.data = mislabel_items(
            loader.dataset.data, cfg.data.label_noise, cfg.train.seed
        )
    if keys.train_sampler == "SpatioTemporalSampler":
        return spatiotemporal_loader(datamanager, keys.num_instances)
    if keys.train_sampler == "PairSampler":
        return build_pair_loader(loader)
    counts = keys.num_instances, keys.num_cams, keys.num_datasets
    return build_torchreid_loader(loader, keys.train_sampler, *counts)


def _build_optimizer(cfg: CfgNode, network: nn.Module) -> Optimizer:
    return build_optimizer(
        network,
        cfg.train.optim,
        cfg.train.lr,
        cfg.train.new_layers,
        weight_decay=cfg.train.weight_decay,
        momentum=cfg.sgd.momentum,
        sgd_dampening=cfg.sgd.dampening,
        sgd_nesterov=cfg.sgd.nesterov,
        rmsprop_alpha=cfg.rmsprop.alpha,
        adam_beta1=cfg.adam.beta1,
        adam_beta2=cfg.adam.beta2,
        staged_lr=cfg.train.staged_lr,
        base_lr_mult=cfg.train.base_lr_mult,
    )
