from dataclasses import replace

import numpy as np
import pytest
from ground_plane import CORRIDOR, make_corridor_paths, record_paths

from tfusion_plugin import identify

CHANGE_TIME = 3 * 3600


@pytest.fixture(scope="module")
def corridor():
    """72 people pass three cameras within six hours."""
    rng = np.random.default_rng(0)
    site = record_paths(make_corridor_paths(range(72), 300, rng), CORRIDOR, rng)
    return replace(site, box=None)


@pytest.fixture(scope="module", params=[3600, -3600], ids=["forward", "back"])
def clock_step(request, corridor):
    is_after = (corridor.camera == 2) & (corridor.time > CHANGE_TIME)
    time = corridor.time + request.param * is_after
    return request.param, time[is_after].min(), identify(replace(corridor, time=time))


def test_identify_reports_a_clock_change(clock_step):
    step, timestamp, identities = clock_step
    (change,) = identities.clock_changes
    assert change.camera == "2"
    assert change.step == pytest.approx(step, abs=15)
    assert change.timestamp == pytest.approx(timestamp, abs=1)


def test_identify_corrects_the_durations_after_a_clock_change(clock_step):
    duration = clock_step[2].people()["duration"]  # 60 m at 1.3 m/s
    assert len(duration) == pytest.approx(72, abs=1)
    assert duration.between(30, 75).mean() > 0.95


def test_identify_reports_no_change_of_steady_clocks(corridor):
    assert identify(corridor).clock_changes == ()


def test_identify_takes_no_hourly_return_for_a_clock_change():
    rng = np.random.default_rng(0)
    paths = make_corridor_paths(range(40), 300, rng)
    returns = [path.assign(time=path["time"] + 3750) for path in paths[20:]]
    site = replace(record_paths(paths + returns, CORRIDOR, rng), box=None)
    assert identify(site).clock_changes == ()
