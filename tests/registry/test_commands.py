import math
import os
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_equal

import tfusion_plugin
from tfusion_plugin import Registry, Sightings, cli
from tfusion_plugin.data.preprocessing import cut_frame

MANUAL = (Path(__file__).parents[2] / "docs/registry.md").read_text()


def test_manual_shell_example_runs(day, repeat_visits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    day.save("monday.npz")
    repeat_visits([3, 4, 5]).save("tuesday.npz")
    for line in re.search(r"```sh\n(.*?)```", MANUAL, re.S)[1].splitlines():
        cli.main(shlex.split(line)[1:])
    monday, tuesday = (pd.read_csv(f"{name}.csv")["identity"] for name in ("monday", "tuesday"))
    assert_equal(tuesday.to_numpy(), monday[np.isin(day.person, [3, 4, 5])].to_numpy())
    assert {*pd.read_csv("people.csv")["identity"]} == {*tuesday}
    assert Path("site.html").exists()
    assert re.search(r"Erased identity 3: \d+ tracks\n.* for 7 days", capsys.readouterr().out)


def test_manual_python_example_runs(tmp_path, monkeypatch, capsys):
    class FakeEmbedder:
        cut_frame = staticmethod(cut_frame)

        def __init__(self, weights):
            pass

        def sightings(self, crops, **columns):
            return Sightings([crop.mean((0, 1)) for crop in crops], **columns)

    def generate_frames():
        for track, (camera, colour) in enumerate(zip("aabb", [0, 1, 0, 1], strict=True)):
            pixels = np.zeros((9, 9, 3), np.uint8)
            pixels[2:6, 1:3, colour] = 255
            boxes = {track: (-1.5, 2.2, 4.6, 9.3), 99: (20.0, 2.0, 2.0, 4.0)}
            for frame in range(3):
                yield camera, 9 * track + frame, pixels, boxes, [track, 99] * (frame > 1)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tfusion_plugin, "Embedder", FakeEmbedder, raising=False)
    program = re.search(r"```python\n(.*?)```", MANUAL, re.S)[1]
    exec(program, {"frames": generate_frames(), "weights": ""})
    assert capsys.readouterr().out.splitlines()[:2] == ["a 0 0", "a 1 1"]
    with Registry("site.db") as registry:
        assert_equal(registry.read()[0].span, [[0, 2], [9, 11], [18, 20], [27, 29]])


def test_manual_live_linker_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    batches = [(Sightings([[1, 0]], ["door"], [0], track=[7]), [])]
    program = re.findall(r"```python\n(.*?)```", MANUAL, re.S)[1]
    exec(program, {"tf": tfusion_plugin, "math": math, "batches": batches})
    assert re.findall(r"'event': '(\w+)'", capsys.readouterr().out) == ["provisional", "track"]


def test_manual_corrections_example_is_applied(path, tmp_path, run_sql):
    (known := tmp_path / "known.csv").write_text(re.search(r"```csv\n(.*?)```", MANUAL, re.S)[1])
    cli.main(["link", str(path), "--known", str(known)])
    assert not run_sql("SELECT id FROM tracks WHERE identity IN (8, 17)")
    assert run_sql("SELECT identity FROM tracks WHERE name = 'Anna'") == [(5,)]


def test_commands_agree_on_rows_after_an_erasure(path, tmp_path, capsys):
    known, out, site = tmp_path / "known.csv", tmp_path / "tracks.csv", str(path)
    cli.main(["registry", "erase", site, "0"])
    known.write_text("row,name\n50,Ann\n100,Ann\n")
    cli.main(["link", site, "--known", str(known), "--out", str(out)])
    tracks = pd.read_csv(out, index_col="row")
    assert tracks["known_as"][[50, 100]].tolist() == ["Ann", "Ann"]
    cli.main(["search", site, "--row", "50", "--out", str(tmp_path / "matches.csv")])
    matches = pd.read_csv(tmp_path / "matches.csv", index_col="row")
    assert matches["track"].equals(tracks["track"][matches.index])
    assert matches["identity"].equals(tracks["identity"][matches.index])
    assert 50 not in matches.index
    cli.main(["registry", "erase", site, "Ann"])
    assert f"{(tracks['known_as'] == 'Ann').sum()} tracks" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("link site.db --out site.db", "input itself"),
        ("link site.db --out a.csv --since 12", "Give a date-time"),
        ("report site.db --since 2030-01-01", "Widen"),
        ("link a.npz --out b --registry b", "both name"),
        ("link a.npz --registry b.db --model m.npz", "its own model"),
        ("fit site.db", "is a registry"),
        ("evaluate site.db", "is a registry"),
        ("sweep site.db", "is a registry"),
        ("registry erase other.db 1", "no registry"),
        ("registry erase site.db Ann", "nobody named"),
        ("live site.db --input absent", "cannot read"),
    ],
)
def test_invalid_command_exits_without_writing(path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(path.parent)
    with pytest.raises(SystemExit, match="2"):
        cli.main(command.split())
    assert message in capsys.readouterr().err
    assert os.listdir() == ["site.db"]


def test_search_rejects_a_name_outside_the_interval(path, registry, run_sql, capsys):
    tracks = registry.read()[1].tracks
    run_sql(f"UPDATE tracks SET name = 'Ann' WHERE id = {tracks['row'].iloc[-1]}")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["search", str(path), "--identity=Ann", f"--until={tracks['first_seen'][30]}"])
    assert "no identity 'Ann'" in capsys.readouterr().err
