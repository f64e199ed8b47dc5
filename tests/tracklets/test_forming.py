from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tfusion_plugin import Sightings
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.linking.metrics import compute_idf1
from tfusion_plugin.tracklets.forming import form_tracklets

FRAME_COUNT = 15


def make_tracks(rng, person_count=12):
    """Make tracks through one camera, three at a time, and list each row's person."""
    person, frame = np.divmod(np.arange(person_count * FRAME_COUNT), FRAME_COUNT)
    features = rng.normal(size=(person_count, 64))[person]
    features += 0.2 * rng.normal(size=features.shape)
    return Sightings(features, 0 * person, frame + person * FRAME_COUNT // 3, track=person), person


def compute_row_tracks(sightings):
    formation = form_tracklets(sightings)
    return formation.tracklets.track[formation.tracklet]


@pytest.mark.parametrize("weights", [{"quality": [0.9, 0.3]}, {"variance": [1.0, 3.0]}])
def test_form_tracklets_weights_features_by_reliability(weights):
    sightings = Sightings([[5.0, 0], [0, 2.0]], [0, 0], [3, 4], track=[7, 7], **weights)
    tracklets = form_tracklets(sightings).tracklets
    assert_allclose(tracklets.features, np.array([[3, 1]]) / 10**0.5, atol=2e-3)
    assert_array_equal([tracklets.start, tracklets.end], [[3], [4]])


def test_form_tracklets_takes_times_and_concurrency_from_spans():
    span = [[0, 10], [9, 20], [21, 30]]
    sightings = Sightings(np.eye(3), [0] * 3, [1, 19, 25], track=[0, 1, 2], span=span)
    tracklets = form_tracklets(sightings).tracklets
    assert_array_equal(np.stack([tracklets.start, tracklets.end], 1), span)
    assert {frozenset(pair) for pair in tracklets.concurrent_pairs.T} == {frozenset([0, 1])}


@pytest.mark.parametrize("frames_per_timestamp", [1, 4])
@pytest.mark.parametrize("missing", ["first", "last", "random", "entire track"])
def test_form_tracklets_attaches_rows_without_an_id(missing, frames_per_timestamp):
    site, person = make_tracks(rng := np.random.default_rng(0))
    frame = np.arange(len(site)) % FRAME_COUNT
    masks = {"first": frame < 3, "last": frame > 11, "entire track": person == 5}
    ids = np.where(masks.get(missing, rng.random(len(site)) < 0.2), -1, person)
    track = compute_row_tracks(replace(site, track=ids, time=site.time // frames_per_timestamp))
    assert compute_idf1(person[person != 5], track[person != 5]) == 1
    assert not {*track[person == 5]} & {*track[person != 5]}


def test_form_tracklets_gives_a_track_no_second_row_of_a_frame():
    site, _ = make_tracks(np.random.default_rng(0))
    site = site.take(np.append(np.arange(len(site)), [3, 7]))
    track = compute_row_tracks(replace(site, track=np.append(site.track[:-2], [-1, -1])))
    assert track[7] not in track[-2:]


def test_form_tracklets_groups_untimed_near_duplicates_within_a_camera():
    site, person = make_tracks(np.random.default_rng(0))
    camera = np.arange(len(site)) % 2
    assert (
        compute_idf1(2 * person + camera, compute_row_tracks(Sightings(site.features, camera))) == 1
    )


@pytest.mark.parametrize("fragment_length", [2, 3, 5])
def test_form_tracklets_merges_the_fragments_of_a_track(fragment_length):
    site, person = make_tracks(np.random.default_rng(0), person_count=60)
    ids = person * FRAME_COUNT + np.arange(len(site)) % FRAME_COUNT // fragment_length
    assert compute_idf1(person, compute_row_tracks(replace(site, track=ids))) == 1


def test_form_tracklets_keeps_consecutive_similar_people_apart():
    site = simulate(Site(cameras=3, people=120, duration=500, images=6, dimensions=8, noise=0.3))
    row_counts = pd.crosstab(compute_row_tracks(site), site.person)
    assert ((row_counts > 0).sum(axis=1) > 1).sum() <= 1
