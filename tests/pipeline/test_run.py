import shutil
import subprocess
import sys

import av
import numpy as np
import pandas as pd
import pytest
from colored_scene import FRAME_RATE, get_boxes, write_scene

from tfusion_plugin import Registry, Sightings, cli, extract_videos
from tfusion_plugin.data.video.decoding import open_video
from tfusion_plugin.host.workflows.embedder import Embedder
from tfusion_plugin.pipeline import recorded
from tfusion_plugin.pipeline.annotation import get_identity_color
from tfusion_plugin.pipeline.detection import OnnxDetector

MOT_COLUMNS = ["frame", "id", "left", "top", "width", "height"]


def read_tracks(directory, camera):
    path = directory / "tracks" / f"{camera}_{camera}.txt"
    table = pd.read_csv(path, names=MOT_COLUMNS, usecols=range(6))
    return table.assign(person=((table["top"] - 4) / 24).round().astype(int))


@pytest.fixture(scope="module")
def run_command(scene_directory, network_arguments):
    def run(inputs, output_directory, *flags):
        paths = [str(scene_directory / name) for name in inputs]
        cli.main(
            ["run", *paths, "--out", *map(str, (output_directory, *flags)), *network_arguments]
        )
        return output_directory

    return run


@pytest.fixture(scope="module")
def result(run_command, tmp_path_factory):
    return run_command(["door.mp4", "hall.mp4"], tmp_path_factory.mktemp("site"), "--annotate")


@pytest.fixture
def result_copy(result, tmp_path):
    return shutil.copytree(result, tmp_path / "site")


@pytest.fixture
def count_calls(monkeypatch):
    def spy_on(owner, name):
        calls, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
        return calls

    return spy_on


def test_run_gives_each_person_one_identity_across_cameras(result):
    tracks = pd.concat([read_tracks(result, camera) for camera in ("door", "hall")])
    assert {*zip(tracks["person"], tracks["id"], strict=True)} == {(0, 0), (1, 1), (2, 2)}
    assert len(pd.read_csv(result / "people.csv")) == 3


def test_run_interpolates_boxes_to_every_frame(result, visits):
    track = read_tracks(result, "hall").query("person == 0")
    assert track["frame"].tolist() == [*range(71, 110)]
    expected = [get_boxes(visits["hall"], (frame - 1) / FRAME_RATE)[0] for frame in track["frame"]]
    np.testing.assert_allclose(track[MOT_COLUMNS[2:]], expected, atol=2)


def test_run_writes_what_link_gives_for_its_feature_file(result, tmp_path):
    flags = "--out", str(tmp_path / "a.csv"), "--mot", str(tmp_path / "mot")
    cli.main(["link", str(result / "site.npz"), *flags])
    expected = pd.read_csv(result / "identities.csv")["identity"]
    assert pd.read_csv(tmp_path / "a.csv")["identity"].equals(expected)
    assert len([*(tmp_path / "mot").iterdir()]) == 2


@pytest.mark.parametrize(("camera", "seconds"), [("door", 2), ("hall", 9)])
def test_annotate_draws_an_identity_in_one_color(result, visits, camera, seconds):
    with av.open(result / "videos" / f"{camera}_{camera}.mp4") as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    left, top, _, height = get_boxes(visits[camera], seconds)[0]
    assert len(frames) == 15 * FRAME_RATE
    edge = frames[seconds * FRAME_RATE][top + height, left + 5 : left + 15].mean(0)
    np.testing.assert_allclose(edge, get_identity_color(0), atol=45)


def test_run_reuses_finished_videos_when_one_is_added(run_command, result_copy, count_calls):
    detections, batches = (
        count_calls(OnnxDetector, "__call__"),
        count_calls(Embedder, "_embed_batch"),
    )
    run_command(["empty.mp4", "door.mp4", "hall.mp4"], result_copy)
    assert len(detections) == 1  # the first frame of the video in which nothing moves
    assert all(len(crops) == 1 and not np.any(crops[0]) for _, crops in batches)


def test_run_warns_of_annotated_videos_from_an_earlier_run(run_command, result_copy, caplog):
    run_command(["door.mp4", "hall.mp4"], result_copy)
    assert "not from this run" in caplog.text and "door_door.mp4" in caplog.text


def test_run_resumes_after_an_interruption(run_command, tmp_path, monkeypatch, count_calls):
    monkeypatch.setattr(recorded, "CHUNK_FRAME_COUNT", 15)
    detections = count_calls(OnnxDetector, "__call__")
    expected, total = (
        read_tracks(run_command(["door.mp4"], tmp_path / "a"), "door"),
        len(detections),
    )
    written = count_calls(recorded, "write_arrays")
    write_chunk = recorded.write_arrays

    def write_then_interrupt(*arguments):
        write_chunk(*arguments)
        if len(written) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(recorded, "write_arrays", write_then_interrupt)
    with pytest.raises(SystemExit, match="130"):
        run_command(["door.mp4"], tmp_path / "b")
    detections.clear()
    assert read_tracks(run_command(["door.mp4"], tmp_path / "b"), "door").equals(expected)
    assert len(detections) < total - 20


def test_run_detects_again_in_a_changed_video(run_command, tmp_path):
    for person in (0, 2):
        video = write_scene(tmp_path / "door.mp4", [(person, 0, 4)], 4)
        tracks = read_tracks(run_command([video], tmp_path / "site"), "door")
        assert {*tracks["person"]} == {person}


