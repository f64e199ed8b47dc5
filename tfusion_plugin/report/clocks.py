"""Describes the linker's use of time: its clock offsets, and how informative transit times are."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from tfusion_plugin.linking.identities import Identities
from tfusion_plugin.report.units import TimeUnit

MIN_ROUTE_TRANSITION_COUNT = 4
MAX_ROUTE_COUNT = 200
MIN_TRANSITION_COUNT = 16
"""Fewer transitions, of a site or of one camera, give no verdict."""
MIN_TRACK_COUNT = 50
"""A site of this many tracks without enough transitions is irregular: its times may be wrong."""
MIN_LIFT = 3.0
"""The linker prefers plausible transit times, so even random times give a lift slightly above 1."""
MAX_IMBALANCE, MAX_TRANSIT_TIME_RATIO = 0.8, 20
"""Beyond both, a camera's clock is suspect: the difference of its entries and exits over their sum,
and its median transit time over that of the other cameras."""
MIN_REGULAR_FRACTION = 0.25
"""A site or a camera is regular if this fraction of its transitions is on regular routes."""


@dataclass(frozen=True)
class TransitRegularity:
    """Whether people take regular times between the cameras.

    Attributes:
        lift: How many times as often two tracks are one person's if their time delta is typical
            of the route, as two random tracks of those cameras. A route is regular from
            `MIN_LIFT`. This is the lift of the regular routes, or of all if the site is irregular.
        is_regular: Whether enough of the transitions are on regular routes.
        irregular_cameras: The cameras of a regular site whose routes are not regular, or whose
            clock seems to have an uncorrected offset.
    """

    lift: float
    is_regular: bool
    irregular_cameras: list[str]

    @classmethod
    def from_transitions(cls, transitions: pd.DataFrame, tracks: pd.DataFrame) -> Self | None:
        """Measure the regularity of `transitions`, or return None for a very small site."""
        routes = sorted(transitions.groupby(["from", "to"])["gap"], key=lambda item: -len(item[1]))
        by_camera = dict(iter(tracks.dropna(subset="start").groupby("camera")))
        lines = [
            (a, b, len(gaps), *_count_typical_matches(by_camera[a], by_camera[b], gaps))
            for (a, b), gaps in routes[:MAX_ROUTE_COUNT]
            if len(gaps) >= MIN_ROUTE_TRANSITION_COUNT and a != b
        ]
        table = pd.DataFrame(lines, columns=["from", "to", "count", "observed", "expected"])
        if table["count"].sum() < MIN_TRANSITION_COUNT:
            has_many_tracks = len(by_camera) > 1 and tracks["start"].count() >= MIN_TRACK_COUNT
            return cls(np.nan, False, []) if has_many_tracks else None
        # A single match within a narrow range of deltas can be chance.
        is_regular_route = table["observed"] >= (MIN_LIFT * table["expected"]).clip(lower=2)
        table["excess"] = table["count"] * (is_regular_route - MIN_REGULAR_FRACTION)
        observed, expected = table[is_regular_route][["observed", "expected"]].sum()
        if table["excess"].sum() < 0 or observed < MIN_TRANSITION_COUNT / 2:
            return cls(table["observed"].sum() / max(table["expected"].sum(), 1), False, [])
        cameras = table.melt(["count", "excess"], ["from", "to"], value_name="camera")
        cameras = cameras.groupby("camera")[["count", "excess"]].sum()
        is_irregular = (cameras["count"] >= MIN_TRANSITION_COUNT) & (cameras["excess"] < 0)
        suspects = {*cameras.index[is_irregular], *_find_offset_cameras(transitions)}
        return cls(observed / expected, True, sorted(suspects))


def _find_offset_cameras(transitions: pd.DataFrame) -> list[str]:
    """Find the cameras that people nearly only enter or only leave, and unusually slowly.

    That is how a clock looks whose offset the linker had too few people to establish.
    """
    cameras = []
    entry_counts, exit_counts = (transitions[end].value_counts() for end in ("to", "from"))
    totals = entry_counts.add(exit_counts, fill_value=0)
    imbalance = entry_counts.sub(exit_counts, fill_value=0).abs() / totals
    for camera in totals.index[(totals >= MIN_TRANSITION_COUNT) & (imbalance > MAX_IMBALANCE)]:
        is_involved = (transitions[["from", "to"]] == camera).any(axis=1)
        gaps = transitions["gap"].abs()
        if gaps[is_involved].median() > MAX_TRANSIT_TIME_RATIO * gaps[~is_involved].median():
            cameras.append(camera)
    return cameras


def _count_typical_matches(
    sources: pd.DataFrame, targets: pd.DataFrame, transit_times: pd.Series
) -> tuple[float, float]:
    """Count one person's pairs of a source and a target track at a typical time delta.

    Typical means within the quartiles of `transit_times`. The source tracks form two folds, and
    each is tested with the quartiles of the other, so that a few random deltas cannot look regular.

    Returns:
        The observed count, and the count expected if time said nothing about identity.
    """
    starts = np.sort(targets["start"])
    keys = np.sort(targets["identity"] + 1j * targets["start"])  # complex sorts lexicographically
    track_counts = sources["identity"].map(targets["identity"].value_counts()).fillna(0).to_numpy()
    identity, end = sources["identity"].to_numpy(), sources["end"].to_numpy()
    # The index of `transit_times` is the source track of each transition.
    fold_of_transition = np.arange(len(transit_times)) % 2
    fold = np.zeros(len(sources), int)
    fold[sources.index.get_indexer(transit_times.index)] = fold_of_transition
    quartiles = [np.quantile(transit_times[fold_of_transition != k], [0.25, 0.75]) for k in (0, 1)]
    low, high = end + np.array(quartiles)[fold].T
    observed = keys.searchsorted(identity + 1j * high, "right") - keys.searchsorted(
        identity + 1j * low
    )
    window_counts = starts.searchsorted(high, "right") - starts.searchsorted(low)
    return float(observed.sum()), float(track_counts @ window_counts / len(targets))


def list_overlapping_cameras(identities: Identities) -> list[str]:
    """List the cameras that the linker matched by people's positions on a common ground plane."""
    if (linkage := identities.linkage) is None:
        return []
    return sorted({*linkage.cameras[linkage.linker.overlaps.cameras].astype(str).ravel().tolist()})


def tabulate_clocks(
    tracks: pd.DataFrame, overlapping_cameras: list[str], unit: TimeUnit
) -> pd.DataFrame:
    """Tabulate the `offset` that the linker added to each `camera` and `recording`.

    `timeline` counts from 1. `aligned_by` is `positions` for the `overlapping_cameras`, and else
    `transit times`, or empty where the timestamps were used as they are.
    """
    by_clock = tracks.dropna(subset="start").groupby(["camera", "recording"])
    clocks = by_clock.agg(timeline=("timeline", "first"), offset=("offset", "median")).reset_index()
    is_overlapping = clocks["camera"].isin(overlapping_cameras)
    offset = (
        clocks["offset"].round(1).where(is_overlapping, clocks["offset"].map(unit.round_offset))
    )
    return clocks.assign(
        timeline=clocks["timeline"].rank(method="dense").astype(int),
        offset=offset + 0.0,  # turns -0.0 into 0.0
        aligned_by=np.select([is_overlapping, offset != 0], ["positions", "transit times"], ""),
    )
