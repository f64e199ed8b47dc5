import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from known_names import read_row_names

from tfusion_plugin import InputError, Registry, Sightings, cli
from tfusion_plugin.linking.known import expand_known_names


def test_link_known_accepts_a_line_of_the_daily_csv(path, repeat_visits, monkeypatch, capsys):
    monkeypatch.chdir(path.parent)
    repeat_visits([3, 4, 5]).save("day.npz")
    cli.main(["link", "day.npz", "--out", "day.csv", "--registry", "site.db"])
    line = pd.read_csv("day.csv", dtype=str).iloc[[9]].assign(name="Anna")
    command = ["link", "site.db", "--known", "known.csv"]
    for invalid in (line.drop(columns="registry_row"), line.assign(camera="9")):
        invalid.to_csv("known.csv", index=False)
        with pytest.raises(SystemExit, match="2"):
            cli.main(command)
        assert "contradict" in capsys.readouterr().err
    for valid in (line[["camera", "track", "time", "name"]], line):
        valid.to_csv("known.csv", index=False)
        cli.main(command)
        with Registry(path) as registry:
            assert registry.names().to_dict() == {int(line["identity"].iloc[0]): "Anna"}
    assert np.flatnonzero(
        read_row_names(path.with_name("known.csv"), repeat_visits([3, 4, 5]))
    ).tolist() == [9]


def test_pages_show_the_registrys_rows(day, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = day.take(day.person < 12)
    with Registry("site.db") as registry:
        registry._session.file.connection.execute(
            "INSERT INTO sqlite_sequence VALUES ('tracks', 5000)"
        )
        registry.add(replace(rows, person=None))
    for suffix in ("csv", "html"):
        cli.main(["search", "site.db", "--row", "5001", "--out", f"matches.{suffix}"])
    shown = re.findall(r"<dt>row</dt><dd>(\d+)", (tmp_path / "matches.html").read_text())
    assert shown == pd.read_csv("matches.csv", dtype=str)["row"].tolist()
    cli.main(["report", "site.db"])
    shown = re.findall(r"row (\d+)", (tmp_path / "site.html").read_text())
    assert min(map(int, shown)) > 5000


@pytest.fixture
def read_names(tmp_path):
    """A function that reads a names CSV against a tracker id that recurs on the next day."""
    seconds = np.array([1, 3, 5, 86_401, 86_403], "timedelta64[s]")
    times = np.datetime64("2026-03-16T09:00:00") + seconds
    sightings = Sightings(np.eye(5), ["door"] * 5, times, track=[7] * 5)

    def read_text(text):
        (tmp_path / "known.csv").write_text(text)
        return np.flatnonzero(read_row_names(tmp_path / "known.csv", sightings)).tolist()

    return read_text


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        ("2026-03-16T09:00:03", [1]),
        ("2026-03-16 09:00:03.400", [1]),
        ("2026-03-17 09:00", [3, 4]),
        ("2026-03-16", [0, 1, 2]),
    ],
)
def test_read_known_selects_by_time(read_names, time, expected):
    assert read_names(f"camera,track,time,name\ndoor,7,{time},Nan\n") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("camera,track,name\ndoor,7,Anna", "separate occasions"),
        ("camera,track,time,name\ndoor,7,2026-03-16 15:00:00,Anna", "contradict"),
        ("camera,track,time,name\ndoor,7,12,Anna", "cannot read the time '12'"),
        ("row,track,name\n0,8,Anna", "row '0' and track '8'"),
        ("row,time,name\n0,2026-03-17 09:00:01,Anna", "contradict"),
    ],
)
def test_read_known_rejects_ambiguous_and_contradictory_lines(read_names, text, message):
    with pytest.raises(InputError, match=message):
        read_names(text)


def test_expand_known_names_keeps_names_that_resemble_missing_values():
    names = ["Nan", "Na", "Nat", "Null", "007"]
    assert expand_known_names([*names, np.nan, None, "n/a", -1], 9).tolist() == [
        *names,
        "",
        "",
        "",
        "",
    ]


def test_expand_known_names_normalizes_whitespace():
    assert {*expand_known_names(["Ann Lee", "Ann\xa0Lee", " Ann  Lee"], 3)} == {"Ann Lee"}
