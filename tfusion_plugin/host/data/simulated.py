"""The simulator's sites as torchreid datasets, rendered to disk on first use."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from torchreid import data

from tfusion_plugin.columns import SPLITS
from tfusion_plugin.data.drawing import DrawnCrop, draw_site
from tfusion_plugin.data.simulator import Site


class Simulated(data.ImageDataset):
    """Rendered people who pass six cameras."""

    dataset_dir = "simulated"
    site = Site()

    def __init__(self, root: str = "", **kwargs: Any) -> None:
        splits = _list_crops(Path(root).expanduser() / self.dataset_dir, self.site)
        items = [[(path, crop.person, crop.camera) for path, crop in split] for split in splits]
        super().__init__(*items, **kwargs)


class SimulatedSource(Simulated):
    """A second site with other people and lighting, as a source for supervised training."""

    dataset_dir = "simulated_source"
    site = Site(seed=1)


class SimulatedVideo(data.VideoDataset):
    """The images of `Simulated`, grouped into tracklets."""

    dataset_dir = Simulated.dataset_dir

    def __init__(self, root: str = "", **kwargs: Any) -> None:
        splits = _list_crops(Path(root).expanduser() / self.dataset_dir, Simulated.site)
        super().__init__(*map(_group_into_tracklets, splits), **kwargs)


def parse_simulated_time(path: Path) -> tuple[int, float]:
    """Return the recording and the timestamp in a simulated image's file name."""
    crop = DrawnCrop.from_path(path)
    return crop.recording, crop.time


def _list_crops(directory: Path, site: Site) -> list[list[tuple[str, DrawnCrop]]]:
    """List each split's paths and labels, after rendering `site` if `directory` is missing."""
    if not directory.exists():
        draw_site(site, directory)
    paths = [sorted((directory.absolute() / split).glob("*.png")) for split in SPLITS]
    return [[(str(path), DrawnCrop.from_path(path)) for path in split] for split in paths]


def _group_into_tracklets(
    crops: list[tuple[str, DrawnCrop]],
) -> list[tuple[tuple[str, ...], int, int]]:
    frames = defaultdict(list)
    for path, crop in sorted(crops, key=lambda item: item[1]):
        frames[crop.person, crop.camera, crop.track].append(path)
    return [(tuple(paths), person, camera) for (person, camera, _), paths in frames.items()]
