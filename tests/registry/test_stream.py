import io
import json
import logging
import os
import re
import signal
import sqlite3
import sys
import threading
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from tfusion_plugin import Registry, cli
from tfusion_plugin.registry import stream
from tfusion_plugin.registry.config import RegistryConfig
from tfusion_plugin.registry.lines import read_lines

LINE = {
    "camera": "door",
    "recording": "monday",
    "track": 7,
    "time": "2026-03-16T09:00:00",
    "features": [1, 0, 0],
    "quality": 0.5,
    "box": [1, 2, 3, 4],
    "path": "door.mp4",
    "frame": 1,
    "network": "ours",
}


def convert_to_lines(rows):
    columns = rows.camera, rows.track, rows.time.astype(str), rows.features
    keys = "camera", "track", "time", "features"
    values = zip(*(column.tolist() for column in columns), strict=True)
    return [dict(zip(keys, row, strict=True)) for row in values]


@pytest.fixture
def run_live(tmp_path, capsys):
    """A function that runs `live site.db` on dictionaries or raw lines, and returns the events."""

    def run_command(lines, *flags):
        texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
        (source := tmp_path / "lines.jsonl").write_bytes("\n".join(texts).encode("latin-1"))
        cli.main(["live", str(tmp_path / "site.db"), "--input", str(source), *flags])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run_command


def get_track_lines(events):
    return [event["lines"] for event in events if event["event"] == "track"]


def count_tracks(directory):
    with Registry(directory / "site.db") as registry:
        return len(registry)


def test_live_reports_each_track_and_skips_invalid_lines(
    registry, day, repeat_visits, run_live, caplog
):
    valid = convert_to_lines(rows := repeat_visits([3, 4]))
    errors = [{"features": [1, 2]}, {"features": [0] * 64}, {"features": [[1], [1, 2]]}]
    errors += [{"features": []}, {"features": "x"}, {"features": 3}, {"features": [np.nan] * 64}]
    errors += [{"time": "03/04/2026"}, {"time": 5}, {"time": {}}, {"time": [1, 2]}, {"box": [1]}]
    errors += [{"camera": None}, {"camera": [1]}, {"camera": "\ud800"}, {"network": "another"}]
    invalid = ["{", "[]", "3", "\xff", "[" * 10**5, *(valid[0] | error for error in errors)]

    def read_track_events():
        events = run_live([*invalid, "", *valid], "--absence", "10")
        return [event for event in events if event["event"] == "track"]

    events = read_track_events()
    reported = [int(re.match(r"line (\d+)", record.message)[1]) for record in caplog.records]
    assert sorted(reported) == [*range(1, len(invalid) + 1)]
    identity = {line: event["identity"] for event in events for line in event["lines"]}
    assert len(events) == len({*rows.track})
    expected = registry.add(day)[np.isin(day.person, [3, 4])]
    assert [identity[line] for line in sorted(identity)] == expected.tolist()
    assert read_track_events() == events


@pytest.mark.parametrize("end", [False, True])
@pytest.mark.parametrize(
    "error",
    [{"features": [1, 2]}, {"time": 5}, {"time": "2026-03-16T09:00Z"}, {"network": "another"}],
    ids=str,
)
def test_live_takes_a_new_registrys_format_from_most_lines(run_live, caplog, error, end):
    common = {"camera": "a", "time": "2026-03-16T09:00", "network": "ours", "end": end}
    lines = [common | {"track": n, "features": [*features]} for n, features in enumerate(np.eye(3))]
    assert get_track_lines(run_live([lines[0] | error, *lines[1:]])) == [[2], [3]]
    assert "line 1 is left out" in caplog.text


