"""Manifests with video rows, and the copies of their tracks files."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tfusion_plugin import Sightings
from tfusion_plugin.data.crops import read_crops
from tfusion_plugin.data.manifest import read_manifest
from tfusion_plugin.data.video.mot import check_mot_outputs, write_mot
from tfusion_plugin.errors import InputError

TRACKS = "".join(f"{frame}, {1 + frame // 30},0,0,96,40.0,0.9\r\n" for frame in range(11, 51))


@pytest.fixture
def load_sightings(tmp_path, write_numbered_video):
    """Return a function that writes a manifest's `lines` and other `files`, and reads it."""
    write_numbered_video("a.mp4")
    pixels = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "frame.png")
    Image.fromarray(pixels[5:45, 10:30]).save(tmp_path / "crop.png")

    def read_sightings(*lines, files=()):
        for name, text in {"a.txt": TRACKS, "site.csv": "\n".join(lines), **dict(files)}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        manifest = read_manifest(tmp_path / "site.csv")
        return Sightings(np.ones((len(manifest.paths), 2)), **manifest.columns)

    return read_sightings


def test_read_manifest_combines_crops_frames_and_videos(
    load_sightings, decode_frame_index, tmp_path
):
    sightings = load_sightings(
        "path,camera,time,track,tracks,x,y,w,h",
        "crop.png,door,2026-03-16 08:00,1",
        "a.mp4,door,2026-03-16 09:00,,a.txt",
        "frame.png,door,2026-03-16 08:00,2,,10,5,20,40",
        "a.mp4,door,2026-03-16 10:00,,a.txt",
    )
    assert len({*sightings.track}) == 6
    samples = sightings.take(np.flatnonzero(sightings.frame >= 0)[:6])
    microseconds = (
        np.column_stack([samples.time, samples.span]) - np.datetime64("2026-03-16T09")
    ).astype(int)
    np.testing.assert_array_equal(microseconds[:, 0], samples.frame * 40_000)
    assert microseconds[:, 1:].tolist() == [[400_000, 1_120_000]] * 3 + [[1_160_000, 1_960_000]] * 3

    rows = [12, 7, 3, 0, 1, 3]
    crops = read_crops(sightings, rows)
    assert crops[1].tobytes() == crops[3].tobytes()
    for index in (0, 2, 4, 5):
        assert crops[index].size == (96, 40)
        assert decode_frame_index(crops[index]) == sightings.frame[rows[index]]
    (tmp_path / "a.mp4").unlink()
    assert [crop is None for crop in read_crops(sightings, [1, 0])] == [True, False]


@pytest.mark.parametrize("box", ["Left,Top,Width,Height:10,5,20,40", "x1,y1,x2,y2:10.2,5,30,45"])
def test_read_manifest_finds_box_columns_by_name(load_sightings, tmp_path, box):
    names, numbers = box.split(":")
    (crop,) = read_crops(
        load_sightings(f"path,camera,time,{names}", f"frame.png,door,1,{numbers}"), [0]
    )
    assert crop.tobytes() == Image.open(tmp_path / "crop.png").tobytes()


@pytest.mark.parametrize("box", ["3,4,20,40", "700,300,55,120"], ids=["as cut", "resized"])
def test_read_crops_ignores_the_source_box_of_a_crop(load_sightings, box):
    (crop,) = read_crops(load_sightings("path,camera,time,x,y,w,h", f"crop.png,door,1,{box}"), [0])
    assert crop.size == (20, 40)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gone.mp4,door,0,a.txt", 'line 3: the path "gone.mp4" is no file'),
        ("rtsp://camera/1,door,0,a.txt", "line 3: the path .* is no file"),
        ("a.mp4,door,0,gone.txt", 'line 3: the tracks "gone.txt" is no file'),
        ("a.mp4,door,0,", "line 3: .* is a video"),
        ("a.txt,door,0,a.txt", "line 3: .*not a video"),
        ("a.mp4,door,0,site.csv", "line 3: .*site.csv, line 1"),
        ("a.mp4,door,1773648021480,a.txt", "line 3: .*not in seconds"),
        ("a.mp4,yard,0,a.txt", "line 3: it repeats line 2"),
        ("frame.png,door,0,,10,5,0,40", "line 3: the box is empty"),
        ("frame.png,door,0,,90,5,20,40", "line 3: the box is outside"),
        ("frame.png,door,0,,10,5,20", "line 3: the box lacks a number"),
        ("frame.png,door,0,,50,20,70,55", "line 3 .*two corners"),
    ],
)
def test_read_manifest_names_the_invalid_row(load_sightings, row, message):
    with pytest.raises(InputError, match=message):
        load_sightings("path,camera,time,tracks,x,y,w,h", "a.mp4,yard,0,a.txt", row)


def test_read_manifest_requires_a_track_in_some_video(load_sightings):
    rows = "path,camera,time,tracks", "a.mp4,yard,0,none.txt", "a.mp4,door,unknown,a.txt"
    assert {*load_sightings(*rows, files={"none.txt": ""}).camera} == {"door"}
    with pytest.raises(InputError, match="hold no track"):
        load_sightings(*rows[:2])


