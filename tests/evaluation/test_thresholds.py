from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from tfusion_plugin import InputError
from tfusion_plugin.evaluation.thresholds import estimate_threshold_costs


def test_estimate_threshold_costs_equals_the_dense_computation(model, query, gallery):
    table = estimate_threshold_costs(model.index(gallery), gallery, query, [0.2, 0.5, 0.9])
    probability = expit(model.score(query, gallery)) * (query.camera[:, None] != gallery.camera)
    is_negative_pair = query.person[:, None] != gallery.person
    for threshold, row in table.iterrows():
        is_match = probability >= threshold
        expected = [
            is_match.sum(),
            (1 - probability[is_match]).sum(),
            is_negative_pair[is_match].sum(),
        ]
        assert_allclose(row, np.array(expected) / len(query), atol=0.005)
        assert row.wrong == pytest.approx(row.wrong_by_labels, abs=0.15 * row.matches)


def test_estimate_threshold_costs_needs_no_labels(model, gallery):
    subset = gallery.take(slice(300))
    index = model.index(subset)
    unlabelled_table = estimate_threshold_costs(index, replace(subset, person=None))
    assert unlabelled_table.equals(
        estimate_threshold_costs(index, subset).drop(columns="wrong_by_labels")
    )


def test_estimate_threshold_costs_rejects_a_percentage(model, gallery):
    subset = gallery.take(slice(20))
    with pytest.raises(InputError, match=r"between 0 and 1, got \[50\]"):
        estimate_threshold_costs(model.index(subset), subset, thresholds=[50])
