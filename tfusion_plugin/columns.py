"""Validation, conversion and concatenation of the columns of `Sightings`."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import torch

from tfusion_plugin.errors import InputError

SPLITS = ("train", "query", "gallery")
MISSING_LABEL_PATTERN = (
    rf"(?i)unknown|nan|nat|n/?a|<na>|none|null|-|\?|#[A-Z/0]+[!?]?|{2**32 - 1}|{2**64 - 1}"
)
"""How programs and spreadsheets spell a missing label. The two numbers are -1 as unsigned."""
NEGATIVE_NUMBER_PATTERN = r"-0*[1-9]\d*([.,]\d*)?(e\+?\d+)?"


def convert_column(name: str, values: Any) -> np.ndarray:
    """Convert an array, tensor or list to the column `name`, or raise InputError if invalid."""
    return _CONVERTERS.get(name, _convert_labels)(name, _convert_to_array(name, values))


def find_missing_labels(labels: np.ndarray) -> np.ndarray:
    """Return the mask [N] of missing labels: negative, NaN, empty, or a word such as `null`."""
    if labels.dtype.kind != "U":
        return labels < 0 if labels.dtype.kind in "if" else labels != labels
    names, inverse = np.unique(labels, return_inverse=True)
    missing_pattern = re.compile(f"{MISSING_LABEL_PATTERN}|{NEGATIVE_NUMBER_PATTERN}|")
    return np.array(
        [bool(missing_pattern.fullmatch(name.strip())) for name in names.tolist()], bool
    )[inverse]


def concatenate_columns(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenate the columns that all `parts` have, keeping their track ids distinct."""
    lengths = [len(part["camera"]) for part in parts]
    columns = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        # Dropping one of these two would merge clocks or split tracks.
        if name in ("recording", "track") or all(name in part for part in parts):
            arrays = [
                part.get(name, np.full(n, -1)) for part, n in zip(parts, lengths, strict=True)
            ]
            try:
                columns[name] = convert_column(name, np.concatenate(arrays))
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"The `{name}` arrays differ in type or shape. Make them equal."
                ) from error
    if "track" in columns:
        columns["track"] = _disambiguate_tracks(columns, np.repeat(np.arange(len(parts)), lengths))
    return columns


def _disambiguate_tracks(columns: Mapping[str, np.ndarray], part_index: np.ndarray) -> np.ndarray:
    """Return `track` with new ids where an earlier part has that camera, recording and id."""
    track = columns["track"]
    keys = [columns[name] for name in ("camera", "recording", "track") if name in columns]
    first, group = _group_rows(keys)
    if not (
        is_duplicate := (part_index != part_index[first][group]) & ~find_missing_labels(track)
    ).any():
        return track
    if track.dtype.kind in "iu":
        new_ids = (
            int(track.max()) + 1 + _group_rows([group[is_duplicate], part_index[is_duplicate]])[1]
        )
    else:
        new_ids = track[is_duplicate].astype(str)
        while np.isin(new_ids, track.astype(str)).any():
            new_ids = np.char.add(np.char.add(new_ids, "#"), part_index[is_duplicate].astype(str))
    track = track.astype(new_ids.dtype if new_ids.dtype.kind == "i" else object)
    track[is_duplicate] = new_ids
    return track


