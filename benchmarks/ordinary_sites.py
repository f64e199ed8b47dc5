"""`identify` and the baseline on simulated homes, an office and a shop, with real features.

python benchmarks/ordinary_sites.py MARKET.npz [--sites home_2 shop] [--seed 0]

MARKET.npz is `tfusion extract market1501`, by a network that has not seen Market-1501. A simulated
person has the mean feature of one Market identity. Each track adds the residuals of two images of a
random identity and moves from one to the other, so a resident can have hundreds of distinct tracks.
"""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from baseline import compare_with_baseline

from tfusion_plugin import Sightings
from tfusion_plugin.arrays import l2_normalize
from tfusion_plugin.linking.metrics import compute_idf1

HOUR, DAY = 3600, 86_400
OPEN_SECONDS, TRACK_SECONDS, TRANSIT_SECONDS = 10 * HOUR, 5.0, 20.0
ROWS_PER_TRACK, JITTER = 8, 0.25
MARKET_CAMERAS = 1, 3, 2
"""The Market camera whose residuals each simulated camera gets."""
RESIDUAL_IDENTITY_COUNT, MIN_POOL_SIZE = 1000, 300
"""Residuals and means are drawn from this many of the Market identities with the most cameras."""


class Population(NamedTuple):
    """The people who pass a line of cameras, and how often."""

    resident_count: int = 0
    day_count: int = 1
    walks_per_day: int = 0
    """Of each resident, in alternating directions."""
    camera_count: int = 3
    visitor_count: int = 0
    """Each passes all cameras once."""
    passer_by_count: int = 0
    """Each passes one camera once, within the first two hours."""


SITES = {
    "home_1": Population(1, 14, 4),
    "home_2": Population(2, 14, 4),
    "home_5": Population(5, 14, 4),
    "one_camera_5": Population(5, 14, 4, camera_count=1),
    "office_30": Population(30, 5, 2),
    "shop": Population(5, 5, 8, visitor_count=500),
    "seen_once_300": Population(passer_by_count=300),
}


def simulate_tracks(population: Population, rng: np.random.Generator) -> pd.DataFrame:
    """Draw the `person`, `camera` and `start` of each track, sorted by start."""
    resident_count, day_count, walk_count, camera_count, visitor_count, passer_by_count = population
    resident, day, walk = np.indices((resident_count, day_count, walk_count)).reshape(3, -1)
    visitor = np.arange(visitor_count)
    day_fraction = (walk + rng.uniform(0, 0.9, len(walk))) / max(walk_count, 1)
    departure = DAY * np.append(day, visitor % day_count)
    departure = departure + OPEN_SECONDS * np.append(day_fraction, rng.random(visitor_count))
    is_reversed = np.append(walk % 2, rng.integers(2, size=visitor_count)) == 1
    route = np.arange(camera_count)
    steps = TRACK_SECONDS + TRANSIT_SECONDS * rng.lognormal(0, 0.2, (len(departure), camera_count))
    walks = {
        "person": np.append(resident, resident_count + visitor).repeat(camera_count),
        "camera": np.where(is_reversed[:, None], route[::-1], route).ravel(),
        "start": (departure[:, None] + steps.cumsum(1)).ravel(),
    }
    passer_by = np.arange(passer_by_count)
    passers_by = {
        "person": resident_count + visitor_count + passer_by,
        "camera": passer_by % camera_count,
        "start": rng.uniform(0, 2 * HOUR, passer_by_count),
    }
    tracks = pd.DataFrame({name: np.append(walks[name], passers_by[name]) for name in walks})
    return tracks.sort_values("start", ignore_index=True)


def list_market_identities(market: Sightings) -> list[np.ndarray]:
    """List the rows of each identity, those with the most cameras and images first."""
    # The training and the test split number their people separately.
    is_train = market.split == "train"
    images = pd.DataFrame({"is_train": is_train, "person": market.person})
    images = images[(market.split != "query") & (is_train | (market.person > 0))]
    identities = [group.index.to_numpy() for _, group in images.groupby(["is_train", "person"])]
    identities.sort(key=lambda rows: (-len({*market.camera[rows]}), -len(rows)))
    return identities[:RESIDUAL_IDENTITY_COUNT]


def build_sightings(tracks: pd.DataFrame, market: Sightings, rng: np.random.Generator) -> Sightings:
    """Give each of the `tracks` its rows and their features."""
    vectors, identities = l2_normalize(market.features), list_market_identities(market)
    means = np.stack([vectors[rows].mean(0) for rows in identities])
    residuals = np.empty((len(tracks), 2, vectors.shape[1]))
    for index, camera in enumerate(tracks["camera"]):
        rows = identities[source := rng.integers(len(identities))]
        in_camera = rows[market.camera[rows] == MARKET_CAMERAS[camera]]
        residuals[index] = vectors[rng.choice(in_camera if len(in_camera) else rows, 2)]
        residuals[index] -= means[source]
    person_means = means[rng.permutation(max(tracks["person"].max() + 1, MIN_POOL_SIZE))]
    track = np.arange(len(tracks)).repeat(ROWS_PER_TRACK)
    person, camera, start = (tracks[name].to_numpy()[track] for name in tracks)
    progress = np.tile(np.linspace(0, 1, ROWS_PER_TRACK), len(tracks))[:, None]
    features = (1 - progress) * residuals[track, 0] + progress * residuals[track, 1]
    features += person_means[person] + rng.normal(0, JITTER / means.shape[1] ** 0.5, features.shape)
    time = start + TRACK_SECONDS * progress[:, 0]
    return Sightings(features, camera, time, person=person, track=track)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("market", type=Path)
    parser.add_argument("--sites", nargs="+", choices=SITES, default=[*SITES])
    parser.add_argument("--seed", type=int, default=0)
    args, rows = parser.parse_args(), []
    logging.disable(logging.WARNING)
    market = Sightings.load(args.market)
    for name in args.sites:
        rng = np.random.default_rng(args.seed)
        sightings = build_sightings(simulate_tracks(SITES[name], rng), market, rng)
        site = {"site": name, "people": len(np.unique(sightings.person))}
        results = compare_with_baseline(sightings, partial(compute_idf1, sightings.person))
        rows += [site | result for result in results]
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
