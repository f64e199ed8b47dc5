"""Check that sightings can be stored, and that they are compatible with the stored ones."""

import numpy as np

from tfusion_plugin.errors import InputError
from tfusion_plugin.registry.file import RegistryFile
from tfusion_plugin.sightings import (
    Sightings,
    check_cameras,
    check_features,
    check_network,
    check_same_times,
    check_sightings,
)


def check_storable(sightings: Sightings) -> None:
    """Raise InputError for sightings that no registry can store."""
    check_sightings(sightings)
    check_features(sightings)
    for name in ("frame", "time", "span"):
        column = getattr(sightings, name)
        if column is not None and column.dtype.kind in "fu" and (np.abs(column) >= 2**63).any():
            raise InputError(f"`{name}` reaches {np.nanmax(np.abs(column))}. Keep it below 2^63.")


def register_format(file: RegistryFile, sightings: Sightings) -> None:
    """Store the feature dimension, network and time format, or raise if they are incompatible."""
    check_cameras(sightings.camera)
    dimension, is_dated = file["width"] or sightings.features.shape[1], file["dated"]
    try:
        check_network(sightings, dimension, file["network"])
        if is_dated is not None:
            time = np.zeros(1, "datetime64[s]" if is_dated else float)
            zoned = None if file["zoned"] is None else bool(file["zoned"])
            check_same_times(sightings, Sightings(np.ones((1, 1)), np.ones(1), time, zoned=zoned))
    except InputError as error:
        raise InputError(f"These sightings are incompatible with {file.path}. {error}") from error
    file["width"], file["network"] = dimension, file["network"] or sightings.network
    if sightings.time is not None and not np.isnan(sightings.time).all():
        file["dated"] = sightings.time.dtype.kind == "M"
        file["zoned"] = sightings.zoned if file["zoned"] is None else file["zoned"]
        file["time_zone"] = sightings.time_zone or file["time_zone"]
