"""The mAP gain from using the variance to select and to weight a track's images.

    python benchmarks/pooling.py SIGMA.npz

A track is all gallery images of one person in one recording of one camera. Each track is a query
against the others.
"""

import sys

import numpy as np
import pandas as pd
import torch
from tabulate import tabulate

from tfusion_plugin import Sightings, evaluate
from tfusion_plugin.arrays import l2_normalize, sum_by_group
from tfusion_plugin.labels import encode_clocks
from tfusion_plugin.retrieval.visual import build_visual_scores

RANDOM_DRAW_COUNT = 5


def main() -> None:
    gallery = Sightings.load(sys.argv[1]).part("gallery")
    gallery = gallery.take(
        np.bincount(gallery.person)[gallery.person] < len(gallery) // 20
    )  # no distractors
    track_key = gallery.person * len(gallery) + encode_clocks(gallery)[1]
    _, first_row, track = np.unique(track_key, return_index=True, return_inverse=True)
    tracks, variance, rng = (
        gallery.take(first_row),
        gallery.compute_uncertainty(),
        np.random.default_rng(0),
    )

    def compute_map(weight: np.ndarray | float) -> float:
        means = torch.from_numpy(sum_by_group(l2_normalize(gallery.features), track, weight=weight))
        return evaluate(build_visual_scores(means, means), tracks, tracks).mAP

    def select_lowest(key: np.ndarray, count: int) -> np.ndarray:
        return pd.Series(key).groupby(track).rank(method="first").to_numpy() <= count

    table = [["all, weighted", compute_map(1), compute_map(1 / variance)]]
    for count in (1, 3):
        random_maps = [
            compute_map(select_lowest(rng.random(len(gallery)), count))
            for _ in range(RANDOM_DRAW_COUNT)
        ]
        table.append(
            [
                f"{count}, selected",
                np.mean(random_maps),
                compute_map(select_lowest(variance, count)),
            ]
        )
    print(f"{len(tracks)} tracks of {len(gallery)} images")
    print(tabulate(table, ["images", "mAP without the variance", "with it"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
