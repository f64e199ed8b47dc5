"""A write-through, column-oriented cache of a registry's `tracks` table."""

import copy
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from tfusion_plugin.arrays import find_overlaps
from tfusion_plugin.geometry.trajectories import KNOT_COUNT
from tfusion_plugin.linking.known import NOT_A_PERSON
from tfusion_plugin.registry.config import RegistryConfig
from tfusion_plugin.registry.file import RegistryFile
from tfusion_plugin.tracklets.constraints import NO_PAIRS
from tfusion_plugin.tracklets.tracklets import Tracklets

NO_PERSON = -1
"""The identity of static false positives and fragments."""
UNASSIGNED = -2
"""The identity of a tracklet until the end of the transaction that adds it."""
SCALAR_DTYPES = {
    **dict.fromkeys(["id", "identity", "founded", "epoch", "size", "track", "cluster"], np.int64),
    **dict.fromkeys(["name", "camera", "recording", "tracker"], object),
    **dict.fromkeys(
        ["first", "last", "correction", "added", "aged_from", "quality", "drift"], np.float64
    ),
}
"""The stored columns that are cached, apart from `features` and `knots`."""
READ_BATCH_SIZE = 8192
_EMPTY_KNOTS = bytes(KNOT_COUNT * 5 * 4)

Columns = dict[str, np.ndarray]


