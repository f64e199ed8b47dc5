import numpy as np
import pytest
from linked_sites import DAY, MONDAY, build_site

from tfusion_plugin import Sightings, identify

SECONDS = np.array([0, 50, DAY, DAY + 50, 2 * DAY, 2 * DAY + 50])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"time": MONDAY + SECONDS.astype("m8[s]")}, [3, 150]),
        ({"time": SECONDS, "frame": SECONDS}, [3, 150]),
        ({"time": SECONDS}, [1, 2 * DAY + 50]),
    ],
    ids=["date-times", "videos", "unknown unit"],
)
def test_people_sums_the_duration_over_visits(columns, expected):
    sightings = Sightings(np.ones((6, 4)), ["door"] * 6, **columns)
    people = identify(sightings, known=["Ann"] * 6).people()
    assert people[["visits", "duration"]].values.tolist() == [expected]


def test_people_joins_overlapping_cameras_in_the_route():
    intervals = (
        ("c1", 0, 100),
        ("c0", 5, 50),
        ("c1", 101, 200),
        ("c0", 130, 190),
        ("lift", 230, 240),
    )
    _, identities = build_site([(7, *interval) for interval in intervals])
    assert identities.people()[["identity", "cameras"]].values.tolist() == [[7, "c0 + c1 > lift"]]