def test_live_fails_if_the_registry_accepts_no_track(path, repeat_visits, run_live, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_live([line | {"features": [1, 2]} for line in convert_to_lines(repeat_visits([3]))])
    assert "accepted none" in capsys.readouterr().err


def test_live_fails_if_no_line_is_valid(run_live):
    assert run_live([]) == []
    with pytest.raises(SystemExit, match="2"):
        run_live(['"text"', {"camera": "door"}])


def test_line_processor_reports_ends_timeouts_and_changes_promptly(registry, repeat_visits):
    rows, events = repeat_visits([3]), []
    first, second = (
        convert_to_lines(rows.take(rows.track == n)) for n in pd.unique(rows.track)[:2]
    )

    def generate_lines():
        for line in [*first, first[0] | {"features": None, "end": True}]:
            yield json.dumps(line).encode()
        assert len(get_track_lines(events)) == 1
        yield json.dumps(second[0]).encode()
        processor._absence = 0
        yield None
        assert len(get_track_lines(events)) == 2
        registry.name({1: "Ann", 200: "Ann"})

    processor = stream.LineProcessor(registry, absence=1e6)
    for event in processor.process_lines(generate_lines()):
        events.append(event)
    assert ("joined", 200, 0) in [(e["event"], e["row"], e["new"]) for e in events if "row" in e]


def test_live_reports_a_provisional_identity_before_a_track_ends(path, repeat_visits, run_live):
    line = convert_to_lines(repeat_visits([3]))[0] | {"name": "Ann"}
    events = run_live([line | {"time": f"2026-03-17T09:00:0{second}"} for second in range(4)])
    first, last = (event for event in events if "change" not in event)
    assert (first["event"], first["name"]) == ("provisional", "Ann")
    assert first["time"] == "2026-03-17T09:00:01.000000"
    assert (last["identity"], last["lines"]) == (first["identity"], [1, 2, 3, 4])


def test_line_processor_reports_a_provisional_identity_when_idle(tmp_path):
    with Registry(tmp_path / "site.db") as registry:
        events = stream.LineProcessor(registry, 1e6).process_lines(
            [json.dumps(LINE).encode(), None]
        )
        assert [event["event"] for event in events] == ["provisional", "track"]


def test_live_reports_a_long_track_in_parts(tmp_path, run_live):
    lines = [LINE | {"time": index / 100} for index in range(stream.MAX_TRACK_LINE_COUNT + 2)]
    assert [*map(len, get_track_lines(run_live(lines)))] == [stream.MAX_TRACK_LINE_COUNT, 2]
    assert count_tracks(tmp_path) == 1


def test_read_lines_truncates_a_long_line():
    lines = read_lines(io.BytesIO(b"a\n0123456789\nb"), 60, max_line_bytes=4)
    assert [*lines] == [b"a\n", b"0123", b"b"]


@pytest.mark.parametrize("key", sorted({*LINE} - {"camera", "track", "features"}))
@pytest.mark.parametrize("index", [0, 1])
def test_live_keeps_a_track_with_a_null_value_whole(tmp_path, run_live, key, index):
    lines = [LINE | {"time": f"2026-03-16T09:00:0{second}"} for second in range(3)]
    lines[index][key] = None
    assert get_track_lines(run_live(lines)) == [[1, 2, 3]]
    assert count_tracks(tmp_path) == 1


def test_live_accepts_null_within_a_list(run_live):
    lists = {"features": [[1, 0], [1, 0.1]], "quality": [None, 1], "box": [[1, 2, 3, 4], None]}
    assert get_track_lines(run_live([LINE | lists])) == [[1]]


@pytest.mark.parametrize("key", ["frame", "time", "quality"])
@pytest.mark.parametrize("value", [2**63, -(2**63) - 1, 10**400, 1e300], ids=range(4))
def test_live_skips_a_number_out_of_range(run_live, caplog, key, value):
    line = LINE | {"time": 1}
    assert get_track_lines(run_live([line, line | {key: value}, line | {"time": 2}])) == [[1, 3]]
    assert "line 2 is left out" in caplog.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_live_stores_open_tracks_on_a_signal(tmp_path, capsys, monkeypatch, number):
    def parse_and_signal(fields):
        if fields["track"] == 0:
            assert signal.getsignal(number) is not handler
            signal.raise_signal(number)
        return parse_sightings(fields)

    handler, parse_sightings = signal.getsignal(number), stream.parse_sightings
    monkeypatch.setattr(stream, "parse_sightings", parse_and_signal)
    read_end, write_end = os.pipe()
    with open(write_end, "w") as pipe:
        for track, features in enumerate([[1, 0], [0, 1]]):
            print(json.dumps(LINE | {"track": track, "features": features}), file=pipe, flush=True)
        with pytest.raises(SystemExit, match=str(128 + number)):
            cli.main(["live", str(tmp_path / "site.db"), "--input", f"/dev/fd/{read_end}"])
    os.close(read_end)
    assert get_track_lines(map(json.loads, capsys.readouterr().out.splitlines())) == [[1], [2]]
    assert count_tracks(tmp_path) == 2
    assert signal.getsignal(number) is handler


def test_live_stores_open_tracks_on_a_closed_output_pipe(tmp_path, run_live, monkeypatch):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        with pytest.raises(SystemExit, match="141"):
            run_live([LINE, LINE | {"track": 8, "features": [0, 1, 0]}])
    assert count_tracks(tmp_path) == 2


def test_live_waits_for_another_writer_past_the_lock_timeout(tmp_path, run_live, monkeypatch):
    config = RegistryConfig(lock_timeout=0.02)
    monkeypatch.setattr("tfusion_plugin.registry.registry.RegistryConfig", lambda: config)
    count_tracks(tmp_path)
    with closing(sqlite3.connect(tmp_path / "site.db", check_same_thread=False)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        timer = threading.Timer(0.2, writer.rollback)
        logger = logging.getLogger("tfusion_plugin.registry.file")
        monkeypatch.setattr(logger, "warning", lambda *_: timer.start())
        events = run_live([LINE])
        timer.join()
    assert get_track_lines(events) == [[1]]
