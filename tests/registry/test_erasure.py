import sqlite3

import pandas as pd
import pytest
from numpy.testing import assert_equal

from tfusion_plugin import InputError, cli


def test_erase_removes_every_byte_of_a_person(
    registry, day, repeat_visits, run_sql, read_file_bytes
):
    registry.add(visit := repeat_visits([3]), ["Quentin Quux"] * len(visit))
    identity = registry.names().index[0]
    blobs = run_sql(f"SELECT features, digests FROM tracks WHERE identity = {identity}")
    ((cohort,),) = run_sql("SELECT array FROM cache WHERE name LIKE '%means'")
    traces = [b"Quentin", cohort[128:256], *(blob for row in blobs for blob in row)]
    others = registry.add(day.take(day.person != 3))
    assert all(trace in read_file_bytes() for trace in traces)

    assert registry.erase(identity) == 2 * len({*visit.track})
    assert not any(trace in read_file_bytes() for trace in traces)
    assert_equal(registry.add(day.take(day.person != 3)), others)
    assert len(registry.read()[1]) == len({*others})
    assert registry.add(visit).min() > max(others.max(), identity)


@pytest.mark.parametrize("identity", [-1, -2, 10**6, 10**30, "3", 2.5])
def test_erase_rejects_an_unknown_identity(registry, identity):
    with pytest.raises(InputError, match="no identity"):
        registry.erase(identity)


@pytest.mark.parametrize("condition", ["id <= 2", "1"], ids=["some", "all"])
def test_static_tracks_are_listed_and_erased(path, run_sql, tmp_path, capsys, condition):
    count = len(run_sql(f"UPDATE tracks SET identity = -1 WHERE {condition} RETURNING id"))
    cli.main(["link", str(path), "--out", str(tmp_path / "tracks.csv")])
    rows = pd.read_csv(tmp_path / "tracks.csv").query("identity == -1")["row"]
    assert rows.tolist() == [*range(1, count + 1)]
    cli.main(["registry", "erase", str(path), "-1"])
    assert f"Erased identity -1: {count} tracks" in capsys.readouterr().out
    assert not run_sql("SELECT id FROM tracks WHERE identity = -1")


def test_erase_reports_the_deletion_if_vacuum_fails(registry, run_sql, monkeypatch):
    class FullDiskConnection:
        def __getattr__(self, name):
            return getattr(connection, name)

        def __enter__(self):
            return connection.__enter__()

        def __exit__(self, *details):
            return connection.__exit__(*details)

        def execute(self, statement, *values):
            if statement == "VACUUM":
                raise sqlite3.OperationalError("database or disk is full")
            return connection.execute(statement, *values)

    connection = registry._session.file.connection
    monkeypatch.setattr(registry._session.file, "connection", FullDiskConnection())
    with pytest.raises(InputError, match=r"Identity 3 is erased \(\d+ tracks\).*disk is full"):
        registry.erase(3)
    assert not run_sql("SELECT id FROM tracks WHERE identity = 3")
