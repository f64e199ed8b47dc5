"""The default fusion beside appearance alone, under conditions that its fit has not seen.

python benchmarks/conditions.py [FEATURES.npz…] [--only WORD…] [--random N]

Without a file, the site is simulated. A labelled file without splits, such as a site of tracks, is
fitted on all rows and queried with one row of each track.
"""

import argparse
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy.special import expit
from tabulate import tabulate

from tfusion_plugin import FusionModel, Sightings, evaluate
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.retrieval.metrics import can_evaluate

MAX_QUERY_COUNT = 1000
MAX_GALLERY_SIZE = 20_000


@dataclass(frozen=True)
class Case:
    train: Sightings
    query: Sightings
    gallery: Sightings
    seed: int = 0

    @classmethod
    def from_site(cls, site: Sightings) -> Case:
        rng = np.random.default_rng(0)
        if site.split is None:
            permuted = site.take(rng.permutation(len(site)))
            query = permuted.take(np.unique(permuted.track, return_index=True)[1])
            train, gallery = site, permuted.take(slice(MAX_GALLERY_SIZE))
        else:
            train, query, gallery = (site.part(name) for name in ("train", "query", "gallery"))
        return cls(train, query.take(rng.permutation(len(query))[:MAX_QUERY_COUNT]), gallery)

    def transform_splits(self, transform: Callable[[Sightings], Sightings]) -> Case:
        return Case(
            transform(self.train), transform(self.query), transform(self.gallery), self.seed
        )

    @property
    def span(self) -> float:
        return float(np.ptp(self.gallery.get_timestamps()))


def shift_times(sightings: Sightings, shift: float | np.ndarray) -> Sightings:
    return replace(sightings, time=sightings.get_timestamps() + shift)


def shuffle_times(sightings: Sightings, rows: np.ndarray | slice = slice(None)) -> Sightings:
    time = sightings.get_timestamps()
    time[rows] = np.random.default_rng(0).permutation(time[rows])
    return replace(sightings, time=time)


def select_people(sightings: Sightings, selection: slice) -> Sightings:
    return sightings.take(np.isin(sightings.person, np.unique(sightings.person)[selection]))


def select_one_image_each(sightings: Sightings) -> Sightings:
    permuted = sightings.take(np.random.default_rng(0).permutation(len(sightings)))
    return permuted.take(np.unique(permuted.person, return_index=True)[1])


def find_busiest_camera(sightings: Sightings) -> np.ndarray:
    cameras, rows = np.unique(sightings.camera, return_counts=True)
    return cameras[rows.argmax()]


