"""`tfusion report` and the page of `tfusion search`, from feature file to HTML."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from ground_plane import Camera, make_random_paths, record_paths
from linked_sites import MONDAY, get_text, parse_page, read_download
from PIL import Image

from tfusion_plugin import FusionModel, Sightings, cli, evaluate
from tfusion_plugin.data.simulator import Site, simulate

NAMES = np.array(["<script>alert(1)</script>", '"><img src=x>', "{{7*7}}", "</style>"])


@pytest.fixture(scope="module")
def walkers():
    return simulate(Site(cameras=4, people=60))


@pytest.fixture
def residents(tmp_path):
    """Two people with two tracks of three rows each, whose images are in `tmp_path`/images."""
    track = np.arange(4).repeat(3)
    features = np.eye(16)[track % 2] + np.random.default_rng(0).normal(0, 0.02, (12, 16))
    (tmp_path / "images").mkdir()
    Image.new("RGB", (8, 16), "red").save(path := tmp_path / "images" / "crop.png")
    time = MONDAY + (100 * track + 5 * (np.arange(12) % 3)).astype("m8[s]")
    return Sightings(features, NAMES[track // 2], time, path=[str(path)] * 12, track=track)


def run_command(command, sightings, directory, *flags):
    """Run `command` on `sightings`, and parse the page that it writes."""
    sightings.save(directory / "my site.npz")
    arguments = directory / "my site.npz", "--out", directory / f"{command}.html", *flags
    cli.main([command, *map(str, arguments)])
    return parse_page(directory / f"{command}.html")


@pytest.mark.parametrize("defect", ["random time", "no time", "one camera", "one row", "two rows"])
def test_report_shows_the_people_of_link_on_a_poor_site(walkers, tmp_path, defect, capsys):
    site = replace(walkers, split=None)
    site = {
        "random time": replace(site, time=np.random.default_rng(0).permutation(site.time)),
        "no time": replace(site, time=None),
        "one camera": site.take(site.camera == 0),
        "one row": site.take(0),
        "two rows": site.take(slice(2)),
    }[defect]
    text = get_text(run_command("report", site, tmp_path))
    cli.main(["link", str(tmp_path / "my site.npz"), "--out", str(tmp_path / "identities.csv")])
    person_count = re.search(r"of (\d+) people", capsys.readouterr().out)[1]
    assert f" {person_count} pe" in text and not re.search(r"\b(nan|NaT|None|inf)\b", text)
    is_warned = "by appearance alone" in text and "may be wrong. See" in text
    assert is_warned == (defect == "random time")


@pytest.mark.parametrize("row_count", [1, 2, 4])
def test_report_describes_a_single_visit(tmp_path, row_count):
    features = 1 + 0.1 * np.random.default_rng(0).normal(size=(row_count, 16))
    rows = Sightings(features, ["door"] * row_count, np.arange(row_count), track=[1] * row_count)
    assert "door" in get_text(run_command("report", rows, tmp_path))


def test_report_fits_no_more_models_than_link(walkers, tmp_path, monkeypatch):
    fit, calls = FusionModel.fit, []
    monkeypatch.setattr(FusionModel, "fit", lambda *a, **k: calls.append(1) or fit(*a, **k))
    assert "Yes. People take regular times" in get_text(run_command("report", walkers, tmp_path))
    report_call_count = len(calls)
    cli.main(["link", str(tmp_path / "my site.npz"), "--out", str(tmp_path / "identities.csv")])
    assert len(calls) == 2 * report_call_count


def test_report_gives_the_accuracy_of_a_model(walkers, tmp_path):
    (model := FusionModel.fit(walkers)).save(tmp_path / "model.npz")
    page = run_command("report", walkers, tmp_path, "--model", tmp_path / "model.npz")
    query, gallery = walkers.part("query"), walkers.part("gallery")
    expected = evaluate(model.score(query, gallery), query, gallery).mAP
    assert f"{expected:.1f}%" in get_text(page)
    assert read_download(page, "accuracy.csv")["mAP"][1] == pytest.approx(expected)


def test_report_lists_the_offset_that_linking_found_by_positions(tmp_path):
    rng = np.random.default_rng(0)
    site = record_paths(
        make_random_paths(4, 40, rng), [Camera(), Camera(azimuth=2, clock_offset=4)], rng
    )
    clocks = read_download(run_command("report", site, tmp_path), "clocks.csv")
    assert clocks["aligned_by"].tolist() == ["positions"] * 2
    assert clocks["offset"].diff()[1] == pytest.approx(-4, abs=0.5)


def test_report_prints_a_search_command_that_runs(residents, tmp_path, monkeypatch):
    (known := tmp_path / "known.csv").write_text("row,name\n0,Ann\n")
    page = run_command("report", residents, tmp_path, "--known", known)
    monkeypatch.chdir(tmp_path / "images")
    program, *arguments = shlex.split(page.find(id="search-command").string)
    cli.main(arguments)
    assert program == "tfusion"
    assert "0, Ann" in get_text(parse_page(tmp_path / "images" / "person.html"))


@pytest.mark.parametrize("arguments", [["report"], ["search", "--identity=0"]])
def test_pages_report_moved_images_and_find_them_by_media(residents, tmp_path, caplog, arguments):
    command, *flags = arguments
    (tmp_path / "archive").mkdir()
    (tmp_path / "images").rename(tmp_path / "archive" / "images")
    page = run_command(command, residents, tmp_path, *flags)
    assert "--media" in caplog.text and "--media DIRECTORY" in get_text(page) and not page("img")
    page = run_command(command, residents, tmp_path, *flags, "--media", tmp_path / "archive")
    assert len(page("img")) >= 4 and "Pictures are missing" not in get_text(page)


def test_report_rejects_a_media_directory_without_the_files(residents, tmp_path, capsys):
    (tmp_path / "images" / "crop.png").unlink()
    with pytest.raises(SystemExit, match="2"):
        run_command("report", residents, tmp_path, "--media", tmp_path)
    assert "holds none of the 1 missing files" in capsys.readouterr().err


def test_report_takes_no_file_that_two_moved_paths_would_share(residents, tmp_path, capsys):
    paths = np.where(residents.track % 2, "/absent/door/crop.png", "/absent/hall/crop.png")
    with pytest.raises(SystemExit, match="2"):
        run_command(
            "report", replace(residents, path=paths), tmp_path, "--media", tmp_path / "images"
        )
    assert "holds none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "2026-03-16 09:00 to 09:05 UTC+09:00"),
        (["--time-zone=America/New_York"], "03-15 20:00"),
    ],
)
def test_report_shows_local_time(residents, tmp_path, flags, expected):
    site = replace(residents, zoned=True, time_zone="+09:00")
    page = run_command("report", site, tmp_path, *flags)
    assert expected in get_text(page) and f"{expected.split()[1]}:00" in get_text(
        page.find(id="journey-list")
    )


@pytest.mark.parametrize(("zoned", "message"), [(True, "is unknown"), (False, "have no zone")])
def test_report_rejects_an_unusable_time_zone(residents, tmp_path, capsys, zoned, message):
    with pytest.raises(SystemExit, match="2"):
        run_command("report", replace(residents, zoned=zoned), tmp_path, "--time-zone=Mars/Base")
    assert message in capsys.readouterr().err


def test_search_page_gives_the_start_and_end_of_a_persons_tracks(residents, tmp_path):
    text = get_text(run_command("search", residents, tmp_path, "--identity", 0))
    assert "2026-03-16 00:00:00 to 00:00:10" in text and "2026-03-16 00:03:20 to 00:03:30" in text


def test_search_page_lists_the_rows_of_the_csv_and_keeps_names_as_text(residents, tmp_path):
    paths = np.where(residents.track == 3, "<b>moved.png", residents.path)
    page = run_command("search", replace(residents, path=paths), tmp_path, "--row", 0)
    cli.main(["search", str(tmp_path / "my site.npz"), "--row=0", f"--out={tmp_path}/m.csv"])
    rows = [*map(int, re.findall(r"<dt>row</dt><dd>(\d+)", str(page)))]
    assert rows == pd.read_csv(tmp_path / "m.csv")["row"].tolist()
    assert [image["src"][:5] for image in page("img")] == ["data:"] * 3
    assert not page("script") and all(name in get_text(page) for name in (*NAMES[:2], "<b>moved"))