def _group_rows(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row of each distinct combination of values, and each row's group index."""
    codes = np.stack([np.unique(column, return_inverse=True)[1] for column in columns], 1)
    _, first, inverse = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    return first, inverse.ravel()


def _convert_to_array(name: str, values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        array = np.asarray(values)
        if array.dtype == object and array.size and isinstance(array.flat[0], datetime):
            is_nat = array != array  # pandas' NaT, which NumPy cannot convert
            return np.where(is_nat, np.array(None), array).astype("datetime64[us]")
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError as error:
        raise InputError(f"The rows of `{name}` differ in length. Give them one shape.") from error


def _require_format(condition: bool, name: str, array: np.ndarray, expected: str) -> None:
    if not condition:
        raise InputError(f"`{name}` is {array.dtype} of shape {array.shape}. Give {expected}.")


def _reject_rows(is_invalid: np.ndarray, name: str, problem: str, fix: str) -> None:
    if is_invalid.any():
        raise InputError(
            f"`{name}` {problem} in {is_invalid.sum()} rows, first row {is_invalid.argmax()}. {fix}"
        )


def _convert_numbers(name: str, array: np.ndarray) -> np.ndarray:
    _require_format(
        array.dtype.kind in "fiu" and array.ndim > 0, name, array, "numbers for each sighting"
    )
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.require(array, np.float32, ["C", "W"])
        flat = array.reshape(len(array), int(np.prod(array.shape[1:])))
        is_invalid = ~np.isfinite(np.einsum("nd,nd->n", flat, flat))
    _reject_rows(
        is_invalid, name, "is NaN or infinite", "Check the network's weights, or drop the rows."
    )
    return array


def _convert_features(name: str, array: np.ndarray) -> np.ndarray:
    _require_format(array.ndim == 2 and array.shape[1] > 0, name, array, "an N x D matrix")
    return _convert_numbers(name, array)


def _convert_times(name: str, array: np.ndarray) -> np.ndarray:
    _require_format(
        array.ndim == 1 and array.dtype.kind in "fiuM", name, array, "N numbers or datetime64"
    )
    _reject_rows(np.isinf(array), name, "is infinite", "Write NaN for an unknown time.")
    if array.dtype.kind == "f" and array.itemsize < 8:
        resolution = np.spacing(np.fmax.reduce(np.abs(array), initial=0))
        if resolution > 1:
            raise InputError(
                f"`{name}` is {array.dtype}, which rounds times this large to multiples of "
                f"{resolution:g}. Make the array again from the original times, as float64, int64 "
                "or datetime64. torch.tensor() gives float32 unless it gets dtype=torch.float64."
            )
    return array


def _convert_labels(name: str, array: np.ndarray) -> np.ndarray:
    _require_format(
        array.ndim == 1 and array.dtype.kind in "fiuUSM", name, array, "N integers or strings"
    )
    if array.dtype.kind == "f":  # pandas turns integer columns with missing values into floats
        is_integer = np.isfinite(array) & (array == np.round(array))
        _reject_rows(~is_integer, name, "is not a whole number", "Give integers or strings.")
        return array.astype(np.int64)
    try:
        return np.char.decode(array) if array.dtype.kind == "S" else array
    except UnicodeDecodeError as error:
        raise InputError(f"`{name}` holds bytes that are not UTF-8. Give strings.") from error


def _convert_person_ids(name: str, array: np.ndarray) -> np.ndarray:
    _require_format(array.dtype.kind in "fiu", name, array, "N integers, negative where unknown")
    return _convert_track_ids(name, array)


def _convert_track_ids(name: str, array: np.ndarray) -> np.ndarray:
    """Convert ids so that a missing one is negative among numbers and empty among strings."""
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), -1, array)
    elif array.dtype.kind == "u" and array.itemsize >= 4:
        signed = array.astype(f"i{array.itemsize}")
        array = signed if signed.min(initial=0) == -1 else array
    array = _convert_labels(name, array.astype(str) if array.dtype == object else array)
    return np.where(find_missing_labels(array), "", array) if array.dtype.kind == "U" else array


def _convert_splits(name: str, array: np.ndarray) -> np.ndarray:
    array = np.char.lower(np.char.strip(_convert_labels(name, array).astype(str)))
    _reject_rows(~np.isin(array, SPLITS), name, "is invalid", f"Use {', '.join(SPLITS)}.")
    return array


def _convert_boxes(name: str, array: np.ndarray) -> np.ndarray:
    _require_format(
        array.shape[1:] == (4,), name, array, "N x 4 numbers: left, top, width and height"
    )
    return _convert_numbers(name, array)


def _convert_trajectories(name: str, array: np.ndarray) -> np.ndarray:
    has_knots = array.ndim == 3 and array.shape[1] > 1 and array.shape[2] == 5
    _require_format(has_knots, name, array, "N x K x 5 numbers: time, left, top, width and height")
    array = _convert_numbers(name, array)
    is_unsorted = (np.diff(array[:, :, 0]) < 0).any(1)
    _reject_rows(is_unsorted, name, "goes back in time", "Sort each row's boxes by time.")
    return array


def _convert_fractions(name: str, array: np.ndarray) -> np.ndarray:
    _require_format(array.ndim == 1, name, array, "N numbers from 0 to 1")
    array = _convert_numbers(name, array)
    _reject_rows((array < 0) | (array > 1), name, "is not from 0 to 1", "Scale it to that range.")
    return array


def _convert_spans(name: str, array: np.ndarray) -> np.ndarray:
    _require_format(array.shape[1:] == (2,), name, array, "N x 2 times: a start and an end")
    begin, end = (_convert_times(name, column) for column in array.T)
    _reject_rows(end < begin, name, "ends before it begins", "Give the start first.")
    return array


def _convert_frame_numbers(name: str, array: np.ndarray) -> np.ndarray:
    _require_format(array.dtype.kind in "fiu", name, array, "N integers, negative for an image")
    return _convert_labels(name, array)


_CONVERTERS = {
    "features": _convert_features,
    "time": _convert_times,
    "person": _convert_person_ids,
    "split": _convert_splits,
    "track": _convert_track_ids,
    "variance": _convert_numbers,
    "box": _convert_boxes,
    "quality": _convert_fractions,
    "span": _convert_spans,
    "frame": _convert_frame_numbers,
    "tracker_frame": _convert_frame_numbers,
    "frame_span": _convert_spans,
    "trajectory": _convert_trajectories,
}
