from dataclasses import replace

import numpy as np
import pytest
from ground_plane import Camera, make_path, make_stationary_path, record_paths
from numpy.testing import assert_array_equal

from tfusion_plugin import identify

CHAIR, SITTER = -1, 8


@pytest.fixture(scope="module", params=["boxes", "no boxes"])
def room(request):
    """Eight people pass a chair, and a ninth walks in and sits for 150 s."""
    paths = [make_path(person, 22 * person, [(-6, -2), (6, 0)]) for person in range(8)]
    entrance = make_path(SITTER, 30, [(-6, 3), (-2, 3)])
    seated = make_stationary_path(SITTER, entrance["time"].max() + 0.2, 150, (-2, 3))
    chair = make_stationary_path(CHAIR, 0, 190, (3, 3))
    site = record_paths([*paths, entrance, seated, chair], [Camera()], np.random.default_rng(0))
    site = site if request.param == "boxes" else replace(site, box=None)
    return site.person, identify(site).identity


def test_identify_marks_only_the_chair_as_static(room):
    person, identity = room
    assert_array_equal(identity < 0, person == CHAIR)


def test_identify_gives_a_seated_person_one_identity(room):
    person, identity = room
    (sitter,) = {*identity[person == SITTER]}
    assert sitter not in identity[person != SITTER]


def test_identify_keeps_a_person_who_walks_in_and_then_has_a_constant_appearance():
    paths = [make_path(person, 22 * person, [(-6, -2), (6, 0)]) for person in range(8)]
    entrance = make_path(SITTER, 30, [(-6, 3), (-2, 3)])
    seated = make_stationary_path(SITTER, entrance["time"].max() + 0.2, 150, (-2, 3))
    site = record_paths([*paths, entrance, seated], [Camera()], np.random.default_rng(0))
    rows, features = np.flatnonzero(site.person == SITTER)[-len(seated) :], site.features.copy()
    features[rows] = 0.95 * features[rows[0]] + 0.05 * features[rows]
    assert (identify(replace(site, features=features)).identity[rows] >= 0).all()


def test_identify_counts_no_recurring_low_quality_object_where_nothing_moves():
    paths = [make_stationary_path(-1, start, 5, (-2, 3)) for start in (0, 60, 120, 180)]
    site = record_paths(paths, [Camera()], np.random.default_rng(0))
    assert len(identify(replace(site, quality=np.full(len(site), 0.3)))) == 0
