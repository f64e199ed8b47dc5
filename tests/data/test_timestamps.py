from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfusion_plugin import InputError
from tfusion_plugin.data.timestamps import has_zones, parse_timestamps


def parse_cells(*cells, date_format=""):
    return parse_timestamps(
        pd.Series(cells, range(2, len(cells) + 2), object), date_format
    ).tolist()


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%dT%H:%M:%S",
        "%Y-%m-%d %H:%M:%S,000Z",
        "%Y/%m/%d %H:%M:%S",
        "%Y%m%d%H%M%S",
        "%Y%m%d%H%M%S000",
        "%Y%m%d_%H%M%S.%f",
        "%Y-%m-%d_%H-%M-%S",
        "%Y-%m-%d-%H:%M:%S",
        "%Y-%m-%d-%H-%M-%S-000",
        "%Y_%m_%d_%H_%M_%S",
        "%Y:%m:%d %H:%M:%S",
        "%Y%m%d %H:%M:%S:000",
        "%Y-%m-%d at %H.%M.%S",
        "%Y年%m月%d日%H时%M分%S秒",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%d.%m.%Y %H.%M.%S",
        "%d.%m.%Y %H:%M:%S",
        "%d.%m.%y, %H:%M:%S",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%m/%d/%y %I:%M:%S\u202f%p",
        "%b %d, %Y %H:%M:%S UTC",
    ],
)
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(seconds=st.lists(st.integers(0, 10**7), min_size=1, max_size=4))
def test_parse_timestamps_infers_date_format(date_format, seconds):
    times = [datetime(2026, 3, 16) + timedelta(seconds=n) for n in (0, *seconds)]
    assert parse_cells(*(time.strftime(date_format) for time in times)) == times


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2026-03-29T01:59+01:00", "2026-03-29T03:01+02:00"], [(3, 29, 0, 59), (3, 29, 1, 1)]),
        (["03.04.2026 09:15", "3.4.2026"], [(4, 3, 9, 15), (4, 3)]),
        (["4/4/2026 9:15 pm", "04/04/2026 12:00 AM"], [(4, 4, 21, 15), (4, 4)]),
    ],
)
def test_parse_timestamps_parses_worked_dates(cells, expected):
    assert parse_cells(*cells) == [datetime(2026, *time) for time in expected]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234,5", "7"], [1234.5, 7]),
        (["1,234,567", "1,000", "12"], [1234567, 1000, 12]),
        (["1 234,5", "-2e3"], [1234.5, -2000]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["0:01:02,5", "25:00:00"], [62.5, 90000]),
    ],
)
def test_parse_timestamps_parses_worked_numbers(cells, expected):
    assert parse_cells(*cells) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["04/04/2026 09:15", "03/04/2026 09:15"], "line 3: .*--date-format"),
        (["2026-03-04 09:15", "2026-03-04 09:15+01:00"], "line 3 has a time zone"),
        (["999", "1,234"], "line 3: .*thousands"),
        (["999,5", "1.234"], "line 3: .*thousands"),
        (["26-03-16 23:59", "26-03-17 00:01"], "the day or the year"),
    ],
)
def test_parse_timestamps_rejects_ambiguous_cells(cells, message):
    with pytest.raises(InputError, match=message):
        parse_cells(*cells)


@pytest.mark.parametrize(
    "invalid_cell",
    [
        "5",
        "09:15",
        "03/14/2026 09:15",
        "2026-03-14 09:15 CET",
        "2026-03-14 08-15",
        "now",
        "2026-03-14-08-15-00-12",
        "2026-03-14 08:15:00-7",
    ],
)
def test_parse_timestamps_returns_nat_for_invalid_cell(invalid_cell):
    assert parse_cells("13/03/2026 09:15", "14/03/2026 09:15", invalid_cell)[2] is None


@pytest.mark.parametrize("clock", ["9:15", "09:15:00.0", "9:15:00 AM", "10:15+01:00"])
def test_parse_timestamps_suggests_working_format(clock):
    with pytest.raises(InputError) as error_info:
        parse_cells(f"03/04/26 {clock}")
    suggested = str(error_info.value).split('"')[-2]
    assert parse_cells(f"03/04/26 {clock}", date_format=suggested) == [datetime(2026, 4, 3, 9, 15)]


def test_parse_timestamps_ignores_unknown_when_inferring_format():
    assert parse_cells("12.250", "100.500", *["unknown"] * 3)[:2] == [12.25, 100.5]


def test_parse_timestamps_uses_explicit_date_format():
    assert parse_cells("03/04/2026", date_format="%m/%d/%Y") == [datetime(2026, 3, 4)]


@pytest.mark.parametrize(
    ("cell", "date_format", "is_zoned"),
    [
        ("Mon Mar 16 08:00:21 +0100 2026", "", True),
        ("Mon Mar 16 07:00:21 UTC 2026", "", True),
        ("Mon, 16 Mar 2026 08:00:21 +0100", "", True),
        ("08:00:21 +01:00, 16 March 2026", "", True),
        ("Mar 16, 2026 7:00:21 AM UTC", "", True),
        ("+0100 2026.03.16 08.00.21", "%z %Y.%m.%d %H.%M.%S", True),
        ("Mon Mar 16 07:00:21 2026", "", False),
        ("07:00:21 Mar 16 2026", "", False),
    ],
)
def test_has_zones_agrees_with_the_conversion_to_utc(cell, date_format, is_zoned):
    cells = pd.Series([cell], dtype=object)
    assert parse_timestamps(cells, date_format) == np.datetime64("2026-03-16T07:00:21")
    assert has_zones(cells, date_format) == is_zoned


@pytest.mark.parametrize(
    ("second", "cause"),
    [("Mon Mar 16 08:00:21 2026", "has none"), ("Mon Mar 16 08:00:21 CET 2026", "")],
)
def test_parse_timestamps_never_drops_a_zone_before_the_year(second, cause):
    cells = pd.Series(["Mon Mar 16 08:00:21 +0100 2026", second], dtype=object)
    if cause:
        with pytest.raises(InputError, match=cause):
            parse_timestamps(cells)
    else:
        assert np.isnat(parse_timestamps(cells)).tolist() == [False, True]
