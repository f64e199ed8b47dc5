import pytest

from tfusion_plugin import identify
from tfusion_plugin.data.simulator import Site, simulate


@pytest.fixture(scope="session")
def dense_site():
    return simulate(Site(cameras=4, people=30, duration=300, frame_rate=5, noise=1.1))


@pytest.fixture(scope="session")
def dense_identities(dense_site):
    return identify(dense_site)
