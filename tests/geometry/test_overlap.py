import numpy as np
import pytest
from ground_plane import Camera, make_random_paths, record_paths

from tfusion_plugin.arrays import l2_normalize
from tfusion_plugin.geometry.overlap import find_overlapping_cameras
from tfusion_plugin.geometry.trajectories import get_foot_points
from tfusion_plugin.tracklets.forming import form_tracklets

CAMERAS = Camera(), Camera(azimuth=2, clock_offset=7), Camera(centre_x=25)


@pytest.fixture(scope="module")
def fit():
    """Fit two views of one square and a view of another."""
    rng = np.random.default_rng(0)
    elsewhere = [p.assign(person=p["person"] + 4) for p in make_random_paths(4, 90, rng, 25)]
    site = record_paths(make_random_paths(4, 90, rng) + elsewhere, CAMERAS, rng)
    tracklets = form_tracklets(site).tracklets
    features = tracklets.features.astype(np.float32)
    return find_overlapping_cameras(tracklets, l2_normalize(features - features.mean(0)), 3)


def test_find_overlapping_cameras_lists_only_the_cameras_that_see_the_same_ground(fit):
    assert fit[0].cameras.tolist() == [[0, 1]]


def test_find_overlapping_cameras_corrects_the_clock_offset_to_a_frame(fit):
    correction = fit[1]
    assert correction[0] - correction[1] == pytest.approx(7, abs=0.2)
    assert correction[2] == 0


def test_find_overlapping_cameras_recovers_the_homography(fit):
    position = np.random.default_rng(1).uniform(-4, 4, (50, 2))
    source, target = (camera.project_boxes(position) for camera in CAMERAS[:2])
    mapped = np.column_stack([get_foot_points(source), np.ones(50)]) @ fit[0].homographies[0].T
    error = np.linalg.norm(mapped[:, :2] / mapped[:, 2:] - get_foot_points(target), axis=1)
    assert np.median(error / target[:, 2]) < 0.25
