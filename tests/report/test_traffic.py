import numpy as np
import pandas as pd
import pytest
from linked_sites import DAY, HOUR, MINUTE, MONDAY, build_site, build_tracks

from tfusion_plugin.report.periods import MAX_PERIOD_COUNT, Periods
from tfusion_plugin.report.tracks import build_track_table
from tfusion_plugin.report.traffic import Traffic, count_peak_concurrency
from tfusion_plugin.report.units import TimeUnit

DATETIMES = TimeUnit(is_datetime=True, is_seconds=True)
EPOCH = (np.datetime64(0, "s") - MONDAY) / np.timedelta64(1, "s")


def count_traffic(lines):
    tracks = build_tracks(lines)
    return Traffic.from_tracks(tracks, Periods.from_tracks(tracks, DATETIMES))


def test_traffic_counts_a_person_once_per_cell():
    starts = [(0, "door", 8.2), (0, "door", 8.4), (0, "hall", 8.9), (1, "door", 11)]
    lines = [(person, camera, hour * HOUR, hour * HOUR + 10) for person, camera, hour in starts]
    traffic = count_traffic([*lines, (2, "door", np.nan, np.nan)])
    assert traffic.periods.labels == ["08:00", "09:00", "10:00", "11:00"]
    assert traffic.any_camera.tolist() == [1, 0, 0, 1]
    assert traffic.by_camera.T.to_dict("list") == {"door": [1, 0, 0, 1], "hall": [1, 0, 0, 0]}
    assert traffic.camera_totals.to_dict() == {"door": 3, "hall": 1}


def test_traffic_counts_everyone_in_view_not_only_those_who_enter():
    traffic = count_traffic([(0, "door", 10, 3 * MINUTE + 10), (1, "door", 70, 80)])
    assert traffic.any_camera.tolist() == [1, 2, 1, 1]


def test_traffic_wraps_the_hours_of_the_day_at_midnight():
    tracks = build_tracks([(0, "door", 23.5 * HOUR, 25.5 * HOUR), (1, "door", 0, 3 * DAY)])
    traffic = Traffic.from_tracks(tracks, Periods.from_hours_of_day())
    assert traffic.any_camera.tolist() == [2, 2, *[1] * 21, 2]


def test_build_track_table_uses_the_majority_clock_for_a_reset_camera():
    lines = [(n, "door", (8.5 + n) * HOUR, (8.5 + n) * HOUR) for n in range(4)]
    sightings, identities = build_site(lines)
    identities.tracks.loc[0, ["camera", "first_seen"]] = "hall", pd.Timestamp("1970-01-01 00:30")
    tracks = build_track_table(sightings, identities, DATETIMES)
    assert DATETIMES.format_timestamps(tracks["entry"], "%Y %H:%M")[:2] == [
        "2026 08:30",
        "2026 09:30",
    ]


def test_periods_ignore_one_date_of_an_unset_clock():
    starts = [EPOCH] + [8.5 * HOUR, 11.5 * HOUR] * 10
    traffic = count_traffic([(n, "door", start, start) for n, start in enumerate(starts)])
    assert traffic.periods.name == "hour" and traffic.any_camera.tolist() == [10, 0, 0, 10]


@pytest.mark.parametrize("span", [0, 1e-3, 59, 7201, 4e5, 3e7, 2e9])
@pytest.mark.parametrize("unit", [DATETIMES, TimeUnit(), TimeUnit(is_seconds=True)])
def test_periods_cover_any_span_with_few_distinct_labels(span, unit):
    time = 1.7e9 + np.random.default_rng(0).uniform(0, span, 200)
    tracks = pd.DataFrame({"identity": range(200), "entry": time, "exit": time})
    periods = Periods.from_tracks(tracks, unit)
    assigned = periods.assign_intervals(tracks)["period"]
    assert len(assigned) == 200 and (assigned.min(), assigned.max()) == (0, len(periods) - 1)
    assert len({*periods.labels}) == len(periods) <= MAX_PERIOD_COUNT + 1


def test_count_peak_concurrency_equals_a_count_at_every_instant():
    rng = np.random.default_rng(0)
    identity, entry = rng.integers(12, size=60), rng.integers(170, size=60)
    exit_time = entry + rng.integers(30, size=60)
    intervals = pd.DataFrame({"identity": identity, "entry": entry, "exit": exit_time})
    counts = [len({*identity[(entry <= time) & (time <= exit_time)]}) for time in range(200)]
    peaks = count_peak_concurrency(intervals, np.arange(0, 201, 10))
    assert peaks.tolist() == np.reshape(counts, (20, 10)).max(1).tolist()
