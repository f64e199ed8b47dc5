import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tfusion_plugin import InputError
from tfusion_plugin.data.samplers import PairSampler, shard_batches


@given(st.lists(st.integers(0, 6), max_size=40).filter(lambda people: len(set(people)) > 1))
def test_pair_sampler_alternates_positive_and_negative_pairs(people):
    indices = list(sampler := PairSampler(people))
    assert len(indices) == len(sampler) == len(people) - len(people) % 2
    assert len(set(indices[0::2])) == len(indices) // 2
    for pair_index, (first, second) in enumerate(np.reshape(indices, (-1, 2))):
        assert (people[first] == people[second]) == (pair_index % 2 == 0)
        assert first != second or people.count(people[first]) == 1


def test_pair_sampler_covers_all_pairs_reproducibly():
    sampler = PairSampler([5, 9, 5, 9, 5, 2])
    torch.manual_seed(0)
    epochs = [list(sampler) for _ in range(300)]
    pairs = {(first, second) for first, second in np.reshape(epochs, (-1, 2)) if first != second}
    assert len(pairs) == 6 * 5
    torch.manual_seed(0)
    assert list(sampler) == epochs[0]


def test_pair_sampler_rejects_single_person():
    with pytest.raises(InputError, match="two people"):
        PairSampler([3, 3])


def test_shard_batches_partitions_each_batch():
    shards = [shard_batches([[0, 1, 2, 3], [4, 5, 6, 7]], rank, 2) for rank in (0, 1)]
    assert shards == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
