"""Plots written to image files: transit times, TFusion's sweep of α and β, and its rounds."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tfusion_plugin.report.names import abbreviate_names
from tfusion_plugin.report.routes import CameraPair, Route
from tfusion_plugin.report.units import TimeUnit
from tfusion_plugin.storage.atomic import write_atomically

MAX_PANEL_COUNT = 36
MAX_LEGEND_NAME_LENGTH = 16
NO_ROUTES_MESSAGE = "Nobody is followed from one camera to another"
BLUE, ORANGE = "#2a6f97", "#d9822b"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # camera names are never parsed as TeX
    "font.size": 9,
    "figure.constrained_layout.hspace": 0.08,
}


@contextmanager
def create_figure(path: str | Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of `width` by `height` inches, and save it to `path` on exit."""
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure((width, height), dpi=130, layout="constrained")
        yield figure
        with write_atomically(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:] or "png")


def draw_transits(routes: Sequence[Route], unit: TimeUnit, path: str | Path) -> None:
    """Plot a histogram of transit times for each linked pair of cameras."""
    pairs = CameraPair.list_linked(routes)
    panel_count = min(len(pairs), MAX_PANEL_COUNT)
    column_count = int(np.ceil(max(panel_count, 1) ** 0.5))
    row_count = max(-(-panel_count // column_count), 1)
    cameras = [camera for route in routes for camera in (route.source, route.target)]
    labels = abbreviate_names(cameras, MAX_LEGEND_NAME_LENGTH)
    with create_figure(path, max(3.0 * column_count, 6), 1.9 * row_count + 0.5) as figure:
        title = "From leaving one camera to entering the next" if pairs else NO_ROUTES_MESSAGE
        if panel_count < len(pairs):
            title += f", the busiest {panel_count} of {len(pairs)} pairs"
        figure.suptitle(title)
        for index, pair in enumerate(pairs[:panel_count], 1):
            axes = figure.add_subplot(row_count, column_count, index)
            _draw_transit_histogram(axes, pair, labels, unit)


def _draw_transit_histogram(
    axes: Axes, pair: CameraPair, labels: Mapping[str, str], unit: TimeUnit
) -> None:
    """Draw the transit times of both directions of `pair` as stacked histograms."""
    edges, counts, unit_name = pair.compute_histogram(unit)
    baseline = np.zeros(len(edges) - 1)
    for route, top, colour in zip(pair.routes, counts.cumsum(0), (BLUE, ORANGE), strict=False):
        median = unit.format_transit_time(route.compute_quantile())
        label = f"{labels[route.source]} → {labels[route.target]}: {median}"
        axes.stairs(top, edges, baseline=baseline, fill=True, color=colour, label=label)
        baseline = top
    axes.legend(
        loc="lower left", bbox_to_anchor=(0, 1), frameon=False, borderpad=0, borderaxespad=0
    )
    axes.set(xlabel=f"transit time ({unit_name})", ylabel="walks", xlim=edges[[0, -1]])
    axes.locator_params(axis="x", nbins=5)
    axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    axes.spines[["top", "right"]].set_visible(False)


def draw_sweep(rank1: Mapping[tuple[float, float], float], path: str | Path) -> None:
    """Plot TFusion's Fig. 5: `rank1`, given by (α, β), against α, with a line for each β."""
    with create_figure(path, 5.5, 3.8) as figure:
        axes = figure.add_subplot(xlabel="α", ylabel="rank-1 (%)", title="Eq. 11 under α and β")
        for beta in sorted({beta for _, beta in rank1}):
            points = [(alpha, value) for (alpha, b), value in rank1.items() if b == beta]
            axes.plot(*zip(*points, strict=True), marker="o", label=f"β = {beta:g}")
        axes.legend()


def draw_rounds(results: Mapping[int, Mapping[str, Any]], path: str | Path) -> None:
    """Plot TFusion's Fig. 6 from `results[round][method][metric]`, as in `results.json`."""
    with create_figure(path, 8, 3.4) as figure:
        for index, (metric, label) in enumerate((("rank1", "rank-1"), ("mAP", "mAP")), 1):
            axes = figure.add_subplot(1, 2, index, xlabel="round", ylabel=f"{label} (%)")
            for method in results[max(results)]:
                points = [(n, row[method][metric]) for n, row in results.items() if method in row]
                axes.plot(*zip(*points, strict=True), marker="o", label=method)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
