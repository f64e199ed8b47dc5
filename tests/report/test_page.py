"""What the report states, on sites whose identities are given."""

import base64
import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from linked_sites import DAY, HOUR, MONDAY, build_site, get_text, read_download, render_report
from PIL import Image

from tfusion_plugin import Sightings
from tfusion_plugin.linking.answers import parse_corrections
from tfusion_plugin.linking.identities import ClockChange
from tfusion_plugin.report.journeys import JourneyLimits

NAMES = ["<script>alert(1)</script>", '"><img src=x>', "$\\frac{\0$", "{{7*7}}", "=1+1</style>"]


def build_walks(person_count, cameras=("door", "hall", "lift"), **options):
    """Build a site at which someone arrives every 100 s, and passes all `cameras` 40 s apart."""
    lines = [
        (person, camera, start, start + 10)
        for person in range(person_count)
        for index, camera in enumerate(cameras)
        for start in [9 * HOUR + 100 * person + 50 * index]
    ]
    return build_site(lines, **options)


def attach_images(site, directory):
    Image.new("RGB", (8, 16), "red").save(directory / "crop.jpg", comment="private")
    return replace(site[0], path=[str(directory / "crop.jpg")] * len(site[0])), site[1]


def read_journey_data(page):
    return json.loads(page.find(id="journey-data").string)


