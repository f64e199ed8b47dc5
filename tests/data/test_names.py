import numpy as np
import pytest

from tfusion_plugin import InputError, register_time_parser
from tfusion_plugin.data.names import read_times


@pytest.mark.parametrize(
    ("dataset", "name", "recording", "time"),
    [
        ("market1501", "0002_c1s3_000451_03.jpg", 3, 451),
        ("market1501", "1488_c1s6_023021_00.jpg.jpg", 6, 23021),
        ("grid", "0001_1_25004_107_32_106_221.jpeg", 0, 25004),
        ("dukemtmcreid", "0001_c2_f0046182.jpg", 0, 46182),
        ("veri776", "0002_c002_00030600_0.jpg", 0, 30600),
        ("msmt17", "0000_045_12_0303morning_0006_2.jpg", 3030, 6),
        ("msmt17", "0000_045_12_0113afternoon_1985_2_ex.jpg", 1132, 1985),
    ],
)
def test_read_times_parses_file_name_and_ignores_directory(dataset, name, recording, time):
    assert read_times(dataset, [f"/1_c9s9_99_9_99_/{name}"]) == ([recording], [time])


def test_read_times_orders_msmt17_periods_chronologically():
    periods = ["0113morning", "0113noon", "0113afternoon", "0114morning", "0302noon"]
    recording, _ = read_times("msmt17", [f"0000_045_12_{period}_0006_2.jpg" for period in periods])
    assert (np.diff(recording) > 0).all()


def test_read_times_returns_nan_for_market_distractors():
    _, time = read_times(
        "market1501", ["images/0000_c1s1_000151_01.jpg", "q/0002_c1s3_000451_03.jpg"]
    )
    np.testing.assert_array_equal(time, [np.nan, 451])


def test_register_time_parser_accepts_recordings_and_unknown_times():
    register_time_parser(
        "mall", lambda p: None if p.stem == "x" else (p.parent.name, float(p.stem))
    )
    recording, time = read_times("mall", ["mon/1.5.jpg", "tue/x.jpg", "tue/7.jpg"])
    assert recording[[0, 2]].tolist() == ["mon", "tue"]
    np.testing.assert_array_equal(time, [1.5, np.nan, 7])


@pytest.mark.parametrize(
    ("dataset", "message"), [("market1501", r"renamed\.jpg: cannot read"), ("viper", "has none")]
)
def test_read_times_rejects_unparsable_name_or_dataset(dataset, message):
    with pytest.raises(InputError, match=message):
        read_times(dataset, ["renamed.jpg"])
