"""Parsers that read an image's capture time from its file name, one for each dataset."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tfusion_plugin.errors import InputError

TimeParser = Callable[[Path], float | tuple[int | str, float] | None]

MARKET_NAME = r"(?P<person>-?\d+)_c(?P<camera>\d+)s(?P<recording>\d+)_(?P<time>\d+)_"
_MSMT17_PERIODS = ("morning", "noon", "afternoon")


def register_time_parser(dataset: str, parser: TimeParser) -> None:
    """Register how capture times are read from the image paths of a torchreid dataset.

    Parsers for `market1501`, `grid`, `msmt17`, `dukemtmcreid` and `veri776` are built in.

    Args:
        dataset: The name under which the dataset is registered with torchreid. An existing parser
            for that name is replaced.
        parser: A function from an image's `Path` to its time. It returns `(recording, time)` if the
            cameras' clocks restart, and None if the time is unknown. Recordings must sort in
            chronological order.

    Examples:
        >>> from tfusion_plugin import register_time_parser
        >>> register_time_parser("car_park", lambda path: float(path.stem.split("_")[-1]))
    """
    _PARSERS[dataset] = parser


def has_times(dataset: str) -> bool:
    """Return whether a time parser is registered for `dataset`."""
    return dataset in _PARSERS


def read_times(dataset: str, paths: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Parse each image's recording [N] and time [N], which is NaN if it is unknown."""
    if not has_times(dataset):
        raise InputError(
            f"Fusion needs times, and {dataset} has none. Test on one of {', '.join(_PARSERS)}, "
            "call tfusion_plugin.register_time_parser, or set fusion.enabled False."
        )
    timestamps = [_parse_timestamp(dataset, Path(path)) for path in paths]
    default_recording = next((timestamp[0] for timestamp in timestamps if timestamp), 0)
    recording, time = zip(
        *(timestamp or (default_recording, np.nan) for timestamp in timestamps), strict=True
    )
    return np.array(recording), np.array(time)


def _parse_timestamp(dataset: str, path: Path) -> tuple[int | str, float] | None:
    try:
        timestamp = _PARSERS[dataset](path)
        if timestamp is None:
            return None
        recording, time = timestamp if isinstance(timestamp, tuple) else (0, timestamp)
        return recording, float(time)
    except (ValueError, LookupError) as error:
        raise InputError(
            f"{path}: cannot read a time of {dataset} from this name ({error}). Restore the "
            "original name, or call tfusion_plugin.register_time_parser for yours."
        ) from error


def _match_fields(path: Path, pattern: str, example: str) -> tuple[str, ...]:
    if not (match := re.match(pattern, path.name)):
        raise ValueError(f"expected a name like {example}")
    return match.groups()


def _parse_market1501_time(path: Path) -> tuple[int, float] | None:
    if path.parent.name == "images":  # the 500k distractors, which use other clocks
        return None
    *_, sequence, frame = _match_fields(path, MARKET_NAME, "0002_c1s1_000451_03.jpg")
    return int(sequence), int(frame)


def _parse_grid_time(path: Path) -> float:
    return int(*_match_fields(path, r"\d+_\d+_(\d+)_", "0001_1_25004_107_32_106_221.jpeg"))


def _parse_msmt17_time(path: Path) -> tuple[int, float]:
    pattern = rf"\d+_\d+_\d+_(\d+)({'|'.join(_MSMT17_PERIODS)})_(\d+)_"
    day, period, counter = _match_fields(path, pattern, "0000_045_12_0303morning_0006_2.jpg")
    return 10 * int(day) + _MSMT17_PERIODS.index(period), int(counter)


def _parse_dukemtmcreid_time(path: Path) -> float:
    return int(*_match_fields(path, r"-?\d+_c\d+_f(\d+)", "0001_c2_f0046182.jpg"))


def _parse_veri776_time(path: Path) -> float:
    return int(*_match_fields(path, r"-?\d+_c\d+_(\d+)_", "0002_c002_00030600_0.jpg"))


_PARSERS: dict[str, TimeParser] = {
    "market1501": _parse_market1501_time,
    "grid": _parse_grid_time,
    "msmt17": _parse_msmt17_time,
    "dukemtmcreid": _parse_dukemtmcreid_time,
    "veri776": _parse_veri776_time,
}
