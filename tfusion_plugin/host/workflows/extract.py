"""Feature extraction: from a manifest or a torchreid dataset to `Sightings`."""

import io
import shutil
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import pandas as pd
from yacs.config import CfgNode

from tfusion_plugin.data.images import check_images
from tfusion_plugin.data.manifest import Manifest, parse_manifest, read_manifest
from tfusion_plugin.host import distributed
from tfusion_plugin.host.config.loading import reject_unused_options
from tfusion_plugin.host.data.items import check_files, has_times
from tfusion_plugin.host.data.manifests import build_items, get_manifest, is_manifest
from tfusion_plugin.host.engine.testing import TestEngine
from tfusion_plugin.host.patches import enable_cudnn_benchmark
from tfusion_plugin.host.resuming import embed_manifest, get_parts_directory
from tfusion_plugin.host.workflows.building import build_engine
from tfusion_plugin.host.workflows.embedder import Embedder
from tfusion_plugin.host.workflows.resolving import resolve_inference_config
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.storage.outputs import FEATURES, check_output


def extract_features(
    dataset: str,
    out: str | Path,
    config_file: str | Path = "",
    root: str | Path = "",
    options: Sequence[str] = (),
) -> None:
    """Write the feature file of a manifest, or of all three splits of a torchreid dataset.

    Args:
        dataset: A manifest's path, or a dataset's registered name.
        out: The path of the feature file.
        config_file: A YAML config, or "" for none.
        root: The directory that holds torchreid's datasets.
        options: KEY VALUE pairs, which override `config_file`.
    """
    check_output(out, FEATURES, dataset)  # before any download
    reject_unused_options(options, "extract")
    cfg = resolve_inference_config(config_file, options, {"targets": [dataset], "root": root})
    with distributed.join_process_group(cfg.use_gpu):
        parts_directory = get_parts_directory(Path(out))
        if is_manifest(dataset):
            manifest = read_manifest(dataset, cfg.data.date_format)
            sightings = extract_manifest(manifest, cfg, parts_directory)
        else:
            sightings = extract_dataset(build_quiet_engine(cfg), dataset)
        distributed.run_on_main(lambda: sightings.save(out))
        shutil.rmtree(parts_directory, ignore_errors=True)  # on every machine, as each wrote some
        if distributed.is_main():
            camera_count = len({*sightings.camera})
            print(f"Wrote {len(sightings)} sightings by {camera_count} cameras to {out}")


def extract_manifest(
    manifest: Manifest, cfg: CfgNode, parts_directory: Path | None = None
) -> Sightings:
    """Embed every row of `manifest` with the network of the inference config `cfg`.

    Partial results are saved in `parts_directory`, if given, so that an interrupted run resumes.
    """
    embedder = Embedder.from_config(cfg, len(manifest.paths) / distributed.get_process_count())
    return embed_manifest(manifest, embedder.compute_columns, embedder.network, parts_directory)


def extract_image(cells: Mapping[str, str], config_file: str, options: Sequence[str]) -> Sightings:
    """Embed one image, which `cells` describes as a manifest row (column name to text)."""
    source_name = "the new image"  # stands for the manifest's path in error messages
    reject_unused_options(options, "search")
    cfg = resolve_inference_config(config_file, options, {"targets": [source_name]})
    table = pd.DataFrame(cells, index=[1], dtype=object)
    return extract_manifest(parse_manifest(table, Path(), source_name, cfg.data.date_format), cfg)


def resolve_model_config(model: str, target: str, root: str, options: Sequence[str]) -> CfgNode:
    """Return the inference config of `model`: a zoo name, a file, or ARCHITECTURE=FILE."""
    model_options = ["model.load_weights", model]
    if "=" in model and not Path(model).exists():
        architecture, weights = model.split("=", 1)
        model_options = ["model.name", architecture, "model.load_weights", weights]
    data_flags = {"targets": [target], "root": root}
    fallbacks = {"test.dist_metric": "cosine"}
    return resolve_inference_config("", [*options, *model_options], data_flags, fallbacks)


def build_quiet_engine(cfg: CfgNode) -> TestEngine:
    """Build a test engine without printing torchreid's dataset and transform summaries."""
    with redirect_stdout(io.StringIO()):
        return build_engine(cfg)


@enable_cudnn_benchmark()
def extract_dataset(engine: TestEngine, dataset: str) -> Sightings:
    """Embed all splits of a torchreid dataset, or all rows of a manifest in file order."""
    if manifest := get_manifest(dataset):
        distributed.run_on_main(lambda: check_images(manifest.paths, quick=True))
        sightings = engine.extract_items(dataset, {"train": build_items(manifest)}, True)
        person, split = map(manifest.columns.get, ("person", "split"))
        return replace(
            sightings,
            person=person,
            split=split,
            zoned=manifest.zoned,
            time_zone=manifest.time_zone,
        )
    has_timestamps = has_times(dataset)
    check_files(engine.datamanager, training=False, with_train=True, timed=has_timestamps)
    return engine.extract_sightings(dataset, True, has_timestamps)