def use_short_window(case: Case) -> Case:
    """Search 200 consecutive training rows with themselves."""
    time = fit_model(case.train, case.seed).index(case.train).calibrated.get_aligned_times()
    window = case.train.take(time.argsort()[len(time) // 3 :][:200])
    return replace(case, query=window, gallery=window)


def remove_half_of_gallery(case: Case) -> Case:
    """Remove every second person from the gallery."""
    return replace(case, gallery=select_people(case.gallery, slice(0, None, 2)))


def split_over_two_days(case: Case) -> Case:
    """Move each visit of a person to a camera to one of two days, at random."""
    shape = max(case.gallery.person.max(), case.query.person.max()) + 1, case.train.camera.max() + 1
    delay = 50 * case.span * np.random.default_rng(0).integers(2, size=shape)
    query, gallery = (
        shift_times(sightings, delay[sightings.person, sightings.camera])
        for sightings in (case.query, case.gallery)
    )
    return replace(case, query=query, gallery=gallery)


def rename_cameras(sightings: Sightings) -> Sightings:
    return replace(
        sightings, camera=np.array([f"{name}"[::-1] + "!" for name in 7 * sightings.camera + 3])
    )


def round_features(sightings: Sightings) -> Sightings:
    return replace(sightings, features=sightings.features.astype(np.float16).astype(np.float32))


def keep_every_tenth_person(case: Case) -> Case:
    query = select_people(case.query, slice(0, None, 10))
    gallery = case.gallery.take(np.isin(case.gallery.person, query.person))
    return replace(case, query=query, gallery=gallery)


def keep_absent_queries(case: Case) -> Case:
    gallery = remove_half_of_gallery(case).gallery
    query = case.query.take(~np.isin(case.query.person, gallery.person))
    return replace(case, query=query, gallery=gallery)


CONDITIONS: dict[str, Callable[[Case], Case]] = {
    "as it is": lambda c: c,
    "fitted on 30 people": lambda c: replace(c, train=select_people(c.train, slice(30))),
    "fitted on every tenth": lambda c: replace(c, train=select_people(c.train, slice(0, None, 10))),
    "fitted on one camera": lambda c: replace(
        c,
        train=select_people(
            c.train.take(c.train.camera == find_busiest_camera(c.train)), slice(20)
        ),
    ),
    "fitted without a camera": lambda c: replace(
        c, train=c.train.take(c.train.camera != find_busiest_camera(c.train))
    ),
    "quiet gallery": keep_every_tenth_person,
    "queries late": lambda c: replace(c, query=shift_times(c.query, c.span / 2)),
    "queries a little late": lambda c: replace(c, query=shift_times(c.query, c.span / 100)),
    "queries shuffled": lambda c: replace(c, query=shuffle_times(c.query)),
    "half of the queries shuffled": lambda c: replace(
        c, query=shuffle_times(c.query, slice(0, None, 2))
    ),
    "queries come back another day": lambda c: replace(
        c, query=shift_times(shuffle_times(c.query), 50 * c.span)
    ),
    "gallery shuffled": lambda c: replace(c, gallery=shuffle_times(c.gallery)),
    "one camera shuffled": lambda c: replace(
        c, gallery=shuffle_times(c.gallery, c.gallery.camera == find_busiest_camera(c.gallery))
    ),
    "one image each": lambda c: replace(c, gallery=select_one_image_each(c.gallery)),
    "one image each, shuffled": lambda c: replace(
        c, gallery=shuffle_times(select_one_image_each(c.gallery))
    ),
    "all times shuffled": lambda c: c.transform_splits(shuffle_times),
    "short gallery": use_short_window,
    "short gallery, all queries": lambda c: replace(
        use_short_window(c), query=select_people(c.train, slice(0, None, 5))
    ),
    "half not in the gallery": remove_half_of_gallery,
    "nobody in the gallery": keep_absent_queries,
    "gallery of two days": split_over_two_days,
    "same: cameras renamed": lambda c: c.transform_splits(rename_cameras),
    "same: another unit": lambda c: c.transform_splits(
        lambda sightings: replace(sightings, time=sightings.get_timestamps() / 60 + 7)
    ),
    "same: half precision": lambda c: c.transform_splits(round_features),
    "same: seed 1": lambda c: replace(c, seed=1),
    "same: seed 2": lambda c: replace(c, seed=2),
}


def sample_case(seed: int) -> tuple[str, Case]:
    """Simulate a site of random size and density, under a random condition."""
    rng = np.random.default_rng(seed)
    site = Site(
        cameras=int(rng.choice([2, 3, 6, 15])),
        people=int(rng.choice([80, 200, 500])),
        images=float(rng.choice([1, 3, 10])),
        duration=float(rng.choice([600, 7200, 86_400])),
        spread=float(rng.choice([0.05, 0.15, 0.7])),
        rush=float(rng.choice([0, 0.7])),
        returning=float(rng.choice([0, 0, 0.5])),
        clock_offset=float(rng.choice([0, 0, 300])),
        noise=float(rng.uniform(0.9, 1.7)),
        seed=seed,
    )
    name = str(rng.choice([name for name in CONDITIONS if not name.startswith("same")]))
    return f"{seed}: {name}", CONDITIONS[name](Case.from_site(simulate(site)))


@lru_cache(maxsize=2)
def fit_model(train: Sightings, seed: int) -> FusionModel:
    return FusionModel.fit(train, seed=seed)


def compute_calibration_error(log_odds: np.ndarray, query: Sightings, gallery: Sightings) -> float:
    """Compute the expected calibration error of each query's top 20 in other cameras."""
    log_odds = np.where(query.camera[:, None] == gallery.camera, -np.inf, log_odds)
    best = np.argpartition(-log_odds, min(20, len(gallery) - 1))[:, :20]
    log_odds = np.take_along_axis(log_odds, best, 1)
    is_finite = np.isfinite(log_odds)
    probability, is_match = (
        expit(log_odds[is_finite]),
        (gallery.person[best] == query.person[:, None])[is_finite],
    )
    errors = np.bincount((probability * 10).clip(max=9).astype(int), probability - is_match)
    return float(np.abs(errors).sum() / max(len(probability), 1))


def measure_case(case: Case) -> dict[str, float]:
    """Measure rank-1 and mAP by cosine and fused, the calibration error, and the warning count."""
    model, query, gallery = fit_model(case.train, case.seed), case.query, case.gallery
    warnings: list[logging.LogRecord] = []
    handler = logging.Handler()
    handler.emit = warnings.append
    logging.getLogger("tfusion_plugin").addHandler(handler)
    log_odds = model.score(query, gallery)
    logging.getLogger("tfusion_plugin").removeHandler(handler)

    result = {}
    if can_evaluate(query, gallery):
        cosines = query.features @ (gallery.features.T / np.linalg.norm(gallery.features, axis=1))
        for name, scores in (("appearance", cosines), ("fused", log_odds)):
            metrics = evaluate(scores, query, gallery)
            result |= {f"{name} rank-1": metrics.rank1, f"{name} mAP": metrics.mAP}
        result["calibration error"] = compute_calibration_error(log_odds, query, gallery)
    if (is_absent := ~np.isin(query.person, gallery.person)).sum() > len(query) / 10:
        result["absent above 0.9"] = 100 * (expit(log_odds[is_absent].max(1)) > 0.9).mean()
    return result | {"warnings": len(warnings)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", type=Path, help="labelled feature files")
    parser.add_argument("--only", nargs="+", default=[""], help="words in the conditions' names")
    parser.add_argument("--random", type=int, default=0, help="draw this many sites instead")
    args = parser.parse_args()
    logging.getLogger("tfusion_plugin").addHandler(logging.NullHandler())

    def print_table(title: str, results: list[dict[str, float]]) -> None:
        columns = dict.fromkeys(name for result in results for name in result)
        formats = [".3f" if "error" in name else ".1f" for name in columns]
        print(f"\n{title}\n{tabulate(results, 'keys', 'github', floatfmt=formats)}", flush=True)

    if args.random:
        cases = map(sample_case, range(args.random))
        print_table("random (simulated)", [{"": name} | measure_case(case) for name, case in cases])
        return
    names = [name for name in CONDITIONS if any(word in name for word in args.only)]
    for path in args.features or [None]:
        case = Case.from_site(
            Sightings.load(path) if path else simulate(Site(people=600, noise=1.4))
        )
        results = [{"": name} | measure_case(CONDITIONS[name](case)) for name in names]
        print_table(path.stem if path else "campus (simulated)", results)


if __name__ == "__main__":
    main()
