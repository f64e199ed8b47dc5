"""A site's time zone travels from the manifest to the feature file and the registry."""

from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from tfusion_plugin import Registry, Sightings
from tfusion_plugin.data.manifest import parse_manifest
from tfusion_plugin.report.units import TimeUnit


@pytest.mark.parametrize(
    ("cells", "date_format", "expected"),
    [
        (["2026-03-16T08:00+01:00", *["2026-03-30T08:00+02:00"] * 2], "", "+02:00"),
        (["Mon, 16 Mar 2026 08:00:21 -0330"], "", "-0330"),
        (["+0900 2026.03.16 08.00.21"], "%z %Y.%m.%d %H.%M.%S", "+0900"),
        (["2026-03-16T08:00Z"], "", None),
        (["2026-03-16 08-00-21"], "", None),
    ],
)
def test_parse_manifest_finds_the_commonest_offset(tmp_path, cells, date_format, expected):
    paths = [f"{index}.png" for index in range(len(cells))]
    for path in paths:
        (tmp_path / path).touch()
    table = pd.DataFrame({"path": paths, "camera": "door", "time": cells})
    assert parse_manifest(table, tmp_path, "site.csv", date_format).time_zone == expected


@pytest.fixture
def tokyo():
    times = [datetime(2026, 3, 16, hour, tzinfo=ZoneInfo("Asia/Tokyo")) for hour in (8, 9)]
    with pytest.warns(UserWarning, match="timezones"):
        return Sightings(np.eye(2), ["door"] * 2, times)


def test_sightings_keep_the_zone_through_concatenation_and_a_file(tokyo, tmp_path):
    Sightings.concatenate([tokyo.take(0), tokyo.take(1)]).save(tmp_path / "site.npz")
    assert Sightings.load(tmp_path / "site.npz").time_zone == "Asia/Tokyo"


def test_registry_keeps_the_zone(tokyo, tmp_path):
    with Registry(tmp_path / "site.db") as registry:
        registry.add(tokyo)
        assert registry.read()[0].time_zone == "Asia/Tokyo"


def test_convert_to_local_follows_daylight_saving_time():
    unit = TimeUnit(is_datetime=True, is_seconds=True, time_zone="Europe/Berlin")
    times = np.array(["2026-03-28T08:00", "2026-03-30T08:00", "NaT"], "M8[s]")
    texts = unit.format_timestamps(unit.convert_to_local(times), "%H:%M")
    assert texts == ["09:00", "10:00", "time unknown"]
