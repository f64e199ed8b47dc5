"""A pair sampler with a chosen epoch length and fraction of positive pairs."""

from collections.abc import Iterator, Sequence

import torch

from tfusion_plugin.data.samplers import PairSampler


class MixedPairSampler(PairSampler):
    """Draws `pair_count` pairs per epoch, of which `positive_fraction` show one identity."""

    def __init__(self, labels: Sequence[int], pair_count: int, positive_fraction: float) -> None:
        super().__init__(labels)
        self.pair_count = pair_count or len(labels) // 2
        self.positive_count = round(positive_fraction * self.pair_count)
        # `PairSampler` alternates positive and negative pairs, so one of each takes four rows.
        self._row_count = len(labels)
        self._source = PairSampler([*labels] * (2 if len(labels) < 4 else 1))

    def __len__(self) -> int:
        return 2 * self.pair_count

    def __iter__(self) -> Iterator[int]:
        negative_count = self.pair_count - self.positive_count
        draw_count = -(-max(self.positive_count, negative_count) // (len(self._source) // 4))
        draws = torch.tensor([[*self._source] for _ in range(draw_count)]).unflatten(1, (-1, 2))
        positives = draws[:, 0::2].flatten(0, 1)[: self.positive_count]
        negatives = draws[:, 1::2].flatten(0, 1)[:negative_count]
        pairs = torch.cat([positives, negatives])[torch.randperm(self.pair_count)]
        return iter((pairs.flatten() % self._row_count).tolist())
