import numpy as np
from numpy.testing import assert_array_equal

from tfusion_plugin.data.simulator import Site, simulate


def test_simulate_depends_only_on_seed():
    first, again, other = (simulate(Site(people=20, seed=seed)) for seed in (1, 1, 2))
    assert_array_equal(first.features, again.features)
    assert not np.array_equal(first.time[:9], other.time[:9])


def test_simulate_separates_train_and_test_people(train, query, gallery):
    assert not set(train.person) & {*query.person, *gallery.person}


def test_simulate_uses_requested_transit_time():
    site = simulate(Site(cameras=2, visits=2, images=1, transit=50))
    times = site.time[np.argsort(site.person)].reshape(-1, 2)
    assert 47 < np.median(np.ptp(times, axis=1)) < 53
