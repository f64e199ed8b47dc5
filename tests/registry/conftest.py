import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tfusion_plugin import Registry
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.registry.config import RegistryConfig

MONDAY = np.datetime64("2026-03-16T00:00:00", "us")


@pytest.fixture(scope="package")
def day():
    """Two hours of 80 easily separable people, with date-times, sorted by the tracks' ends."""
    rows = simulate(Site(cameras=4, people=80, images=4, noise=0.6, look_alikes=1))
    rows = rows.take(np.bincount(rows.track)[rows.track] > 1)
    ends = np.zeros(rows.track.max() + 1)
    np.maximum.at(ends, rows.track, rows.time)
    rows = rows.take(np.lexsort((rows.time, ends[rows.track])))
    time = MONDAY + (rows.time * 1e6).astype("timedelta64[us]")
    return replace(rows, time=time, recording=None, split=None, network="one")


@pytest.fixture(scope="package")
def template_path(day, tmp_path_factory):
    with Registry(path := tmp_path_factory.mktemp("registry") / "site.db") as registry:
        registry.add(day)
    return path


@pytest.fixture
def path(template_path, tmp_path):
    """The path of a registry that stores `day`."""
    return shutil.copy(template_path, tmp_path / "site.db")


@pytest.fixture
def config():
    """Skips the estimation of clock offsets, since the clocks of `day` are synchronized."""
    return RegistryConfig(min_fit_track_count=10**6)


@pytest.fixture
def registry(path, config):
    with Registry(path, config=config) as opened:
        yield opened


@pytest.fixture
def repeat_visits(day):
    """A function that repeats some people's tracks `hours` later, with new noise."""

    def shift_tracks(people, hours=24.0):
        rows = day.take(np.isin(day.person, people))
        rng, shift = np.random.default_rng(abs(int(hours))), np.timedelta64(int(hours * 3600), "s")
        noise = rng.normal(0, 0.06, (day.track.max() + 1, 64))[rows.track]
        return replace(rows, features=rows.features + noise, time=rows.time + shift)

    return shift_tracks


@pytest.fixture
def run_sql(path):
    """A function that executes a statement on `path`, through a connection of its own."""

    def execute_statement(statement):
        with closing(sqlite3.connect(path)) as connection, connection:
            return connection.execute(statement).fetchall()

    return execute_statement


@pytest.fixture
def read_file_bytes(path):
    """A function that reads `path` and its journal."""
    return lambda: b"".join(file.read_bytes() for file in path.parent.glob(path.name + "*"))
