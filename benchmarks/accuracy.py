"""Accuracy of the default fusion: on simulated sites beside their best constants, or on files.

python benchmarks/accuracy.py [--held-out]
python benchmarks/accuracy.py FEATURES.npz…
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from conditions import compute_calibration_error
from constants import search_best_constants
from sites import DEVELOPMENT, HELD_OUT
from tabulate import tabulate
from tqdm import tqdm

from tfusion_plugin import Sightings
from tfusion_plugin.columns import SPLITS
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.device import retain_freed_memory
from tfusion_plugin.evaluation.methods import Comparison, compare_methods
from tfusion_plugin.fusion.index import CalibratedFusion
from tfusion_plugin.labels import encode_clocks, lookup_clocks
from tfusion_plugin.settings import EvaluationSettings, FusionSettings, KReciprocalSettings

RERANKING_SETTINGS = EvaluationSettings(fusion=FusionSettings(rerank=True))


def compute_fused_calibration_error(result: Comparison, sightings: Sightings) -> float:
    log_odds = result.scores["fused"].dense().numpy()
    return compute_calibration_error(log_odds, sightings.part("query"), sightings.part("gallery"))


def evaluate_site(site: Site) -> dict[str, float]:
    """Compare the default fusion with the best constants, both with its estimated clock offsets."""
    sightings = simulate(site)
    result = compare_methods(sightings, RERANKING_SETTINGS)
    assert result.model and isinstance(result.model.fusion, CalibratedFusion)
    clocks, parts, times = (
        result.model.fusion.clocks,
        [sightings.part(split) for split in SPLITS],
        [],
    )
    for part in parts:
        names, clock = encode_clocks(part)
        times.append(
            clocks.align_timestamps(
                lookup_clocks(clocks.names, names)[clock], part.get_timestamps()
            )
        )
    with retain_freed_memory():
        best_fused, best_reranked = search_best_constants(parts, times, site.transit)
    return {
        "visual": result.rows["visual"].mAP,
        "fused": result.rows["fused"].mAP,
        "best constants": best_fused,
        "reranked": result.rows["reranked"].mAP,
        "best constants, re-ranked": best_reranked,
        "calibration error": compute_fused_calibration_error(result, sightings),
    }


def evaluate_file(path: Path) -> dict[str, str]:
    """Evaluate every method on one feature file, and the default with shuffled timestamps."""
    sightings = Sightings.load(path)
    result = compare_methods(
        sightings, replace(RERANKING_SETTINGS, k_reciprocal=KReciprocalSettings())
    )
    fusion_settings, rng = EvaluationSettings(fusion=FusionSettings()), np.random.default_rng(0)
    shuffled, in_gallery = rng.permutation(sightings.get_timestamps()), sightings.split == "gallery"
    gallery_shuffled = np.where(in_gallery, shuffled, sightings.get_timestamps())
    variants = {
        "paper": compare_methods(
            sightings, EvaluationSettings(fusion=FusionSettings(method="paper"))
        ),
        "all times shuffled": compare_methods(replace(sightings, time=shuffled), fusion_settings),
        "gallery's times shuffled": compare_methods(
            replace(sightings, time=gallery_shuffled), fusion_settings, result.model
        ),
    }
    rows = result.rows | {
        f"fused, {name}": variant.rows["fused"] for name, variant in variants.items()
    }
    column = {
        name: f"{row.rank1:.1f} / {row.mAP:.1f} ({row.cross_camera.mAP:.1f})"
        for name, row in rows.items()
    }
    error = compute_fused_calibration_error(result, sightings)
    return column | {"calibration error": f"{error:.3f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", type=Path, help="labelled feature files")
    parser.add_argument("--held-out", action="store_true", help="use the held-out sites")
    args = parser.parse_args()
    if args.features:
        columns = {path.stem: evaluate_file(path) for path in tqdm(args.features)}
        table = {"": [*columns[args.features[0].stem]]}
        table |= {name: [*column.values()] for name, column in columns.items()}
        print(tabulate(table, "keys", "github"))
    else:
        sites = HELD_OUT if args.held_out else DEVELOPMENT
        rows = [{"site": name} | evaluate_site(site) for name, site in tqdm(sites.items())]
        print(tabulate(rows, "keys", "github", floatfmt=[".1f"] * 6 + [".3f"]))


if __name__ == "__main__":
    main()
