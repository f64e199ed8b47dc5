import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from tfusion_plugin.report.graph import draw_camera_graph
from tfusion_plugin.report.plots import draw_transits
from tfusion_plugin.report.routes import summarize_routes
from tfusion_plugin.report.units import TimeUnit

SECONDS = TimeUnit(is_seconds=True)


def build_routes(camera_pairs):
    lines = [(source, target, 5.0 + n) for source, target in camera_pairs for n in range(3)]
    return summarize_routes(pd.DataFrame(lines, columns=["from", "to", "gap"]))


@pytest.mark.parametrize("draw", [draw_transits, draw_camera_graph])
def test_plots_show_routes_only_if_there_are_some(draw, tmp_path):
    def count_blue_pixels(routes):
        draw(routes, SECONDS, tmp_path / "plot.png")
        pixels = imread(tmp_path / "plot.png")
        return (pixels[..., 2] - pixels[..., 0] > 0.2).sum()

    assert count_blue_pixels(build_routes([(r"$\nonsense{$", "东\0")])) > 1000
    assert count_blue_pixels([]) == 0


@pytest.mark.parametrize("topology", ["star", "line", "islands"])
def test_draw_camera_graph_overlaps_no_text(topology, tmp_path, monkeypatch):
    get_neighbour = {
        "star": lambda n: 0,
        "line": lambda n: n - 1,
        "islands": lambda n: n - 1 - (n % 3 == 0) * 20,
    }[topology]
    pairs = [(f"north gate {get_neighbour(n)}", f"north gate {n}") for n in range(1, 10)]
    texts = []
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, *_, **__: texts.extend(figure.axes[0].texts)
    )
    routes = build_routes(pairs + [pair[::-1] for pair in pairs])
    draw_camera_graph(routes, SECONDS, tmp_path / "graph.png")
    boxes = [text.get_window_extent() for text in texts]
    assert len(boxes) > 16 and all(box.count_overlaps(boxes) == 1 for box in boxes)
