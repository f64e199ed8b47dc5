"""Time `tfusion extract` beside bare onnxruntime and torchreid, on the same images and cores.

    python benchmarks/extraction.py DIRECTORY WEIGHTS [--images 6000] [KEY VALUE…]

DIRECTORY holds JPEG crops, at any depth. `extract` is timed without Python's imports, and includes
reading the manifest and the weights, the checks, the export, decoding and saving. Bare onnxruntime
runs the file of `tfusion export` on one preprocessed batch of 8. Figures are medians of interleaved
rounds.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torchreid
from tabulate import tabulate

from tfusion_plugin import Embedder, Sightings
from tfusion_plugin.host.workflows.export import export_network
from tfusion_plugin.host.workflows.extract import extract_features
from tfusion_plugin.host.workflows.network import build_configured_network
from tfusion_plugin.host.workflows.resolving import resolve_inference_config
from tfusion_plugin.models.onnx_network import import_onnxruntime

BARE_BATCH_SIZE = 8
TORCHREID_STRIDE = 6
"""torchreid is timed on every n-th image, because it is slow."""


def measure_throughput(work: Callable[[], object], image_count: int) -> tuple[float, float]:
    """Return the images per second of wall time, and per second of CPU time."""
    wall, cpu = time.perf_counter(), time.process_time()
    with redirect_stdout(io.StringIO()):
        work()
    return image_count / (time.perf_counter() - wall), image_count / (time.process_time() - cpu)


def main(output_directory: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("weights")
    parser.add_argument("--images", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("options", nargs="*")
    args = parser.parse_intermixed_args()
    paths = sorted(map(str, args.directory.absolute().rglob("*.jpg")))[: args.images]
    manifest, onnx_path, feature_path = (
        str(output_directory / "site.csv"),
        output_directory / "network.onnx",
        output_directory / "site.npz",
    )
    pd.DataFrame({"path": paths, "camera": 0, "time": range(len(paths))}).to_csv(manifest)
    options = [*args.options, "use_gpu", "False"]
    network_options = ["model.load_weights", args.weights, *options]

    export_rate = measure_throughput(lambda: export_network(onnx_path, "", network_options), 1)[1]
    print(f"export takes {1 / export_rate:.1f} s of CPU")
    cfg, runtime = resolve_inference_config("", network_options), import_onnxruntime()
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(onnx_path, settings, ["CPUExecutionProvider"])
    size, network = (cfg.data.height, cfg.data.width), build_configured_network(cfg)
    batch = {"images": np.random.default_rng(0).random((BARE_BATCH_SIZE, 3, *size), np.float32)}
    normalization = cfg.data.norm_mean, cfg.data.norm_std
    with redirect_stdout(io.StringIO()):
        transform = torchreid.data.transforms.build_transforms(*size, None, *normalization)[1]
    embedder, subset_paths, reference = (
        Embedder(args.weights, options),
        paths[::TORCHREID_STRIDE],
        [],
    )

    def run_onnxruntime() -> None:
        for _ in paths[::BARE_BATCH_SIZE]:
            session.run(None, batch)

    @torch.no_grad()
    def run_torchreid() -> None:
        images = torch.stack([transform(torchreid.utils.read_image(path)) for path in subset_paths])
        reference[:] = [network(part) for part in images.split(cfg.test.batch_size)]

    jobs = {
        "bare onnxruntime": (run_onnxruntime, len(paths)),
        "torchreid": (run_torchreid, len(subset_paths)),
        "tfusion extract": (
            lambda: extract_features(manifest, feature_path, options=network_options),
            len(paths),
        ),
        "Embedder, once started": (lambda: embedder(paths), len(paths)),
    }
    speeds = np.median(
        [[measure_throughput(*job) for job in jobs.values()] for _ in range(args.rounds)], 0
    )
    table = [
        [name, *throughput, *throughput / speeds[0]]
        for name, throughput in zip(jobs, speeds, strict=True)
    ]
    headers = "", "images/s", "images/CPU s", "relative to bare", "relative, CPU time"
    print(tabulate(table, headers, floatfmt=("", ".0f", ".0f", ".2f", ".2f")))
    features = torch.from_numpy(Sightings.load(feature_path).features[::TORCHREID_STRIDE])
    cosine = torch.cosine_similarity(features.double(), torch.cat(reference).double()).min()
    print(f"{len(paths)} images, {torch.get_num_threads()} threads. Minimum cosine: {cosine:.6f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
