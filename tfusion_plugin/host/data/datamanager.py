"""Building torchreid's data manager, after loading each dataset once to validate it."""

import io
import logging
import re
import sys
import warnings
from contextlib import redirect_stdout, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from torchreid import data

from tfusion_plugin.errors import InputError
from tfusion_plugin.host.data.datasets import get_dataset_class, normalize_dataset
from tfusion_plugin.host.data.items import check_training_labels
from tfusion_plugin.host.data.manifests import get_manifest, register_manifests
from tfusion_plugin.host.patches import wrap_dataset_classes

LAYOUTS = {
    "market1501": "Market-1501-v15.09.15/{bounding_box_train,query,bounding_box_test}",
    "dukemtmcreid": "DukeMTMC-reID/{bounding_box_train,query,bounding_box_test}",
    "grid": "underground_reid/{probe,gallery,features_and_partitions.mat}",
    "msmt17": "MSMT17_V1/{train,test,list_train.txt,list_val.txt,list_query.txt,list_gallery.txt}",
    "veri776": "VeRi/{image_train,image_query,image_test}",
    "viper": "VIPeR/{cam_a,cam_b}",
    "cuhk01": "campus",
}

# How torchreid's datasets fail on a missing directory, a failed download or a stray file.
_DATASET_ERRORS = (
    AssertionError,
    AttributeError,
    BadZipFile,
    HTTPException,
    IndexError,
    OSError,
    RuntimeError,
    ValueError,
)


def build_datamanager(
    data_type: str,
    sources: list[str],
    targets: list[str],
    dataset_options: dict[str, Any],
    date_format: str = "",
    **options: Any,
) -> Any:
    """Build and validate a torchreid data manager.

    Args:
        data_type: "image" or "video".
        sources: Datasets or manifests for supervised training. If empty, `targets` fill the
            training loader, and no source has to be on disk.
        targets: Datasets or manifests to test on or adapt to.
        dataset_options: Arguments of the dataset classes, including `root`.
        date_format: The `strptime` format of the manifests' times, if it is ambiguous.
        **options: Other arguments of the data manager.
    """
    register_manifests(names := [*dict.fromkeys([*sources, *targets])], date_format)
    for name in names:
        dataset = load_dataset(name, data_type, dataset_options)
        if name in sources and get_manifest(name) and dataset.train[0][1] < 0:
            raise InputError(
                f"{name} has no training row with a `person`. Add labels, or train without any: "
                f"-t {name} adapt.method contrast."
            )
    if options.get("combineall") and (shared_names := {*sources} & {*targets}):
        logging.warning("data.combineall trains on the test images of %s.", ", ".join(shared_names))

    manager_class = data.ImageDataManager if data_type == "image" else data.VideoDataManager
    # torch warns about the number of workers of loaders that are only templates for ours.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    # Without sources, torchreid's summary would count a manifest's placeholder items.
    hides_summary = not sources and any(map(get_manifest, targets))
    with (
        redirect_stdout(io.StringIO() if hides_summary else sys.stdout),
        wrap_dataset_classes(data_type, names, normalize_dataset),
    ):
        datamanager = manager_class(
            sources=sources or targets, targets=targets, **dataset_options, **options
        )
    if sources:
        check_training_labels(
            datamanager.train_loader.dataset.data, sources, datamanager.num_train_pids
        )
    return datamanager


def load_dataset(name: str, data_type: str, options: dict[str, Any]) -> Any:
    """Load the dataset `name`. On failure, raise `InputError` with the expected file layout."""
    dataset_class = get_dataset_class(name, data_type)
    root = Path(options["root"]).expanduser().absolute()
    if name in ("market1501", "dukemtmcreid") and (match := re.search(r"[-\d]+_c\d", str(root))):
        raise InputError(
            f"torchreid would read '{match[0]}' in {root} as the person and camera of every image. "
            "Rename that directory, or pass a link to it as --root."
        )
    directory = root / getattr(dataset_class, "dataset_dir", name)
    existed = directory.exists()
    try:
        return dataset_class(transform=lambda image: image, verbose=False, **options)
    except _DATASET_ERRORS as error:
        if not existed:  # a failed download's empty directory would prevent a retry
            with suppress(OSError):
                directory.rmdir()
        cause = "its train, query or gallery split is empty" if type(error) is IndexError else error
        raise InputError(
            f"Cannot load the dataset {name}: {cause}. Put its files, and no others, in "
            f"{directory / LAYOUTS.get(name, '')}, or pass another --root."
        ) from error
