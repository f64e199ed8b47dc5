"""Listing torchreid's model zoo and downloading its weights. This module imports no torch."""

import csv
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

from tabulate import tabulate

from tfusion_plugin.errors import InputError, format_error_list

DRIVE_URL = "https://drive.google.com/uc?id={}"
HUB_REPOSITORY = "kaiyangzhou/osnet"
"""Where torchreid's author also publishes OSNet's ImageNet and MSMT17 weights."""
_COMBINEALL_RECIPE = "256x128_amsgrad_ep150_stp60_lr0.0015_b64_fb10_softmax_labelsmooth_flip_jitter"
_AIN_FILE_NAME = (
    "osnet_ain_x1_0_msmt17_256x128_amsgrad_ep50_lr0.0015_coslr_b64_fb10_softmax_labsmth_flip_jitter"
)
ALIASES = {
    "osnet_ain_x1_0_msmt17": "osnet_ain_x1_0_msmt17_combineall",
    "osnet_ibn_x1_0_msmt17": "osnet_ibn_x1_0_msmt17_combineall",
}
"""boxmot's names for the same downloads."""
DOWNLOAD_TIMEOUT_SECONDS = 60
"""A transfer fails after this long without data."""


@dataclass(frozen=True)
class ZooModel:
    """One download. `zoo.csv` has a line for each dataset on which its figures are published."""

    name: str
    architecture: str
    trained_on: str
    height: int
    width: int
    metric: str
    download_id: str
    published: dict[str, tuple[float, float]]
    """Rank-1 and mAP, by target."""

    def get_config_keys(self) -> dict[str, str | int]:
        """Return the config keys under which the model's results were published."""
        size = {"data.height": self.height, "data.width": self.width}
        return {"model.name": self.architecture, "test.dist_metric": self.metric, **size}

    def list_urls(self) -> list[str]:
        """Return the URLs to try in order: Hugging Face if it has the model, then Google Drive."""
        drive_url = DRIVE_URL.format(self.download_id)
        if not re.fullmatch(r"osnet_.*_(imagenet|combineall)", self.name):
            return [drive_url]
        stem = self.name
        if stem.endswith("combineall"):
            stem = _AIN_FILE_NAME if "_ain_" in stem else f"{stem}_{_COMBINEALL_RECIPE}"
        endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        return [f"{endpoint}/{HUB_REPOSITORY}/resolve/main/{stem}.pth", drive_url]


@cache
def load_zoo() -> dict[str, ZooModel]:
    """Read `zoo.csv` into a table of models by name."""
    models: dict[str, ZooModel] = {}
    for row in csv.DictReader(files(__package__).joinpath("zoo.csv").read_text().splitlines()):
        name, architecture, trained_on, height, width, metric, target, rank1, mean_ap, file_id = (
            row.values()
        )
        entry = ZooModel(
            name, architecture, trained_on, int(height), int(width), metric, file_id, {}
        )
        model = models.setdefault(name, entry)
        if target:
            model.published[target] = float(rank1), float(mean_ap)
    return models


def is_zoo_name(weights: str) -> bool:
    """Return whether `weights` is a zoo name or alias, and not an existing file."""
    return ALIASES.get(weights, weights) in load_zoo() and not Path(weights).is_file()


def find_zoo_model(weights: str) -> ZooModel | None:
    """Find the model of a zoo name, or of a file with any suffix that is named after one.

    The author's own file names continue with the training recipe, as in `…_256x128_amsgrad_ep150…`.
    """
    stem = re.split(r"\.|_256x128_amsgrad", Path(weights).name.lower())[0]
    stem = re.sub(r"_market$", "_market1501", re.sub(r"_duke$", "_dukemtmcreid", stem))
    return load_zoo().get(ALIASES.get(stem, stem))


def build_zoo_table(words: Sequence[str]) -> str:
    """Format a table of the models whose name, architecture or settings contain all `words`."""
    lines = [
        (
            m.name,
            m.architecture,
            m.trained_on,
            f"{m.height}x{m.width}",
            m.metric,
            _format_results(m),
        )
        for m in load_zoo().values()
    ]
    lines = [line for line in lines if all(word.lower() in " ".join(line[:-1]) for word in words)]
    if not lines:
        raise InputError(f"No model matches {' '.join(words)}. Give fewer words.")
    headers = "name", "architecture", "trained on", "input", "metric", "published rank-1 / mAP"
    return tabulate(lines, headers)


def _format_results(model: ZooModel) -> str:
    return ", ".join(
        f"{target} {rank1} / {mean_ap}" for target, (rank1, mean_ap) in model.published.items()
    )


def get_cache_directory() -> Path:
    """Return `$TFUSION_CACHE`, or else `tfusion` in the user's cache directory."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TFUSION_CACHE") or Path(base, "tfusion")).expanduser()


def fetch_weights(model: ZooModel, check: Callable[[Path], object]) -> Path:
    """Return the cached file of `model`, which is downloaded once."""
    return download_to_cache(f"{model.name}.pth", model.list_urls(), check)


def download_to_cache(name: str, urls: Iterable[str], check: Callable[[Path], object]) -> Path:
    """Return the cached file `name`, or else the first download that `check` accepts."""
    path = get_cache_directory() / name
    if path.exists():
        return path
    import gdown

    failures = []
    for url in urls:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as directory:
                temporary_path = Path(directory, path.name)
                with temporary_path.open("wb") as file:
                    gdown.download(url, file, use_cookies=False, timeout=DOWNLOAD_TIMEOUT_SECONDS)
                # A server may send an HTML page with status 200, or truncate the response.
                check(temporary_path)
                return temporary_path.replace(path)
        except InputError:
            failures.append(
                f"{url}: the response is an HTML page, such as a quota notice, or is truncated"
            )
        except (OSError, gdown.exceptions.DownloadError) as error:
            failures.append(f"{url}: {' '.join(str(error).split())[:240]}")
    raise InputError(
        f"Cannot download {path.stem}:{format_error_list(failures)}\n"
        f"Try again later, or open {url} in a browser and save the file as {path}"
    )
