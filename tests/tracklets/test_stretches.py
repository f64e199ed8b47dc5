import numpy as np

from tfusion_plugin.tracklets.stretches import split_into_stretches

FRAME = np.arange(100)


def find_boundaries(seconds=FRAME / 25, max_iou=0.0 * FRAME):
    return np.flatnonzero(split_into_stretches(FRAME == 0, seconds, max_iou)).tolist()


def test_split_into_stretches_cuts_every_second():
    assert find_boundaries() == [0, 25, 50, 75]


def test_split_into_stretches_cuts_where_a_crossing_begins_and_ends():
    assert {37, 58} <= {*find_boundaries(max_iou=0.6 * ((FRAME >= 37) & (FRAME < 58)))}


def test_split_into_stretches_ignores_a_crossing_of_one_frame():
    assert find_boundaries(max_iou=0.6 * (FRAME == 37)) == [0, 25, 50, 75]


def test_split_into_stretches_cuts_at_missed_detections():
    assert 37 in find_boundaries(seconds=FRAME / 25 + (FRAME >= 37))
