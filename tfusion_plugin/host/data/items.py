"""Selecting and validating the items of a data manager's datasets."""

import zlib
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfusion_plugin.data import names
from tfusion_plugin.data.images import check_images
from tfusion_plugin.data.label_noise import add_label_noise
from tfusion_plugin.errors import InputError
from tfusion_plugin.host.data.manifests import get_manifest
from tfusion_plugin.host.distributed import run_on_main
from tfusion_plugin.retrieval.metrics import has_cross_camera_match

Item = tuple[str | Sequence[str], int, int, int]
"""torchreid's record: an image's path or a tracklet's paths, the person, camera and dataset."""


def get_target_splits(datamanager: Any, name: str, with_train: bool) -> dict[str, list[Item]]:
    """Return the items of the target `name` by split. `train` never includes a test image."""
    dataset = datamanager.test_loader[name]["query"].dataset
    query, gallery = datamanager.fetch_test_loaders(name)
    if not with_train:
        return {"query": query, "gallery": gallery}
    test_paths = set(get_first_paths([*query, *gallery]))  # `combineall` has added them to the list
    train = [item for item in dataset.train if get_frame_paths(item)[0] not in test_paths]
    return {"train": train, "query": query, "gallery": gallery}


def sort_by_content(items: Iterable[Item]) -> list[Item]:
    """Sort `items` by camera and file checksum, because name and date order can leak identities."""
    return sorted(items, key=lambda i: (i[2], zlib.crc32(Path(get_frame_paths(i)[0]).read_bytes())))


def has_labelled_queries(datamanager: Any, name: str) -> bool:
    """Return whether any query of the target `name` has an identity label."""
    return any(item[1] >= 0 for item in datamanager.fetch_test_loaders(name)[0])


def check_testable(datamanager: Any, name: str) -> None:
    """Raise `InputError` unless a query of the target `name` has a match in another camera."""
    query, gallery = ([i[1:3] for i in split] for split in datamanager.fetch_test_loaders(name))
    if has_cross_camera_match(query, gallery):
        return
    if not has_labelled_queries(datamanager, name):
        cause, fix = "it has no labelled queries", "A manifest needs `person` and `split`"
    elif len({camera for _, camera in [*query, *gallery]}) == 1:
        cause = "its queries and gallery are all from one camera, and only matches in another count"
        fix = "Add a second camera or, to train without a test, leave the queries out"
    else:
        cause = "no query has a match in another camera of the gallery"
        fix = "Check its people, cameras and splits"
    raise InputError(f"{name} cannot be tested: {cause}. {fix}.")


def check_training_labels(
    items: Iterable[Item], sources: Iterable[str], classes: int | None
) -> None:
    """Raise `InputError` unless `items` have two or more labels, all in `range(classes)`.

    If `classes` is None, only the number of labels is checked.
    """
    labels, source_names = {item[1] for item in items}, ", ".join(sources)
    if len(labels) < 2:
        raise InputError(f"The training split of {source_names} has one person. Label two or more.")
    if classes and min(labels) < 0:
        raise InputError(
            f"The training split of {source_names} has unknown people. Leave those out."
        )
    if classes and max(labels) >= classes:
        raise InputError(
            f"The training people of {source_names} are not numbered from 0 to {classes - 1}, as "
            f"the classifier's are: one is {max(labels)}. Renumber them without gaps in the "
            "dataset's class, and build a script's model with `num_train_pids` classes."
        )


def has_times(name: str) -> bool:
    """Return whether the dataset `name` is a manifest or has a registered time parser."""
    return bool(get_manifest(name)) or names.has_times(name)


def is_left_out_of_fusion(datamanager: Any, name: str) -> bool:
    """Return whether the target `name` lacks timestamps while another target has them."""
    return not has_times(name) and any(map(has_times, datamanager.targets))


def build_columns(name: str, items: Sequence[Any], timed: bool) -> dict[str, np.ndarray]:
    """Build the `Sightings` columns of `items` of the dataset `name`, with times if `timed`."""
    paths = get_first_paths(items)
    if manifest := get_manifest(name):
        rows = [item[0].row for item in items]
        columns = {key: column[rows] for key, column in manifest.columns.items()}
    else:
        columns = {"camera": np.array([item[2] for item in items]), "path": np.array(paths)}
        if timed:
            columns["recording"], columns["time"] = names.read_times(name, paths)
    return columns | {"person": np.array([item[1] for item in items])}


def get_unlabelled_items(datamanager: Any, name: str) -> list[Item]:
    """Return the training items of the target `name`, with the row index as the label."""
    items = datamanager.test_loader[name]["query"].dataset.train
    manifest = get_manifest(name)
    if manifest and "train" not in manifest.columns.get("split", ["train"]):
        raise InputError(f"{name} has no `train` rows to adapt to. Mark some, or drop `split`.")
    if has_labelled_queries(datamanager, name):
        items = get_target_splits(datamanager, name, with_train=True)["train"]
    items = sort_by_content(items)
    if not items:
        raise InputError(
            f"All of {name}'s training images are test images too. Add others, or give every "
            "image the person -1 if there are no labels."
        )
    return [(path, row, camera, dataset) for row, (path, _, camera, dataset) in enumerate(items)]


def mislabel_items(items: Iterable[Item], fraction: float, seed: int) -> list[Item]:
    """Give a `fraction` of `items` wrong labels. `seed` picks the same images on any machine."""
    items = sorted(items, key=lambda item: get_frame_paths(item)[0])
    labels = add_label_noise(np.array([item[1] for item in items]), fraction, seed).tolist()
    return [(item[0], person, *item[2:]) for item, person in zip(items, labels, strict=True)]


def get_first_paths(items: Iterable[Item]) -> list[str]:
    """Return each item's image path. A tracklet is represented by its first frame."""
    return [get_frame_paths(item)[0] for item in items]


def check_files(
    datamanager: Any, training: bool, with_train: bool, timed: bool, decoded: Container[str] = ()
) -> None:
    """Raise `InputError` for any file name or image that would make the run fail later.

    Args:
        datamanager: Its targets' query and gallery splits are always checked.
        training: Also check the training loader's items, and decode images fully.
        with_train: Also check the targets' training splits.
        timed: Also parse the timestamps in the file names.
        decoded: Paths to skip, because they have been decoded already.
    """
    items = list(datamanager.train_loader.dataset.data) if training else []
    for name in datamanager.targets:
        is_fused = not is_left_out_of_fusion(datamanager, name)
        for split in get_target_splits(datamanager, name, with_train and is_fused).values():
            items += split
            if timed and is_fused and split:
                build_columns(name, split, timed)
    paths = (path for item in items for path in get_frame_paths(item) if path not in decoded)
    run_on_main(lambda: check_images(paths, quick=not training))  # a test decodes them next anyway


def get_frame_paths(item: Item) -> Sequence[str]:
    """Return the paths of a tracklet's frames, or a list with an image's one path."""
    return [item[0]] if isinstance(item[0], str) else item[0]
