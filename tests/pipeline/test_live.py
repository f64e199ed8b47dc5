import json
import logging
import os
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from colored_scene import draw_frame, get_boxes, write_scene
from programs import require_program
from rtsp_server import PASSWORD, RtspServer, find_free_port

from tfusion_plugin import InputError, LivePipeline, Registry, cli
from tfusion_plugin.pipeline import streams
from tfusion_plugin.pipeline.camera import CameraTracker, FrameSampler
from tfusion_plugin.pipeline.streams import StreamClock

TIMEOUT_SECONDS = 90


@pytest.fixture
def registry(tmp_path):
    with Registry(tmp_path / "site.db") as registry:
        yield registry


@pytest.fixture
def make_pipeline(registry, network_arguments):
    def create_pipeline(detector=network_arguments[1]):
        return LivePipeline(registry, detector=detector, options=network_arguments[2:])

    return create_pipeline


@pytest.fixture(scope="module")
def short_video(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("stream") / "a.mp4", [(0, 0, 2)], 2)


@pytest.fixture
def server(short_video, tmp_path):
    videos = {"door": short_video, "hall": short_video}
    with RtspServer(require_program("mediamtx"), videos, tmp_path) as server:
        yield server


def play_visits(pipeline, visits, has_boxes=False, convert_time=float):
    """Return each event, with the second at which it came."""
    events = []
    for seconds in np.arange(150) / 10:
        for camera, camera_visits in visits.items():
            boxes = [*get_boxes(camera_visits, seconds).values()] if has_boxes else None
            frame = draw_frame(camera_visits, seconds)
            new_events = pipeline.process(camera, convert_time(seconds), frame, boxes)
            events += [event | {"at": seconds} for event in new_events]
    return events + [event | {"at": 15} for event in pipeline.finish()]


def select_events(events, event_type):
    return [event for event in events if event["event"] == event_type]


def stop_after_timeout(has_finished):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    return lambda: has_finished() or time.monotonic() > deadline


@pytest.mark.parametrize("has_boxes", [False, True])
def test_process_gives_each_person_one_identity(make_pipeline, registry, visits, has_boxes):
    play_visits(make_pipeline(None) if has_boxes else make_pipeline(), visits, has_boxes)
    sightings, identities = registry.read()
    person = ((sightings.box[:, 1] - 4) / 24).round()
    assert len({*zip(person, identities.identity, strict=True)}) == len(identities) == 3


def test_process_reports_an_identity_within_two_seconds(make_pipeline, visits):
    first_seconds = {}
    for event in select_events(play_visits(make_pipeline(), visits), "provisional"):
        first_seconds.setdefault((event["camera"], event["track"]), event["at"])
    starts = {
        (camera, track): start
        for camera, camera_visits in visits.items()
        for track, (_, start, _) in enumerate(camera_visits, 1)
    }
    assert first_seconds.keys() == starts.keys()
    assert all(0 <= first_seconds[key] - start < 2 for key, start in starts.items())


def test_process_keeps_date_times(make_pipeline):
    start = datetime(2026, 3, 16, 9, tzinfo=UTC)
    events = play_visits(
        make_pipeline(), {"a": [(0, 1, 4)]}, False, lambda s: start + timedelta(0, s)
    )
    assert events[0]["time"].startswith("2026-03-16T09:00:01")


@pytest.mark.parametrize(
    ("time", "frame", "message"),
    [
        (1, np.zeros((9, 9), np.uint8), "frame has the shape"),
        (1, np.zeros((9, 9, 3)), "type float64"),
        ("noon", draw_frame([], 0), "must be a date-time or"),
        (datetime(2026, 1, 1), draw_frame([], 0), "unlike the earlier"),
    ],
)
def test_process_rejects_invalid_input(make_pipeline, time, frame, message):
    with make_pipeline() as pipeline, pytest.raises(InputError, match=message):
        pipeline.process("door", 0, draw_frame([], 0))
        pipeline.process("door", time, frame)


def test_pipeline_rejects_the_registry_of_another_network(
    make_pipeline, registry, network_arguments
):
    play_visits(make_pipeline(), {"door": [(0, 0, 3)]})
    with pytest.raises(InputError, match="same weights"):
        LivePipeline(registry, options=[*network_arguments[2:], "data.norm_std", "[1.0,1.0,1.0]"])


