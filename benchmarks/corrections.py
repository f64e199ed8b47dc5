"""The errors that true answers remove: to the ranked questions, and about random links.

python benchmarks/corrections.py [--split test|train] FEATURES.npz…
python benchmarks/corrections.py --simulated

An error is a labelled row that IDF1's best matching of people to identities gets wrong. A random
link is a pair of consecutive tracks of one identity. The answers are those of the `person` column.
Of a file with splits, the labelled rows of `--split` are linked.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from tfusion_plugin import Sightings, identify
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.linking.metrics import compute_idf1
from tfusion_plugin.linking.questions import find_questions
from tfusion_plugin.partition import Partition

SIMULATED = {
    "weak features": Site(people=250, noise=1.8, duration=3000),
    "returning": Site(people=80, returning=1, duration=8000, noise=1.7),
    "long routes": Site(cameras=20, people=80, visits=8, noise=1.9),
}


def count_errors(person, identity):
    is_labelled = person >= 0
    row_count = is_labelled.sum() + (is_labelled & (identity >= 0)).sum()
    return is_labelled.sum() - round(compute_idf1(person, identity) * row_count / 2)


def draw_random_links(identities, count, rng):
    rows = Partition(identities.track + 1)
    middle_row = rows.order[rows.size.cumsum() - (rows.size + 1) // 2][1:]
    links = Partition.from_labels(identities.tracks["identity"].to_numpy()).consecutive_pairs
    row, other_row = middle_row[links[:, rng.permutation(links.shape[1])[:count]]]
    return pd.DataFrame({"row": row, "other_row": other_row})


def answer_questions(questions, person):
    """Answer from the true `person` [N]. A question about an unlabelled row gets no answer."""
    first, second = person[questions["row"]], person[questions["other_row"]]
    is_pair = questions["other_row"].to_numpy() >= 0
    answer = np.where(is_pair, np.where(first == second, "same", "different"), "person")
    is_labelled = (first >= 0) & ((second >= 0) | ~is_pair)
    return questions[["row", "other_row"]].assign(answer=answer)[is_labelled]


def measure_site(name, site, answer_count, draw_count):
    unlabelled = replace(site, person=None, path=None)
    identities = identify(unlabelled)
    error_count = count_errors(site.person, identities.identity)

    def count_removed_errors(questions):
        corrected = identify(unlabelled, answer_questions(questions, site.person))
        return error_count - count_errors(site.person, corrected.identity)

    by_random_links = [
        count_removed_errors(
            draw_random_links(identities, answer_count, np.random.default_rng(seed))
        )
        for seed in range(draw_count)
    ]
    return {
        "site": name,
        "rows": len(site),
        "errors": error_count,
        "removed by questions": count_removed_errors(find_questions(identities, answer_count)),
        "removed by random links": np.mean(by_random_links),
        "in each draw": by_random_links,
    }


def load_site(path, split):
    site = Sightings.load(path)
    if site.split is None:
        return site
    # In the test split, the person 0 marks distractors.
    is_train = site.split == "train"
    return site.take(is_train if split == "train" else ~is_train & (site.person > 0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", type=Path)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--split", choices=["train", "test"], default="test")
    parser.add_argument("--answers", type=int, default=20)
    parser.add_argument("--draws", type=int, default=3, help="of the random links")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    sites = {path.stem: load_site(path, args.split) for path in args.features}
    if args.simulated:
        sites |= {name: simulate(site) for name, site in SIMULATED.items()}
    rows = [measure_site(name, site, args.answers, args.draws) for name, site in sites.items()]
    print(pd.DataFrame(rows).round(1).to_string(index=False))
