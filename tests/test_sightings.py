import io
import pickle
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal

from tfusion_plugin import FusionModel, InputError, Sightings
from tfusion_plugin.sightings import check_network, check_same_times
from tfusion_plugin.storage import npz

STORED_MODEL = Path(__file__).parent / "stored" / "calibrated-2.npz"
VALID_COLUMNS = {"features": np.eye(3), "camera": ["a", "b", "a"], "time": [0, 1, 2]}


def test_save_and_load_preserve_every_column(site, tmp_path):
    full = replace(site, variance=site.features**2, path=site.track.astype(str), network="abc")
    full.save(tmp_path / "features")
    loaded = Sightings.load(tmp_path / "features")
    assert loaded.network == "abc"
    assert loaded.get_columns().keys() == full.get_columns().keys()
    for name, column in full.get_columns().items():
        assert_array_equal(getattr(loaded, name), column)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_load_accepts_plain_savez(save, tmp_path):
    save(
        tmp_path / "f.npz",
        Features=np.eye(3, dtype=np.float16),
        CAMERA=np.array([1.0, 2.0, 1.0]),
        time=np.array(["2026-01-01T00:00:01", "2026-01-01T00:01", "NaT"], "datetime64[ms]"),
        split=np.array([b"Train", b"query ", b"GALLERY"]),
        notes=np.array([{"model": "mine"}]),
    )
    loaded = Sightings.load(tmp_path / "f.npz")
    assert loaded.camera.astype(str).tolist() == ["1", "2", "1"]
    assert loaded.split.tolist() == ["train", "query", "gallery"]
    assert_array_equal(loaded.get_timestamps(), [1767225601, 1767225660, np.nan])


@pytest.mark.parametrize(
    "time",
    [np.float32([1773648021, np.nan]), torch.tensor([1773648021.0, 0]), np.float16([5e3, 0])],
)
def test_sightings_rejects_times_rounded_by_dtype(time):
    with pytest.raises(InputError, match=r"`time` is float(32|16).* multiples of (128|4)"):
        Sightings(np.ones((2, 3)), [0, 1], time)


def test_sightings_accepts_float32_frame_numbers():
    assert Sightings(np.ones((2, 3)), [0, 1], np.float32([5, 10**7])).get_timestamps()[1] == 10**7


def test_sightings_accepts_tensors():
    features = torch.eye(2, dtype=torch.bfloat16, requires_grad=True)
    sightings = Sightings(features, torch.tensor([0, 1]), torch.tensor([5.0, 6.0]))
    assert_array_equal(sightings.features, np.eye(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": [[1, 0], [np.nan, 0], [0, 1]]}, "NaN or infinite in 1 rows, first row 1"),
        ({"features": [[1, 0], [0, 1], [np.inf, 0]]}, "first row 2"),
        ({"features": [1, 2, 3]}, "N x D"),
        ({"features": [[1], [1, 2], [3]]}, "differ in length"),
        ({"camera": [0, 1]}, "`camera` has 2 rows and `features` has 3"),
        ({"camera": [name.encode("gbk") for name in "东西东"]}, "not UTF-8"),
        ({"camera": [0.5, 1, 2]}, "not a whole number"),
        ({"time": ["noon", "one", "two"]}, "numbers or datetime64"),
        ({"time": [0, np.inf, 1]}, "`time` is infinite"),
        ({"person": ["ann", "bo", "cy"]}, "integers"),
        ({"split": ["train", "test", "query"]}, "Use train, query, gallery"),
    ],
)
def test_sightings_rejects_invalid_column(change, message):
    with pytest.raises(InputError, match=message):
        Sightings(**VALID_COLUMNS | change)


def test_part_rejects_empty_split():
    with pytest.raises(InputError, match="query split is empty"):
        Sightings(**VALID_COLUMNS, split=["train"] * 3).part("query")


@pytest.fixture(scope="module")
def content():
    stream = io.BytesIO()
    np.savez_compressed(stream, **VALID_COLUMNS)
    return stream.getvalue()


