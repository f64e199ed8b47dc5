import numpy as np
import pytest
from torch.utils.data import DataLoader

from tfusion_plugin import InputError
from tfusion_plugin.data.spatiotemporal import (
    IdentityGroups,
    RankTriplets,
    Shuffled,
    SpatioTemporalSampler,
)


@pytest.fixture(scope="module")
def groups(train):
    return IdentityGroups(train.person, train.camera, train.time)


def sample_epoch(sampler):
    return np.array(list(sampler))


def test_identity_groups_maximize_cameras_and_distinct_images(train, groups):
    sampler = SpatioTemporalSampler(groups, 32)
    rows = sample_epoch(sampler)
    assert len(rows) == len(sampler) == len(train) // 32 * 32
    for group in rows.reshape(-1, 4):
        (person,) = set(train.person[group])
        person_cameras = train.camera[train.person == person]
        assert len(set(train.camera[group])) == min(len(set(person_cameras)), 4)
        assert len(set(group)) == min(len(person_cameras), 4)


def test_identity_groups_space_frames_evenly_in_time():
    time = np.random.default_rng(0).permutation(40)
    rows = sample_epoch(SpatioTemporalSampler(IdentityGroups([0] * 40, [0] * 40, time), 4))
    assert (np.diff(np.sort(time[rows].reshape(-1, 4))) == 10).all()


def test_identity_groups_batch_simultaneous_people(train, groups):
    first_rows = sample_epoch(SpatioTemporalSampler(groups, 16))[::4]

    def compute_median_time_delta(rows):
        return np.median(np.abs(np.diff(train.time[rows.reshape(-1, 4)])))

    assert (
        compute_median_time_delta(first_rows)
        < compute_median_time_delta(np.random.default_rng(0).permutation(first_rows)) / 4
    )
    assert np.mean([len(set(train.person[batch])) for batch in first_rows.reshape(-1, 4)]) > 3.9


def test_identity_groups_skip_unlabelled_images():
    groups = IdentityGroups([-1, 5, -1, 5, 2], list("abcde"), [np.nan] * 5, size=2)
    assert set(SpatioTemporalSampler(groups, 2, min_batches=20)) == {1, 3, 4}


def test_rank_triplets_pair_top_n_with_next_n_in_random_order():
    ranking = (np.arange(600)[:, None] + np.arange(1, 11)) % 600
    rows = sample_epoch(SpatioTemporalSampler(RankTriplets(ranking), 6)).reshape(-1, 3)
    ranks = (rows[:, 1:] - rows[:, :1]) % 600
    assert set(ranks.min(1)) == {1, 2, 3, 4, 5} and set(ranks.max(1)) == {6, 7, 8, 9, 10}
    assert 0.4 < (ranks[:, 0] < ranks[:, 1]).mean() < 0.6
    assert len(set(rows[:, 0])) == len(rows)


@pytest.mark.filterwarnings("ignore:.*use of fork")  # a forked worker need not import torch
@pytest.mark.parametrize("workers", [0, 1])
def test_sampler_epochs_depend_on_seed_and_epoch(train, groups, workers):
    sampler = SpatioTemporalSampler(groups, 32, seed=3)
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(range(len(train)), 32, sampler=sampler, **options)
    first, second = (np.concatenate(list(loader)) for _ in range(2))
    sampler.set_epoch(1)
    assert (sample_epoch(sampler) == second).all() and (first != second).any()
    assert (sample_epoch(SpatioTemporalSampler(groups, 32, seed=4)) != first).any()


def test_sampler_shards_form_single_process_batches(groups):
    samplers = [SpatioTemporalSampler(groups, 32, rank=rank, processes=2) for rank in range(2)]
    single_process = sample_epoch(SpatioTemporalSampler(groups, 32))
    assert (
        np.hstack([sample_epoch(s).reshape(-1, 16) for s in samplers]).ravel() == single_process
    ).all()
    assert len(samplers[0]) == len(single_process) // 2


def test_sampler_rejects_batch_of_partial_groups(groups):
    with pytest.raises(InputError, match="multiple of 4"):
        SpatioTemporalSampler(groups, 30)


def test_shuffled_draws_without_replacement():
    rows = np.arange(10, 20)
    drawn = [*SpatioTemporalSampler(Shuffled(rows), 5, min_batches=5)]
    assert sorted(drawn[:10]) == sorted(drawn[10:20]) == [*rows] and drawn[:10] != drawn[10:20]
    assert len({*drawn[20:]}) == 5
