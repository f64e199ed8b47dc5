"""Sites from one resident to a crowd that is seen once, with a real tracker's errors."""

from dataclasses import replace

import numpy as np
import pytest
from ground_plane import (
    CORRIDOR,
    Camera,
    make_corridor_paths,
    make_path,
    make_random_paths,
    record_paths,
)

from tfusion_plugin import identify
from tfusion_plugin.linking.metrics import compute_idf1


def assert_identified(site, identities, tolerance=0):
    person_count = len({*site.person})
    assert compute_idf1(site.person, identities.identity) > 0.95
    assert len(identities) == pytest.approx(person_count, abs=tolerance)
    assert identities.count_range[0] <= person_count <= identities.count_range[1]


@pytest.mark.parametrize("has_boxes", [True, False], ids=["boxes", "no boxes"])
@pytest.mark.parametrize("resident_count", [1, 2, 5])
def test_identify_finds_a_few_residents_in_many_tracks(resident_count, has_boxes):
    rng = np.random.default_rng(0)
    people = rng.permutation(np.arange(30) % resident_count)
    site = record_paths(make_corridor_paths(people, 600, rng), CORRIDOR, rng)
    assert_identified(site, identify(site if has_boxes else replace(site, box=None)))


@pytest.mark.parametrize("has_boxes", [True, False], ids=["boxes", "no boxes"])
def test_identify_keeps_apart_people_who_are_seen_once(has_boxes):
    rng = np.random.default_rng(0)
    site = record_paths(make_corridor_paths(range(40), 60, rng), CORRIDOR[1:2], rng)
    assert_identified(site, identify(site if has_boxes else replace(site, box=None)), tolerance=1)


@pytest.mark.parametrize(
    "cameras",
    [[Camera()], [Camera(), Camera(azimuth=2, clock_offset=7)]],
    ids=["one camera", "overlapping cameras with a clock offset"],
)
def test_identify_repairs_ids_that_swap_at_crossings(cameras):
    rng = np.random.default_rng(0)
    site = record_paths(make_random_paths(5, 90, rng), cameras, rng, swap_ids=True)
    assert compute_idf1(site.person[site.camera == 0], site.track[site.camera == 0]) < 0.7
    identities = identify(site)
    assert compute_idf1(site.person, identities.identity) > 0.9
    assert identities.split > 0


def test_identify_aligns_the_clocks_of_overlapping_cameras():
    rng = np.random.default_rng(0)
    cameras = Camera(), Camera(azimuth=2, clock_offset=7)
    tracks = identify(record_paths(make_random_paths(3, 90, rng), cameras, rng)).tracks
    assert np.ptp(tracks.groupby("camera")["start"].min()) < 0.3


@pytest.mark.parametrize("person", [0, 9], ids=["of a known person", "of nobody else"])
def test_identify_counts_no_half_second_fragment_as_a_person(person):
    rng = np.random.default_rng(0)
    paths = make_corridor_paths(np.arange(12) % 4, 100, rng)
    fragment = make_path(person, 1500, [(0, 0), (0.7, 0)])
    site = record_paths([*paths, fragment], CORRIDOR[:2], rng)
    identities, is_fragment = identify(site), site.time >= 1500
    assert len(identities) == 4
    assert {*identities.identity[is_fragment]} <= {-1, *identities.identity[~is_fragment]}