def test_write_mot_changes_only_the_ids(load_sightings, tmp_path):
    sightings = load_sightings("path,camera,time,tracks", "a.mp4,../door,0,a.txt")
    (path,) = write_mot(sightings, 10 * sightings.tracker_id, tmp_path / "mot")
    assert path == tmp_path / "mot" / "_._door_a.txt"
    assert path.read_bytes().decode() == TRACKS.replace(" 1,", " 10,").replace(" 2,", " 20,")


def test_write_mot_uses_the_row_whose_stretch_contains_the_box(load_sightings, tmp_path):
    # The box's width encodes its frame, and its confidence moves the samples off centre.
    frames = np.r_[1:9, 20:61]
    text = "".join(f"{n},5,0,0,{30 + n},40,{1 - n / 70}\n" for n in frames)
    sightings = load_sightings(
        "path,camera,time,tracks", "a.mp4,door,0,b.txt", files={"b.txt": text}
    )
    (path,) = write_mot(sightings, np.arange(len(sightings)), tmp_path / "mot")
    rows = np.loadtxt(path, delimiter=",")[:, 1].astype(int)
    first, last = sightings.trajectory[rows][:, [0, -1], 3].T - 30
    assert ((first <= frames) & (frames <= last)).all()
    assert (rows != np.abs(frames[:, None] - sightings.tracker_frame).argmin(1)).any()


def test_write_mot_uses_the_nearest_row_without_trajectories(
    load_sightings, write_numbered_video, tmp_path
):
    write_numbered_video(
        name := "gap.mp4", seconds=np.arange(60) / 25 + 100 * (np.arange(60) >= 50)
    )
    text = "".join(f"{n},5,0,0,96,40\n" for n in range(1, 61)) + "1,-1,0,0,9,9\n"
    sightings = load_sightings(
        "path,camera,time,tracks", f"{name},door,0,b.txt", files={"b.txt": text}
    )
    sightings = replace(sightings, trajectory=None)
    (path,) = write_mot(sightings, np.arange(len(sightings)), tmp_path / "mot")
    distance = np.abs(np.arange(60)[:, None] - sightings.frame)
    distance += 99 * ((np.arange(60)[:, None] >= 50) != (sightings.frame >= 50))
    assert np.loadtxt(path, delimiter=",")[:, 1].tolist() == [*distance.argmin(1), -1]


def test_write_mot_keeps_each_format_and_chooses_unique_names(load_sightings, tmp_path):
    files = {
        "x/t.csv": 'x_min,y_min,x_max,y_max,note,tracker_id,frame\n0,0,90,50,"a,""b",4,0\n',
        "y/t.csv": "1,4,0,0,90,50\n",
        "gt.txt": "".join(f"{camera} 4 0 0 0 90 50 1 1\n" for camera in (1, 2, 3)),
    }
    rows = "c1,0,x/t.csv", "c1,9,y/t.csv", "c1,20,gt.txt", "c2,0,gt.txt"
    sightings = load_sightings(
        "path,camera,time,tracks", *(f"a.mp4,{row}" for row in rows), files=files
    )
    for _ in range(2):
        paths = write_mot(sightings, np.arange(4) + 6, tmp_path)
    assert {path.name: path.read_text() for path in paths} == {
        "c1_x_t.csv": files["x/t.csv"].replace(",4,", ",6,"),
        "c1_y_t.csv": "1,7,0,0,90,50\n",
        "c1+c2_gt.txt": "1 8 0 0 0 90 50 1 1\n2 9 0 0 0 90 50 1 1\n3 -1 0 0 0 90 50 1 1\n",
    }


@pytest.mark.parametrize(
    ("output_directory", "message"),
    [(".", "the input itself"), ("notes", "another kind")],
)
def test_check_mot_rejects_replacing_another_file(
    load_sightings, tmp_path, output_directory, message
):
    rows = "path,camera,time,tracks", "a.mp4,door,0,a.txt", "a.mp4,yard,0,door_a.txt"
    sightings = load_sightings(*rows, files={"door_a.txt": TRACKS, "notes/door_a.txt": "notes"})
    with pytest.raises(InputError, match=message):
        check_mot_outputs(sightings, tmp_path / output_directory)


def test_check_mot_rejects_a_changed_tracks_file(load_sightings, tmp_path):
    sightings = load_sightings("path,camera,time,tracks", "a.mp4,door,0,a.txt")
    (tmp_path / "a.txt").write_text(TRACKS.replace(" 2,", " 3,"))
    with pytest.raises(InputError, match="has changed"):
        check_mot_outputs(sightings, tmp_path / "mot")


def test_check_mot_rejects_features_of_images(load_sightings, tmp_path):
    with pytest.raises(InputError, match="features of videos"):
        check_mot_outputs(load_sightings("path,camera,time", "crop.png,door,0"), tmp_path / "mot")
