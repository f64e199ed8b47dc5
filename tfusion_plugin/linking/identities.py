"""The result of linking: an identity for each row, and tables of the tracks and the people."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from tfusion_plugin.geometry.motion import estimate_site_time_unit
from tfusion_plugin.linking.linker import Linker
from tfusion_plugin.linking.visits import assign_visits, find_stops, format_routes
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.tracklets import Tracklets

MAX_PAUSE_UNITS = 2.0
"""A person whose boxes pause for less than this many time units has not left the camera."""


class Linkage(NamedTuple):
    """The tracklets, clusters and parameters behind an `Identities`, for later queries."""

    tracklets: Tracklets
    clusters: Partition
    tracklet: np.ndarray
    """[N]: each row's tracklet."""
    linker: Linker
    cameras: np.ndarray
    """[C]: the name of each of the linker's cameras."""


class ClockChange(NamedTuple):
    """A step of one camera's clock during the recording.

    Attributes:
        camera: The camera's name.
        timestamp: The start of the first track after the step, on that camera's clock.
        step: The amount by which the clock was set forward, in seconds for date-times.
    """

    camera: str
    timestamp: float
    step: float


@dataclass(frozen=True, eq=False, repr=False)
class Identities:
    """The identities of N sightings, which show P people. `len()` gives P.

    Attributes:
        identity: Each row's identity, shape [N], numbered from 0 in order of first appearance.
            Corrections and registries keep numbers stable, so theirs can have gaps. A static false
            positive or an unassigned fragment has the identity -1.
        track: Each row's index in `tracks`, shape [N]; -1 for a row without an identity.
        tracks: A row for each track, sorted by start. The columns are `identity`, `camera`,
            `first_seen` and `last_seen` on that camera's clock, and `start` and `end` on the common
            clock of the track's `timeline`.
        confidence: The probability that an identity has all of one person's tracks and no others,
            shape [P], in ascending order of identity.
        split: The number of the tracker's ids that were split.
        clock_changes: The clock steps that were detected and corrected.
        linkage: The linker's state, from which searches and review questions are computed.
        names: The names that `known` gave, indexed by identity.
        is_seconds: Whether the times count seconds, as date-times and the times of videos do.

    Examples:
        >>> from tfusion_plugin import Sightings, identify
        >>> sightings = Sightings(np.eye(2)[[0, 0, 1]], ["door", "hall", "door"], [0, 9, 4])
        >>> identities = identify(sightings, known=["Ann", "Ann", "Bob"])
        >>> identities.people()["cameras"].tolist()
        ['door > hall', 'door']
    """

    identity: np.ndarray
    track: np.ndarray
    tracks: pd.DataFrame
    confidence: np.ndarray
    split: int = 0
    clock_changes: tuple[ClockChange, ...] = ()
    linkage: Linkage | None = None
    names: pd.Series = field(default_factory=lambda: pd.Series(dtype=object))
    is_seconds: bool = False

    @classmethod
    def create_empty(cls) -> Self:
        """Create the identities of no sightings."""
        columns = "identity", "camera", "first_seen", "last_seen", "start", "end", "timeline"
        tracks = pd.DataFrame(columns=columns, dtype=int)
        return cls(np.zeros(0, int), np.zeros(0, int), tracks, np.zeros(0))

    def __len__(self) -> int:
        """Return the number of people."""
        return len(self.confidence)

    @property
    def count_range(self) -> tuple[int, int]:
        """The lower and the upper bound on the true number of people.

        The margin is the expected number of wrong identities plus two standard deviations.
        """
        error_count = float((1 - self.confidence).sum())
        margin = math.ceil(error_count + 2 * math.sqrt(error_count) - 0.2)
        return max(len(self) - margin, min(len(self), 1)), min(len(self) + margin, len(self.tracks))

    def people(self) -> pd.DataFrame:
        """Summarize each person.

        Returns:
            A row for each identity, with the columns `identity`, `first_seen`, `last_seen`,
            `duration`, `cameras` (the route), `tracks` (their number), `confidence` and `visits`.
            A visit ends with its timeline or, if `is_seconds`, after 10 hours unseen. `duration` is
            the total length of the visits. In the route, `+` joins cameras that see the person at
            the same time.
        """
        tracks = self.tracks
        by_person = tracks.groupby("identity")
        last = tracks.sort_values("end", kind="stable").groupby("identity")["last_seen"].last()
        visits = tracks.groupby(assign_visits(tracks, self.is_seconds))
        durations = (visits["end"].max() - visits["start"].min()).groupby(
            visits["identity"].first()
        )
        columns = {
            "first_seen": by_person["first_seen"].first(),
            "last_seen": last,
            "duration": durations.sum(min_count=1).round(6),
            "cameras": format_routes(find_stops(tracks, tracks["identity"].to_numpy(int))),
            "tracks": by_person.size(),
            "confidence": self.confidence.round(3),
            "visits": durations.size(),
        }
        return pd.DataFrame(columns).rename_axis("identity").reset_index()

    def transits(self) -> pd.DataFrame:
        """List the transitions of each person from one track to the next.

        Returns:
            A row for each transition, with the columns `identity`, `from`, `to` and `gap`. The
            `gap` is the time from exit to entry. It is negative where views overlap, and NaN
            between two timelines.
        """
        tracks = self.tracks
        previous = tracks.reset_index().groupby("identity")["index"].shift().dropna().astype(int)
        before, after = tracks.loc[previous].set_axis(previous.index), tracks.loc[previous.index]
        gap = (after["start"] - before["end"]).where(after["timeline"] == before["timeline"])
        columns = {"identity": after["identity"], "from": before["camera"], "to": after["camera"]}
        return pd.DataFrame(columns | {"gap": gap})


def group_into_tracks(tracklets: Tracklets, label: np.ndarray) -> Partition:
    """Join the tracklets that have one `label` [T] and one clock, and no absence between them."""
    before, after = Partition.from_labels(label).split_by_key(tracklets.clock).consecutive_pairs
    unit = estimate_site_time_unit(tracklets)
    is_near = tracklets.start[after] - tracklets.end[before] < MAX_PAUSE_UNITS * unit
    is_joined = (tracklets.track[before] == tracklets.track[after]) | (is_near & np.isfinite(unit))
    return Partition.from_edges(len(label), before[is_joined], after[is_joined])
