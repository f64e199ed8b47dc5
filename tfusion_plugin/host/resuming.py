"""Extracting a manifest's features in parts, so that an interrupted run can resume."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from tfusion_plugin.data.crops import cut_crops, report_corrupt_frames, sort_for_reading
from tfusion_plugin.data.images import check_images, report_unreadable_images
from tfusion_plugin.data.manifest import Manifest
from tfusion_plugin.errors import InputError
from tfusion_plugin.host import distributed
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.storage.npz import read_arrays, write_arrays

PART_ROW_COUNT = 256
"""Rows per part: seconds of work, and a multiple of every common batch size."""
FORMAT = "part of an extraction", 1

Columns = dict[str, np.ndarray]
Embed = Callable[[Iterable[Image.Image]], Columns]


def get_parts_directory(out: Path) -> Path:
    """Return the hidden directory that holds the finished parts of the output file `out`."""
    return out.with_name(f".{out.name[:200]}.parts")


def embed_manifest(
    manifest: Manifest, embed: Embed, network: str, parts_directory: Path | None = None
) -> Sightings:
    """Embed every row of `manifest`, except the rows of corrupt frames.

    Under torchrun, each process embeds a contiguous range of parts, and all return the full result.

    Args:
        manifest: The rows to embed.
        embed: Computes the feature columns of a sequence of crops.
        network: The network's fingerprint.
        parts_directory: Stores each finished part, for a later run to reuse.
    """
    columns, images = manifest.columns, manifest.get_image_paths()
    distributed.run_on_main(lambda: check_images(images, quick=True))
    parts = np.split(
        sort_for_reading(columns), range(PART_ROW_COUNT, len(manifest.paths), PART_ROW_COUNT)
    )
    parts_per_process = -(-len(parts) // distributed.get_process_count())
    local_parts = parts[distributed.get_rank() * parts_per_process :][:parts_per_process]
    part_paths = [
        parts_directory and parts_directory / _compute_part_name(columns, rows, network)
        for rows in local_parts
    ]
    outputs = [_read_part(path) for path in part_paths]
    pending = [index for index, output in enumerate(outputs) if not output]
    if 0 < len(pending) < len(local_parts):
        print(f"Resuming an earlier run, which did {1 - len(pending) / len(local_parts):.0%}.")

    rows = np.concatenate([parts[0][:0], *(local_parts[index] for index in pending)])
    is_hidden = distributed.is_progress_hidden()
    crops = iter(tqdm(cut_crops(columns, rows), "Extracting", len(rows), False, disable=is_hidden))
    for index in pending:
        with report_unreadable_images(images):
            outputs[index] = _embed_part(embed, crops, len(local_parts[index]))
        if path := part_paths[index]:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_arrays(path, *FORMAT, outputs[index])

    outputs = [*chain.from_iterable(distributed.gather_from_all(outputs))]
    return _assemble_parts(manifest, np.concatenate(parts), outputs, network)


def _compute_part_name(columns: Columns, rows: np.ndarray, network: str) -> str:
    """Hash all that a part's features depend on, so that a changed input gets a new file name."""
    paths = columns["path"][rows].tolist()
    file_stats = [
        (status.st_size, status.st_mtime_ns) for status in map(os.stat, dict.fromkeys(paths))
    ]
    regions = [columns[name][rows].tolist() for name in ("frame", "box") if name in columns]
    return (
        hashlib.sha256(repr((network, paths, file_stats, regions)).encode()).hexdigest()[:32]
        + ".npz"
    )


def _read_part(path: Path | None) -> Columns:
    """Read a finished part, or return {} if it is missing or unreadable."""
    with suppress(InputError):
        return read_arrays(path, *FORMAT, "kept|features|variance") if path else {}
    return {}


def _embed_part(embed: Embed, crops: Iterator[Image.Image | None], count: int) -> Columns:
    """Embed the next `count` crops. The column `kept` marks those that were readable."""
    is_readable = np.zeros(count, bool)

    def iterate_readable() -> Iterator[Image.Image]:
        for index, crop in zip(range(count), crops, strict=False):
            if crop is not None:
                is_readable[index] = True
                yield crop

    first = next(remaining := iterate_readable(), None)
    return ({} if first is None else embed(chain([first], remaining))) | {"kept": is_readable}


def _assemble_parts(
    manifest: Manifest, order: np.ndarray, outputs: list[Columns], network: str
) -> Sightings:
    """Concatenate the parts, whose rows are in `order`, and restore the manifest's row order."""
    embedded_rows = order[np.concatenate([part.pop("kept") for part in outputs])]
    is_embedded = np.isin(np.arange(len(order)), embedded_rows)
    report_corrupt_frames(manifest.columns, is_embedded)
    outputs = [part for part in outputs if part]
    columns: dict[str, Any] = {
        name: column[is_embedded] for name, column in manifest.columns.items()
    }
    for name in [*outputs[0]]:
        columns[name] = np.concatenate([part.pop(name) for part in outputs])[
            embedded_rows.argsort()
        ]
    return Sightings(**columns, network=network, zoned=manifest.zoned, time_zone=manifest.time_zone)
