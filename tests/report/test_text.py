"""The text that summaries and pages are made of: durations, names and the summary of a fit."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tfusion_plugin import FusionModel, Sightings, evaluate
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.evaluation.methods import Comparison
from tfusion_plugin.report.names import MAX_NAME_LENGTH, abbreviate_names
from tfusion_plugin.report.routes import summarize_model_routes
from tfusion_plugin.report.summary import format_model_summary
from tfusion_plugin.report.tables import format_results_table
from tfusion_plugin.report.units import TimeUnit


def test_format_model_summary_gives_the_time_from_exit_to_entry_and_the_offset():
    site = simulate(Site(cameras=2, visits=2, transit=50, images=12, people=160))
    tracks = pd.DataFrame({"person": site.person, "track": site.track, "time": site.time})
    tracks = tracks.groupby(["person", "track"])["time"].agg(["min", "max"]).sort_values("min")
    expected = (tracks["min"] - tracks.groupby("person")["max"].shift()).median()
    names = np.array([r"$\nonsense{$", "007"])  # neither TeX nor a number
    site = replace(site, camera=names[site.camera], time=site.time + 3600 * site.camera)
    model = FusionModel.fit(site)
    text = format_model_summary(model, summarize_model_routes(model), TimeUnit())
    route, clock = (line.split() for line in text.splitlines() if "007" in line)
    assert float(route[3]) == pytest.approx(expected, abs=2.5)  # between images it is 6 more
    assert clock[0] == "007"
    assert float(clock[-1].replace(",", "")) == pytest.approx(-3600, abs=50)


def test_format_results_table_prints_minp():
    query = Sightings(np.ones((1, 1)), [0], person=[0])
    gallery = Sightings(np.ones((4, 1)), [1] * 4, person=[0, 1, 1, 0])
    metrics = evaluate(np.array([[4.0, 3, 2, 1]]), query, gallery)
    table = format_results_table(Comparison({"visual": metrics}, {}, None), "site")
    assert "mINP" in table and table.split()[-4:-2] == ["75.0", "50.0"]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.967, "1 s"), (-0.01, "0 s"), (-3.54, "−3.5 s"), (59.7, "1 min"), (130, "2 min 10 s"),
     (3599.8, "1 h"), (7199, "2 h"), (90_000, "1 d 1 h"), (np.nan, "")],
)  # fmt: skip
def test_format_duration_uses_the_two_largest_units(seconds, expected):
    assert TimeUnit(is_seconds=True).format_duration(seconds) == expected


def test_abbreviate_names_drops_the_words_that_long_names_share():
    names = [f"Building A, ground floor, {word} ceiling camera" for word in ("east", "west door")]
    assert [*abbreviate_names([*names, "gate"]).values()] == ["east", "west door", "gate"]


@pytest.mark.parametrize("position", [0, 9, 25, 40, 49])
def test_abbreviate_names_keeps_the_one_character_that_differs(position):
    names = ["x" * position + letter + "x" * (49 - position) for letter in "AB"]
    first, second = abbreviate_names(names).values()
    assert "A" in first and "B" in second and len(first) <= MAX_NAME_LENGTH


def test_abbreviate_names_numbers_labels_that_would_be_equal():
    assert [*abbreviate_names(["a\0b", "a b"]).values()] == ["a b", "a b (2)"]
