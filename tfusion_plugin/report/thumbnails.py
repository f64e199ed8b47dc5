"""Encodes sightings as small JPEG data URLs, and finds the videos or images that have moved."""

import base64
import io
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path

import numpy as np

from tfusion_plugin.errors import InputError
from tfusion_plugin.sightings import Sightings

logger = logging.getLogger(__name__)

SMALL_SIZE, LARGE_SIZE = (56, 112), (96, 192)
BATCH_SIZE = 256
"""Bounds memory: crops are held at full size until they are resized, and may be whole frames."""


@dataclass(eq=False)
class ThumbnailReader:
    """Reads the thumbnails of one page, and records the files that it cannot read."""

    sightings: Sightings
    unreadable_paths: set[str] = field(default_factory=set)

    def read_urls(self, rows: Iterable[int], size: tuple[int, int] = SMALL_SIZE) -> dict[int, str]:
        """Return a data URL for each of `rows` that has a readable image.

        Request many rows in one call, so that each video is decoded once.
        """
        if (paths := self.sightings.path) is None:
            return {}

        from PIL import Image

        from tfusion_plugin.data.crops import read_crops  # imports PyAV, which is slow

        urls, frames = {}, self.sightings.frame
        rows = [row for row in {*map(int, rows)} if paths[row] != ""]
        rows.sort(key=lambda row: (paths[row], row if frames is None else frames[row]))
        for batch in batched(rows, BATCH_SIZE, strict=False):
            for row, crop in zip(batch, read_crops(self.sightings, batch), strict=True):
                if crop is None:
                    self.unreadable_paths.add(str(paths[row]))
                    continue
                # The round trip through an array drops the file's comments and GPS position.
                thumbnail = Image.fromarray(np.asarray(crop.resize(size)))
                thumbnail.save(buffer := io.BytesIO(), "JPEG", optimize=True)
                urls[row] = encode_data_url("image/jpeg", buffer.getvalue())
        return urls

    def report_unreadable(self) -> list[str]:
        """Log a warning if any file was unreadable, and return the sorted paths of those."""
        if paths := sorted(self.unreadable_paths):
            logger.warning(
                "The page lacks pictures, because %d video or image files cannot be read, such as "
                "%s. If they have moved, add --media DIRECTORY to say where they are.",
                len(paths),
                paths[0],
            )
        return paths


def encode_data_url(media_type: str, content: bytes) -> str:
    """Encode `content` as a base64 data URL."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def relocate_media(sightings: Sightings, directory: Path | None) -> Sightings:
    """Point each `path` that no longer exists at the longest of its suffixes under `directory`.

    Paths that would all get the same file stay as they are, as it could show the wrong camera.

    Raises:
        InputError: If files are missing, and `directory` holds none of them.
    """
    if directory is None or sightings.path is None:
        return sightings
    paths, inverse = np.unique(sightings.path.astype(str), return_inverse=True)
    missing = [path for path in paths.tolist() if path and not os.path.exists(path)]
    moves = {path: _find_moved_file(path, directory.absolute()) for path in missing}
    counts = Counter(moves.values())
    moves = {old: new for old, new in moves.items() if new and counts[new] == 1}
    if missing and not moves:
        raise InputError(
            f"--media {directory} holds none of the {len(missing)} missing files, such as "
            f"{missing[0]}. Give the directory that holds them, or their subdirectories."
        )
    new_paths = np.array([moves.get(path, path) for path in paths.tolist()])
    return replace(sightings, path=new_paths[inverse])


def _find_moved_file(path: str, directory: Path) -> str:
    """Return the longest suffix of `path` that exists under `directory`, joined to it, or ""."""
    parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")]
    candidates = (os.path.join(directory, *parts[index:]) for index in range(len(parts)))
    return next(filter(os.path.exists, candidates), "")
