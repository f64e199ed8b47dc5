"""Versioned `.npz` files, read without unpickling and with a limit on their unpacked size."""

import io
import math
import os
import re
import tokenize
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from tfusion_plugin.errors import InputError
from tfusion_plugin.storage.atomic import write_atomically

MAX_COMPRESSION_RATIO = 50
"""The arrays may take this multiple of the file's size. Real features hardly compress."""
MIN_SIZE_LIMIT = 2**28
"""Arrays of up to this many bytes are read regardless of the compression ratio."""
MAX_HEADER_BYTES = 2**14

_CORRUPTION_ERRORS = BadZipFile, zlib.error, tokenize.TokenError, EOFError, RuntimeError, ValueError


def write_arrays(path: str | Path, file_type: str, version: int, arrays: Mapping[str, Any]) -> None:
    """Save `arrays` atomically, with `file_type` as `format` and `version` as `format_version`."""
    with write_atomically(path) as file:
        np.savez(file, format=file_type, format_version=version, **arrays)


def read_arrays(
    path: str | Path, file_type: str, version: int, name_pattern: str
) -> dict[str, np.ndarray]:
    """Read only the arrays whose lower-case names match the regular expression `name_pattern`.

    A stored `format` must equal `file_type`, and a stored `format_version` must not exceed
    `version`. A file without them is accepted.
    """
    try:
        with ZipFile(path) as archive:
            _check_format(
                path,
                _read_matching_arrays(path, archive, "format|format_version"),
                file_type,
                version,
            )
            return _read_matching_arrays(path, archive, name_pattern)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. Split it by period.") from error
    except _CORRUPTION_ERRORS as error:
        raise InputError(
            f"{path} is truncated or not an .npz file. Write the {file_type} again."
        ) from error


def list_array_names(path: str | Path) -> list[str]:
    """Return the lower-case names of the arrays in an `.npz` file."""
    with ZipFile(path) as archive:
        return list(_list_members(archive))


def detect_file_type(path: Path) -> str | None:
    """Return an `.npz` file's `format`, `feature file` if it has those arrays, or else None."""
    with suppress(*_CORRUPTION_ERRORS), ZipFile(path) as archive:
        if header := _read_matching_arrays(path, archive, "format"):
            return str(header["format"])
        if {"features", "camera"} <= _list_members(archive).keys():
            return "feature file"
    return None


def _list_members(archive: ZipFile) -> dict[str, str]:
    """Map lower-case array names to archive members. Lower case wins if two names collide."""
    return {name[:-4].lower(): name for name in sorted(archive.namelist()) if name.endswith(".npy")}


def _read_matching_arrays(
    path: str | Path, archive: ZipFile, name_pattern: str
) -> dict[str, np.ndarray]:
    members = {
        name: file
        for name, file in _list_members(archive).items()
        if re.fullmatch(name_pattern, name)
    }
    declared_bytes = sum(_read_declared_size(path, archive, member) for member in members.values())
    if declared_bytes > max(MIN_SIZE_LIMIT, MAX_COMPRESSION_RATIO * os.path.getsize(path)):
        raise InputError(
            f"{path} declares {declared_bytes >> 20:,} MiB of arrays, and the limit is "
            f"{MIN_SIZE_LIMIT >> 20} MiB or {MAX_COMPRESSION_RATIO} times the file's size. "
            "Save it uncompressed, with np.savez."
        )
    arrays = {}
    for name, member in members.items():
        with archive.open(member) as file:
            arrays[name] = npy.read_array(file, allow_pickle=False)
    return arrays


def _read_declared_size(path: str | Path, archive: ZipFile, member: str) -> int:
    """Return the byte count that an array's header declares, counting an empty axis as 1."""
    if archive.getinfo(member).compress_type not in (ZIP_STORED, ZIP_DEFLATED):
        raise BadZipFile("NumPy writes no other method, and zipfile inflates those without bound")
    with archive.open(member) as file:
        header_stream = io.BytesIO(file.read(MAX_HEADER_BYTES))
    is_version_1 = npy.read_magic(header_stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(
        header_stream
    )
    if dtype.hasobject:
        raise InputError(
            f"{path}: `{member[:-4]}` is a pickled array, and pickles are never loaded. "
            "Save numbers and text as plain arrays, for example with array.astype(str)."
        )
    return math.prod(max(abs(length), 1) for length in (*shape, dtype.itemsize))


def _check_format(
    path: str | Path, header: Mapping[str, np.ndarray], file_type: str, version: int
) -> None:
    if (stored_type := str(header.get("format", file_type))) != file_type:
        raise InputError(
            f"{path} is a {stored_type[:80]}, not a {file_type}. Pass the {file_type} here."
        )
    if (stored_version := str(header.get("format_version", 1))) not in map(
        str, range(1, version + 1)
    ):
        raise InputError(
            f"{path} has format version {stored_version[:80]}, and this release reads up to "
            f"{version}. Upgrade tfusion_plugin."
        )
