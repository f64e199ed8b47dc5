"""Assembles the report: one HTML page on the people of a site."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfusion_plugin.linking.identities import Identities
from tfusion_plugin.linking.metrics import compute_idf1
from tfusion_plugin.linking.visits import find_stops
from tfusion_plugin.model import FusionModel
from tfusion_plugin.report import clocks, flows, stays
from tfusion_plugin.report.anonymous import MIN_GROUP_SIZE, AnonymousSummary
from tfusion_plugin.report.command_lines import format_command
from tfusion_plugin.report.fusion_diagnosis import FusionDiagnosis
from tfusion_plugin.report.graph_layout import GraphLayout
from tfusion_plugin.report.journeys import (
    DOUBTFUL_CONFIDENCE,
    JourneyLimits,
    JourneySelection,
    describe_journeys,
)
from tfusion_plugin.report.names import abbreviate_names
from tfusion_plugin.report.periods import Periods
from tfusion_plugin.report.rendering import write_page
from tfusion_plugin.report.review import CorrectionsFile, list_questions
from tfusion_plugin.report.routes import CameraPair, summarize_routes
from tfusion_plugin.report.thumbnails import ThumbnailReader
from tfusion_plugin.report.tracks import build_track_table
from tfusion_plugin.report.traffic import Occupancy, Traffic
from tfusion_plugin.report.units import DAY, TimeUnit
from tfusion_plugin.search import select_best_keyframes
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.time_zones import parse_time_zone

MAX_HISTOGRAM_COUNT = 12
MAX_EVALUATED_IDENTITY_COUNT = 50_000
"""IDF1 matches all people with all identities, which for more takes longer than all the rest."""
DEFAULT_LIMITS = JourneyLimits()


def write_report(
    sightings: Sightings,
    identities: Identities | None,
    title: str,
    path: Path,
    *,
    model: FusionModel | None = None,
    names: pd.Series | None = None,
    anonymous: bool = False,
    row_ids: np.ndarray | None = None,
    source_path: Path | None = None,
    options: Mapping[str, object] | None = None,
    corrections: pd.DataFrame | None = None,
    limits: JourneyLimits = DEFAULT_LIMITS,
) -> None:
    """Write the report on linked sightings. This neither links nor fits.

    Args:
        sightings: N rows. Without any, the page reports 0 people.
        identities: The result of linking them. It may be None if there are no rows.
        title: The page's heading.
        path: The HTML file to write.
        model: A fusion model, whose ranking the page then describes too.
        names: The names that the user gave, indexed by identity. By default `identities.names`.
        anonymous: Whether to show only aggregates of at least `MIN_GROUP_SIZE` people.
        row_ids: A registry's lasting row numbers, shape [N]. None for a feature file.
        source_path: The feature file or registry, for the commands that the page prints.
        options: The flags that those commands repeat, such as `{"--known": path}`.
        corrections: The lines of `--known`, which the file that the page saves repeats.
        limits: Bounds on the number of journeys and thumbnails.
    """
    unit = TimeUnit.from_sightings(sightings)
    if identities is None or not len(identities):
        write_page("empty.html", path, title=title, row_count=0 if anonymous else len(sightings))
        return
    tracks = build_track_table(sightings, identities, unit)
    visits = stays.build_visit_table(sightings, tracks, unit)
    context: dict[str, Any] = {
        "title": title,
        "unit": unit,
        "person_count": len(identities),
        "has_concatenated_recordings": tracks["recording"].nunique() > 1 and not unit.is_datetime,
    }
    if anonymous:
        write_page("anonymous.html", path, **context, **_summarize_groups(tracks, visits, unit))
        return

    labels = abbreviate_names(np.unique(sightings.camera))
    periods, thumbnails = Periods.from_tracks(tracks, unit), ThumbnailReader(sightings)
    site = _Site(sightings, identities, unit, tracks, visits, periods, labels)
    shown_row_ids = np.arange(len(sightings)) if row_ids is None else row_ids
    names = identities.names if names is None else names
    fusion = model and FusionDiagnosis.from_model(model, sightings, identities.track)
    context |= _count_people(site) | _trace_flows(site) | _diagnose_linking(site)
    context |= _list_journeys(site, names, shown_row_ids, thumbnails, limits) | {
        "sightings": sightings,
        "identities": identities,
        "camera_labels": labels,
        "row_ids": shown_row_ids,
        "min_group_size": 0,
        "fusion": fusion,
        "example_thumbnails": thumbnails.read_urls(fusion.iterate_rows()) if fusion else {},
        "names": names.to_dict(),
        "questions": list_questions(identities, thumbnails, shown_row_ids, unit),
        "corrections_file": CorrectionsFile.from_corrections(corrections, row_ids is not None),
    }
    context |= _format_commands(source_path, path, options or {}, row_ids is not None)
    context["unreadable_paths"] = thumbnails.report_unreadable()
    write_page("report.html", path, ["journeys.js", "corrections.js"], **context)


@dataclass(frozen=True, eq=False)
class _Site:
    """The inputs that the page's sections share."""

    sightings: Sightings
    identities: Identities
    unit: TimeUnit
    tracks: pd.DataFrame
    visits: pd.DataFrame
    periods: Periods
    camera_labels: dict[str, str]


def _format_commands(
    source_path: Path | None, report_path: Path, options: Mapping[str, object], is_registry: bool
) -> dict[str, str]:
    """Format the page's two commands, each up to the value that the page appends."""
    report_options = {**options, "--known": None, "--out": report_path}
    search_options = {**(report_options if is_registry else options), "--out": "person.html"}
    return {
        "search_command": format_command("search", source_path, search_options) + " --identity",
        "correction_command": format_command("report", source_path, report_options) + " --known",
    }


