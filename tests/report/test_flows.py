import numpy as np
import pandas as pd
import pytest
from linked_sites import DAY, build_tracks

from tfusion_plugin.linking.visits import find_stops, format_routes
from tfusion_plugin.report.clocks import TransitRegularity
from tfusion_plugin.report.flows import list_transitions, tabulate_overlaps
from tfusion_plugin.report.routes import summarize_routes

OVERLAPPING = [("c1", 0, 100), ("c0", 5, 50), ("c0", 60, 120), ("c1", 110, 200), ("c0", 130, 190)]


def find_visit_stops(tracks):
    return find_stops(tracks, tracks["visit"].to_numpy())


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        (OVERLAPPING, ["c0 + c1"]),
        ([("door", -20, -10), *OVERLAPPING, ("c1", 210, 220)], ["door > c0 + c1"]),
        ([("a", 0, 10), ("b", 9, 20), ("a", 30, 40), ("a", 50, 60)], ["a > b > a"]),
        ([("a", 0, 10), ("b", DAY, DAY + 10)], ["a", "b"]),
    ],
)
def test_format_routes_joins_only_the_cameras_that_see_a_person_at_once(intervals, expected):
    tracks = build_tracks([(0, *interval) for interval in intervals])
    assert format_routes(find_visit_stops(tracks)).tolist() == expected


def test_list_transitions_has_no_walk_between_overlapping_cameras():
    tracks = build_tracks([(0, *interval) for interval in [*OVERLAPPING, ("door", 230, 240)]])
    transitions = list_transitions(tracks, find_visit_stops(tracks))
    assert transitions.values.tolist() == [[0, "c1", "door", 30]]


def test_tabulate_overlaps_counts_each_person_once_per_pair():
    lines = [(person, *interval) for person in (0, 1) for interval in OVERLAPPING]
    tracks = build_tracks([*lines, (0, "c2", 70, 80), (2, "c0", 0, 9), (2, "c3", 10, 20)])
    expected = [["c0", "c1", 2], ["c0", "c2", 1], ["c1", "c2", 1]]
    assert tabulate_overlaps(tracks).values.tolist() == expected


def test_summarize_routes_keeps_directions_and_negative_medians():
    lines = [("a", "b", gap) for gap in (-3, 100, -1, -2, np.nan)] + [("b", "a", 7), ("a", "a", 1)]
    routes = summarize_routes(pd.DataFrame(lines, columns=["from", "to", "gap"]))
    summary = [(r.source, r.target, r.count, r.compute_quantile()) for r in routes]
    assert summary == [("a", "b", 4, -1.5), ("b", "a", 1, 7)]


def measure_regularity(person_count, random_cameras, offsets=0):
    """Walk people through the cameras a, b and c, of which some stamp random times."""
    rng = np.random.default_rng(0)
    starts = rng.uniform(0, 7200, (person_count, 1)) + rng.normal(40, 5, (person_count, 3)).cumsum(
        1
    )
    starts += offsets
    starts[:, random_cameras] = rng.uniform(0, 7200, (person_count, len(random_cameras)))
    tracks = build_tracks([(n, "abc"[c], t, t + 5) for (n, c), t in np.ndenumerate(starts)])
    transitions = list_transitions(tracks, find_visit_stops(tracks))
    return TransitRegularity.from_transitions(transitions, tracks)


@pytest.mark.parametrize(
    ("random_cameras", "expected"), [([], (True, [])), ([2], (True, ["c"])), ([1, 2], (False, []))]
)
def test_transit_regularity_names_the_cameras_with_random_times(random_cameras, expected):
    regularity = measure_regularity(100, random_cameras)
    assert (regularity.is_regular, regularity.irregular_cameras) == expected


def test_transit_regularity_names_a_camera_with_an_uncorrected_offset():
    assert measure_regularity(30, [], offsets=[0, 3600, 0]).irregular_cameras == ["b"]


def test_transit_regularity_has_a_lift_of_one_for_random_times():
    assert measure_regularity(400, [0, 1, 2]).lift == pytest.approx(1, abs=0.15)


def test_transit_regularity_gives_no_verdict_on_few_people():
    assert measure_regularity(5, []) is None
