from dataclasses import replace

import numpy as np
import pytest
from ground_plane import CORRIDOR, make_corridor_paths, record_paths

from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.linking.metrics import compute_idf1
from tfusion_plugin.linking.pipeline import link_sightings
from tfusion_plugin.linking.settings import BlockSettings, CandidateSettings, LinkerSettings


def link_synchronized(sightings, **settings):
    def get_zero_offsets(tracks, features):
        return np.zeros(len(tracks)), np.zeros(len(tracks), int)

    settings = LinkerSettings(**settings)
    return link_sightings(sightings, get_zero_offsets, None, "cpu", 0, settings=settings).identity


def test_blocks_link_people_across_their_boundaries():
    site = simulate(Site(people=150, noise=0.8, returning=0.3, duration=3000))
    blocks = BlockSettings(max_fitted_count=400, block_size=300)
    assert compute_idf1(site.person, link_synchronized(site, blocks=blocks)) > 0.95


@pytest.mark.parametrize(
    "candidates",
    [CandidateSettings(), CandidateSettings(max_exact_pair_count=0, cell_size=8)],
    ids=["exact", "approximate"],
)
def test_blocks_find_a_return_after_many_other_people(candidates):
    blocks = BlockSettings(max_fitted_count=240, block_size=150, context_size=20)
    rng = np.random.default_rng(0)
    site = record_paths(make_corridor_paths([*range(140), *range(10)], 30, rng), CORRIDOR, rng)
    identity = link_synchronized(replace(site, box=None), blocks=blocks, candidates=candidates)
    assert sum(len({*identity[site.person == person]}) == 1 for person in range(10)) >= 9
    assert compute_idf1(site.person, identity) > 0.95
