from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tfusion_plugin.data.video.decoding import Video
from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.data.video.sampling import compute_occlusion, sample_tracks
from tfusion_plugin.data.video.track_files import TrackFile
from tfusion_plugin.errors import InputError

FRAMES = np.arange(1000)
VIDEO = Video("a.mp4", (640, 360), 0, FRAMES / 25, FRAMES, FRAMES // 50 * 50, True, False)


def make_track(first=101, count=200, **changes):
    steps = np.arange(count)
    defaults = {"frame": first + steps, "id": 1, "left": 100.0 + 2 * steps, "top": 150.0}
    return pd.DataFrame(defaults | {"width": 50.0, "height": 120.0, "confidence": 0.9} | changes)


def sample_tables(*tracks, first_frame=1):
    table = pd.concat(tracks, ignore_index=True)
    tracks = TrackFile(Path("a.txt"), table.set_axis(table.index + 1), first_frame)
    return sample_tracks(tracks, "door", VIDEO)


def test_sample_tracks_covers_a_track_and_keeps_its_span():
    samples = sample_tables(make_track())
    assert 3 <= len(samples["frame"]) <= 20
    assert np.diff([100, *samples["frame"], 299]).max() < 60
    assert (samples["span"] == [100 / 25, 299 / 25]).all()
    assert (samples["frame_span"] == [101, 300]).all()
    np.testing.assert_array_equal(samples["box"][:, 0], 100 + 2 * (samples["frame"] - 100))


def test_sample_tracks_gives_trajectories_without_gaps():
    samples = sample_tables(make_track())
    frame = 25 * (samples["trajectory"][:, :, 0] + samples["time"][:, None])
    np.testing.assert_allclose([*frame[:, 0], 300], [100, *frame[:, -1] + 1])
    np.testing.assert_allclose(samples["trajectory"][:, :, 1], 100 + 2 * (frame - 100))


def test_sample_tracks_samples_more_at_a_crossing():
    companion = make_track(id=-1, top=170.0)
    assert len(sample_tables(make_track(), companion)["frame"]) > len(
        sample_tables(make_track())["frame"]
    )


@pytest.mark.parametrize(
    "defect", ["small", "low confidence", "cut off", "at the edge", "occluded"]
)
def test_sample_tracks_skips_low_quality_boxes(defect):
    track, other_tracks = make_track(), []
    is_defective = track["frame"] % 10 != 7
    if defect == "occluded":
        other_tracks = [track[is_defective].assign(id=-1, top=170.0)]
    else:
        changes = {"small": ("height", 60), "low confidence": ("confidence", 0.5)}
        name, value = (changes | {"cut off": ("top", 280), "at the edge": ("top", 240)})[defect]
        track.loc[is_defective, name] = value
    assert (sample_tables(track, *other_tracks)["frame"] % 10 == 6).all()


def test_compute_occlusion_equals_a_naive_loop():
    rng = np.random.default_rng(0)
    box, frame = rng.uniform(5, 50, (60, 4)), rng.integers(6, size=60)
    expected = np.zeros(60)
    for i, (x, y, w, h) in enumerate(box):
        for u, v, s, t in box[(frame == frame[i]) & (np.arange(60) != i)]:
            intersection = max(0, min(x + w, u + s) - max(x, u)) * max(
                0, min(y + h, v + t) - max(y, v)
            )
            expected[i] = max(expected[i], intersection / (w * h) * (1 if v + t > y + h else 0.5))
    np.testing.assert_allclose(compute_occlusion(box, frame), expected)


def test_sample_tracks_begins_a_track_after_a_long_absence():
    samples = sample_tables(make_track(1, 50), make_track(100, 50), make_track(900, 1))
    assert sorted({*map(tuple, samples["frame_span"])}) == [(1, 149), (900, 900)]
    assert len({*samples["track"]}) == 2


def test_sample_tracks_infers_one_based_frames_from_a_box_past_the_end():
    assert sample_tables(make_track(1000, 1), first_frame=0)["frame"].tolist() == [999]


def test_sample_tracks_drops_only_the_invalid_boxes(caplog):
    track = make_track()
    track.loc[0, "width"], track.loc[199, "left"] = 0, 700
    assert (sample_tables(track, track[5:9])["frame_span"] == [102, 299]).all()
    assert "line 1: the box is empty\n  line 200: the box is outside" in caplog.text


def test_sample_tracks_warns_about_boxes_of_a_smaller_image(caplog):
    sample_tables(make_track())
    assert not caplog.text
    sample_tables(make_track().assign(**(make_track()[BOX] / 2)))
    assert "smaller copy" in caplog.text


@pytest.mark.parametrize(
    ("tracks", "message"),
    [
        ([make_track(900)], "line 102: .* past the end of a.mp4"),
        ([make_track().assign(**(make_track()[BOX] * 1.7))], "mostly outside the 640 x 360 frame"),
        ([make_track(width=150.0 + 2 * np.arange(200), height=270.0)], "two corners"),
        ([make_track(left=400.0, width=450.0, height=270.0)], "two corners"),
        ([make_track().assign(**(make_track()[BOX] / 640))], "in pixels"),
        ([make_track(), make_track(count=1, id=2, left=-80.0)], "line 201: the box is outside"),
        ([make_track(), make_track(top=9.0)], "line 201: the id has another box"),
        ([make_track(count=2001, frame=1, id=np.arange(2001))], "limit of 2,000"),
    ],
)
def test_sample_tracks_rejects_boxes_that_do_not_fit_the_video(tracks, message):
    with pytest.raises(InputError, match=message):
        sample_tables(*tracks)
