"""Σ-net's protocol for noisy labels (Table 3)."""

import numpy as np


def add_label_noise(person: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Replace a random `fraction` of the labels `person` [N], numbered from 0, with other ids."""
    person_count, rng = person.max() + 1, np.random.default_rng(seed)
    noisy_rows = rng.choice(len(person), round(fraction * len(person)), replace=False)
    noisy = person.copy()
    noisy[noisy_rows] = (
        person[noisy_rows] + rng.integers(1, max(person_count, 2), len(noisy_rows))
    ) % person_count
    return noisy
