"""The simulated files that `commands.py` works on.

python benchmarks/inputs.py {features,images,manifest} SIZE writes them into the working directory.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from tfusion_plugin.data.drawing import DrawnCrop, draw_site
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.host.registration import MODELS

MAX_HARD_LINKS = 50_000
MAX_QUERIES = 1000


def write_features(rows: int) -> None:
    """Write `site.npz` without splits, and `split.npz` with the same rows in them."""
    person_count = rows // 11
    site = simulate(
        Site(12, person_count, 3, 4, 12 * person_count, dimensions=512, noise=2, seed=7)
    )
    site = replace(site.take(np.argsort(site.person)[:rows]), split=None, track=None)
    site.save("site.npz")
    split = np.where(np.arange(rows) < rows // 3, "train", "gallery")
    query_count = min(rows // 10, MAX_QUERIES)
    split[np.random.default_rng(0).choice(np.flatnonzero(split == "gallery"), query_count)] = (
        "query"
    )
    replace(site, split=split).save("split.npz")


def write_images(count: int) -> None:
    """Write about `count` drawn images, their `site.csv` and an untrained `network.pth`."""
    draw_site(Site(people=count // 9, duration=3 * count, seed=7), Path("crops"))
    paths = sorted(Path("crops").glob("*/*.png"))
    table = pd.DataFrame(map(DrawnCrop.from_path, paths))
    table.assign(path=paths, split=[path.parent.name for path in paths]).to_csv("site.csv")
    Image.open(paths[0]).save("new.png")
    torch.manual_seed(0)
    torch.save(MODELS["osnet_x0_25"](1, pretrained=False).state_dict(), "network.pth")


def write_manifest(rows: int) -> None:
    """Write `site.csv` with German dates, the slowest format to parse, and a file for each row."""
    paths = [f"{row}.png" for row in range(rows)]
    for row, path in enumerate(paths):
        if row % MAX_HARD_LINKS:
            os.link(paths[row - row % MAX_HARD_LINKS], path)
        else:
            Image.new("RGB", (64, 128)).save(path)
    time = pd.date_range("2026-03-01", periods=rows, freq="s").strftime("%d.%m.%Y %H:%M:%S")
    table = pd.DataFrame({"path": paths, "camera": np.arange(rows) % 20, "time": time})
    table.to_csv("site.csv", sep=";", index=False)


if __name__ == "__main__":
    {"features": write_features, "images": write_images, "manifest": write_manifest}[sys.argv[1]](
        int(sys.argv[2])
    )
