"""Crops show the tracked figure, however the tracker numbered its frames and wrote its boxes."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tfusion_plugin import Sightings
from tfusion_plugin.data.crops import read_crops
from tfusion_plugin.data.manifest import read_manifest
from tfusion_plugin.data.video.encoding import write_video
from tfusion_plugin.data.video.mot import write_mot
from tfusion_plugin.errors import InputError

WIDTH, HEIGHT, FRAME_COUNT = 240, 120, 120
FRAME = np.arange(FRAME_COUNT)
TRUTH = pd.DataFrame(
    {"frame": FRAME, "id": 1 + FRAME // 60, "x": 20 + 3 * (FRAME % 60), "y": 30 + FRAME // 60 * 20}
).assign(w=20, h=50)
CENTERS = TRUTH.assign(x=TRUTH["x"] + 10, y=TRUTH["y"] + 25)


def draw_frame(box):
    pixels = np.full((HEIGHT, WIDTH, 3), 60, np.uint8)
    pixels[box.y : box.y + box.h, box.x : box.x + box.w] = 220
    return pixels


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "door.mp4"
    frames = ((box.frame / 25, draw_frame(box)) for box in TRUTH.itertuples())
    write_video(path, frames, 25, preset="ultrafast", g="20")
    return path


@pytest.fixture
def load_sightings(video_path, tmp_path):
    """Return a function that reads a manifest of door.mp4, given its cells by column name."""

    def read_door_sightings(tracks="tracks.txt", **cells):
        row = {"path": video_path, "camera": "door", "time": 0, "tracks": tracks} | cells
        pd.DataFrame([row]).to_csv(tmp_path / "site.csv", index=False)
        return read_sightings(tmp_path / "site.csv")

    return read_door_sightings


def read_sightings(source):
    manifest = read_manifest(source)
    return Sightings(np.ones((len(manifest.paths), 2)), **manifest.columns)


def write_tracks(directory, table, header=False):
    table = table.assign(frame=np.arange(len(table)) + 1)
    table.to_csv(directory / "tracks.txt", header=header, index=False)


def assert_crops_show_figure(sightings):
    expected = TRUTH.loc[sightings.frame]
    np.testing.assert_allclose(sightings.box, expected[["x", "y", "w", "h"]], atol=0.01)
    np.testing.assert_allclose(sightings.time, sightings.frame / 25)
    assert len({*sightings.track}) == 2
    assert all(np.mean(crop) > 210 for crop in read_crops(sightings, np.arange(len(sightings))))


def write_ultralytics_labels(directory, table, extra_cells="0.9 "):
    directory.mkdir(exist_ok=True)
    for number, box in enumerate(table.itertuples(), 1):
        numbers = np.divide([box.x, box.y, box.w, box.h], [WIDTH, HEIGHT] * 2)
        line = f"0 {' '.join(f'{value:g}' for value in numbers)} {extra_cells}{box.id}\n"
        (directory / f"door_{number}.txt").write_text(line + f"2 0.5 0.5 0.1 0.1 {extra_cells}9\n")
    (directory / "door_2_1.txt").write_text(f"0 0.1 0.1 0.1 0.1 {extra_cells}7\n")  # of door_2.mp4


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize(("stride", "first"), [(1, 0), (2, 0), (3, 2), (2.5, 0)])
def test_read_manifest_applies_stride(load_sightings, tmp_path, stride, first, is_declared):
    write_tracks(tmp_path, TRUTH.loc[np.arange(first, FRAME_COUNT, stride).round()])
    assert_crops_show_figure(load_sightings(stride=stride if is_declared else ""))


def test_read_manifest_keeps_frame_numbers_that_include_the_stride(load_sightings, tmp_path):
    TRUTH[::2].to_csv(tmp_path / "tracks.txt", header=False, index=False)
    assert_crops_show_figure(load_sightings(stride=2))


def test_read_manifest_keeps_stride_1_when_tracking_stopped_early(load_sightings, tmp_path, caplog):
    write_tracks(tmp_path, TRUTH[:30])
    sightings = load_sightings()
    np.testing.assert_array_equal(sightings.frame + 1, sightings.tracker_frame)
    assert "stride" not in caplog.text


@pytest.mark.parametrize("header", [False, True, ["frame", "id", "cx", "cy", "w", "h"]])
def test_read_manifest_reads_centers(load_sightings, tmp_path, header):
    write_tracks(tmp_path, CENTERS, header)
    assert_crops_show_figure(load_sightings())


def test_read_manifest_reads_centers_in_full_frames(tmp_path):
    for table in (TRUTH[::10], CENTERS[::10]):
        for box in TRUTH[::10].itertuples():
            Image.fromarray(draw_frame(box)).save(tmp_path / f"{box.frame}.png")
        table = table.assign(path=table["frame"].astype(str) + ".png", camera="door", time=0)
        table.to_csv(tmp_path / "site.csv")
        box = read_manifest(tmp_path / "site.csv").columns["box"]
        np.testing.assert_array_equal(box, TRUTH[::10][["x", "y", "w", "h"]])


@pytest.mark.parametrize(
    ("table", "stride", "message"),
    [
        (TRUTH[::3], 2, "`stride` of 3, but the manifest gives 2"),
        (TRUTH, 2, "With the `stride` 2, frame 120"),
        (TRUTH, 0, 'the stride "0" is no number of 1 or more'),
        (TRUTH.assign(**TRUTH[["x", "y", "w", "h"]] / 2), "", "2 times as large"),
        (TRUTH.assign(x=(TRUTH["x"] + 80) % 200), "", "show only the background"),
    ],
)
def test_read_manifest_rejects_boxes_that_do_not_fit(
    load_sightings, tmp_path, table, stride, message
):
    write_tracks(tmp_path, table)
    with pytest.raises(InputError, match=message):
        load_sightings(stride=stride)


def test_write_mot_assigns_sampled_boxes_their_row_under_a_stride(load_sightings, tmp_path):
    write_tracks(tmp_path, TRUTH[::3].assign(confidence=0.9, label="car"))
    sightings = load_sightings(classes="car")
    (path,) = write_mot(sightings, np.arange(len(sightings)), tmp_path / "mot")
    identity = pd.read_csv(path, header=None)[1].to_numpy()
    assert identity[sightings.frame // 3].tolist() == list(range(len(sightings)))


@pytest.mark.parametrize("extra_cells", ["", "0.9 ", "0.5 " * 51], ids=["id", "confidence", "pose"])
@pytest.mark.parametrize("stride", [1, 2])
def test_read_manifest_reads_ultralytics_labels(load_sightings, tmp_path, extra_cells, stride):
    write_ultralytics_labels(tmp_path / "labels", CENTERS[stride - 1 :: stride], extra_cells)
    sightings = load_sightings("labels")
    assert_crops_show_figure(sightings)
    (path,) = write_mot(sightings, sightings.tracker_id + 10, tmp_path / "mot")
    lines = np.loadtxt(path, delimiter=",")
    expected = TRUTH[stride - 1 :: stride].to_numpy()[:, 1:] + [10, 0, 0, 0, 0]
    np.testing.assert_allclose(lines[lines[:, 1] >= 0, 1:6], expected, atol=0.01)


def test_read_manifest_reads_deepstream_labels(load_sightings, tmp_path):
    (tmp_path / "kitti").mkdir()
    (tmp_path / "kitti/00_000_000000.txt").touch()
    for box in TRUTH.itertuples():
        corners = f"{box.x:f} {box.y:f} {box.x + box.w:f} {box.y + box.h:f}"
        suffix = f"0.0 0 0.0 {corners} {'0.0 ' * 7}0.9\n"
        lines = f"Person {2**63 + box.id} {suffix}road sign 5 {suffix}Person {2**64 - 1} {suffix}"
        (tmp_path / f"kitti/00_001_{box.frame:06}.txt").write_text(lines)
    assert_crops_show_figure(load_sightings("kitti", camera="door 1"))
    with pytest.raises(InputError, match="hold no track"):
        load_sightings("kitti", camera="door 0")


@pytest.mark.parametrize(
    ("line", "cell", "message"),
    [
        ("0 0.5 0.5 0.1 0.1 0.9", "labels", "no ids.*`track` mode"),
        ("0 0.1 0.1 0.2 0.1 0.2 0.2 0.1 0.2 1", "labels", "door_1.txt, line 1: .*polygon"),
        ("0 0.5 0.5 0.1 0.1 1", "labels/door_1.txt", "Name its directory"),
    ],
)
def test_read_manifest_rejects_invalid_label_files(load_sightings, tmp_path, line, cell, message):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/door_1.txt").write_text(line)
    with pytest.raises(InputError, match=message):
        load_sightings(cell)


def test_read_manifest_reads_a_mot_sequence(load_sightings, tmp_path):
    for name in ("img1", "gt"):
        (tmp_path / "MOT-01" / name).mkdir(parents=True)
    for box in TRUTH.itertuples():
        Image.fromarray(draw_frame(box)).save(tmp_path / f"MOT-01/img1/{box.frame + 1:06}.jpg")
    truth = TRUTH.assign(frame=FRAME + 1, flag=1, label=1, visibility=1)
    truth.to_csv(tmp_path / "MOT-01/gt/gt.txt", header=False, index=False)
    with pytest.raises(InputError, match=r"without seqinfo\.ini"):
        load_sightings("MOT-01/gt/gt.txt", path="MOT-01/img1")
    (tmp_path / "MOT-01/seqinfo.ini").write_text("[Sequence]\nimDir=img1\nframeRate=25\nimExt=.jpg")
    for path in ("MOT-01", "MOT-01/img1", "MOT-01/seqinfo.ini"):
        assert_crops_show_figure(load_sightings("MOT-01/gt/gt.txt", path=path))
    assert_crops_show_figure(read_sightings(tmp_path / "MOT-01"))
    (tmp_path / "MOT-01/img1/000007.jpg").unlink()
    with pytest.raises(InputError, match="lacks the image of frame 7"):
        read_manifest(tmp_path / "MOT-01")
