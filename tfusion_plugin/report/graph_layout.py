"""Computes the geometry of the camera graph, which both the page and the plot draw.

All lengths are in points, from the top left corner. Text sizes are estimated, as the page's fonts
are unknown.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from textwrap import wrap
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import pdist, squareform

from tfusion_plugin.report.routes import CameraPair, Route
from tfusion_plugin.report.units import TimeUnit

MAX_PAIR_COUNT = 24
"""The arrows of more camera pairs cannot be told apart."""
NODE_SPACING, MARGIN = np.array([120, 84]), np.array([48, 26])
"""Horizontal and vertical: between the two nearest nodes, and around all nodes."""
MAX_EXTENT = 10
"""The graph's largest width and height, in units of `NODE_SPACING`."""
CHARACTER_SIZE = np.array([5.8, 11])
"""The mean width and the line height of 9-point text."""
MAX_LINE_LENGTH = 12
CURVATURE = 0.13
"""Separates the arrows of a pair's two directions, as a fraction of their length."""
LABEL_POSITIONS = 0.5, 0.4, 0.6, 0.3, 0.7
"""The fractions of the distance between two nodes at which their label is tried, in order."""
STRESS_ITERATION_COUNT = 300


class TextBox(NamedTuple):
    """Centred lines of text, and the rectangle behind them."""

    lines: list[str]
    centre: np.ndarray
    size: np.ndarray

    @classmethod
    def from_lines(cls, lines: list[str], centre: np.ndarray, padding: float) -> Self:
        """Estimate the size of `lines`, with `padding` on every side."""
        character_counts = max(map(len, lines)), len(lines)
        return cls(lines, centre, CHARACTER_SIZE * character_counts + 2 * padding)

    def is_near(self, points: np.ndarray, margin: np.ndarray | float) -> np.ndarray:
        """Return whether each of `points` [..., 2] is within `margin` of the rectangle."""
        return (np.abs(points - self.centre) < self.size / 2 + margin).all(-1)


class Arrow(NamedTuple):
    """A route, as a filled polygon [V, 2]."""

    polygon: np.ndarray
    opacity: float


@dataclass(frozen=True, eq=False)
class GraphLayout:
    """Cameras as nodes, routes as arrows, and each pair's median transit time as a label."""

    size: np.ndarray
    nodes: list[TextBox]
    arrows: list[Arrow]
    labels: list[TextBox]
    caption: str

    @classmethod
    def from_routes(
        cls, routes: Sequence[Route], camera_labels: Mapping[str, str], unit: TimeUnit
    ) -> Self | None:
        """Lay out the busiest linked pairs of `routes`, or return None if there is no such pair."""
        all_pairs = CameraPair.list_linked(routes)
        if not (pairs := all_pairs[:MAX_PAIR_COUNT]):
            return None
        positions = _position_cameras([pair.merge_directions() for pair in pairs])
        nodes = {
            camera: TextBox.from_lines(wrap(camera_labels[camera], MAX_LINE_LENGTH) or [""], xy, 5)
            for camera, xy in positions.items()
        }
        max_count = max(pair.routes[0].count for pair in pairs)
        arrows: list[Arrow] = []
        labels: list[TextBox] = []
        for pair in pairs:
            directions = [route for route in pair.routes if route.count >= 0.5] or pair.routes[:1]
            for route in directions:
                ends = nodes[route.source], nodes[route.target]
                arrows += _shape_arrow(*ends, route.count / max_count, len(directions) > 1)
            route = pair.merge_directions()
            text = unit.format_transit_time(route.compute_quantile()).removesuffix(" units")
            obstacles = [*nodes.values(), *labels]
            labels += _fit_label(text, positions[route.source], positions[route.target], obstacles)
        caption = "Width: traffic. Label: typical transit time"
        caption += "." if unit.is_seconds else f", in {unit.name}."
        if len(pairs) < len(all_pairs):
            caption += f" The busiest {len(pairs)} of {len(all_pairs)} pairs."
        size = np.max([*positions.values()], 0) + MARGIN
        return cls(size, [*nodes.values()], arrows, labels, caption)


