import numpy as np
import pytest
from PIL import Image

from tfusion_plugin.data.corruptions import ERASING_FILL, PROTOCOLS, Corruption
from tfusion_plugin.data.label_noise import add_label_noise

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 100, (128, 64, 3), np.uint8))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_corruption_is_deterministic_and_grows_with_level(protocol):
    def measure_correlation(level):
        corrupted = Corruption(protocol, level)(NOISE)
        assert corrupted == Corruption(protocol, level)(NOISE)
        return np.corrcoef(np.ravel(NOISE), np.ravel(corrupted))[0, 1]

    assert (np.diff([1, *map(measure_correlation, PROTOCOLS[protocol][1])]) < 0).all()


def test_motion_blur_is_horizontal_or_vertical():
    dot = np.zeros((21, 21, 3), np.uint8)
    dot[10, 10] = 250
    lines = [np.array(Corruption("motion_blur", 5, s)(Image.fromarray(dot))) for s in range(12)]
    assert {tuple(np.ptp(line[..., 0].nonzero(), axis=1)) for line in lines} == {(0, 4), (4, 0)}
    assert {line.max() for line in lines} == {50}


@pytest.mark.parametrize("fraction", [0.1, 0.4])
def test_erasing_covers_requested_fraction(fraction):
    for seed in range(20):
        erased = np.array(Corruption("erasing", fraction, seed)(NOISE)) == ERASING_FILL
        assert erased.mean() == pytest.approx(fraction, abs=0.01)


def test_add_label_noise_changes_exact_fraction():
    person = np.arange(1000) % 7
    noisy = add_label_noise(person, 0.1, seed=1)
    assert (noisy != person).sum() == 100
    assert {*noisy} == {*person}


def test_add_label_noise_depends_only_on_seed():
    person = np.arange(1000) % 7
    noisy = add_label_noise(person, 0.1, seed=1)
    assert (noisy == add_label_noise(person, 0.1, 1)).all()
    assert (noisy != add_label_noise(person, 0.1, 2)).any()
