"""`test.visrank`: an image of each query's best matches, or a directory for tracklets."""

import shutil
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from tfusion_plugin.data.images import read_image
from tfusion_plugin.host.data.items import Item, get_first_paths
from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.storage.atomic import write_atomically

BORDER_WIDTH, MATCH_SPACING, QUERY_SPACING = 5, 10, 90
"""In pixels, as in torchreid's visualization."""


def draw_ranks(
    scores: Scores, datamanager: Any, target: str, output_directory: Path, match_count: int
) -> None:
    """Write the best `match_count` matches of each query of `target` to `output_directory`.

    The layout is torchreid's. Unlike torchreid, queries with equal file names do not overwrite each
    other.
    """
    queries, gallery = datamanager.fetch_test_loaders(target)
    names = [Path(path).stem for path in get_first_paths(queries)]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{row:0{len(str(len(names)))}d}_{name}" for row, name in enumerate(names)]
    for query, name, row in zip(queries, names, scores.dense(), strict=True):
        ranked = (gallery[i] for i in row.argsort(descending=True, stable=True).tolist())
        matches = [*islice((item for item in ranked if item[1:3] != query[1:3]), match_count)]
        if datamanager.data_type == "image":
            strip = _draw_strip(query, matches, datamanager.width, datamanager.height)
            with write_atomically(output_directory / f"{name}.jpg") as file:
                strip.save(file, "JPEG", quality=95)
        else:
            _copy_tracklets(query, matches, output_directory / name)
    print(f"The ranks are drawn in {output_directory}")


def _draw_strip(query: Item, matches: list[Item], width: int, height: int) -> Image.Image:
    """Draw the query and its matches in a row, with true matches in green and false ones in red."""
    strip = Image.new(
        "RGB", (width + QUERY_SPACING + len(matches) * (width + MATCH_SPACING), height), "white"
    )
    for rank, (path, person, *_) in enumerate([query, *matches]):
        colour = "black" if not rank else "lime" if person == query[1] else "red"
        framed = ImageOps.expand(
            read_image(str(path)).resize((width, height)), BORDER_WIDTH, colour
        )
        strip.paste(
            framed.resize((width, height)),
            (rank and QUERY_SPACING + rank * (width + MATCH_SPACING), 0),
        )
    return strip


def _copy_tracklets(query: Item, matches: list[Item], output_directory: Path) -> None:
    for rank, (paths, person, *_) in enumerate([query, *matches]):
        label = "TRUE" if person == query[1] else "FALSE"
        rank_directory = output_directory / (
            f"gallery_top{rank:03d}_{label}" if rank else "query_top000"
        )
        rank_directory.mkdir(parents=True, exist_ok=True)
        for path in paths:
            shutil.copy(path, rank_directory)
