"""Copying a training loader with another sampler, and checking that it can fill a batch."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler
from torchreid import data

from tfusion_plugin.data.samplers import PairSampler
from tfusion_plugin.data.spatiotemporal import IdentityGroups, SpatioTemporalSampler
from tfusion_plugin.errors import InputError
from tfusion_plugin.host.data.datasets import normalize_datamanager
from tfusion_plugin.host.data.items import build_columns, has_times
from tfusion_plugin.host.data.pairs import MixedPairSampler
from tfusion_plugin.host.data.workers import fork_workers
from tfusion_plugin.host.patches import patch_image_reader
from tfusion_plugin.sightings import convert_to_timestamps

BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def spatiotemporal_loader(datamanager: Any, num_instances: int | None = None) -> DataLoader[Any]:
    """Build a training loader that spreads each identity's images over cameras and time.

    A source without timestamps is still spread over its cameras.

    Args:
        datamanager: A torchreid data manager. Its `train_loader` gives the dataset, batch size and
            workers.
        num_instances: Images per identity in a batch. The default is that of the current sampler,
            or 4.

    Returns:
        A loader to assign to `datamanager.train_loader`.

    Raises:
        InputError: If `num_instances` is below 1, or a file name's timestamp cannot be parsed.
    """
    normalize_datamanager(datamanager)
    template_loader = datamanager.train_loader
    items = template_loader.dataset.data
    person, camera, source = np.array([item[1:] for item in items]).T
    recording, time = np.zeros((2, len(items)))
    for source_index, name in enumerate(datamanager.sources):
        if has_times(name):
            rows = np.flatnonzero(source == source_index)
            columns = build_columns(name, [items[row] for row in rows.tolist()], timed=True)
            time[rows] = convert_to_timestamps(columns["time"])
            recording[rows] = np.unique(columns.get("recording", 0), return_inverse=True)[1]
    group_size = (
        getattr(template_loader.sampler, "num_instances", 4)
        if num_instances is None
        else num_instances
    )
    if group_size < 1:
        raise InputError(f"num_instances is {group_size}, but must be above 0.")
    groups = IdentityGroups(person, camera, time, recording, group_size)
    sampler = SpatioTemporalSampler(
        groups, template_loader.batch_size, torch.initial_seed(), processes=1
    )
    return replace_sampler(template_loader, sampler)


def build_pair_loader(
    template_loader: DataLoader[Any], pair_count: int = 0, positive_fraction: float = 0.5
) -> DataLoader[Any]:
    """Copy `template_loader` with a sampler of adjacent pairs, as in `SiameseSettings`."""
    labels = [item[1] for item in template_loader.dataset.data]  # type: ignore[attr-defined]
    if not pair_count and positive_fraction == 0.5:
        return replace_sampler(template_loader, PairSampler(labels))
    return replace_sampler(template_loader, MixedPairSampler(labels, pair_count, positive_fraction))


def build_torchreid_loader(
    template_loader: DataLoader[Any],
    name: str,
    num_instances: int,
    num_cams: int,
    num_datasets: int,
) -> DataLoader[Any]:
    """Copy `template_loader` with torchreid's sampler `name`, after checking its arguments."""
    items, batch_size = template_loader.dataset.data, template_loader.batch_size or 1  # type: ignore[attr-defined]
    identity_count, camera_count, source_count = (
        len({item[field] for item in items}) for field in (1, 2, 3)
    )
    error = ""
    if (
        name == "RandomIdentitySampler"
        and not 1 <= (required_count := batch_size // num_instances) <= identity_count
    ):
        error = (
            f"that takes {batch_size / num_instances:g} people with {num_instances} images each, "
            f"and the training split has {identity_count} people. Make train.batch_size "
            f"{'at most' if required_count else 'at least'} "
            f"{num_instances * min(identity_count, required_count or 1)}, "
            "or change sampler.num_instances"
        )
    for sampler, key, requested, available in (
        ("RandomDomainSampler", "num_cams", num_cams, camera_count),
        ("RandomDatasetSampler", "num_datasets", num_datasets, source_count),
    ):
        if name == sampler and (
            requested > available or batch_size % (requested if requested > 0 else available)
        ):
            error = f"sampler.{key} is {requested}, but must divide it and be at most {available}"
    if error:
        raise InputError(f"{name} cannot fill a batch of {batch_size}: {error}.")
    sampler = data.sampler.build_train_sampler(
        items, name, batch_size, num_instances, num_cams=num_cams, num_datasets=num_datasets
    )
    return replace_sampler(template_loader, sampler)


def check_batches(loader: Any, network: nn.Module, processes: int) -> None:
    """Raise `InputError` if a batch cannot be filled, split over `processes`, or normalized."""
    batch_size, sampler = loader.batch_size, loader.sampler
    if not len(loader):
        raise InputError(
            f"{type(sampler).__name__} cannot fill a batch of {batch_size} from the "
            f"{len(loader.dataset)} training items. Lower train.batch_size."
        )
    if batch_size is None:  # it has a batch sampler of its own
        return
    if batch_size % (divisor := processes * (2 if isinstance(sampler, PairSampler) else 1)):
        raise InputError(
            f"train.batch_size is {batch_size}, which {type(sampler).__name__} cannot share evenly "
            f"among {processes} processes. Make it a multiple of {divisor}."
        )
    has_one_image_per_process = batch_size == processes and isinstance(
        loader.dataset.data[0][0], str
    )
    if has_one_image_per_process and any(
        isinstance(layer, BATCH_NORMS) for layer in network.modules()
    ):
        raise InputError(
            f"train.batch_size is {batch_size}, and batch norm needs two images or more in each "
            f"process. Make it at least {2 * processes}."
        )


def replace_sampler(template_loader: DataLoader[Any], sampler: Sampler[int]) -> DataLoader[Any]:
    """Copy `template_loader` with `sampler`, dropping the last incomplete batch."""
    return copy_loader(
        template_loader, sampler=sampler, batch_size=template_loader.batch_size, drop_last=True
    )


def copy_loader(template_loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """Copy the dataset, workers and collation of `template_loader`, and apply `changes`."""
    copied_names = "dataset", "num_workers", "collate_fn", "pin_memory"
    options: dict[str, Any] = {
        name: getattr(template_loader, name) for name in copied_names
    } | changes
    if options["num_workers"]:
        options["multiprocessing_context"] = template_loader.multiprocessing_context
    loader = DataLoader(
        worker_init_fn=partial(patch_image_reader, template_loader.worker_init_fn), **options
    )
    fork_workers(loader)
    return loader
