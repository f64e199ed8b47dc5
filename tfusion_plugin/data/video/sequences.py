"""A MOTChallenge sequence: a directory of numbered images that `seqinfo.ini` describes."""

import configparser
import math
from pathlib import Path

from tfusion_plugin.data.table import read_text
from tfusion_plugin.errors import InputError

INFO_NAME = "seqinfo.ini"


def find_sequence_info(path: str | Path) -> Path | None:
    """Return the `seqinfo.ini` for `path`: that file, its directory, or the image directory."""
    path = Path(path)
    if not path.is_dir():
        return path if path.name == INFO_NAME else None
    candidates = path / INFO_NAME, path.absolute().parent / INFO_NAME
    return next(filter(Path.is_file, candidates), None)


def read_sequence(info_path: Path) -> tuple[list[Path], float]:
    """Return the images of a sequence in the order of their frames, and its frames per second.

    Args:
        info_path: The sequence's `seqinfo.ini`.
    """
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(read_text(info_path)[0])
        frame_rate = parser.getfloat("Sequence", "frameRate")
        if not 0 < frame_rate < math.inf:
            raise ValueError(f"frameRate is {frame_rate:g}")
    except (configparser.Error, ValueError) as error:
        raise InputError(
            f"{info_path} gives no frame rate ({error}). "
            "It needs a section [Sequence] with a line such as frameRate=25."
        ) from error
    directory = info_path.parent / parser.get("Sequence", "imDir", fallback="img1")
    suffix = parser.get("Sequence", "imExt", fallback=".jpg")
    images = {
        int(path.stem): path
        for path in directory.glob(f"*{suffix}", case_sensitive=False)
        if path.stem.isdecimal()
    }
    if not images:
        raise InputError(
            f"{directory} has no images named like 000001{suffix}. "
            f"Check imDir and imExt in {info_path}."
        )
    numbers = range(min(*images, 1), max(images) + 1)
    if len(images) < len(numbers):
        missing = next(number for number in numbers if number not in images)
        raise InputError(f"{directory} lacks the image of frame {missing}. Copy it again.")
    return [images[number] for number in numbers], frame_rate
