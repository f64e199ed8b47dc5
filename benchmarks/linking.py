"""Accuracy and speed of `link`, on feature files with labels or on a simulated month.

python benchmarks/linking.py [--faults] FEATURES.npz…
python benchmarks/linking.py --days 30

Of a file with splits, the training split is linked.
"""

import argparse
import logging
import resource
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from tracker_errors import TRACKER_ERRORS

from tfusion_plugin import Sightings, identify
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.linking.metrics import evaluate_identities

PEOPLE_PER_DAY = 11_112
"""With three tracks each, a million in 30 days."""


def measure_site(name, site):
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    identities = identify(replace(site, person=None, path=None))
    seconds = {"s": time.perf_counter() - wall_start, "CPU s": time.process_time() - cpu_start}
    rows = pd.DataFrame({"identity": identities.identity, "camera": site.camera, "time": site.time})
    rows = rows.assign(recording=0 if site.recording is None else site.recording)
    tracks = pd.crosstab(identities.identity, site.person) if len(identities) < 5000 else None
    row = {
        "site": name,
        **evaluate_identities(site.person, identities.identity),
        "range": identities.count_range,
    }
    row["twice in a frame"] = rows[rows.duplicated() & (rows["identity"] >= 0)][
        "identity"
    ].nunique()
    if tracks is not None:
        row_counts = tracks.loc[0:].to_numpy()
        exact = (row_counts.max(1) == row_counts.sum(1)) & (
            row_counts.max(1) == row_counts.sum(0)[row_counts.argmax(1)]
        )
        row |= {"confidence": identities.confidence.mean(), "exact": exact.mean()}
    return row | seconds | {"GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def measure_sites(args):
    for path in args.features:
        site = Sightings.load(path).select_training_rows()
        yield measure_site(path.stem, site)
        for name, fault in TRACKER_ERRORS.items() if args.faults else ():
            yield measure_site(f"{path.stem}, {name}", fault(site, np.random.default_rng(0)))
    if args.days:
        size = {"people": PEOPLE_PER_DAY * args.days, "duration": 86_400 * args.days}
        site = Site(cameras=50, images=1, dimensions=args.dimensions, **size)
        yield measure_site(f"{args.days} simulated days", simulate(site))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", type=Path)
    parser.add_argument(
        "--faults", action="store_true", help="also under each simulated tracker error"
    )
    parser.add_argument("--days", type=int, default=0)
    parser.add_argument("--dimensions", type=int, default=512)
    logging.disable(logging.WARNING)
    print(pd.DataFrame(measure_sites(parser.parse_args())).round(3).to_string(index=False))
