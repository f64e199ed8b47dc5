from dataclasses import replace

import numpy as np

from tfusion_plugin import Sightings
from tfusion_plugin.evaluation.robustness import corrupt_half, evaluate_queries


def test_evaluate_queries_computes_the_auroc_of_the_variance():
    gallery = Sightings(np.eye(2), [1, 1], person=[0, 1])
    query = Sightings(
        np.eye(2)[[0, 0, 0, 0, 0]], [0] * 5, person=[0, 0, 1, 1, 7], variance=[1, 3, 2, 4, 0]
    )
    assert evaluate_queries(query, gallery, "cosine") == {
        "rank-1": 50,
        "mAP": 75,
        "variance": 2,
        "AUROC": 0.75,
    }


def test_corrupt_half_replaces_half_of_the_rows_and_keeps_their_order():
    clean = Sightings(np.zeros((40, 1)), np.arange(40))
    mixed = corrupt_half(clean, [replace(clean, features=clean.features + n) for n in (1, 2)], 0)
    assert (mixed.camera == clean.camera).all()
    assert (mixed.features == 0).sum() == 20
    assert {*mixed.features.flat} == {0, 1, 2}
