"""`identify`: identities from a linker and clock offsets that are fitted on the input itself."""

from functools import partial

import numpy as np

from tfusion_plugin.device import Device, choose_device
from tfusion_plugin.linking.alignment import OffsetEstimator
from tfusion_plugin.linking.identities import Identities
from tfusion_plugin.linking.known import Known
from tfusion_plugin.linking.pipeline import link_sightings
from tfusion_plugin.sightings import Sightings, check_cameras, check_features, check_sightings
from tfusion_plugin.synchronization.estimation import estimate_aligned_times
from tfusion_plugin.synchronization.offsets import estimate_offsets


def identify(
    sightings: Sightings, known: Known = None, *, device: Device = "auto", seed: int = 0
) -> Identities:
    """Assign an identity to each sighting, whatever its split. `person` is never read.

    Args:
        sightings: The N rows to link.
        known: The names of some rows, by row index; a name for every row; or a DataFrame of
            corrections, with the columns of a `--known` file.
        device: Where nearest neighbours are searched.
        seed: The seed of every random sample.

    Returns:
        Each row's identity [N], with the tracks and a confidence for each person.

    Raises:
        InputError: If the features are all zero, or `known` does not fit the rows.

    Examples:
        >>> from tfusion_plugin.data.simulator import Site, simulate
        >>> site = simulate(Site(people=20, noise=0.5))
        >>> len(identify(site))
        20
    """
    check_sightings(sightings)
    check_cameras(sightings.camera)
    check_features(sightings)
    device = choose_device(device)
    return link_sightings(sightings, make_offset_estimator(device, seed), known, device, seed)


def make_offset_estimator(device: Device, seed: int) -> OffsetEstimator:
    """Make the function that estimates clock offsets from the tracks that it is given."""

    def estimate_times(tracks: Sightings) -> np.ndarray:
        if not np.ptp(tracks.features, axis=0).any():
            return np.full(len(tracks), np.nan)
        return estimate_aligned_times(tracks, choose_device(device), seed)

    return partial(estimate_offsets, estimate_times=estimate_times)
