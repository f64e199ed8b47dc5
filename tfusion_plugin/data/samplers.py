"""The pair sampler of siamese training, and the sharding of batches across processes."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import Sampler

from tfusion_plugin.errors import InputError


class PairSampler(Sampler[int]):
    """A sampler whose consecutive indices form alternating positive and negative pairs.

    An epoch is as long as the dataset: a random half of the images each get a partner. A person's
    only image is paired with itself, under another augmentation.
    """

    def __init__(self, people: Sequence[int]) -> None:
        _, self.person, self.count = np.unique(people, return_inverse=True, return_counts=True)
        if len(self.count) < 2:
            raise InputError("Pairs need two people or more in the training split. Add some.")
        self.by_person = np.argsort(self.person, kind="stable")

    def __len__(self) -> int:
        return len(self.person) // 2 * 2

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        # Positions in `by_person`, where each person's images are contiguous.
        image_count = len(self.person)
        anchor = rng.permutation(image_count)[: image_count // 2]
        person = self.person[self.by_person[anchor]]
        count, end = self.count[person], np.cumsum(self.count)[person]
        start = end - count
        positive = start + (anchor - start + rng.integers(1, np.maximum(count, 2))) % count
        negative = (end + rng.integers(image_count - count)) % image_count
        partner = np.where(np.arange(len(anchor)) % 2, negative, positive)
        return iter(self.by_person[np.stack([anchor, partner], 1).ravel()].tolist())


def shard_batches(batches: Iterable[list[int]], rank: int, processes: int) -> list[list[int]]:
    """Return process `rank`'s slice of each batch. All processes must pass the same `batches`.

    Sharding the batches instead of the dataset preserves the sampler's groups: concatenated in rank
    order, the slices equal the batch of a single process.
    """
    return [batch[rank * (n := len(batch) // processes) : (rank + 1) * n] for batch in batches]