@pytest.mark.parametrize(("source_rate", "expected"), [(25, 50), (30, 50), (12, 50), (2, 20)])
def test_frame_sampler_keeps_the_rate(source_rate, expected):
    sampler = FrameSampler(5)
    assert sum(map(sampler.is_due, np.arange(10 * source_rate) / source_rate)) == expected


@pytest.mark.parametrize(("seconds", "height"), [(0.2, 200), (60, 100), (-5, 100)])
def test_camera_tracker_ends_tracks_at_a_new_size_or_a_break(seconds, height):
    camera, box = CameraTracker(None, 5), [[10, 10, 20, 40]]
    camera.add_frame(0, np.zeros((100, 100, 3), np.uint8), box)
    camera.add_frame(seconds, np.zeros((height, 100, 3), np.uint8), box)
    samples = camera.collect_samples()
    assert samples.ended_tracks == [1] and {*samples.columns["track"]} == {1, 2}


def test_stream_clock_skips_a_backlog_up_to_a_current_keyframe():
    clock = StreamClock()
    packets = [(0, 100, True), (1, 105, False), (2, 105, True), (4.5, 105, False), (5, 105, True)]
    assert [clock.accept_packet(*packet) for packet in packets] == [True, False, False, False, True]
    assert clock.offset == 100


def test_stream_clock_follows_timestamps_that_step_back():
    clock = StreamClock()
    packets = [(50, 100, True), (0, 101, False), (1, 102, True), (2, 103, True), (3, 104, False)]
    assert [clock.accept_packet(*packet) for packet in packets] == [True, False, False, True, True]
    assert clock.offset == 101


def test_live_plays_a_file_and_ends(short_video, network_arguments, tmp_path, capsys):
    cli.main(
        ["live", str(tmp_path / "a.db"), "--stream", f"door={short_video}", *network_arguments]
    )
    events = [*map(json.loads, capsys.readouterr().out.splitlines())]
    assert events[0].keys() == {"event", "camera", "track", "identity", "probability", "time"}
    assert (events[0]["event"], events[0]["camera"]) == ("provisional", "door")
    assert len(select_events(events, "track")) == 1


def test_process_streams_uses_local_time_in_a_registry_without_zones(make_pipeline, short_video):
    start = datetime(2026, 3, 16)
    play_visits(make_pipeline(), {"a": [(1, 0, 3)]}, False, lambda s: start + timedelta(0, s))
    event = select_events(make_pipeline().process_streams({"a": short_video}), "provisional")[0]
    assert abs(datetime.fromisoformat(event["time"]) - datetime.now()) < timedelta(minutes=5)


def test_process_streams_drops_frames_for_a_slow_detector(make_pipeline, short_video, caplog):
    calls = []

    def detect_slowly(frame):
        calls.append(time.sleep(1))
        return []

    assert not [*make_pipeline(detect_slowly).process_streams({"door": short_video})]
    assert len(calls) < 10 and "frames were dropped" in caplog.text


def test_process_streams_raises_a_detectors_error(make_pipeline, short_video):
    with pytest.raises(InputError, match="boxes must be"):
        [*make_pipeline(lambda frame: [[1, 2]]).process_streams({"door": short_video})]


@pytest.mark.parametrize("failure", ["restart", "stall"])
def test_process_streams_reconnects(make_pipeline, server, caplog, monkeypatch, failure):
    monkeypatch.setattr(streams, "STALL_TIMEOUT_SECONDS", 2.0)
    caplog.set_level(logging.DEBUG, "tfusion_plugin")
    cameras_before, cameras_after, has_failed = set(), set(), False

    def has_finished():
        server.is_paused &= "stalled" not in caplog.text
        return len(cameras_after) == 2

    urls = {camera: server.get_url(camera) for camera in server.videos}
    for event in make_pipeline().process_streams(urls, stop_after_timeout(has_finished)):
        is_reconnected = f'"{event["camera"]}" is connected again' in caplog.text
        if event["event"] == "provisional":
            (cameras_after if is_reconnected else cameras_before).add(event["camera"])
        if len(cameras_before) == 2 and not has_failed:
            has_failed, server.is_paused = True, failure == "stall"
            if failure == "restart":
                server.stop()
                server.start()
    assert cameras_after == {"door", "hall"} and PASSWORD not in caplog.text


