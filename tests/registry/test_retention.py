import io
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tfusion_plugin import InputError, Registry, Sightings, cli
from tfusion_plugin.registry.config import DAY, RegistryConfig


def make_tracks(times, **columns):
    count = len(times)
    features = np.random.default_rng(0).normal(size=(count, 16))
    return Sightings(features, np.arange(count) % 2, times, track=np.arange(count), **columns)


def run_cli(*arguments):
    cli.main([*map(str, arguments)])


def test_add_deletes_nothing_without_a_period(registry, repeat_visits, run_sql, monkeypatch):
    run_sql("UPDATE tracks SET name = 'Anna' WHERE id = 1")
    count, now = len(registry), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 400 * DAY)
    registry.add(later := repeat_visits([*range(6)], 24 * 61))
    assert registry.expire() == 0
    assert len(registry) == count + len({*later.track})
    assert registry.names().tolist() == ["Anna"]


def test_add_deletes_expired_tracks_and_their_model(
    registry, repeat_visits, run_sql, read_file_bytes
):
    registry.retention = "7 days"
    ((features,),) = run_sql("SELECT features FROM tracks LIMIT 1")
    ((training_ids,),) = run_sql("SELECT array FROM cache WHERE name LIKE '%sources'")
    assert 1 in np.load(io.BytesIO(training_ids))
    for days in (5, 10):
        registry.add(visits := repeat_visits(range(5), 24 * days))
    assert run_sql("SELECT min(first) > unixepoch('2026-03-21') FROM tracks") == [(1,)]
    assert len(registry) == 2 * len({*visits.track})
    assert features not in read_file_bytes()
    assert not run_sql("SELECT name FROM cache")


def test_expiry_keeps_the_identities_of_returning_people(registry, repeat_visits):
    registry.retention = "7 days"
    first, *later = (registry.add(repeat_visits(range(40, 80), 24 * d)) for d in (5, 10, 11))
    assert (np.equal(later, first).mean(1) > 0.9).all()


def test_expiry_is_logged_and_keeps_a_returning_persons_name(registry, path, repeat_visits, caplog):
    registry.retention, count = "7days", len(registry)
    visit = repeat_visits([3], 1)
    identity = registry.add(visit, ["Anna"] * len(visit))[0]
    for days in (5, 10, 15):
        # Each person's time differs from day to day, so that no two keep a constant time delta.
        visits = [repeat_visits([person], 24 * days + person * days / 60) for person in range(12)]
        registry.add(Sightings.concatenate(visits))
    assert f"Deleting {count + len({*visit.track})} of the" in caplog.text
    assert registry.names().to_dict() == {identity: "Anna"}
    run_cli("registry", "erase", path, "Anna")
    assert identity not in registry.read()[1].identity


def test_expire_ignores_future_timestamps_added_before_the_period(registry, repeat_visits):
    registry.add(repeat_visits([*range(8)], 73 * 365 * 24))
    assert registry.expire("7days") == 0


@pytest.mark.parametrize("years", [73, -56], ids=["2099", "1970"])
def test_wrong_timestamps_of_all_cameras_expire_nothing(registry, repeat_visits, years):
    registry.retention, count = "7d", len(registry)
    registry.add(wrong := repeat_visits([*range(8)], years * 365 * 24))
    registry.add(later := repeat_visits([9]))
    assert len(registry) == count + len({*wrong.track}) + len({*later.track})


def test_outlier_timestamp_of_the_only_camera_expires_nothing(day, tmp_path):
    rows = day.take(day.camera == 0)
    outlier = replace(rows.take(0), time=rows.time[:1] + np.timedelta64(60, "D"), track=[10**6])
    with Registry(tmp_path / "one.db", retention="30d") as registry:
        registry.add(rows)
        count = len(registry)
        registry.add(outlier)
        assert len(registry) == count + 1


def test_expire_counts_the_time_since_insertion(registry, monkeypatch):
    registry.retention = "30 days"
    count, now = len(registry), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 29 * DAY)
    assert registry.expire() == 0
    monkeypatch.setattr(time, "time", lambda: now + 31 * DAY)
    assert not len(registry.read()[0])
    assert registry.expire() == count


@pytest.mark.parametrize(("period", "expected_count"), [(None, 3), ("30 days", 1)])
def test_add_truncates_an_archive_only_under_a_period(tmp_path, caplog, period, expected_count):
    days = np.datetime64("2020-01-01T00:00") + np.array([0, 45, 90], "timedelta64[D]")
    archive = Sightings(np.eye(3), [0] * 3, days, track=range(3))
    with Registry(tmp_path / "site.db", retention=period) as registry:
        identity = registry.add(archive)
        assert len(registry) == expected_count
        assert ("2 of these tracks are past" in caplog.text) == bool(period)
        assert (registry.add(archive) == identity).sum() == expected_count


def test_numeric_times_expire_nothing_without_a_unit(tmp_path):
    with Registry(tmp_path / "site.db") as registry:
        for features, timestamp in zip(np.eye(2), (0, 100 * DAY), strict=True):
            registry.add(Sightings([features], [0], [timestamp]))
        registry.retention = DAY
        assert len(registry) == 2
        assert registry.expire(time_unit="s") == 1
        assert len(registry) == 1


@pytest.mark.parametrize(("unit", "per_second"), [("ms", 1e3), ("ns", 1e9), ("25fps", 25)])
def test_retention_command_applies_the_time_unit(tmp_path, capsys, unit, per_second):
    path, ages = tmp_path / "site.db", np.array([9, 9, 8, 3, 0.1, 0, 0]) * DAY
    with Registry(path) as registry:
        registry.add(make_tracks((1.7e9 - ages) * per_second))
    run_cli("registry", "retention", path, "7days")
    assert "holds 7\nDeleted 0 tracks\nNumeric times have no known" in capsys.readouterr().out
    run_cli("registry", "retention", path, "--time-unit", unit, "--dry-run")
    assert "would delete 3 tracks" in capsys.readouterr().out
    with Registry(path) as registry:
        assert (len(registry), registry.time_unit) == (7, None)
    run_cli("registry", "retention", path, "--time-unit", unit)
    assert "holds 4\nDeleted 3 tracks" in capsys.readouterr().out


def test_time_unit_keeps_the_tracks_of_a_restarted_clock(tmp_path):
    with Registry(tmp_path / "site.db") as registry:
        registry.add(make_tracks([9 * DAY, 9 * DAY, 0, 5], recording=[0, 0, 1, 1]))
        assert registry.expire("7days", time_unit="s") == 0


@pytest.mark.parametrize("period", [0, -5, "7", "soon", "", np.nan, True, [1]])
def test_registry_rejects_an_invalid_period_before_creating_a_file(tmp_path, period):
    with pytest.raises(InputError, match="not a retention period"):
        Registry(tmp_path / "site.db", retention=period)
    assert not [*tmp_path.iterdir()]


def test_add_defers_truncating_the_journal_while_a_reader_is_active(path, repeat_visits):
    with (
        Registry(path, retention="1d", config=RegistryConfig(lock_timeout=600)) as registry,
        closing(sqlite3.connect(path)) as reader,
    ):
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM tracks").fetchall()
        later = repeat_visits([*range(6)], 72)
        writer = threading.Thread(target=registry.add, args=[later])
        writer.start()
        writer.join(60)
        was_blocked = writer.is_alive()
        reader.rollback()
        assert not was_blocked
        assert len(registry) == len({*later.track})
        registry.add(replace(later.take(0), track=[10**6], features=-later.features[:1]))
        assert path.with_name("site.db-wal").stat().st_size == 0