@pytest.fixture(scope="module")
def markup_page(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    site = attach_images(build_walks(20, NAMES, confidence=np.linspace(0, 1, 20)), directory)
    return render_report(site, directory, names=pd.Series({3: "<i>Ann", 4: "=SUM(A1)</script>"}))


def test_write_report_keeps_names_as_text(markup_page):
    script_types = [script.get("type") for script in markup_page("script")]
    assert script_types == ["application/json", "application/json", "module"]
    text = get_text(markup_page)
    assert all(name in text for name in ("{{7*7}}", '"><img src=x>', "<i>Ann", "=1+1</style>"))


def test_write_report_refers_to_no_other_file(markup_page):
    references = re.findall(r'(?:src|href)="(#|.{5})', str(markup_page))
    assert {*references} == {"data:", "#"}
    assert markup_page.find("meta", {"http-equiv": True})["content"].startswith(
        "default-src 'none'"
    )


def test_write_report_strips_the_metadata_of_images(markup_page):
    images = [base64.b64decode(image["src"].partition(",")[2]) for image in markup_page("img")]
    assert len(images) == 100 and not any(b"private" in image for image in images)


def test_write_report_marks_the_doubtful_journeys(markup_page):
    assert [len(markup_page.select(s)) for s in (".journey", ".journey.doubtful")] == [20, 10]


def test_write_report_escapes_formulas_in_its_downloads(markup_page):
    assert "'=SUM(A1)</script>" in read_download(markup_page, "people.csv")["known_as"].tolist()
    assert "'=1+1</style>" in read_download(markup_page, "traffic.csv")["camera"].tolist()


def test_write_report_offers_every_table_as_csv(markup_page):
    tables = [table for table in markup_page("table") if not table.find_parent("details")]
    assert len(tables) >= 3
    for table in tables:
        assert table.find_next(["table", "a"]).get("download", "").endswith(".csv")


def test_write_report_lists_the_commonest_whole_routes(tmp_path):
    routes = ["abc", "abc", "abc", "cb", "cb", "a"]
    lines = [
        (person, camera, 200 * person + 30 * index, 200 * person + 30 * index + 10)
        for person, route in enumerate(routes)
        for index, camera in enumerate(route)
    ]
    page = render_report(build_site(lines), tmp_path)
    assert "a → b → c 3 1 min 10 s c → b 2 40 s a 1 10 s" in get_text(page.find(id="routes"))


def test_write_report_shows_no_negative_walk_between_overlapping_cameras(tmp_path):
    intervals = ("c1", 0, 120), ("c0", 5, 50), ("c1", 121, 200), ("c2", 198, 250)
    page = render_report(build_site([(0, *interval) for interval in intervals]), tmp_path)
    assert "c0 + c1 → c2" in get_text(page.find(id="routes"))
    assert "c1 → c2 1 seen by both" in get_text(page.find(id="walks"))
    assert "−" not in get_text(page)


def test_write_report_counts_everyone_in_view_in_the_busiest_minute(tmp_path):
    lines = [(0, "door", 0, 130), (1, "door", 10, 125), (2, "door", 121, 150)]
    assert "3 in the busiest minute, from 00:02" in get_text(
        render_report(build_site(lines), tmp_path)
    )


def test_write_report_charts_occupancy_beside_arrivals(tmp_path):
    lines = [(0, "door", 0, 5), (0, "hall", 30, 35), (1, "door", 10, 15)]
    table = read_download(render_report(build_site(lines), tmp_path), "occupancy.csv")
    table = table.set_index("period").loc[["00:00:00", "00:00:10", "00:00:20"]]
    assert table.to_dict("list") == {
        "arrivals": [1, 1, 0],
        "on_site": [1, 2, 1],
        "in_view": [1, 1, 0],
    }


def test_write_report_gives_no_typical_stay_if_the_footage_cuts_all_short(tmp_path):
    text = get_text(render_report(build_site([(n, "a", 9 * n, 90) for n in range(5)]), tmp_path))
    assert "at least 1 min 12 s 5 of 5 stays are cut short" in text
    assert "typical stay" not in text


def test_write_report_says_who_came_back_and_what_appearance_cannot_tell(tmp_path):
    lines = [(0, "door", day * DAY, day * DAY + 50) for day in range(3)]
    page = render_report(build_site([*lines, (1, "door", DAY + 99, DAY + 149)]), tmp_path)
    assert read_download(page, "days.csv")["returning"].tolist() == [0, 1, 1]
    assert "50 s was the typical stay" in get_text(page) and "changed clothes" in get_text(page)


def test_write_report_states_a_clock_change(tmp_path):
    sightings, identities = build_walks(3)
    assert "detected no offset" in get_text(render_report((sightings, identities), tmp_path))
    timestamp = (MONDAY - np.datetime64(0, "s")) / np.timedelta64(1, "s") + 8 * HOUR
    identities = replace(identities, clock_changes=(ClockChange("door", timestamp, -3600),))
    text = get_text(render_report((sightings, identities), tmp_path))
    assert "The clock of door was set back by 1 h before its track at 2026-03-16 08:00:00" in text
    assert "detected no offset" not in text


def test_write_report_lists_the_offsets_that_linking_used(tmp_path):
    sightings, identities = build_walks(3)
    identities.tracks.loc[sightings.camera == "hall", "first_seen"] += pd.Timedelta(seconds=95)
    clocks = render_report((sightings, identities), tmp_path).find(id="clocks")
    assert "door none hall −1 min 35 s transit times lift none" in get_text(clocks)


def test_write_report_bounds_the_static_journeys_and_keeps_the_named(tmp_path):
    limits = JourneyLimits(static_thumbnail_count=20, tracks_per_person=2)
    page = render_report(build_walks(99), tmp_path, names=pd.Series({77: "Ann"}), limits=limits)
    assert len(page("figure")) == 20
    assert "Ann, person 77" in get_text(page) and "1 more" in get_text(page)


def test_write_report_indexes_all_doubtful_people_beyond_its_limits(tmp_path):
    is_doubtful = np.arange(99) % 3 == 0
    site = attach_images(build_walks(99, confidence=1.0 - is_doubtful), tmp_path)
    limits = JourneyLimits(static_person_count=2, thumbnail_count=30, track_count=30)
    page = render_report(site, tmp_path, limits=limits)
    data = read_journey_data(page)
    identities = {identity for identity, *_ in data["journeys"]}
    assert identities >= {*np.flatnonzero(is_doubtful)} and len(identities) <= 33 + 2
    assert len(data["thumbnails"]) + len(page("img")) == 30


@pytest.mark.parametrize(("earlier_round", "expected"), [(-1, 2), (3, 4)])
def test_write_report_continues_the_rounds_of_earlier_corrections(
    tmp_path, earlier_round, expected
):
    line = {"round": earlier_round, "answer": "same", "row": 0, "other_row": 4}
    page = render_report(
        build_walks(2), tmp_path, corrections=parse_corrections(pd.DataFrame([line]))
    )
    data = json.loads(page.find(id="correction-data").string)
    assert data["round"] == expected
    assert data["earlierLines"][0][1:] == ["same", "0", "4", "", "", ""]


@pytest.mark.parametrize("anonymous", [False, True])
def test_write_report_counts_zero_people_without_sightings(tmp_path, anonymous):
    site = Sightings(np.empty((0, 8)), np.empty(0, str)), None
    assert "0 people" in get_text(render_report(site, tmp_path, anonymous=anonymous))