def test_live_keeps_identities_after_a_kill(
    server, network_arguments, tmp_path, capsys, short_video
):
    path = tmp_path / "site.db"
    arguments = "live", path, "--stream", f"door={server.get_url('door')}", *network_arguments
    command = sys.executable, "-m", "tfusion_plugin", *arguments
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        identity = json.loads(process.stdout.readline())["identity"]
        process.kill()
    assert all(PASSWORD.encode() not in file.read_bytes() for file in tmp_path.glob("site.db*"))
    cli.main(["live", str(path), "--stream", f"door={short_video}", *network_arguments])
    with Registry(path) as registry:
        assert registry.read()[1].identity[0] == identity


def assert_live_fails(capsys, tmp_path, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["live", str(tmp_path / "site.db"), *arguments])
    error = capsys.readouterr().err
    assert message in error and PASSWORD not in error
    assert not (tmp_path / "site.db").exists()


@pytest.mark.parametrize(
    ("name", "password", "message"),
    [("door", f"{PASSWORD}x", "rejects the user name"), ("attic", PASSWORD, "not on its server")],
)
def test_live_names_a_servers_error(server, capsys, tmp_path, name, password, message):
    assert_live_fails(
        capsys, tmp_path, ["--stream", f"a={server.get_url(name, password)}"], message
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--stream a=URL", "Connection refused"),
        ("--stream URL?x=1", "must be CAMERA=URL"),
        ("--stream a=URL a=URL", 'named "a"'),
        ("--stream a=xURL", "no existing file"),
        ("--streams a=URL", "unrecognized"),
        ("--after URL", "invalid int"),
        ("a=URL", "need --stream"),
        ("--input URL", "cannot read it"),
        ("--stream " + " ".join(f"c{index}=URL" for index in range(33)), "1 to 32"),
    ],
)
def test_live_hides_the_password_in_errors(capsys, tmp_path, arguments, message):
    url = f"rtsp://user:{PASSWORD}@127.0.0.1:{find_free_port()}/door"
    assert_live_fails(capsys, tmp_path, arguments.replace("URL", url).split(), message)


def test_live_rejects_frames_past_the_limit(capsys, tmp_path, short_video, monkeypatch):
    monkeypatch.setattr(streams, "MAX_FRAME_SIZE", (100, 100))
    assert_live_fails(capsys, tmp_path, ["--stream", f"a={short_video}"], "limit of 100 x 100")


@pytest.mark.parametrize("prefix", ["", "door="])
def test_live_rejects_a_url_as_the_registry(tmp_path, monkeypatch, capsys, prefix):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["live", f"{prefix}rtsp://user:{PASSWORD}@127.0.0.1/a", "--input", os.devnull])
    assert "must be the registry's file" in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("password", ["a/b", "a#b", "a?b", "a@b/c"])
def test_stream_source_rejects_an_unencoded_password(password):
    with pytest.raises(InputError, match="Percent-encode"):
        streams.StreamSource("door", f"rtsp://user:{password}@127.0.0.1/a")._resolve_address()


@pytest.mark.parametrize("remainder", ["u:a%2Fb@127.0.0.1/a", "127.0.0.1:80/a@b", "[::1]/a@b"])
def test_stream_source_keeps_a_valid_url(remainder):
    url = f"rtsp://{remainder}"
    assert streams.StreamSource("door", url)._resolve_address()[0] == url


def test_finish_stops_the_threads_of_an_abandoned_iterator(make_pipeline, tmp_path):
    video = write_scene(tmp_path / "a.mp4", [(0, 0, 15)], 15)
    earlier_threads = {*threading.enumerate()}
    with make_pipeline() as pipeline:
        events = pipeline.process_streams({"door": video})
        next(events)
    assert not [each for each in {*threading.enumerate()} - earlier_threads if not each.daemon]


def test_process_rejects_frames_after_finish(make_pipeline):
    (pipeline := make_pipeline()).finish()
    with pytest.raises(InputError, match="has finished"):
        pipeline.process("door", 0, draw_frame([], 0))


def test_stream_source_stays_a_file_after_its_deletion(tmp_path):
    (path := tmp_path / "a.mp4").touch()
    source = streams.StreamSource("door", str(path))
    assert source.is_file
    path.unlink()
    assert source.is_file
