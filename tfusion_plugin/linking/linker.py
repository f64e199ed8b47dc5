"""The fitted parameters of the linker, and the names of their arrays in a file."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tfusion_plugin.appearance.calibration import Calibration
from tfusion_plugin.appearance.whitening import Whitening
from tfusion_plugin.geometry.overlap import Overlaps
from tfusion_plugin.linking.settings import DEFAULT_SETTINGS
from tfusion_plugin.transit.model import TransitModel


@dataclass(frozen=True, eq=False)
class Linker:
    """The parameters of one site of C cameras."""

    whitening: Whitening
    calibration: Calibration
    transit: TransitModel
    overlaps: Overlaps
    simultaneous_log_odds: np.ndarray
    """[C, C], at most 0: of one person in two cameras at once, where their geometry is unknown."""
    continuation_rates: np.ndarray
    """The fraction of all people that get another track, and then that of each length class."""
    new_fraction: float = 0.5
    """The probability that a tracklet which follows no other shows a new person."""
    overlap_fraction: float = 0.0
    """The fraction of the links whose tracks overlap in time."""


_HISTOGRAMS = {"scale": "scale", "routes": "routes", "counts": "counts", "seen": "track_counts"}
STORED_FIELDS = {
    "linker.centres": "whitening.centres",
    "linker.axes": "whitening.axes",
    "linker.correlation": "calibration.correlation",
    "linker.slope": "calibration.slope",
    "linker.bias": "calibration.bias",
    "linker.linear_limit": "calibration.linear_limit",
    **{
        f"linker.{stored}.{name}": f"transit.{field}.{inner}"
        for stored, field in (
            ("transitions", "transits"),
            ("entries", "entries"),
            ("exits", "exits"),
        )
        for name, inner in _HISTOGRAMS.items()
    },
    "linker.weights": "transit.weights",
    "linker.onward": "transit.link_counts",
    "linker.overlaps.cameras": "overlaps.cameras",
    "linker.overlaps.homographies": "overlaps.homographies",
    "linker.overlaps.scales": "overlaps.scales",
    "linker.overlaps.backgrounds": "overlaps.backgrounds",
    "linker.simultaneous_log_odds": "simultaneous_log_odds",
    "linker.going_on": "continuation_rates",
    "linker.new_fraction": "new_fraction",
    "linker.overlap_fraction": "overlap_fraction",
}
"""Each array's name in a file, and the field that holds it."""


def migrate_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Add the arrays that the linker of a version 2 fusion model lacks.

    That version counted returns as links, under the last mixture weight, and had no geometry.
    """
    if (name := f"{prefix}linker.going_on") not in arrays:
        return dict(arrays)
    continuing, camera_count = arrays[name][0], len(arrays[f"{prefix}linker.centres"])
    returning = continuing * arrays[f"{prefix}linker.weights"][-1]
    new_fraction = (1 - continuing) / (1 - continuing + returning)
    added = {f"overlaps.{field}": array for field, array in vars(Overlaps()).items()} | {
        "simultaneous_log_odds": np.zeros((camera_count, camera_count)),
        "new_fraction": np.array(min(new_fraction, DEFAULT_SETTINGS.prior.max_new_fraction)),
    }
    return {f"{prefix}linker.{name}": array for name, array in added.items()} | dict(arrays)
