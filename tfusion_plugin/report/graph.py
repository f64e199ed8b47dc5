"""Plots the camera graph to an image file."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import fill

from matplotlib.patches import Polygon

from tfusion_plugin.report.graph_layout import GraphLayout
from tfusion_plugin.report.names import abbreviate_names
from tfusion_plugin.report.plots import BLUE, NO_ROUTES_MESSAGE, create_figure
from tfusion_plugin.report.routes import Route
from tfusion_plugin.report.units import TimeUnit

POINTS_PER_INCH = 72
MIN_WIDTH, CAPTION_HEIGHT = 340, 32
"""In points."""


def draw_camera_graph(routes: Sequence[Route], unit: TimeUnit, path: str | Path) -> None:
    """Plot an arrow for each route, as wide as its traffic, and each pair's median transit time."""
    cameras = [camera for route in routes for camera in (route.source, route.target)]
    if not (layout := GraphLayout.from_routes(routes, abbreviate_names(cameras), unit)):
        with create_figure(path, 6, 1) as figure:
            figure.suptitle(NO_ROUTES_MESSAGE)
        return
    width, height = max(layout.size[0], MIN_WIDTH), layout.size[1] + CAPTION_HEIGHT
    left = (layout.size[0] - width) / 2
    with create_figure(path, width / POINTS_PER_INCH, height / POINTS_PER_INCH) as figure:
        figure.set_layout_engine("none")
        figure.supxlabel(fill(layout.caption, 64), size=9)
        axes = figure.add_axes((0, 0, 1, 1), xlim=(left, left + width), ylim=(height, 0))
        axes.set_axis_off()
        for arrow in layout.arrows:
            axes.add_patch(Polygon(arrow.polygon, color=BLUE, alpha=arrow.opacity, linewidth=0))
        for boxes, colour, background, padding in (
            (layout.nodes, "white", "#1d2730", 0.45),
            (layout.labels, "black", "white", 0.15),
        ):
            style = {"boxstyle": f"round,pad={padding}", "facecolor": background, "linewidth": 0}
            for lines, (x, y), _ in boxes:
                axes.text(x, y, "\n".join(lines), c=colour, bbox=style, ha="center", va="center")
