"""An anonymous report reads the same with and without one person, apart from its total."""

import re

import pandas as pd
import pytest
from linked_sites import DAY, HOUR, build_site, get_text, read_download, render_report

CROWD = [
    (person, camera, day * DAY + 9 * HOUR + (index // 10) * 2 * HOUR + index + delay)
    for day in range(3)
    for index in range(20)
    for person in [20 * day + index]
    for camera, delay in zip(("door", "hall")[:: (-1) ** index], (0, 38 + index % 5), strict=True)
]
INDIVIDUALS = {
    "in the crowd": [("door", 9 * HOUR), ("hall", 9 * HOUR + 47)],
    "at an empty hour": [("door", 10 * HOUR), ("hall", 10 * HOUR + 40)],
    "on a route of their own": [("hall", 9 * HOUR), ("vault", 9 * HOUR + 9), ("door", 10 * HOUR)],
    "weeks later": [("door", 50 * DAY)],
    "a resident": [
        (camera, day * DAY + hour * HOUR)
        for day in range(-3, 9)
        for camera, hour in (("hall", 6), ("door", 6.01), ("door", 15))
    ],
}


def render_anonymous_report(rows, directory, **options):
    site = build_site([(person, camera, time, time) for person, camera, time in rows])
    return render_report(site, directory, anonymous=True, **options)


def serialize_page(page):
    """Return the page's markup and the contents of its downloads, with the total masked."""
    tables = []
    for link in page("a", download=True):
        tables.append(read_download(page, link["download"]).to_csv(index=False))
        link["href"] = ""
    return re.sub(r"(?<=>)6[01]\b|(?<=any camera,)6[01]\b", "TOTAL", "".join([str(page), *tables]))


@pytest.fixture(scope="module")
def crowd_page(tmp_path_factory):
    page = render_anonymous_report(CROWD, tmp_path_factory.mktemp("anonymous"))
    assert "door → hall 30" in get_text(page)
    return serialize_page(page)


@pytest.mark.parametrize("individual", INDIVIDUALS)
def test_write_report_hides_one_person_when_anonymous(crowd_page, tmp_path, individual):
    rows = CROWD + [(99, *sighting) for sighting in INDIVIDUALS[individual]]
    page = render_anonymous_report(rows, tmp_path)
    assert "61 people" in get_text(page)
    assert serialize_page(page) == crowd_page


def test_write_report_shows_nothing_of_a_household_when_anonymous(tmp_path):
    rows = [(person, *sighting) for person in (0, 1) for sighting in INDIVIDUALS["a resident"]]
    page = render_anonymous_report(rows, tmp_path)
    assert "<5 people" in get_text(page) and not re.search("door|hall|2026", str(page))


def test_write_report_omits_names_paths_and_small_counts_when_anonymous(tmp_path):
    rows = CROWD + [(99, *sighting) for sighting in INDIVIDUALS["at an empty hour"]]
    source_path, names = tmp_path / "private.npz", pd.Series({3: "Ann"})
    page = render_anonymous_report(rows, tmp_path, names=names, source_path=source_path)
    markup = serialize_page(page)
    assert "&lt;5" in markup
    assert not re.search(
        r"jpeg|<script|Ann|Person \d|row \d|private|\d\d:\d\d:\d\d|>[1-4]<", markup
    )


def test_write_report_names_an_overlap_when_anonymous(tmp_path):
    lines = [(n, camera, 9 * n, 9 * n + 50) for n in range(7) for camera in ("c0", "c1")]
    page = render_report(build_site(lines), tmp_path, anonymous=True)
    assert read_download(page, "overlaps.csv").values.tolist() == [["c0", "c1", 5]]
    assert "−" not in get_text(page)
