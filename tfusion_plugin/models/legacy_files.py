"""Repacking files from before torch 1.6, such as torchreid's zoo, in the current zip format.

torch reads the old format only by executing its pickles. This module only parses their opcodes, and
leaves the result to torch's `weights_only` reader.
"""

import io
import os
import pickletools
import struct
import tarfile
import zipfile
from typing import Any

import torch
from torch.serialization import StorageType

from tfusion_plugin.models.tar_files import convert_tar

_TAR_MAGIC_OFFSET = 257
MAGIC = b"\x8a\x0a" + torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") + b"."
"""The first pickle, after its protocol opcode. Version, system, content and storage keys follow."""


def repack_legacy_file[File](file: File) -> File | io.BytesIO:
    """Return an in-memory zip if `file` is the path of an old-format file, and else `file`."""
    if not isinstance(file, str | os.PathLike):
        return file
    with open(file, "rb") as stream:
        header = stream.read(tarfile.BLOCKSIZE)
        if header[2:].startswith(MAGIC):
            return _write_zip(
                *_convert_stream(io.BytesIO(header[2 + len(MAGIC) :] + stream.read()))
            )
    if header[_TAR_MAGIC_OFFSET:].startswith(b"ustar"):
        with tarfile.open(file, "r:") as archive:
            if "storages" in archive.getnames():
                return _write_zip(*convert_tar(archive))
    return file


def _convert_stream(stream: io.BytesIO) -> tuple[bytes, dict[str, bytes]]:
    """Return the content pickle and the storages by key, from the stream after `MAGIC`."""
    for _ in ("version", "system"):
        list(pickletools.genops(stream))
    content, itemsizes = _convert_content(stream)
    storages = {}
    for key in [key for _, key, _ in pickletools.genops(stream) if isinstance(key, str)]:
        size = struct.unpack("<Q", stream.read(8))[0] * itemsizes[key]
        storages[key] = stream.read(size)
        if len(storages[key]) != size:
            raise EOFError("the file ends within a tensor")
    return content, storages


def _write_zip(content: bytes, storages: dict[str, bytes]) -> io.BytesIO:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/version", "3")
        archive.writestr("archive/data.pkl", content)
        for key, storage in storages.items():
            archive.writestr(f"archive/data/{key}", storage)
    buffer.seek(0)
    return buffer


def _convert_content(stream: io.BytesIO) -> tuple[bytes, dict[str, int]]:
    """Convert the next pickle to the zip format, and return it with each storage's item size.

    An old storage id is ("storage", type, key, device, elements, None). The zip format has no None.
    """
    start, memo, itemsizes = stream.tell(), dict[Any, Any](), dict[str, int]()
    values: list[Any] = []
    positions: list[Any] = []
    none_positions = []
    for opcode, value, position in pickletools.genops(stream):
        if opcode.name.endswith("PUT"):
            memo[value] = values[-1]
            continue
        if opcode.name == "BINPERSID" and values[-7:-6] == ["storage"] and values[-2] is None:
            storage_type, key = values[-6:-4]
            name = storage_type.split()[1]
            itemsizes[key] = 1 if name == "UntypedStorage" else StorageType(name).dtype.itemsize
            none_positions.append(positions[-2])
        values.append(memo[value] if opcode.name.endswith("GET") else value)
        positions.append(position)
    data, starts = stream.getbuffer(), [start, *(position + 1 for position in none_positions)]
    return b"".join(
        data[first:last]
        for first, last in zip(starts, [*none_positions, stream.tell()], strict=True)
    ), itemsizes
