import numpy as np
import pytest

from tfusion_plugin.pipeline.tracking import Tracker


@pytest.mark.parametrize("step", [0, 5, 14])
def test_tracker_follows_a_box_that_moves_by_most_of_its_width(step):
    tracker = Tracker(5)
    ids = [tracker.assign_ids(np.array([[step * frame, 0, 20, 40, 0.9]])) for frame in range(8)]
    assert np.ravel(ids).tolist() == [1] * 8


def test_tracker_lets_a_weak_detection_continue_a_track_but_not_start_one():
    tracker = Tracker(5)
    tracker.assign_ids(np.array([[0, 0, 20, 40, 0.9]]))
    weak_detections = np.array([[100, 0, 20, 40, 0.3], [1, 0, 20, 40, 0.3]])
    assert tracker.assign_ids(weak_detections).tolist() == [-1, 1]
