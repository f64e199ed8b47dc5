"""Selects and describes the people whom the report shows one by one, within fixed budgets."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from tfusion_plugin.report.periods import Periods
from tfusion_plugin.report.rendering import format_percent
from tfusion_plugin.report.units import DAY, TimeUnit

DOUBTFUL_CONFIDENCE = 0.5
"""Below this, an identity more likely has an error than none."""


@dataclass(frozen=True)
class JourneyLimits:
    """Bounds on the size of a page, which thereby does not grow with the site.

    Attributes:
        static_person_count: The people whom the page shows without its script.
        static_thumbnail_count: The thumbnails of those people, about 2 kB each.
        thumbnail_count: All thumbnails, including those that only the script shows.
        tracks_per_person: A longer journey is shown by this many of its first and last tracks.
        track_count: The tracks in the script's index. The named and the doubtful people are in
            it regardless.
    """

    static_person_count: int = 250
    static_thumbnail_count: int = 1000
    thumbnail_count: int = 2000
    tracks_per_person: int = 12
    track_count: int = 30_000


class JourneyTrack(NamedTuple):
    """One track, in the order of fields that the page's script reads."""

    row: int
    """The number by which the user knows its best sighting."""
    camera: int
    """An index into the page's list of cameras."""
    entry: float | None
    exit: float | None
    """Like `entry`, relative to the origin of the page's periods; None if unknown."""
    time_label: str
    step_label: str
    """The time since the person's earlier tracks ended, or that they overlap."""


class Journey(NamedTuple):
    """One person, in the order of fields that the page's script reads."""

    identity: int
    name: str
    note: str
    """The confidence and, where they apply, the number of visits and that one is cut short."""
    is_doubtful: bool
    tracks: list[JourneyTrack]

    def list_filter_classes(self, period_length: float) -> list[str]:
        """List the CSS classes `cI`, `tJ` and `cItJ` for being in camera I during period J."""
        classes = {f"c{track.camera}" for track in self.tracks}
        for _, camera, entry, exit_time, *_ in self.tracks:
            if entry is not None and exit_time is not None:
                for period in range(
                    int(entry // period_length), int(exit_time // period_length) + 1
                ):
                    classes |= {f"t{period}", f"c{camera}t{period}"}
        return sorted(classes)


@dataclass(frozen=True, eq=False)
class JourneySelection:
    """The parts of a site that fit a page.

    Attributes:
        indexed_identities: The people whom the script can show.
        static_identities: Those of them who are shown without the script.
        illustrated_tracks: The indices of the tracks that get a thumbnail.
    """

    indexed_identities: pd.Index
    static_identities: pd.Index
    illustrated_tracks: np.ndarray

    @classmethod
    def from_people(cls, people: pd.DataFrame, tracks: pd.DataFrame, limits: JourneyLimits) -> Self:
        """Select among `people`, which has a `name` and a `confidence` by identity.

        The static people are the named, then a random sample that prefers those who pass several
        cameras. The remaining thumbnails and the index go to the doubtful first.
        """
        by_person = tracks.groupby("identity")
        people = people.assign(
            is_named=people["name"] != "",
            is_doubtful=people["confidence"] < DOUBTFUL_CONFIDENCE,
            is_crossing=by_person["camera"].nunique() > 1,
            random_key=np.random.default_rng(0).random(len(people)),
            track_count=by_person.size(),
        ).sort_values(["is_named", "is_crossing", "random_key"], ascending=False)
        thumbnail_counts = people["track_count"].clip(upper=limits.tracks_per_person)
        people["is_static"] = (thumbnail_counts.cumsum() <= limits.static_thumbnail_count) & (
            np.arange(len(people)) < limits.static_person_count
        )
        priorities = ["is_static", "is_named", "is_doubtful"]
        people = people.sort_values(priorities, ascending=False, kind="stable")
        is_indexed = people["track_count"].cumsum() <= limits.track_count
        indexed = people.index[is_indexed | people[priorities].any(axis=1)]

        position, track_count = by_person.cumcount(), by_person["identity"].transform("size")
        is_elided = (
            np.minimum(position, track_count - 1 - position) >= limits.tracks_per_person // 2
        )
        rank = indexed.get_indexer(tracks["identity"])
        order = np.lexsort((rank, is_elided))
        illustrated = order[rank[order] >= 0][: limits.thumbnail_count]
        return cls(indexed, people.index[people["is_static"]], illustrated)


def describe_journeys(
    people: pd.DataFrame,
    tracks: pd.DataFrame,
    visits: pd.DataFrame,
    cameras: pd.Index,
    periods: Periods,
    unit: TimeUnit,
) -> list[Journey]:
    """Describe the people of `tracks`, in the order in which they appear.

    Args:
        people: Each identity's `name` and `confidence`.
        tracks: All tracks of some people, from `build_track_table`, with a column `row_id`.
        visits: The table from `build_visit_table`.
        cameras: The page's list of cameras.
        periods: The periods of the page's filter.
        unit: The unit of the timestamps.
    """
    times = (tracks[["entry", "exit"]] - periods.origin).round(6)
    times = times.astype(object).where(times.notna(), None)
    columns = zip(
        tracks["row_id"].tolist(),
        cameras.get_indexer(tracks["camera"]).tolist(),
        times["entry"],
        times["exit"],
        _format_time_labels(tracks, unit),
        _format_step_labels(tracks, unit),
        strict=True,
    )
    tracks_by_identity: dict[int, list[JourneyTrack]] = {}
    for identity, fields in zip(tracks["identity"].tolist(), columns, strict=True):
        tracks_by_identity.setdefault(identity, []).append(JourneyTrack(*fields))
    by_person = visits.groupby("identity")
    people = people.assign(visits=by_person.size(), is_cut_short=by_person["is_cut_short"].any())
    return [
        Journey(
            person.Index,
            person.name,
            format_percent(person.confidence)
            + f" · {person.visits} visits" * (person.visits > 1)
            + " · cut short" * person.is_cut_short,
            person.confidence < DOUBTFUL_CONFIDENCE,
            tracks_by_identity[person.Index],
        )
        for person in people.loc[[*tracks_by_identity]].itertuples()
    ]


def _format_time_labels(tracks: pd.DataFrame, unit: TimeUnit) -> list[str]:
    """Format each track's own first timestamp, with the date or the recording where needed."""
    timestamps = pd.Series(unit.convert_to_local(tracks["first_seen"]), tracks.index)
    if not unit.is_datetime:
        recordings = ("\nrec. " + tracks["recording"]).where(tracks["recording"] != "", "")
        return (unit.format_timestamps(timestamps) + recordings).tolist()
    day = timestamps // DAY
    is_new_day = (day.groupby(tracks["identity"]).diff() != 0) & (day.nunique() > 1)
    with_date = unit.format_timestamps(timestamps, "%d %b\n%H:%M:%S")
    return np.where(is_new_day, with_date, unit.format_timestamps(timestamps, "%H:%M:%S")).tolist()


def _format_step_labels(tracks: pd.DataFrame, unit: TimeUnit) -> list[str]:
    """Format the time from the end of each person's earlier tracks to the next track's start."""
    keys = [tracks["identity"], tracks["timeline"]]
    earlier_end = tracks["end"].groupby(keys).cummax().groupby(keys).shift()
    return [
        f"{'+' if transit_time < 0 else '→'}\n{unit.format_transit_time(transit_time)}"
        for transit_time in (tracks["start"] - earlier_end).tolist()
    ]