def _position_cameras(routes: Sequence[Route]) -> dict[str, np.ndarray]:
    """Position the cameras by stress majorization, with shorter edges for busier `routes`.

    Edge lengths ignore transit times, so that the nodes of nearby cameras do not collide.
    """
    cameras, ends = np.unique(
        np.array([(r.source, r.target) for r in routes], object), return_inverse=True
    )
    lengths = np.zeros((len(cameras), len(cameras)))
    lengths[*ends.reshape(-1, 2).T] = [2 - (r.count / routes[0].count) ** 0.25 for r in routes]
    distances = shortest_path(lengths, directed=False)
    distances[np.isinf(distances)] = 1 + distances[np.isfinite(distances)].max()

    centring = np.eye(len(cameras)) - 1 / len(cameras)
    eigenvalues, eigenvectors = np.linalg.eigh(-centring @ distances**2 @ centring / 2)
    points = eigenvectors[:, -2:] * eigenvalues[-2:].clip(0) ** 0.5  # classical scaling
    points += np.random.default_rng(0).normal(0, 0.05, points.shape)  # separates symmetric nodes
    for power in (1, 0.6):  # the first untangles the edges, and the second evens out the spacing
        points = _minimize_stress(points, distances**power)

    points = points @ np.linalg.svd(points - points.mean(0))[2].T
    points -= points.min(0)
    points /= np.clip(pdist(points).min(), points.max() / MAX_EXTENT, points.max() / 2)
    return dict(zip(cameras.tolist(), points * NODE_SPACING + MARGIN, strict=True))


def _minimize_stress(points: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Move `points` [C, 2] towards the target `distances` [C, C] by the SMACOF iteration."""
    weights = squareform(squareform(distances, checks=False) ** -2)
    inverse_laplacian = np.linalg.pinv(np.diag(weights.sum(1)) - weights)
    for _ in range(STRESS_ITERATION_COUNT):
        ratios = weights * distances / squareform(pdist(points)).clip(1e-9)
        points = inverse_laplacian @ (np.diag(ratios.sum(1)) - ratios) @ points
    return points


def _shape_arrow(source: TextBox, target: TextBox, weight: float, is_curved: bool) -> list[Arrow]:
    """Return the arrow between two nodes, or none if they touch. `weight` is from 0 to 1."""
    rotation, chord = np.array([[0, 1], [-1, 0]]), target.centre - source.centre
    fraction = np.linspace(0, 1, 200)[:, None]
    bulge = 2 * CURVATURE * is_curved * fraction * (1 - fraction)
    curve = source.centre + fraction * chord + bulge * (chord @ rotation)
    curve = curve[~source.is_near(curve, 3) & ~target.is_near(curve, 3)]
    width = 0.8 + 5 * weight
    shaft = curve[np.linalg.norm(curve - curve[-1:], axis=1) > width + 7]
    if len(shaft) < 2:
        return []
    shaft = shaft[np.unique(np.linspace(0, len(shaft) - 1, 10).astype(int))]
    normals = np.gradient(shaft, axis=0) @ rotation
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    barb = (width / 2 + 3) * normals[-1]
    head = [shaft[-1] + barb, curve[-1], shaft[-1] - barb]
    polygon = [*(shaft + width / 2 * normals), *head, *(shaft - width / 2 * normals)[::-1]]
    return [Arrow(np.array(polygon), 0.45 + 0.45 * weight)]


def _fit_label(
    text: str, source: np.ndarray, target: np.ndarray, obstacles: Sequence[TextBox]
) -> list[TextBox]:
    """Return `text` at the first position between two points that is free, or nothing."""
    for fraction in LABEL_POSITIONS:
        label = TextBox.from_lines([text], source + fraction * (target - source), 1)
        if not any(box.is_near(label.centre, label.size / 2 + 2) for box in obstacles):
            return [label]
    return []
