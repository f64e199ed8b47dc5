"""The tar format of torch 0.1, in which torchvision published its first ResNets.

As in `legacy_files.py`, the pickles' opcodes are only parsed, and never executed.
"""

import io
import pickle
import pickletools
import struct
import tarfile
from collections.abc import Iterator
from typing import Any

from torch.serialization import StorageType

type _Storages = dict[str, tuple[str, str, int, int]]
"""By key: the key and type of the root storage, its element count, and an offset into it."""


def convert_tar(archive: tarfile.TarFile) -> tuple[bytes, dict[str, bytes]]:
    """Return the content pickle and the storages by key, as the current zip format holds them.

    Args:
        archive: An open file with the members `storages`, `tensors` and `pickle`.
    """
    members = {}
    for name in ("storages", "tensors", "pickle"):
        if (member := archive.extractfile(name)) is None:
            raise ValueError(f"{name} is not a file in the archive")
        members[name] = io.BytesIO(member.read())
    storages, data = _read_storages(members["storages"])
    tensors = dict(_read_tensors(members["tensors"], storages))
    return _inline_tensors(members["pickle"].getvalue(), tensors), data


def _read_values(file: io.BytesIO) -> list[Any]:
    """Return the numbers, strings and class names of the next pickle, in order."""
    values: list[Any] = []
    memo = {}
    for opcode, value, _ in pickletools.genops(file):
        if opcode.name.endswith("PUT"):
            memo[value] = values[-1:]
        elif opcode.name.endswith("GET"):
            values += memo[value]
        elif value is not None and opcode.name != "PROTO":
            values.append(value)
    return values


def _read_storages(file: io.BytesIO) -> tuple[_Storages, dict[str, bytes]]:
    storages: _Storages = {}
    data = {}
    for _ in range(_read_values(file)[0]):
        key, _device, class_name = map(str, _read_values(file))
        type_name = class_name.split()[1]
        (count,) = struct.unpack("<q", file.read(8))
        size = count * StorageType(type_name).dtype.itemsize
        data[key], storages[key] = file.read(size), (key, type_name, count, 0)
        if len(data[key]) != size:
            raise EOFError("the file ends within a tensor")
    views = _read_values(file)
    for key, root_key, offset in zip(views[::4], views[1::4], views[2::4], strict=True):
        storages[str(key)] = (*storages[str(root_key)][:3], offset)
    return storages, data


def _read_tensors(file: io.BytesIO, storages: _Storages) -> Iterator[tuple[str, bytes]]:
    """Yield each tensor's key, and the opcodes that rebuild it."""
    for _ in range(_read_values(file)[0]):
        key, storage_key, _class_name = map(str, _read_values(file))
        (rank,) = struct.unpack("<i4x", file.read(8))
        *shape_and_strides, offset = struct.unpack(
            f"<{2 * rank + 1}q", file.read(8 * (2 * rank + 1))
        )
        root_key, type_name, count, view_offset = storages[storage_key]
        storage = _encode_values("storage") + f"ctorch\n{type_name}\n".encode()
        storage = _make_tuple(storage + _encode_values(root_key, "cpu", count)) + pickle.BINPERSID
        geometry = _encode_values(
            offset + view_offset, tuple(shape_and_strides[:rank]), tuple(shape_and_strides[rank:])
        )
        arguments = _make_tuple(storage + geometry)
        yield key, b"ctorch._utils\n_rebuild_tensor\n" + arguments + pickle.REDUCE


def _encode_values(*values: object) -> bytes:
    """Return opcodes that push `values`, without touching the memo of the surrounding pickle."""
    return b"".join(pickletools.optimize(pickle.dumps(value, 2))[2:-1] for value in values)


def _make_tuple(opcodes: bytes) -> bytes:
    return pickle.MARK + opcodes + pickle.TUPLE


def _inline_tensors(content: bytes, tensors: dict[str, bytes]) -> bytes:
    """Replace each persistent id, which is a tensor's key, with that tensor's opcodes."""
    parts, copied_until, key, key_position = [], 0, "", 0
    for opcode, value, position in pickletools.genops(content):
        if opcode.name == "BINPERSID":
            parts += [content[copied_until:key_position], tensors[key]]
            copied_until = (position or 0) + 1
        elif not opcode.name.endswith("PUT"):
            key, key_position = str(value), position or 0
    return b"".join(parts) + content[copied_until:]