def test_load_rejects_truncated_file(content, tmp_path):
    path = tmp_path / "f.npz"
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated"):
            Sightings.load(path)


def test_load_never_returns_corrupt_features(content, tmp_path):
    path, rejected_count = tmp_path / "f.npz", 0
    path.write_bytes(content)
    with path.open("r+b", buffering=0) as file:
        for index in range(len(content)):
            file.seek(0)
            file.write(content[:index] + bytes([content[index] ^ 0xFF]))
            try:
                assert_array_equal(Sightings.load(path).features, VALID_COLUMNS["features"])
            except InputError:
                rejected_count += 1
    assert 0 < rejected_count < len(content)


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_load_never_unpickles(tmp_path):
    creator = FileCreator(str(tmp_path / "created"))
    np.savez(tmp_path / "inside.npz", **VALID_COLUMNS | {"camera": np.array([creator] * 3)})
    (tmp_path / "whole.npz").write_bytes(pickle.dumps(creator))
    for name in ("inside.npz", "whole.npz"):
        with pytest.raises(InputError, match=name):
            Sightings.load(tmp_path / name)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("missing_index", [0, 1])
@pytest.mark.filterwarnings("ignore:no explicit representation of timezones")
def test_sightings_accepts_nat_in_zoned_pandas_times(missing_index):
    time = pd.Series(pd.to_datetime(["1970-01-01 01:00:07+01:00"] * 2))
    time[missing_index] = pd.NaT
    timestamps = Sightings(np.eye(2), [0, 1], time).get_timestamps()
    assert np.isnan(timestamps[missing_index]) and timestamps[1 - missing_index] == 7


@pytest.mark.parametrize("change", [{"time": [1, 2], "zoned": None}, {"zoned": False}])
def test_concatenate_rejects_mixed_time_formats(change):
    part = Sightings(np.eye(2), [0, 1], np.array([1, 2], "datetime64[s]"), zoned=True)
    with pytest.raises(InputError, match="one form"):
        Sightings.concatenate([part, replace(part, **change)])


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("box", [[1, 2, 3]] * 2),
        ("quality", [0.5, 80]),
        ("span", [[2, 1], [1, 2]]),
        ("span", np.zeros((2, 2), "datetime64[s]")),
        ("frame", ["a.jpg", "b.jpg"]),
        ("tracks", [7]),
    ],
)
def test_load_drops_invalid_video_column(tmp_path, caplog, name, column):
    columns = {"features": np.eye(2), "camera": [0, 1], "time": [1.0, 2.0]}
    with pytest.raises(InputError, match=name):
        Sightings(**columns, **{name: column})
    np.savez(tmp_path / "site.npz", **columns, **{name: column}, tracker_id=[4, 5])
    assert Sightings.load(tmp_path / "site.npz").get_columns().keys() == {*columns, "tracker_id"}
    assert f"`{name}` is ignored" in caplog.text


@pytest.mark.filterwarnings("ignore:no explicit representation of timezones")
@pytest.mark.filterwarnings("ignore:parsing timezone aware")
def test_check_same_times_rejects_zoned_with_naive():
    zoned = Sightings(np.eye(1), [0], pd.to_datetime(["2026-03-16 08:00+01:00"]))
    local = Sightings(np.eye(1), [0], np.array([1], "datetime64[s]"), zoned=False)
    check_same_times(zoned, replace(local, zoned=None), replace(local, time=[np.nan]))
    with pytest.raises(InputError, match="time zone"):
        check_same_times(zoned, local)


@pytest.mark.parametrize(
    "missing",
    ["nan", "None", "-2", "-1.0E+00", " ", "<NA>", "N/A", b"null", None, np.nan, pd.NA, -7],
)
def test_sightings_normalizes_missing_track_labels(missing):
    track = Sightings(**VALID_COLUMNS, track=[missing, 4, missing]).track.tolist()
    assert track in (["", "4", ""], [-1, 4, -1], [-7, 4, -7])


