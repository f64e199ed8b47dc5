"""Normalizing any torchreid dataset to string paths and integer identity labels."""

import os
from collections.abc import Iterable
from functools import partial
from itertools import compress, count
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor
from torchreid import data

from tfusion_plugin.columns import find_missing_labels
from tfusion_plugin.errors import InputError, suggest_name
from tfusion_plugin.host.data.workers import fork_workers
from tfusion_plugin.host.patches import DATASETS, patch_image_reader


def get_dataset_class(name: str, data_type: str) -> Any:
    """Return the registered class of the "image" or "video" dataset `name`."""
    if name not in DATASETS[data_type]:
        suggestion = suggest_name(name, DATASETS[data_type])
        raise InputError(
            f"There is no {data_type} dataset {name}. Did you mean {suggestion}, or another "
            "data.type?"
        )
    return DATASETS[data_type][name]


def normalize_datamanager(datamanager: Any) -> None:
    """Normalize all datasets of `datamanager` in place, and patch its image reader."""
    patch_image_reader()
    train = datamanager.train_loader
    train.worker_init_fn = partial(patch_image_reader, getattr(train, "worker_init_fn", None))
    fork_workers(train)
    normalize_dataset(train.dataset)
    for name, loaders in datamanager.test_loader.items():
        for split, loader in loaders.items():
            datamanager.test_dataset[name][split] = getattr(
                normalize_dataset(loader.dataset), split
            )


def normalize_dataset(dataset: Any) -> Any:
    """Normalize `dataset` in place and return it. Training identities are numbered first."""
    if not isinstance(dataset, data.Dataset):
        return dataset
    names = "train", "query", "gallery", "data"
    splits = {name: [*map(_normalize_item, getattr(dataset, name))] for name in names}
    label_by_id: dict[Any, int] = {}
    for items in (splits["train"], splits["query"] + splits["gallery"]):
        ids = [*{item[1] for item in items}]
        label_by_id |= dict.fromkeys(
            compress(ids, find_missing_labels(np.array([*map(str, ids)]))), -1
        )
        label_by_id |= _assign_numbers(ids, label_by_id)
    # torchreid adds offsets to a source's cameras, so they must be integers.
    cameras = (
        _assign_numbers((item[2] for item in splits["train"]), {})
        if dataset.mode == "train"
        else {}
    )
    for split, split_items in splits.items():
        items = [
            (path, label_by_id.get(person, person), cameras.get(camera, camera), *rest)
            for path, person, camera, *rest in split_items
        ]
        setattr(dataset, split, items)
    dataset.num_train_pids = dataset.get_num_pids(dataset.train)
    dataset.num_train_cams = dataset.get_num_cams(dataset.train)
    return dataset


def _assign_numbers(ids: Iterable[Any], assigned: dict[Any, int]) -> dict[Any, int]:
    """Number the `ids` not in `assigned`: integers keep their value, and others fill the gaps."""
    new_ids = {*ids} - {*assigned}
    numbers = {value: int(value) for value in new_ids if isinstance(value, Integral)}
    used_numbers = {*numbers.values(), *assigned.values()}
    free_numbers = (number for number in count() if number not in used_numbers)
    return numbers | dict(zip(sorted(new_ids - {*numbers}, key=str), free_numbers, strict=False))


def _normalize_item(item: Any) -> tuple[Any, ...]:
    """Convert an item's paths to strings, and its tensor or NaN ids to comparable values."""
    ids = (label.item() if isinstance(label, Tensor) else label for label in item[1:3])
    return _decode_paths(item[0]), *(label if label == label else None for label in ids), *item[3:]


def _decode_paths(path: Any) -> Any:
    if isinstance(path, str | bytes | os.PathLike):
        return os.fsdecode(path)
    return tuple(map(_decode_paths, path))
