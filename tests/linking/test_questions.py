from dataclasses import replace

import numpy as np
import pytest
from corrections import answer_questions, count_errors, draw_random_links
from ground_plane import Camera, make_path, make_stationary_path, record_paths
from numpy.testing import assert_array_equal

from tfusion_plugin import Sightings, identify
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.linking.questions import find_questions
from tfusion_plugin.linking.settings import BlockSettings, LinkerSettings


@pytest.fixture(scope="module")
def site():
    return simulate(Site(people=35, returning=1, noise=1.8, duration=4000))


@pytest.fixture(scope="module")
def identities(site):
    return identify(site)


@pytest.fixture(scope="module")
def questions(identities):
    return find_questions(identities)


@pytest.fixture(scope="module")
def corrected(site, questions):
    return identify(site, answer_questions(questions, site.person))


def test_find_questions_ranks_pairs_of_tracks_by_gain(identities, questions):
    assert len(questions) == 20 and questions["gain"].is_monotonic_decreasing
    assert (identities.track[questions["row"]] != identities.track[questions["other_row"]]).all()
    assert_array_equal(
        identities.identity[questions[["row", "other_row"]]],
        questions[["identity", "other_identity"]],
    )


def test_find_questions_removes_twice_as_many_errors_as_random_links(site, identities, corrected):
    links = draw_random_links(identities, 20, np.random.default_rng(0))
    by_links = identify(site, answer_questions(links, site.person))
    initial, after_questions, after_links = (
        count_errors(site.person, result.identity) for result in (identities, corrected, by_links)
    )
    assert initial - after_questions >= 2 * max(initial - after_links, 5)


def test_find_questions_repeats_no_answered_pair(questions, corrected):
    first, second = (
        {*map(frozenset, table[["row", "other_row"]].to_numpy())}
        for table in (questions, find_questions(corrected))
    )
    assert len(second) == 20 and not first & second


def test_find_questions_covers_every_block_of_a_large_site(site, identities):
    settings = LinkerSettings(blocks=BlockSettings(max_fitted_count=100))
    time = site.time[find_questions(identities, 40, settings=settings)["row"]]
    assert time.min() < 1000 and time.max() > 3000


@pytest.mark.parametrize("has_linkage", [True, False])
def test_find_questions_is_empty_for_a_single_row(has_linkage):
    identities = identify(Sightings(np.ones((1, 4)), [0], [0]))
    questions = find_questions(identities if has_linkage else replace(identities, linkage=None))
    assert questions.empty and "other_row" in questions


def test_find_questions_asks_about_a_static_object_until_it_is_answered():
    paths = [make_path(person, 22 * person, [(-6, -2), (6, 0)]) for person in range(4)]
    room = record_paths(
        [*paths, make_stationary_path(-1, 0, 90, (3, 3))], [Camera()], np.random.default_rng(0)
    )
    question = find_questions(identify(room)).query("type == 'static'")
    assert (room.person[question["row"]].tolist(), question["identity"].tolist()) == ([-1], [-1])
    corrected = identify(room, question[["row"]].assign(answer="person"))
    assert (corrected.identity >= 0).all()
    assert "static" not in find_questions(corrected)["type"].tolist()
