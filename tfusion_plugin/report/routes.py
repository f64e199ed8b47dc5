"""Summarizes the transitions between cameras as routes with transit-time distributions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from tfusion_plugin.model import FusionModel
from tfusion_plugin.report.units import UNITS, TimeUnit
from tfusion_plugin.transit import axis

MIN_TRAFFIC_FRACTION = 0.05
"""A pair of cameras is linked if it carries this fraction of the traffic of the quieter one."""
SAMPLES_PER_BIN = 8
"""Each bin of the linker's histograms becomes this many transit times, to avoid aliasing."""
HISTOGRAM_BIN_COUNT = 24


@dataclass(frozen=True, eq=False)
class Route:
    """The transitions from one camera to another.

    Attributes:
        source: The camera that people leave.
        target: The camera that they enter.
        transit_times: From exit to entry, ascending, shape [K]. Negative where the views overlap.
        weights: The number of transitions that have each transit time, shape [K].
    """

    source: str
    target: str
    transit_times: np.ndarray
    weights: np.ndarray

    @property
    def count(self) -> float:
        """The number of transitions."""
        return float(self.weights.sum())

    def compute_quantile(self, quantile: float = 0.5) -> float:
        """Compute a weighted quantile of the transit times, by default their median."""
        midpoints = self.weights.cumsum() - self.weights / 2
        return float(np.interp(quantile * self.count, midpoints, self.transit_times))


class TransitHistogram(NamedTuple):
    """The transit times of a camera pair, ready to be plotted."""

    edges: np.ndarray
    """[B + 1], in the unit `unit_name`."""
    counts: np.ndarray
    """[direction_count, B]."""
    unit_name: str


@dataclass(frozen=True, eq=False)
class CameraPair:
    """The one or two routes between two cameras, the more frequent direction first."""

    routes: tuple[Route, ...]

    @classmethod
    def list_linked(cls, routes: Sequence[Route]) -> list[Self]:
        """Group `routes`, sorted by descending count, into the pairs with significant traffic."""
        traffic: Counter[str] = Counter()
        routes_by_cameras: dict[frozenset[str], list[Route]] = {}
        for route in routes:
            routes_by_cameras.setdefault(frozenset((route.source, route.target)), []).append(route)
            traffic.update(dict.fromkeys((route.source, route.target), route.count))
        pairs = [
            cls(tuple(directions))
            for cameras, directions in routes_by_cameras.items()
            if sum(route.count for route in directions)
            > max(MIN_TRAFFIC_FRACTION * min(traffic[camera] for camera in cameras), 0.5)
        ]
        return sorted(pairs, key=lambda pair: -sum(route.count for route in pair.routes))

    def merge_directions(self) -> Route:
        """Pool both directions into one route, under the names of the more frequent one."""
        transit_times = np.concatenate([route.transit_times for route in self.routes])
        weights = np.concatenate([route.weights for route in self.routes])
        order, first = transit_times.argsort(), self.routes[0]
        return Route(first.source, first.target, transit_times[order], weights[order])

    def compute_histogram(self, unit: TimeUnit) -> TransitHistogram:
        """Bin each direction's transit times over a range that includes 0 and no far outlier."""
        quantiles = map(self.merge_directions().compute_quantile, (0.01, 0.25, 0.75, 0.99))
        low, lower_quartile, upper_quartile, high = quantiles
        margin = 3 * (upper_quartile - lower_quartile)
        low = min(max(low, lower_quartile - margin), 0)
        high = max(1.1 * min(high, upper_quartile + margin), 0)
        edges = np.linspace(low, high + (low == high), HISTOGRAM_BIN_COUNT + 1)
        counts = [np.histogram(r.transit_times, edges, weights=r.weights)[0] for r in self.routes]
        units = [(name, size) for name, size in UNITS if unit.is_seconds and high > 3 * size > 3]
        unit_name, unit_size = units[-1] if units else (unit.name, 1)
        return TransitHistogram(edges / unit_size, np.array(counts), unit_name)


def summarize_routes(transitions: pd.DataFrame) -> list[Route]:
    """Group `transitions` into routes, sorted by descending count.

    Args:
        transitions: The columns `from`, `to`, `gap` and optionally `weight`. Lines within one
            camera or without a `gap` are ignored.
    """
    transitions = transitions[transitions["from"] != transitions["to"]].dropna(subset="gap")
    transitions = transitions.assign(weight=transitions.get("weight", 1.0)).sort_values("gap")
    transit_times, weights = transitions[["gap", "weight"]].to_numpy(float).T
    routes = [
        Route(str(source), str(target), transit_times[indices], weights[indices])
        for (source, target), indices in transitions.groupby(["from", "to"]).indices.items()
    ]
    return sorted(routes, key=lambda route: (-route.count, route.source, route.target))


def summarize_model_routes(model: FusionModel) -> list[Route]:
    """Summarize the routes that `model` learned. Each link is weighted by its probability."""
    if model.linker is None:
        return []
    histograms = model.linker.transit.transits
    weights = np.repeat(histograms.counts[:, : axis.OVERFLOW_BIN], SAMPLES_PER_BIN, 1)
    route, sample = np.nonzero(weights)
    source, target = model.fusion.cameras[histograms.routes[route].T]
    position = (sample + 0.5) / SAMPLES_PER_BIN - 0.5 - axis.ZERO_BIN
    columns = {
        "from": source,
        "to": target,
        "gap": histograms.scale * np.sinh(position * axis.BIN_WIDTH),
        "weight": weights[route, sample] / SAMPLES_PER_BIN,
    }
    return summarize_routes(pd.DataFrame(columns))
