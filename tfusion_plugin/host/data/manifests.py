"""Registering a manifest as a torchreid dataset under its path."""

import atexit
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torchreid import data
from tqdm import tqdm

from tfusion_plugin.columns import SPLITS
from tfusion_plugin.data.crops import cut_crops, report_corrupt_frames, sort_for_reading
from tfusion_plugin.data.images import ListedPath, check_images
from tfusion_plugin.data.manifest import Manifest, read_manifest
from tfusion_plugin.errors import InputError
from tfusion_plugin.host.patches import DATASETS
from tfusion_plugin.storage.atomic import TABLE_SUFFIXES

MAX_SIDE = 512
"""Longest side of a stored crop, in pixels. No network takes larger inputs."""


class ManifestDataset(data.ImageDataset):
    """A manifest's rows by split. An empty split gets a placeholder, which torchreid needs."""

    manifest: Manifest
    _junk_pids = (-1,)

    def __init__(self, mode: str = "train", **kwargs: Any) -> None:
        items = build_items(self.manifest)
        split = self.manifest.columns.get("split", np.full(len(items), "train"))
        train, query, gallery = ([items[i] for i in np.flatnonzero(split == s)] for s in SPLITS)
        if mode == "train":  # only supervised training reads this one
            labelled = [item for item in train if item[1] >= 0]
            labels = np.unique([item[1] for item in labelled], return_inverse=True)[1].tolist()
            train = [
                (path, label, *rest)
                for (path, _, *rest), label in zip(labelled, labels, strict=True)
            ]
        path, _, camera, _ = (query or gallery or items)[0]
        splits = (part or [(path, -1, camera, 0)] for part in (train, query, gallery))
        super().__init__(*splits, mode=mode, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the base class, because a worker cannot import a class created at run time."""
        return object.__new__, (ManifestDataset,), vars(self)


def build_items(manifest: Manifest) -> list[Any]:
    """Build torchreid's item for every row of `manifest`, in file order."""
    camera = np.unique(manifest.columns["camera"], return_inverse=True)[1]
    person = manifest.columns.get("person", np.full(len(camera), -1)).clip(-1)
    rows = zip(manifest.paths, person.tolist(), camera.tolist(), strict=True)
    return [(*row, 0) for row in rows]


def register_manifests(names: Sequence[str], date_format: str) -> None:
    """Read and register those of the dataset `names` that are manifests."""
    for name in filter(is_manifest, dict.fromkeys(names)):
        register_manifest(name, _materialize_crops(read_manifest(name, date_format)))


def _materialize_crops(manifest: Manifest) -> Manifest:
    """Write each box to a temporary image file, because training reads in random order."""
    columns, paths = manifest.columns, {}
    if "box" not in columns:
        return manifest
    check_images(manifest.get_image_paths())
    directory = tempfile.TemporaryDirectory(prefix="tfusion-crops-")
    atexit.register(directory.cleanup)
    order = sort_for_reading(columns)
    crops = tqdm(cut_crops(columns, order), "Cutting crops", len(order), False, disable=None)
    for row, crop in zip(order.tolist(), crops, strict=True):
        if crop is not None:
            paths[row] = f"{directory.name}/{row:07d}.png"
            crop.thumbnail((MAX_SIDE, MAX_SIDE))
            try:
                crop.save(paths[row], compress_level=1)
            except OSError as error:
                raise InputError(
                    f"Cannot keep the crops in {directory.name} ({error.strerror}). "
                    "Set TMPDIR to a directory with free space."
                ) from error
    is_readable = np.isin(np.arange(len(order)), [*paths])
    report_corrupt_frames(columns, is_readable)
    crop_paths = [
        ListedPath.from_row(paths[old_row], row, manifest.paths[old_row].line)
        for row, old_row in enumerate(sorted(paths))
    ]
    return Manifest(
        {name: rows[is_readable] for name, rows in columns.items()},
        crop_paths,
        manifest.zoned,
        manifest.time_zone,
    )


def is_manifest(name: str) -> bool:
    """Return whether `name` is a table or an existing path, and not a registered dataset."""
    is_registered = any(name in table for table in DATASETS.values()) and not get_manifest(name)
    is_file = name.lower().endswith(TABLE_SUFFIXES) or Path(name).expanduser().exists()
    return is_file and not is_registered


def register_manifest(name: str, manifest: Manifest) -> None:
    """Register `manifest` as the image dataset `name`, replacing any earlier one."""
    DATASETS["image"][name] = type("Manifest", (ManifestDataset,), {"manifest": manifest})


def get_manifest(name: str) -> Manifest | None:
    """Return the manifest that is registered as `name`, or None for any other dataset."""
    return getattr(DATASETS["image"].get(name), "manifest", None)
