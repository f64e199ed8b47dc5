"""Assembles the HTML page of a search's matches."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from tfusion_plugin.linking.identities import Identities
from tfusion_plugin.report.rendering import write_page
from tfusion_plugin.report.thumbnails import LARGE_SIZE, ThumbnailReader
from tfusion_plugin.report.units import DAY, TimeUnit
from tfusion_plugin.sightings import Sightings

MAX_MATCH_COUNT = 500
MIN_ODDS_RATIO, MAX_ODDS_RATIO = 1.5, 1000
"""The range of odds ratios that the page states as a number."""


def write_matches(
    gallery: Sightings,
    identities: Identities,
    query: Sightings,
    matches: pd.DataFrame,
    title: str,
    path: Path,
    row_ids: np.ndarray,
) -> None:
    """Write the first `MAX_MATCH_COUNT` of `matches` with their thumbnails.

    Args:
        gallery: The N rows that were searched.
        identities: The result of linking them.
        query: The sightings that were sought.
        matches: A table from `Matcher.describe_matches`. If it has a column `own`, the query is a
            person, and each line stands for a whole track.
        title: The page's heading.
        path: The HTML file to write.
        row_ids: The numbers by which the user knows the rows, shape [N].
    """
    unit, is_person = TimeUnit.from_sightings(gallery), "own" in matches
    omitted_count, matches = max(len(matches) - MAX_MATCH_COUNT, 0), matches[:MAX_MATCH_COUNT]
    rows = matches.index.to_numpy()
    starts = ends = unit.convert_to_local(gallery.get_timestamps()[rows])
    if is_person:
        tracks = identities.tracks.reset_index(drop=True).reindex(identities.track[rows])
        starts, ends = (
            np.where(tracks.index >= 0, unit.convert_to_local(tracks[column]), starts)
            for column in ("first_seen", "last_seen")
        )
    reader = ThumbnailReader(gallery)
    urls = reader.read_urls(rows, LARGE_SIZE)
    query_urls = {} if is_person else ThumbnailReader(query).read_urls([0], LARGE_SIZE)
    lines = matches.assign(
        row_id=row_ids[rows],
        thumbnail=[urls.get(row, "") for row in rows],
        time_label=_format_intervals(starts, ends, unit),
        appearance_probability=expit(matches["appearance"]),
        timing_label=matches["timing"].map(_describe_log_odds),
    )
    write_page(
        "matches.html",
        path,
        title=title,
        unit=unit,
        is_person=is_person,
        query_camera=str(query.camera[0]),
        query_time=unit.format_timestamps(unit.convert_to_local(query.get_timestamps()))[0],
        query_thumbnail=query_urls.get(0, ""),
        matches=lines.to_dict("records"),
        omitted_count=omitted_count,
        unreadable_paths=reader.report_unreadable(),
    )


def _format_intervals(starts: np.ndarray, ends: np.ndarray, unit: TimeUnit) -> list[str]:
    """Format local timestamps [M] as "START to END", or as one time where they are equal."""
    start_texts, end_texts = unit.format_timestamps(starts), unit.format_timestamps(ends)
    is_same_day = starts // DAY == ends // DAY
    short_texts = np.where(is_same_day, unit.format_timestamps(ends, "%H:%M:%S"), end_texts)
    return [
        start if start == end else f"{start} to {short_end}"
        for start, end, short_end in zip(start_texts, end_texts, short_texts, strict=True)
    ]


def _describe_log_odds(log_odds: float) -> str:
    """Describe the effect of adding `log_odds`, as in "12× more likely"."""
    if not abs(log_odds) > 0:
        return "not used"
    ratio = np.exp(min(abs(log_odds), np.log(MAX_ODDS_RATIO)))
    if ratio < MIN_ODDS_RATIO:
        return "says little"
    prefix = "over " if ratio > MAX_ODDS_RATIO - 1 else ""
    return f"{prefix}{ratio:,.0f}× {'more' if log_odds > 0 else 'less'} likely"
