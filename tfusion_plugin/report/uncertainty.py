"""Σ-net's plots: accuracy under corruption, its Gaussians after t-SNE, and extreme variances."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse
from sklearn.manifold import TSNE

from tfusion_plugin.data.images import read_image
from tfusion_plugin.losses.gaussian import Gaussian
from tfusion_plugin.report.plots import create_figure
from tfusion_plugin.sightings import Sightings

MAX_PRIOR_COUNT = 10
MAX_POSTERIOR_COUNT = 15
SAMPLES_PER_GAUSSIAN = 100
"""The paper draws 2,000, for which t-SNE takes minutes."""
EXTREME_IMAGE_COUNT = 12


def draw_corruption_curves(table: pd.DataFrame, path: Path) -> None:
    """Plot mAP and, as in Fig. 4, the mean variance against the level of each corruption.

    Args:
        table: The columns `model`, `damage`, `level`, `mAP` and optionally `variance`.
        path: The image file to write.
    """
    corruptions = [name for name in table["damage"].unique() if name != "none"] or ["none"]
    metrics = [metric for metric in ("mAP", "variance") if metric in table]
    with create_figure(path, max(3.2 * len(corruptions), 5), 2.8 * len(metrics)) as figure:
        grid = figure.subplots(len(metrics), len(corruptions), squeeze=False, sharey="row")
        for (row, column), axes in np.ndenumerate(grid):
            metric, corruption = metrics[row], corruptions[column]
            for model, results in table.groupby("model", sort=False):
                results = results[results["damage"].isin(["none", corruption])]
                levels = [f"{level:g}" if level else "none" for level in results["level"]]
                axes.plot(levels, results[metric], marker="o", label=model)
            axes.set(xlabel=corruption.replace("_", " "), ylabel="" if column else metric)
        grid[0, 0].legend()


def draw_gaussians(priors: Gaussian | None, sightings: Sightings, path: Path) -> None:
    """Plot Fig. 3: the posteriors of one random person's images, and some people's `priors`."""
    assert sightings.person is not None and sightings.variance is not None
    person = np.random.default_rng(0).choice(np.unique(sightings.person))
    rows = np.flatnonzero(sightings.person == person)[:MAX_POSTERIOR_COUNT]
    variances = sightings.variance[rows]
    means = sightings.features[rows, : variances.shape[1]]
    panels = {f"Posteriors of {len(rows)} images of person {person}": (means, variances)}
    if priors is not None:
        indices = np.random.default_rng(0).permutation(len(priors.mean))[:MAX_PRIOR_COUNT]
        panels[f"Priors of {len(indices)} people"] = (
            priors.mean.numpy()[indices],
            priors.variance.numpy()[indices],
        )
    with create_figure(path, 4.5 * len(panels), 4.5) as figure:
        figure.supxlabel("Dots: samples of each Gaussian after t-SNE. Ellipses: one deviation.")
        for index, (title, gaussians) in enumerate(panels.items(), 1):
            _draw_projection(figure.add_subplot(1, len(panels), index, title=title), *gaussians)


def draw_extreme_images(sightings: Sightings, path: Path) -> None:
    """Show the images of the lowest mean variance above those of the highest."""
    variance = sightings.compute_uncertainty()
    assert variance is not None and sightings.path is not None
    order, count = variance.argsort(), min(EXTREME_IMAGE_COUNT, len(variance))
    with create_figure(path, 0.9 * EXTREME_IMAGE_COUNT, 4.4) as figure:
        figure.suptitle("The images of the lowest variance, and below them those of the highest")
        for index, row in enumerate([*order[:count], *order[::-1][:count]], 1):
            axes = figure.add_subplot(2, count, index, title=f"{variance[row]:.2f}")
            axes.imshow(read_image(sightings.path[row]))
            axes.set_axis_off()


def _draw_projection(axes: Axes, means: np.ndarray, variances: np.ndarray) -> None:
    """Sample each Gaussian, project all samples together by t-SNE, and outline each one's."""
    shape = len(means), SAMPLES_PER_GAUSSIAN, means.shape[1]
    noise = np.random.default_rng(0).standard_normal(shape)
    samples = means[:, None] + np.sqrt(variances)[:, None] * noise
    projection = TSNE(random_state=0, max_iter=300).fit_transform(np.concatenate(samples))
    for index, points in enumerate(np.split(projection, len(means))):
        axes.scatter(points[:, 0], points[:, 1], s=3, color=f"C{index}")
        axes.add_patch(Ellipse(points.mean(0), *2 * points.std(0), color=f"C{index}", alpha=0.25))
    axes.set(xticks=[], yticks=[])
