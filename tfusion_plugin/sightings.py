"""`Sightings`, the table of embeddings that every stage takes, and its feature file format."""

import logging
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from os.path import isfile
from pathlib import Path
from typing import Any, Self
from zipfile import is_zipfile

import numpy as np
import torch

from tfusion_plugin.columns import SPLITS, concatenate_columns, convert_column
from tfusion_plugin.device import Device, choose_device
from tfusion_plugin.errors import InputError
from tfusion_plugin.storage.atomic import TABLE_SUFFIXES
from tfusion_plugin.storage.npz import list_array_names, read_arrays, write_arrays
from tfusion_plugin.time_zones import get_time_zone_name, parse_time_zone

FORMAT = "feature file", 1
MAX_CAMERAS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Sightings:
    """A table of N observations of people, each with an embedding, a camera and optional columns.

    Columns may be arrays, tensors or lists, and are stored as NumPy arrays. `box` and all later
    columns are keyword-only. `len()` gives N.

    Attributes:
        features: Finite embeddings, stored as float32, shape [N, D].
        camera: Integer or string camera names, shape [N].
        time: Numbers in any one unit, or `datetime64`, shape [N]. NaN or NaT is unknown.
        recording: Integers or strings that change where a camera's clock restarts and sort
            chronologically, shape [N].
        person: Ground-truth integer ids, shape [N]. A negative id is unknown.
        split: `train`, `query` or `gallery`, shape [N].
        variance: The network's predicted variance, shape [N, …].
        path: The source image or video, shape [N].
        track: A tracker's id within one camera and recording, shape [N]. A negative or empty id
            means that the row has no track.
        network: A fingerprint of the weights and preprocessing that produced `features`.
        zoned: Whether the date-times had time zones and are therefore in UTC. None if unknown.
        box: Left, top, width and height in pixels, shape [N, 4]. All zeros means no box.
        quality: The row's weight within its track, from 0 to 1, shape [N].
        span: The start and end time of the row's track, shape [N, 2].
        frame: The video frame's index from 0, or -1 for an image, shape [N].
        tracks: The path of the tracks file, shape [N].
        tracker_id: The track's id in the tracks file, shape [N].
        frame_span: The track's first and last frame in the tracks file, shape [N, 2].
        trajectory: K boxes of the stretch that the row represents, each as the time relative
            to `time`, left, top, width and height, shape [N, K, 5].
        tracker_frame: The frame's number in the tracks file, shape [N].
        classes: The manifest's `classes` cell, shape [N].
        time_zone: The site's zone, in which pages show `zoned` times: an offset such as "+09:00" or
            a name such as "Asia/Tokyo". By default that of timezone-aware `time` objects.

    Raises:
        InputError: If a column has the wrong type, shape or length, or an invalid value.

    Examples:
        >>> import numpy as np
        >>> from tfusion_plugin import Sightings
        >>> sightings = Sightings(np.eye(3), camera=["door", "hall", "door"], time=[0, 12, 95])
        >>> sightings.take(sightings.camera == "door")
        <2 Sightings with features, camera, time>
    """

    features: np.ndarray
    camera: np.ndarray
    time: np.ndarray | None = None
    recording: np.ndarray | None = None
    person: np.ndarray | None = None
    split: np.ndarray | None = None
    variance: np.ndarray | None = None
    path: np.ndarray | None = None
    track: np.ndarray | None = None
    network: str | None = None
    zoned: bool | None = None
    _: KW_ONLY
    box: np.ndarray | None = None
    quality: np.ndarray | None = None
    span: np.ndarray | None = None
    frame: np.ndarray | None = None
    tracks: np.ndarray | None = None
    tracker_id: np.ndarray | None = None
    frame_span: np.ndarray | None = None
    trajectory: np.ndarray | None = None
    tracker_frame: np.ndarray | None = None
    classes: np.ndarray | None = None
    time_zone: str | None = None

    def __post_init__(self) -> None:
        for name, values in self.get_columns().items():
            column = convert_column(name, values)
            object.__setattr__(self, name, column)
            if column.dtype.kind == "M" and name == "time" and self.zoned is None:
                time_zone = _find_time_zone(values)
                object.__setattr__(self, "zoned", bool(time_zone) or None)
                object.__setattr__(self, "time_zone", self.time_zone or time_zone)
            if len(column) != len(self):
                raise InputError(
                    f"`{name}` has {len(column)} rows and `features` has {len(self)}. "
                    "Give every array one row per sighting."
                )
        if self.time_zone is not None:
            object.__setattr__(self, "time_zone", str(parse_time_zone(str(self.time_zone))))
        has_datetimes = self.time is not None and self.time.dtype.kind == "M"
        if self.span is not None and has_datetimes != (self.span.dtype.kind == "M"):
            raise InputError("`span` and `time` differ in type. Give both as numbers or as dates.")

    def __len__(self) -> int:
        return len(self.features)

    def __repr__(self) -> str:
        return f"<{len(self)} Sightings with {', '.join(self.get_columns())}>"

    def get_columns(self) -> dict[str, np.ndarray]:
        """Return the per-row arrays that are not None, keyed by column name."""
        present = ((name, getattr(self, name)) for name in _COLUMNS)
        return {name: column for name, column in present if column is not None}

    def get_timestamps(self) -> np.ndarray:
        """Return `time` as float64 [N]: date-times in Unix seconds, and NaN where unknown."""
        return np.full(len(self), np.nan) if self.time is None else convert_to_timestamps(self.time)

    def compute_uncertainty(self) -> np.ndarray | None:
        """Return each row's mean `variance` [N], or None if that column is absent."""
        if self.variance is None:
            return None
        return self.variance.mean(axis=tuple(range(1, self.variance.ndim)))

    def get_feature_tensor(self, device: Device = "auto") -> torch.Tensor:
        """Return the features as a tensor.

        Args:
            device: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` is a GPU if there is one.

        Returns:
            A float32 tensor of shape [N, D]. On the CPU it shares memory with `features`.

        Raises:
            InputError: If `device` does not exist.
        """
        return torch.as_tensor(self.features, device=choose_device(device))

    def take(self, index: Any) -> Self:
        """Select rows.

        Args:
            index: A slice, a boolean mask of shape [N], a row index or a sequence of row indices.

        Returns:
            The selected rows, in the order of `index`.
        """
        rows = index if isinstance(index, slice) else np.atleast_1d(np.arange(len(self))[index])
        columns: dict[str, Any] = {
            name: column[rows] for name, column in self.get_columns().items()
        }
        return replace(self, **columns)

    def part(self, split: str) -> Self:
        """Select the rows of one split.

        Args:
            split: `train`, `query` or `gallery`.

        Returns:
            The rows whose `split` column has that value.

        Raises:
            InputError: If `split` is another name, or no row belongs to it.
        """
        if split not in SPLITS:
            raise InputError(f"There is no split {split!r}. Use {', '.join(SPLITS)}.")
        rows = np.flatnonzero(self.split == split) if self.split is not None else np.empty(0)
        if not len(rows):
            raise InputError(
                f"The {split} split is empty. Mark its rows as {split!r} in the `split` array."
            )
        is_contiguous = rows[-1] - rows[0] == len(rows) - 1  # a slice avoids copying the features
        return self.take(slice(rows[0], rows[-1] + 1) if is_contiguous else rows)

    def select_training_rows(self) -> Self:
        """Return the rows that a model is fitted on: the `train` split, or all if it is empty."""
        has_train = self.split is not None and (self.split == "train").any()
        return self.part("train") if has_train else self

    @classmethod
    def concatenate(cls, parts: Sequence[Sightings]) -> Self:
        """Concatenate tables, keeping the columns that all of them have.

        A track whose id an earlier part uses in the same camera and recording gets a new id.
        `person` is not renumbered, so equal ids mean one person. A part that lacks `recording` or
        `track` gets -1 there.

        Args:
            parts: One or more tables, in order.

        Returns:
            The rows of all parts.

        Raises:
            InputError: If `parts` is empty, or the parts differ in network, feature dimension, time
                format, or the type or shape of a column.
        """
        if not len(parts):
            raise InputError("`parts` is empty. Give at least one part.")
        for part in parts:
            check_sightings(part)
        network = next((part.network for part in parts if part.network), None)
        for part in parts:
            _check_origin(part, parts[0].features.shape[1], network)
        check_same_times(*parts)
        zoned = next((part.zoned for part in parts if part.zoned is not None), None)
        return cls(
            **concatenate_columns([part.get_columns() for part in parts]),
            network=network,
            zoned=zoned,
            time_zone=next((part.time_zone for part in parts if part.time_zone), None),
        )

    def save(self, path: str | Path) -> None:
        """Write a feature file atomically.

        Args:
            path: The `.npz` file to create or replace.

        Raises:
            InputError: If `path` cannot be written.
        """
        metadata = {
            name: getattr(self, name)
            for name in _METADATA_FIELDS
            if getattr(self, name) is not None
        }
        write_arrays(path, *FORMAT, self.get_columns() | metadata)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a feature file, which may also be a plain `np.savez` archive.

        Array names are case-insensitive, and unrecognized arrays are ignored. An invalid
        keyword-only column is dropped with a warning.

        Args:
            path: The `.npz` file.

        Returns:
            The stored sightings.

        Raises:
            InputError: If the file is unreadable, corrupt or of a later format version, lacks
                `features` or `camera`, or has an invalid or pickled column.
        """
        if str(path).lower().endswith(TABLE_SUFFIXES) and isfile(path) and not is_zipfile(path):
            raise InputError(f"{path} is not a feature file. Make one with `tfusion extract`.")
        arrays = read_arrays(path, *FORMAT, "|".join(field.name for field in fields(cls)))
        for name in ("features", "camera"):
            if name not in arrays:
                present_names = ", ".join(list_array_names(path))[:200] or "none"
                raise InputError(
                    f"{path} has no `{name}` array, only: {present_names}. "
                    "Save it with np.savez(path, features=…, camera=…, time=…)."
                )
        try:
            network = "".join(arrays["network"].astype(str).flat) if "network" in arrays else None
            zoned = bool(arrays["zoned"].any()) if "zoned" in arrays else None
            columns = {name: arrays[name] for name in _COLUMNS if name in arrays}
            optional_fields: dict[str, Any] = {
                name: columns.pop(name) for name in _VIDEO_COLUMNS if name in columns
            }
            if "time_zone" in arrays:
                optional_fields["time_zone"] = "".join(arrays["time_zone"].astype(str).flat)
            sightings = cls(**columns, network=network, zoned=zoned, time_zone=None)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        for name, column in optional_fields.items():
            try:
                sightings = replace(sightings, **{name: column})
            except InputError as error:  # other toolboxes give these names to unrelated arrays
                logging.getLogger(__name__).warning("%s: `%s` is ignored. %s", path, name, error)
        return sightings


def convert_to_timestamps(time: np.ndarray) -> np.ndarray:
    """Convert numbers or `datetime64` to float64, with date-times in Unix seconds."""
    if time.dtype.kind == "M":
        return (time - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return time.astype(np.float64)


def _find_time_zone(times: Any) -> str | None:
    """Name the zone of the first timezone-aware object of `times`, which NumPy converts to UTC."""
    times = np.asarray(times)
    aware_times = (time for time in times if getattr(time, "tzinfo", None))
    return next(map(get_time_zone_name, aware_times), None) if times.dtype == object else None


def check_sightings(argument: object) -> None:
    """Raise InputError unless `argument` is a `Sightings`."""
    if not isinstance(argument, Sightings):
        raise InputError(
            f"This takes Sightings, not a {type(argument).__name__}. "
            "Pass Sightings(features, camera, time) or Sightings.load(path)."
        )


def check_cameras(camera: np.ndarray) -> None:
    """Raise InputError if `camera` [N] has more than `MAX_CAMERAS` distinct values."""
    if (cameras := len(np.unique(camera))) > MAX_CAMERAS:
        raise InputError(
            f"There are {cameras} cameras, and the limit is {MAX_CAMERAS}. "
            "Check the `camera` column, or take one site at a time."
        )


def check_features(sightings: Sightings, must_vary: bool = False) -> None:
    """Raise InputError for an all-zero row or, with `must_vary`, for identical rows."""
    # The constructor accepts such features, because `evaluate` needs only the labels.
    features, fix = sightings.features, "Check the network's weights and its input"
    if len(zero_rows := np.flatnonzero(np.einsum("nd,nd->n", features, features) == 0)):
        raise InputError(
            f"`features` is all zero in {len(zero_rows)} rows, first row {zero_rows[0]}. "
            f"{fix}, or drop those rows."
        )
    if must_vary and len(features) > 1 and not np.ptp(features, axis=0).any():
        raise InputError(f"`features` is the same in all {len(features)} rows. {fix}.")


def check_same_times(*parts: Sightings) -> None:
    """Raise InputError if `parts` mix numbers with date-times, or zoned with naive ones."""
    time_columns = [
        (p.time, p.zoned) for p in parts if p.time is not None and not np.isnan(p.time).all()
    ]
    if len({time.dtype.kind == "M" for time, _ in time_columns}) > 1:
        mixed_formats = "numbers with date-times"
    elif {True, False} <= {zoned for time, zoned in time_columns if time.dtype.kind == "M"}:
        mixed_formats = "times that had a time zone with times that had none"
    else:
        return
    raise InputError(f"These sightings mix {mixed_formats}. Give all their times in one form.")


def check_network(sightings: Sightings, dimension: int, network: str | None) -> None:
    """Raise InputError if features are zero, or differ in `dimension` or `network`."""
    check_sightings(sightings)
    _check_origin(sightings, dimension, network)
    check_features(sightings)


def _check_origin(sightings: Sightings, dimension: int, network: str | None) -> None:
    """Raise InputError if `dimension` differs, or `network` does where both sides have one."""
    fix = (
        "Extract all features with the same weights, image size and test.flip, "
        "and fit the model on those."
    )
    if (actual_dimension := sightings.features.shape[1]) != dimension:
        raise InputError(
            f"Features of dimension {actual_dimension} cannot be compared with {dimension}. {fix}"
        )
    if network and sightings.network and sightings.network != network:
        raise InputError(
            f"The new features are from {sightings.network}, and those that they are to be matched "
            f"with, or the model, from {network}. {fix}"
        )


_METADATA_FIELDS = "network", "zoned", "time_zone"
_COLUMNS = [field.name for field in fields(Sightings) if field.name not in _METADATA_FIELDS]
_VIDEO_COLUMNS = [field.name for field in fields(Sightings) if field.kw_only]