def _summarize_groups(tracks: pd.DataFrame, visits: pd.DataFrame, unit: TimeUnit) -> dict[str, Any]:
    """Build the context of `anonymous.html`."""
    summary = AnonymousSummary.from_tracks(tracks, visits, unit)
    labels = abbreviate_names(summary.cameras)
    routes = flows.tabulate_routes(summary.routes).rename(columns={"walks": "people"})
    return {
        "summary": summary,
        "camera_labels": labels,
        "min_group_size": MIN_GROUP_SIZE,
        "routes": routes.drop(columns=["lower_quartile", "upper_quartile"]),
        "graph": GraphLayout.from_routes(summary.routes, labels, unit),
    }


def _count_people(site: _Site) -> dict[str, Any]:
    """Build the context of the first screen, the traffic, the stays and the returns."""
    tracks, visits, unit = site.tracks, site.visits, site.unit
    start, end = tracks["entry"].min(), tracks["exit"].max()
    has_dates = unit.is_datetime and start <= end
    divisions = [site.periods] + [Periods.from_hours_of_day()] * bool(
        has_dates and end - start > DAY
    )
    durations = visits["duration"].dropna()
    return {
        "date_range": unit.format_timestamps([start, end], "%Y-%m-%d %H:%M") if has_dates else None,
        "camera_count": tracks["camera"].nunique(),
        "crossing_count": (tracks.groupby("identity")["camera"].nunique() > 1).sum(),
        "traffic": [Traffic.from_tracks(tracks, periods).trim_periods() for periods in divisions],
        "occupancy": Occupancy.from_visits(visits, tracks, unit),
        "visit_count": len(durations),
        "cut_short_count": visits["is_cut_short"].sum(),
        "stay_quartiles": durations.quantile([0.25, 0.5, 0.75]).tolist() if durations.any() else [],
        "stays": stays.tabulate_stays(visits, unit),
        "days": stays.tabulate_days(tracks) if has_dates else pd.DataFrame(),
        "returning_count": (visits.groupby("identity").size() > 1).sum(),
    }


def _trace_flows(site: _Site) -> dict[str, Any]:
    """Build the context of the flows, and of the diagnosis of their transit times."""
    stops = find_stops(site.tracks, site.tracks["visit"].to_numpy())
    transitions = flows.list_transitions(site.tracks, stops)
    routes = summarize_routes(transitions)
    return {
        "routes": flows.tabulate_routes(routes),
        "whole_routes": flows.tabulate_whole_routes(stops, site.visits),
        "overlaps": flows.tabulate_overlaps(site.tracks),
        "graph": GraphLayout.from_routes(routes, site.camera_labels, site.unit),
        "camera_pairs": CameraPair.list_linked(routes)[:MAX_HISTOGRAM_COUNT],
        "regularity": clocks.TransitRegularity.from_transitions(transitions, site.tracks),
    }


def _diagnose_linking(site: _Site) -> dict[str, Any]:
    """Build the context of the clocks, and of the comparison with the file's labels."""
    person, identities = site.sightings.person, site.identities
    overlapping_cameras = clocks.list_overlapping_cameras(identities)
    ground_truth = None
    if person is not None and person.max() >= 0 and len(identities) <= MAX_EVALUATED_IDENTITY_COUNT:
        ground_truth = {
            "person_count": len(np.unique(person[person >= 0])),
            "idf1": compute_idf1(person, identities.identity),
        }
    return {
        "overlapping_cameras": overlapping_cameras,
        "clocks": clocks.tabulate_clocks(site.tracks, overlapping_cameras, site.unit),
        "unassigned_count": (identities.identity < 0).sum(),
        "ground_truth": ground_truth,
    }


def _list_journeys(
    site: _Site,
    names: pd.Series,
    row_ids: np.ndarray,
    thumbnails: ThumbnailReader,
    limits: JourneyLimits,
) -> dict[str, Any]:
    """Build the context of the journeys."""
    tracks, identities = site.tracks, site.identities
    people = pd.DataFrame({"confidence": identities.confidence}, np.unique(tracks["identity"]))
    people["name"] = names.astype(str).reindex(people.index, fill_value="")
    selection = JourneySelection.from_people(people, tracks, limits)
    tracks = tracks[tracks["identity"].isin(selection.indexed_identities)]
    rows = select_best_keyframes(site.sightings, identities.track, tracks.index.to_numpy())
    urls = thumbnails.read_urls(rows[tracks.index.isin(selection.illustrated_tracks)])
    tracks, cameras = tracks.assign(row_id=row_ids[rows]), pd.Index([*site.camera_labels])
    journeys = describe_journeys(people, tracks, site.visits, cameras, site.periods, site.unit)
    static_identities = {*selection.static_identities}
    table = identities.people()
    if site.unit.time_zone:
        zone = parse_time_zone(site.unit.time_zone)
        for column in ("first_seen", "last_seen"):
            table[column] = table[column].dt.tz_localize("UTC").dt.tz_convert(zone)
    table = table.assign(known_as=people["name"].to_numpy()) if people["name"].any() else table
    return {
        "journeys": journeys,
        "static_journeys": [
            journey for journey in journeys if journey.identity in static_identities
        ],
        "thumbnails": {int(row_ids[row]): url for row, url in urls.items()},
        "people": table[table["identity"].isin(selection.indexed_identities)],
        "periods": site.periods,
        "doubtful_confidence": DOUBTFUL_CONFIDENCE,
        "tracks_per_person": limits.tracks_per_person,
    }
