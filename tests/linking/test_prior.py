from types import SimpleNamespace

import numpy as np
import pytest

from tfusion_plugin.geometry.motion import Edges
from tfusion_plugin.linking.prior import Prior, _PairIndex

ODDS, RETURN_ODDS = np.array([30.0, 0.5, 8, 200, 3]), 0.01
SEQUENCE = Edges(np.arange(5), np.arange(1, 6), ODDS)


def score_edges(edges, label, background_odds=RETURN_ODDS):
    """Score the merge of the clusters 0 and 1 of six tracklets."""
    prior = SimpleNamespace(edges=edges)  # the only field that the method reads
    pairs = _PairIndex(np.array([0]), np.array([1]), max(label) + 1)
    odds = np.array([RETURN_ODDS]), np.array([background_odds])
    return Prior._score_edges(prior, np.array(label), pairs, *odds).item()


@pytest.mark.parametrize("label", [[0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 0, 1], [0, 1, 1, 2, 0, 1]])
def test_score_edges_of_a_sequence_is_the_sum_of_its_new_links(label):
    new_links = [index for index in range(5) if {*label[index : index + 2]} == {0, 1}]
    expected = sum(np.log(1 + ODDS[index] / RETURN_ODDS) for index in new_links)
    assert score_edges(SEQUENCE, label) == pytest.approx(expected)


def test_score_edges_compares_one_link_with_a_return_and_the_others_with_the_background():
    expected = np.log(1 + 200 / RETURN_ODDS) + np.log(1 + np.array([30, 0.5, 8, 3]) / 0.2).sum()
    assert score_edges(SEQUENCE, [0, 1, 0, 1, 0, 1], background_odds=0.2) == pytest.approx(expected)


def test_score_edges_gives_little_for_a_second_successor_and_predecessor():
    edges = Edges(np.array([0, 2, 0]), np.array([1, 3, 3]), np.full(3, 100.0))
    assert score_edges(edges, [0, 0, 1, 1, 2, 2]) == pytest.approx(np.log(2), abs=1e-3)
