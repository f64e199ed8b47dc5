"""The vehicle dataset VeRi-776 (Liu et al., 2016), read from its own directory layout."""

import re
from pathlib import Path
from typing import Any

from torchreid import data

SPLIT_DIRECTORIES = "image_train", "image_query", "image_test"
FILE_NAME = re.compile(r"(\d+)_c(\d+)_\d+_\d+")
"""Vehicle, camera, frame and an index, as in `0002_c002_00030600_0.jpg`."""


class VeRi776(data.ImageDataset):
    """Reads `<root>/veri776/VeRi`, `<root>/veri776` or `<root>/VeRi`, whichever has the images."""

    dataset_dir = "veri776"

    def __init__(self, root: str = "", **kwargs: Any) -> None:
        root_path = Path(root).expanduser().absolute()
        candidates = [root_path / name for name in ("veri776/VeRi", "veri776", "VeRi")]
        directory = next((c for c in candidates if (c / "image_train").is_dir()), candidates[0])
        train, query, gallery = (_list_items(directory / name) for name in SPLIT_DIRECTORIES)
        labels = {vehicle: label for label, vehicle in enumerate(sorted({i[1] for i in train}))}
        train = [(path, labels[vehicle], camera) for path, vehicle, camera in train]
        super().__init__(train, query, gallery, **kwargs)


def _list_items(directory: Path) -> list[tuple[str, int, int]]:
    """List the path, vehicle id and zero-based camera of each image, sorted by file name."""
    items = []
    for path in sorted(directory.glob("[!.]*.jpg")):
        if not (match := FILE_NAME.fullmatch(path.stem)):
            raise ValueError(f"{path} is not named like 0002_c002_00030600_0.jpg")
        items.append((str(path), int(match[1]), int(match[2]) - 1))
    if not items:
        raise FileNotFoundError(f"{directory} has no .jpg images")
    return items
