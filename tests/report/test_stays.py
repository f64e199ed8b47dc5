from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from linked_sites import DAY, HOUR, build_site, build_tracks

from tfusion_plugin.report.stays import build_visit_table, tabulate_days, tabulate_stays
from tfusion_plugin.report.tracks import build_track_table
from tfusion_plugin.report.units import TimeUnit

SECONDS = TimeUnit(is_seconds=True)


def build_visits(sightings, identities):
    unit = TimeUnit.from_sightings(sightings)
    return build_visit_table(sightings, build_track_table(sightings, identities, unit), unit)


def test_build_visit_table_spans_a_shift_and_not_a_night():
    site = build_site([(0, "door", hour * HOUR, hour * HOUR + 10) for hour in (12, 21, 32)])
    assert build_visits(*site)["duration"].tolist() == [9 * HOUR + 10, 10]


def test_build_visit_table_marks_those_in_view_when_each_day_ends():
    day = [(0, 20), (30, 100), (50, 99.5)]
    lines = [
        (3 * index + person, "door", index * DAY + start, index * DAY + end)
        for index in range(2)
        for person, (start, end) in enumerate(day)
    ]
    assert build_visits(*build_site(lines))["is_cut_short"].tolist() == [False, True, True] * 2


def test_build_visit_table_does_not_mark_the_last_person_to_leave():
    site = build_site([(0, "door", 0, 20), (1, "door", 30, 100)])
    assert not build_visits(*site)["is_cut_short"].any()


@pytest.mark.parametrize(("end", "expected"), [(10, False), (19, True)])
def test_build_visit_table_marks_one_person_at_the_end_of_a_video(
    write_numbered_video, end, expected
):
    path = write_numbered_video(seconds=np.arange(20))
    sightings, identities = build_site([(0, "door", 5, end)], origin=None)
    sightings = replace(sightings, path=[str(path)], frame=[5], frame_span=[[5, end]])
    assert build_visits(sightings, identities)["is_cut_short"].tolist() == [expected]


def count_stays(durations, unit):
    return tabulate_stays(pd.DataFrame({"duration": durations, "is_cut_short": False}), unit)


@pytest.mark.parametrize("span", [59, 7201, 4e5, 3e7, 2e9])
@pytest.mark.parametrize("unit", [SECONDS, TimeUnit()])
def test_tabulate_stays_counts_every_visit_in_few_ranges(span, unit):
    table = count_stays(np.random.default_rng(0).uniform(0, span, 200), unit)
    assert table["visits"].sum() == 200 and 2 <= len(table) <= 11


@pytest.mark.parametrize("durations", [[0, 0], [1e-4, 1e-3], [35, 50]])
def test_tabulate_stays_is_empty_if_all_fall_into_one_range(durations):
    assert count_stays(np.array(durations, float), SECONDS).empty


def test_tabulate_stays_labels_the_ranges():
    table = count_stays(np.array([7.0, 20, 20, 45]), SECONDS)
    assert table[["stay", "visits"]].values.tolist() == [
        ["under 10 s", 1],
        ["10 s to 30 s", 2],
        ["30 s or more", 1],
    ]


def test_tabulate_days_separates_new_from_returning_people():
    hours_by_person = [21, 32, 57], [9, 57], [33], [23.9, 24.1]
    lines = [
        (person, "door", hour * HOUR, hour * HOUR + 50)
        for person, hours in enumerate(hours_by_person)
        for hour in hours
    ]
    assert tabulate_days(build_tracks(lines)).values.tolist() == [
        ["2026-03-16", 3, 3, 0],
        ["2026-03-17", 2, 1, 1],
        ["2026-03-18", 2, 0, 2],
    ]
