import io
import os
import pickle
import struct
import tarfile
from collections import OrderedDict

import pytest
import torch
from torch.testing import assert_close

from tfusion_plugin.models.legacy_files import MAGIC, repack_legacy_file


def save_legacy(content, path, protocol=2):
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    return path


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("protocol", [2, 3])
def test_repack_preserves_dtypes_and_views(tmp_path, protocol):
    base = torch.arange(24.0).view(4, 6)
    dtypes = torch.half, torch.bfloat16, torch.double, torch.long, torch.uint16, torch.bool
    content = {
        "types": [base.to(dtype) for dtype in dtypes],
        "views": [base, base.T, base[1:, ::2], base[2, 3], torch.empty(0, 3)],
        "past the short memo": [torch.full((2,), n) for n in range(300)],
    }
    path = save_legacy(content, tmp_path / "w.pth", protocol)
    actual = torch.load(repack_legacy_file(path), weights_only=True)
    assert_close(actual, content, rtol=0, atol=0)
    assert actual["views"][0].data_ptr() == actual["views"][1].data_ptr()


def test_repack_returns_a_zip_file_unchanged(tmp_path):
    torch.save(torch.ones(1), path := tmp_path / "w.pth")
    assert repack_legacy_file(path) is path


def test_repack_rejects_every_truncation(tmp_path):
    path = save_legacy({"w": torch.ones(2), "b": torch.ones(1)}, tmp_path / "w.pth")
    for size in range(path.stat().st_size - 1, len(MAGIC) + 1, -1):
        os.truncate(path, size)
        with pytest.raises((EOFError, ValueError, struct.error)):
            repack_legacy_file(path)


def test_repack_never_executes_header_pickles(tmp_path):
    class MakesADirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    parts = MakesADirectory(), MakesADirectory(), {"epoch": 3}, []
    pickles = (pickle.dumps(part, 2) for part in (torch.serialization.MAGIC_NUMBER, *parts))
    (tmp_path / "w.pth").write_bytes(b"".join(pickles))
    assert torch.load(repack_legacy_file(tmp_path / "w.pth"), weights_only=True) == {"epoch": 3}
    assert not (tmp_path / "ran").exists()


def save_tar(tensors, path):
    """Write float tensors as `torch.save` of torch 0.1.10 did: parameters, in one storage."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return str(id(value)) if type(value) is torch.Tensor else None

        def reducer_override(self, value):
            if not isinstance(value, torch.nn.Parameter):
                return NotImplemented
            return torch.nn.Parameter, (), (value.source, None, None, True, False)

    flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
    storages = pickle.dumps(1, 2) + pickle.dumps((7, "cpu", torch.FloatStorage), 2)
    storages += struct.pack("<q", len(flat)) + flat.numpy().tobytes()
    storages += pickle.dumps([(8, 7, 1, len(flat) - 1)], 2)
    records, offset, content = pickle.dumps(len(tensors), 2), 0, OrderedDict()
    for name, tensor in tensors.items():
        records += pickle.dumps((id(tensor), 8 if offset else 7, torch.FloatTensor), 2)
        numbers = tensor.ndim, *tensor.shape, *tensor.stride(), max(offset - 1, 0)
        records += struct.pack(f"<{len(numbers)}q", *numbers)
        offset += tensor.numel()
        content[name] = tensor if "running" in name else torch.nn.Parameter()
        vars(content[name])["source"] = None if "running" in name else tensor
    Pickler(pickled := io.BytesIO(), 2).dump(content)
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        members = {"pickle": pickled.getvalue(), "tensors": records, "storages": storages}
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))


def test_repack_reads_the_tar_format(tmp_path):
    tensors = {"conv.weight": torch.randn(4, 3, 2, 2), "bn.running_mean": torch.randn(4)}
    save_tar(tensors, tmp_path / "w.pth")
    loaded = torch.load(repack_legacy_file(tmp_path / "w.pth"), weights_only=True)
    assert_close(dict(loaded), tensors, rtol=0, atol=0)


def test_repack_never_executes_a_pickle_in_a_tar_file(tmp_path):
    class MakesADirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with tarfile.open(tmp_path / "w.pth", "w") as archive:
        empty = pickle.dumps(0, 2) + pickle.dumps([], 2)
        members = {
            "pickle": pickle.dumps(MakesADirectory(), 2),
            "tensors": empty,
            "storages": empty,
        }
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    with pytest.raises(pickle.UnpicklingError):
        torch.load(repack_legacy_file(tmp_path / "w.pth"), weights_only=True)
    assert not (tmp_path / "ran").exists()
