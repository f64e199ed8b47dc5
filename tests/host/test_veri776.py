import pytest
from PIL import Image

from tfusion_plugin import InputError
from tfusion_plugin.data.drawing import DrawnCrop
from tfusion_plugin.host.data.datamanager import load_dataset
from tfusion_plugin.host.data.items import build_columns

FILES = {
    "image_train": ["0007_c020_00000500_1.jpg", "0003_c001_00016450_0.jpg"],
    "image_query": ["0002_c002_00030600_0.jpg"],
    "image_test": ["0002_c003_00084280_0.jpg", "0002_c002_00030600_0.jpg"],
}


def write_empty_files(directory):
    for split, names in FILES.items():
        (directory / split).mkdir(parents=True)
        for name in names:
            (directory / split / name).touch()


@pytest.mark.parametrize("directory", ["veri776/VeRi", "veri776", "VeRi"])
def test_veri776_relabels_only_the_training_vehicles(tmp_path, directory):
    write_empty_files(tmp_path / directory)
    dataset = load_dataset("veri776", "image", {"root": tmp_path})
    splits = dataset.train, dataset.query, dataset.gallery
    labels = [[item[1:3] for item in split] for split in splits]
    assert labels == [[(0, 0), (1, 19)], [(2, 1)], [(2, 1), (2, 2)]]


def test_veri776_times_are_frame_numbers(tmp_path):
    write_empty_files(tmp_path / "VeRi")
    gallery = load_dataset("veri776", "image", {"root": tmp_path}).gallery
    assert build_columns("veri776", gallery, True)["time"].tolist() == [30600, 84280]


def test_veri776_reports_its_layout_when_it_is_missing(tmp_path):
    with pytest.raises(InputError, match=r"veri776/VeRi/\{image_train,image_query,image_test"):
        load_dataset("veri776", "image", {"root": tmp_path})


def test_veri776_rejects_an_unparsable_file_name(tmp_path):
    write_empty_files(tmp_path / "VeRi")
    (tmp_path / "VeRi/image_query/car.jpg").touch()
    with pytest.raises(InputError, match=r"car\.jpg is not named like"):
        load_dataset("veri776", "image", {"root": tmp_path})


def test_veri776_trains_and_fuses(train, root, tmp_path):
    for split, name in zip(("train", "query", "gallery"), FILES, strict=True):
        (directory := tmp_path / "VeRi" / name).mkdir(parents=True)
        for index, path in enumerate(sorted((root / "simulated" / split).iterdir())):
            crop = DrawnCrop.from_path(path)
            stem = f"{crop.person + 1:04d}_c{crop.camera + 1:03d}_{int(crop.time):08d}_{index}"
            Image.open(path).save(directory / f"{stem}.jpg")
    keys = f"data.root {tmp_path} data.sources veri776 data.targets veri776"
    results = train(f"model.name tiny fusion.enabled True {keys}").results["veri776"]
    assert results["queries"] == len([*root.glob("simulated/query/*")])
    assert "fused" in results["rows"]