class TrackletTable:
    """T stored tracklets in the order of insertion. `table[name]` is a column, of shape [T, …].

    These columns exist only in memory:

    - `clock`: a hash of the camera and the recording.
    - `label`: equal to `cluster`, but negative while the cluster awaits `assign_identities`.
    - `is_open`: the last tracklets of the tracks in view, which exclude each other in one camera.
    - `camera_index` and `sketch`: set by `RegistryModel.index`.

    Args:
        file: The registry's file.
        config: The hyperparameters.
        condition: An SQL condition that selects the rows to load.
        parameters: The values of the condition's placeholders.

    Attributes:
        answers: A user's pairs, shape [E, 3]: whether they show one person, and the two ids.
        evicted_id: Tracklets up to this id may be in the file alone; 0 if all are cached.
        evicted_count: How many have been evicted.
    """

    def __init__(
        self,
        file: RegistryFile,
        config: RegistryConfig,
        condition: str = "1",
        parameters: tuple = (),
    ) -> None:
        self.file, self.config, self._row_count = file, config, 0
        self._buffers: Columns = {}
        self._is_detached, self.is_coarse = False, bool(file["coarse"])
        self.evicted_id = self.evicted_count = 0
        self.answers = self._read_answers()
        self._cache_rows(_parse_rows([], file["width"] or 0))
        for _ in self.load_batches(condition, parameters):
            pass

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, name: str) -> np.ndarray:
        return self._buffers[name][: self._row_count]

    @property
    def aligned_start(self) -> np.ndarray:
        """[T]: each tracklet's start on the common clock."""
        return self["first"] + self["correction"]

    def load_batches(self, condition: str = "1", parameters: tuple = ()) -> Iterator[None]:
        """Append the file's rows that meet an SQL `condition`, and yield after each batch."""
        names = ", ".join([*SCALAR_DTYPES, "knots", "features"])
        query = f"SELECT {names} FROM tracks WHERE {condition} ORDER BY id"
        cursor = self.file.connection.execute(query, parameters)
        while rows := cursor.fetchmany(READ_BATCH_SIZE):
            self._cache_rows(_parse_rows(rows, self.file["width"]))
            yield

    def copy_detached(self) -> Self:
        """Copy the table for a fit on another thread. The copy's `update` skips the file."""
        snapshot = copy.copy(self)
        snapshot._buffers = {name: self[name].copy() for name in self._buffers}
        snapshot._is_detached = True
        return snapshot

    def find_indices(self, ids: Any) -> np.ndarray:
        """Find the index of the tracklet with each of these `ids`, or -1."""
        indices = self["id"].searchsorted(ids := np.asarray(ids, np.int64))
        return np.where(np.append(self["id"], -2)[indices] == ids, indices, -1)

    def insert_rows(self, new: Columns) -> np.ndarray:
        """Store tracklets, and return their indices."""
        query = f"INSERT INTO tracks ({', '.join(new)}) VALUES ({', '.join('?' * len(new))})"
        rows = zip(*map(_serialize_column, new.values()), strict=True)
        ids = [self.file.connection.execute(query, row).lastrowid for row in rows]
        self._cache_rows(new | {"id": np.array(ids), "founded": np.full(len(ids), -1)})
        return np.arange(len(self) - len(ids), len(self))

    def update(self, indices: np.ndarray, **columns: Any) -> None:
        """Set stored `columns` at `indices`, in memory and in the file."""
        for name, values in columns.items():
            self[name][indices] = values
        if self._is_detached:
            return
        assignments = ", ".join(f"{name} = ?" for name in columns)
        cells = (_serialize_column(self[name][indices]) for name in (*columns, "id"))
        self.file.connection.executemany(
            f"UPDATE tracks SET {assignments} WHERE id = ?", zip(*cells, strict=True)
        )

    def delete_rows(self, mask: np.ndarray) -> None:
        """Delete the tracklets of `mask` [T] and their answers, which shifts the later indices."""
        ids = self["id"][mask, None].tolist()
        self.file.connection.executemany("DELETE FROM tracks WHERE id = ?", ids)
        self.answers = self._read_answers()
        self.uncache_rows(mask)

    def uncache_rows(self, mask: np.ndarray) -> None:
        """Remove the tracklets of `mask` [T] from memory only."""
        row_count = int((~mask).sum())
        for name, buffer in self._buffers.items():
            buffer[:row_count] = self[name][~mask]
        self._row_count = row_count

    def replace_answers(self, same: np.ndarray, different: np.ndarray) -> None:
        """Store the pairs [2, E] of ids that show one person, and those that show two."""
        rows = [(1, *pair) for pair in same.T.tolist()]
        rows += [(0, *pair) for pair in different.T.tolist()]
        self.file.connection.execute("DELETE FROM answers")
        self.file.connection.executemany("INSERT INTO answers VALUES (NULL, ?, ?, ?)", rows)
        self.answers = self._read_answers()

    def find_answer_pairs(self, indices: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Find the `same` and the `different` pairs [2, E], as positions in `indices`."""
        if not len(self.answers):
            return NO_PAIRS, NO_PAIRS
        ids = pd.Index(self["id"] if indices is None else self["id"][indices])
        pairs = np.stack([ids.get_indexer(column) for column in self.answers[:, 1:].T])
        is_present, is_same = (pairs >= 0).all(0), self.answers[:, 0] == 1
        return pairs[:, is_present & is_same], pairs[:, is_present & ~is_same]

    def fetch_column(self, name: str, indices: np.ndarray) -> list[Any]:
        """Read the values at `indices` of a stored column that is not cached."""
        query, ids = f"SELECT {name} FROM tracks WHERE id = ?", self["id"][indices].tolist()
        return [self.file.connection.execute(query, [row_id]).fetchone()[0] for row_id in ids]

    def sort_by_start(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Sort `indices`, by default all, by the tracklets' start on the common clock."""
        if indices is None:
            return self.aligned_start.argsort(kind="stable")
        return indices[self.aligned_start[indices].argsort(kind="stable")]

    def build_tracklets(
        self, indices: np.ndarray, camera: np.ndarray | None = None, with_features: bool = True
    ) -> Tracklets:
        """Build the linker's input from the rows at `indices`, with these `camera` indices."""
        first, last, correction, name = (
            self[column][indices] for column in ("first", "last", "correction", "name")
        )
        clock = np.unique(self["clock"][indices] ^ self["epoch"][indices], return_inverse=True)[1]
        exit_time = np.where(self["is_open"][indices], np.fmax.reduce(last, initial=0) + 1, last)
        pairs = find_overlaps(clock, first, exit_time, closed=not self.is_coarse)
        track = self["track"][indices]
        pairs = pairs[:, np.not_equal(*track[pairs])]
        name_index = np.full(len(indices), -1)
        is_rejected = name == NOT_A_PERSON
        is_named = (name != "") & ~is_rejected
        name_index[is_named] = np.unique(name[is_named], return_inverse=True)[1]
        if camera is None:
            camera = np.unique(self["camera"][indices].astype(str), return_inverse=True)[1]
        tracklets = Tracklets(
            features=self["features"][indices, : None if with_features else 0],
            camera=camera.astype(int),
            clock=clock,
            start=first + correction,
            end=last + correction,
            track=track,
            name=name_index,
            quality=self["quality"][indices],
            drift=self["drift"][indices],
            knots=self["knots"][indices],
            concurrent=csr_array(
                (np.ones(pairs.shape[1], bool), tuple(pairs)), (len(indices),) * 2
            ),
        )
        if not len(self.answers) and not is_rejected.any():
            return tracklets
        return tracklets.attach_answers(*self.find_answer_pairs(indices), is_rejected)

    def _read_answers(self) -> np.ndarray:
        query = "SELECT same, first, second FROM answers ORDER BY id"
        return np.array(self.file.connection.execute(query).fetchall(), np.int64).reshape(-1, 3)

    def _cache_rows(self, new: Columns) -> None:
        """Append to the buffers, whose capacity doubles when they are full."""
        count, dimension = new["features"].shape
        new = {name: new[name].astype(dtype) for name, dtype in SCALAR_DTYPES.items()} | {
            "features": new["features"],
            "clock": hash_clocks(new["camera"], new["recording"]),
            "knots": new["knots"],
            "label": new["cluster"],
            "is_open": np.zeros(count, bool),
            "camera_index": np.zeros(count, np.int16),
            "sketch": np.zeros((count, min(dimension, self.config.sketch_dimension)), np.float32),
        }
        start, self._row_count = self._row_count, self._row_count + count
        for name, values in new.items():
            if not start or self._row_count > len(self._buffers[name]):
                buffer = np.empty((2 * self._row_count, *values.shape[1:]), values.dtype)
                buffer[:start] = self._buffers[name][:start] if start else values[:0]
                self._buffers[name] = buffer
            self._buffers[name][start : self._row_count] = values


def hash_bytes(content: bytes) -> int:
    """Compute a 64-bit hash that is the same in every process."""
    return int.from_bytes(blake2b(content, digest_size=8).digest(), "little", signed=True)


def hash_clocks(camera: np.ndarray, recording: np.ndarray) -> np.ndarray:
    """Hash each pair [N] of a camera's and a recording's name."""
    clocks = list(zip(camera.tolist(), recording.tolist(), strict=True))
    hashes = {clock: hash_bytes("\0".join(clock).encode()) for clock in set(clocks)}
    return np.array([hashes[clock] for clock in clocks], np.int64)


def select_rows(columns: Mapping[str, np.ndarray], index: Any) -> Columns:
    """Apply one `index` to every column."""
    return {name: column[index] for name, column in columns.items()}


def _parse_rows(rows: list[tuple], dimension: int) -> Columns:
    columns = {
        name: np.array([row[index] for row in rows], dtype)
        for index, (name, dtype) in enumerate(SCALAR_DTYPES.items())
    }
    features = np.frombuffer(b"".join(row[-1] for row in rows), "<f2")
    knots = np.frombuffer(b"".join(row[-2] or _EMPTY_KNOTS for row in rows), "<f4")
    return columns | {
        "features": features.reshape(len(rows), dimension),
        "knots": knots.reshape(len(rows), KNOT_COUNT, 5),
    }


def _serialize_column(column: np.ndarray) -> list[Any]:
    """Convert a column to SQLite values. Arrays become blobs, which are empty for zero knots."""
    if column.ndim > 2:
        return [row.tobytes() if row.any() else b"" for row in column]
    return [row.tobytes() for row in column] if column.ndim > 1 else column.tolist()