@pytest.mark.parametrize("flags", [[], ["--annotate", "--registry", "site.db"]])
def test_run_reports_zero_people(run_command, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    directory = run_command(["empty.mp4"], tmp_path / "site", *flags)
    assert "0 people" in (directory / "report.html").read_text()
    assert pd.read_csv(directory / "people.csv").empty
    assert not len(Sightings.load(directory / "site.npz"))
    assert not (directory / "tracks" / "empty_empty.txt").read_text()


def test_run_applies_known_names(run_command, result_copy, tmp_path):
    (tmp_path / "known.csv").write_text("identity,name\n1,Zoë\n", "utf-8")
    run_command(
        ["door.mp4", "hall.mp4"], result_copy, "--known", tmp_path / "known.csv", "--annotate"
    )
    assert pd.read_csv(result_copy / "people.csv")["known_as"].fillna("").tolist() == [
        "",
        "Zoë",
        "",
    ]


def test_run_twice_adds_nothing_to_a_registry(run_command, result_copy, tmp_path):
    counts = []
    for _ in range(2):
        run_command(["door.mp4", "hall.mp4"], result_copy, "--registry", tmp_path / "site.db")
        with Registry(tmp_path / "site.db") as registry:
            counts.append(len(registry))
    assert counts[0] == counts[1] >= 5
    assert len(pd.read_csv(result_copy / "people.csv")) == 3


def test_run_takes_a_trackers_file_without_loading_a_detector(result, scene_directory, tmp_path):
    tracks = result / "tracks" / "door_door.txt"
    lines = f"path,camera,time,tracks\n{scene_directory / 'door.mp4'},door,100,{tracks}"
    (tmp_path / "videos.csv").write_text(lines)
    options = ["data.norm_mean", "[0.5,0.5,0.5]", "data.norm_std", "[0.25,0.25,0.25]"]
    sightings = extract_videos(
        tmp_path / "videos.csv", scene_directory / "network.onnx", options=options
    )
    assert len({*sightings.track}) == 3 and 100 < sightings.time.min() < 103


def test_extract_videos_takes_a_function_as_detector(scene_directory, network_arguments):
    sightings = extract_videos(
        [scene_directory / "empty.mp4"],
        detector=lambda frame: [[10, 20, 30, 40]],
        options=network_arguments[2:],
    )
    assert np.unique(sightings.box, axis=0).tolist() == [[10, 20, 30, 40]]


@pytest.mark.parametrize("name", ["people.csv", "tracks/door_door.txt", "videos/door_door.mp4"])
def test_run_keeps_a_users_file(run_command, scene_directory, tmp_path, capsys, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    content = (scene_directory / "hall.mp4").read_bytes() if name.endswith("mp4") else b"my,notes"
    path.write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        run_command(["door.mp4"], tmp_path, "--annotate")
    assert "would replace it" in capsys.readouterr().err
    assert path.read_bytes() == content and not (tmp_path / ".cache").exists()


def test_run_under_torchrun_gives_the_same_tracks(
    result, scene_directory, network_arguments, tmp_path
):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
    videos = [scene_directory / "door.mp4", scene_directory / "hall.mp4"]
    arguments = "-m", "tfusion_plugin", "run", *videos, "--out", tmp_path, "--device", "cpu"
    subprocess.run([sys.executable, *launcher.split(), *arguments, *network_arguments], check=True)
    for camera in ("door", "hall"):
        assert read_tracks(tmp_path, camera).equals(read_tracks(result, camera))


@pytest.mark.parametrize(
    ("time", "message"),
    [(np.datetime64("2026-03-16"), "are date-times without a zone"), (0.0, "same weights")],
)
def test_run_rejects_an_incompatible_registry_before_detecting(
    run_command, tmp_path, capsys, time, message
):
    with Registry(tmp_path / "site.db") as registry:
        registry.add(Sightings([[1, 0]], ["door"], [time], network="other", zoned=False))
    with pytest.raises(SystemExit, match="2"):
        run_command(["door.mp4"], tmp_path / "site", "--registry", tmp_path / "site.db")
    assert message in capsys.readouterr().err and not (tmp_path / "site" / ".cache").exists()


def test_run_warns_if_the_report_includes_an_earlier_run(run_command, tmp_path, caplog):
    flags = "--registry", tmp_path / "site.db"
    run_command(["door.mp4"], tmp_path / "monday", *flags)
    assert "earlier recordings" not in caplog.text
    run_command(["hall.mp4"], tmp_path / "tuesday", *flags)
    assert "door.mp4" in caplog.text.partition("earlier recordings")[2]


def test_track_video_ends_a_lost_track_if_frame_rate_exceeds_the_videos(tmp_path):
    video = open_video(str(write_scene(tmp_path / "a.mp4", [(0, 0, 1), (1, 3, 4)], 4)))

    def detect_in_doorway(frame):
        return [[10, 10, 30, 60]] if frame.std((0, 1)).max() > background_std + 1 else []

    background_std = next(video.read_frames(np.array([2 * FRAME_RATE])))[1].std((0, 1)).max()
    boxes = recorded.track_video(video, detect_in_doorway, 5 * FRAME_RATE)
    assert len({*boxes["id"]} - {-1}) == 2


@pytest.mark.parametrize(("first", "second"), [("door", "hall"), ("hall", "door")])
def test_run_warns_if_known_may_refer_to_renumbered_rows(
    run_command, result_copy, tmp_path, caplog, first, second
):
    (tmp_path / "known.csv").write_text("row,name\n0,Ann\n")
    run_command([f"{first}.mp4", f"{second}.mp4"], result_copy, "--known", tmp_path / "known.csv")
    assert ("may now refer to other people" in caplog.text) == (first == "hall")


def test_run_writes_times_without_rounding_noise(result):
    times = pd.read_csv(result / "people.csv")[["first_seen", "last_seen"]]
    assert times.equals(times.round(1))
