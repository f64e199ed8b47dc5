import numpy as np
import pytest

from tfusion_plugin import FusionModel, Sightings
from tfusion_plugin.data.simulator import Site, simulate


@pytest.mark.parametrize("day_offset", [1700, 86_400])
def test_score_rejects_negative_pairs_that_share_lighting(day_offset):
    """Each seed gives the cameras other lighting, and a track has one row, as in a registry."""
    site = {"cameras": 3, "people": 60, "images": 1, "noise": 0.3, "look_alikes": 1}
    days = [simulate(Site(**site, duration=1500, seed=seed)) for seed in (0, 1)]
    rows = Sightings(
        np.vstack([day.features for day in days]),
        np.hstack([day.camera for day in days]),
        np.hstack([day.time + n * day_offset for n, day in enumerate(days)]),
    )
    person = np.hstack([day.person + 1000 * n for n, day in enumerate(days)])
    is_predicted, is_match = FusionModel.fit(rows).score(rows, rows) > 0, person[:, None] == person
    assert is_match[is_predicted].mean() > 0.97
    assert is_predicted[is_match].mean() > 0.9
