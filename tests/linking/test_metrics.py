import motmetrics
import numpy as np
import pytest
from sklearn.metrics import pair_confusion_matrix

from tfusion_plugin.linking.metrics import compute_idf1, compute_pairwise_f1


@pytest.fixture(params=range(3))
def labels(request):
    rng = np.random.default_rng(seed := request.param)
    person = rng.integers(8, size=80)
    return person, np.where(rng.random(80) < 0.6, person // 2, rng.integers(-seed // 2, 14, 80))


def test_idf1_equals_motmetrics(labels):
    frames = motmetrics.MOTAccumulator(auto_id=True)
    for person, identity in zip(*labels, strict=True):
        count = int(identity >= 0)
        frames.update([person], [identity] * count, np.zeros((1, count)))
    expected = motmetrics.metrics.create().compute(frames, metrics=["idf1"])["idf1"].item()
    assert compute_idf1(*labels) == pytest.approx(expected)


def test_pairwise_f1_equals_scikit_learn(labels):
    person, identity = labels
    with_singletons = np.where(identity < 0, 100 + np.arange(80), identity)
    (_, false), (missed, true) = pair_confusion_matrix(person, with_singletons)
    assert compute_pairwise_f1(person, identity) == pytest.approx(
        2 * true / (2 * true + false + missed)
    )


def test_idf1_adds_up_over_groups_that_share_no_identity():
    rng = np.random.default_rng(0)
    person, identity = rng.integers(8, size=40), rng.integers(-1, 8, 40)
    offset, tiled = np.repeat(rng.permutation(700) * 8, 40), np.tile(identity, 700)
    copies = np.tile(person, 700) + offset, np.where(tiled < 0, -1, tiled + offset)
    assert compute_idf1(*copies) == pytest.approx(compute_idf1(person, identity))


def test_idf1_is_zero_without_identities():
    assert compute_idf1(np.arange(40) % 8, np.full(40, -1)) == 0