@pytest.mark.parametrize("dtype", ["u4", "u8"])
def test_sightings_reads_unsigned_minus_one_as_missing(dtype):
    ids = np.array([-1, 4, -1]).astype(dtype)
    sightings = Sightings(**VALID_COLUMNS, track=ids, person=ids)
    assert sightings.track.tolist() == sightings.person.tolist() == [-1, 4, -1]
    assert Sightings(**VALID_COLUMNS, track=ids.astype(str)).track.tolist() == ["", "4", ""]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([5, 5, -1], [5, 6, -1], [5, 5, -1, 7, 6, -1]),
        ([5, 6, 5], [6, 5, 6], [5, 6, 5, 6, 5, 6]),  # in other cameras
        (["x", "", "x#1"], ["x", "", "x"], ["x", "", "x#1", "x#1#1", "", "x#1#1"]),
        ([5, -1, 5], ["5", "y", "z"], ["5", "", "5", "5#1", "y", "z"]),
        (None, [5, 5, 5], [-1, -1, -1, 5, 5, 5]),
    ],
)
def test_concatenate_keeps_track_ids_distinct(first, second, expected):
    parts = [Sightings(**VALID_COLUMNS, track=track) for track in (first, second)]
    assert Sightings.concatenate(parts).track.tolist() == expected


def test_concatenate_rejects_different_networks_after_unknown_one():
    with pytest.raises(InputError, match="same weights"):
        Sightings.concatenate(
            [Sightings(**VALID_COLUMNS, network=name) for name in (None, "a", "b")]
        )


def test_model_rejects_zero_features():
    model, gallery = FusionModel.load(STORED_MODEL), Sightings.load(STORED_MODEL.with_stem("few-2"))
    blank = replace(gallery, features=gallery.features * (np.arange(len(gallery)) != 3)[:, None])
    for operation in (FusionModel.fit, model.link, lambda query: model.score(query, gallery)):
        with pytest.raises(InputError, match="all zero in 1 rows, first row 3"):
            operation(blank)


def test_fit_rejects_constant_features(gallery):
    with pytest.raises(InputError, match="the same in all"):
        FusionModel.fit(replace(gallery, features=np.ones_like(gallery.features)))


def test_model_load_ignores_unused_arrays(tmp_path):
    np.savez(tmp_path / "more.npz", **np.load(STORED_MODEL), notes=np.array([{}]))
    assert FusionModel.load(tmp_path / "more.npz").method == "calibrated"


@pytest.mark.parametrize("load", [Sightings.load, FusionModel.load])
@pytest.mark.parametrize(
    ("descr", "shape"), [("<f4", (10**9, 512)), ("<f4", (10**12, 0)), ("<U0", (10**12,))]
)
def test_load_rejects_oversized_array_header(tmp_path, load, descr, shape):
    with zipfile.ZipFile(tmp_path / "f.npz", "w") as archive, archive.open("network.npy", "w") as f:
        header = {"descr": descr, "shape": shape, "fortran_order": False}
        np.lib.format.write_array_header_1_0(f, header)
    with pytest.raises(InputError, match="the limit is 256 MiB"):
        load(tmp_path / "f.npz")


def test_size_limit_counts_only_used_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "MIN_SIZE_LIMIT", 0)
    zeros = np.zeros((3, 10**5))
    np.savez_compressed(tmp_path / "unused.npz", **VALID_COLUMNS, notes=zeros)
    np.savez_compressed(tmp_path / "used.npz", **VALID_COLUMNS, variance=zeros)
    assert len(Sightings.load(tmp_path / "unused.npz")) == 3
    with pytest.raises(InputError, match="50 times the file's size"):
        Sightings.load(tmp_path / "used.npz")


def test_check_network_names_test_flip_in_a_fingerprint_mismatch():
    sightings = Sightings(np.eye(2), [0, 1], [0.0, 1.0], network="OSNet-0123-64x32")
    with pytest.raises(InputError, match=r"test\.flip"):
        check_network(sightings, 2, "OSNet-0123-64x32-flip")
