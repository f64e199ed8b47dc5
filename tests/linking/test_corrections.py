"""Corrections of identities through `identify`, on a site whose people are found exactly."""

import numpy as np
import pandas as pd
import pytest
from ground_plane import Camera, make_path, record_paths
from numpy.testing import assert_array_equal

from tfusion_plugin import InputError, identify
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.identification import make_offset_estimator
from tfusion_plugin.linking.pipeline import link_sightings
from tfusion_plugin.linking.settings import BlockSettings, LinkerSettings


@pytest.fixture(scope="module")
def site():
    return simulate(Site(cameras=4, people=25, visits=4, duration=20_000, noise=0.7, look_alikes=1))


@pytest.fixture(scope="module")
def before(site):
    return identify(site)


def get_track_rows(identities, identity):
    """Get the first row of each track of an identity."""
    rows = np.flatnonzero(identities.identity == identity)
    return rows[np.unique(identities.track[rows], return_index=True)[1]].tolist()


def apply_lines(site, *lines):
    return identify(site, pd.DataFrame(lines))


def replace_identity(identity, old, new):
    return np.where(identity == old, new, identity)


@pytest.mark.parametrize("form", ["rows", "identities", "names of rows", "names of identities"])
def test_identify_merges_two_identities_and_renumbers_no_other(site, before, form):
    first, second = get_track_rows(before, 3)[0], get_track_rows(before, 7)[0]
    lines = {
        "rows": [{"answer": "same", "row": first, "other_row": second}],
        "identities": [{"answer": "Same person", "identity": 3, "other_identity": 7}],
        "names of rows": [{"name": "Ann", "row": row} for row in (first, second)],
        "names of identities": [{"name": "Ann", "identity": number} for number in (3, 7)],
    }
    after = apply_lines(site, *lines[form])
    assert after.identity[first] in (3, 7)
    expected = np.where(np.isin(before.identity, [3, 7]), after.identity[first], before.identity)
    assert_array_equal(after.identity, expected)
    assert after.people()["identity"].tolist() == np.unique(expected).tolist()


def test_identify_keeps_two_same_answers_independent(site, before):
    rows = get_track_rows(before, before.people()["tracks"].argmax())
    lines = [{"answer": "same", "row": rows[i], "other_row": rows[i + 1]} for i in (0, 2)]
    assert_array_equal(apply_lines(site, *lines).identity, before.identity)


def test_identify_splits_an_identity_for_a_different_answer(site, before):
    first, *_, last = get_track_rows(before, 3)
    after = apply_lines(site, {"answer": "different", "row": first, "other_row": last})
    assert (
        {*after.identity[[first, last]]}
        == {*after.identity[before.identity == 3]}
        == {3, len(before)}
    )
    assert_array_equal(replace_identity(after.identity, len(before), 3), before.identity)


@pytest.mark.parametrize(
    "line", [{"answer": "remove"}, {"answer": "different", "other_identity": 3}]
)
def test_identify_removes_exactly_one_track(site, before, line):
    row = get_track_rows(before, 3)[1]
    expected = np.where(before.track == before.track[row], len(before), before.identity)
    assert_array_equal(apply_lines(site, {"row": row, **line}).identity, expected)


def test_identify_moves_one_track_to_a_given_identity(site, before):
    row = get_track_rows(before, 3)[1]
    after = apply_lines(site, {"answer": "same", "row": row, "other_identity": 7})
    assert_array_equal(
        after.identity, np.where(before.track == before.track[row], 7, before.identity)
    )


def test_identify_rejects_a_track_and_an_identity_that_are_not_a_person(site, before):
    row = get_track_rows(before, 3)[1]
    after = apply_lines(
        site, {"name": "Not a person", "row": row}, {"answer": "not a person", "identity": 7}
    )
    is_rejected = (before.track == before.track[row]) | (before.identity == 7)
    assert_array_equal(after.identity, np.where(is_rejected, -1, before.identity))
    assert (len(after), len(after.names)) == (len(before) - 1, 0)


@pytest.mark.parametrize(
    "rounds", [(1, 2, 2), (None,) * 3, (1, None, None)], ids=["numbered", "unnumbered", "mixed"]
)
def test_identify_reads_identity_numbers_as_the_previous_round_showed_them(site, before, rounds):
    row = get_track_rows(before, 3)[1]
    after = apply_lines(
        site,
        {"round": rounds[0], "answer": "remove", "row": row},
        {"round": rounds[1], "name": "Ann", "identity": len(before)},
        {"round": rounds[2], "name": "Bob", "identity": 20},
    )
    assert after.identity[row] == len(before)
    assert after.names.to_dict() == {20: "Bob", len(before): "Ann"}


def test_identify_follows_the_number_of_a_merged_identity(site):
    merge = {"round": 1, "answer": "same", "identity": 3, "other_identity": 7}
    assert apply_lines(site, merge, {"round": 2, "name": "Ann", "identity": 7}).names.to_dict() == {
        3: "Ann"
    }


def test_identify_lets_a_later_round_undo_a_merge(site, before, caplog):
    pair = {"row": get_track_rows(before, 3)[0], "other_row": get_track_rows(before, 7)[0]}
    after = apply_lines(
        site, {"round": 1, "answer": "same", **pair}, {"round": 2, "answer": "different", **pair}
    )
    assert len({*zip(before.identity, after.identity, strict=True)}) == len(before) == len(after)
    assert "`same`" in caplog.text


def test_identify_raises_for_an_identity_that_does_not_exist(site):
    with pytest.raises(InputError, match="there is no identity 99"):
        apply_lines(site, {"name": "Ann", "identity": 99})


def test_identify_learns_the_calibration_from_answered_pairs(site, before):
    tracks = [get_track_rows(before, identity) for identity in range(len(before))]
    matches = [{"answer": "different", "row": rows[0], "other_row": rows[1]} for rows in tracks]
    calibrations = [
        apply_lines(site, *lines).linkage.linker.calibration for lines in (matches[:1], matches)
    ]
    assert calibrations[1].slope < 0.9 * calibrations[0].slope


def test_link_sightings_corrects_a_site_that_is_linked_in_blocks(site):
    settings = LinkerSettings(blocks=BlockSettings(max_fitted_count=80, block_size=60))

    def link(known):
        return link_sightings(
            site, make_offset_estimator("cpu", 0), known, "cpu", 0, settings=settings
        )

    before = link(None)
    after = link(pd.DataFrame([{"answer": "same", "identity": 3, "other_identity": 7}]))
    assert_array_equal(after.identity, replace_identity(before.identity, 7, 3))
    assert len(after) == len(before) - 1


@pytest.mark.parametrize("subject", ["identity", "row"])
def test_identify_overrides_an_earlier_cannot_link_with_same(site, before, subject, caplog):
    number = before.people()["tracks"].argmax()
    rows = get_track_rows(before, number)
    removals = [
        {"round": 1, "answer": "remove", "row": rows[0], "other_row": other} for other in rows[1:3]
    ]
    value = len(before) if subject == "identity" else rows[0]
    merge = {"round": 2, "answer": "same", subject: value, "other_identity": number}
    assert_array_equal(apply_lines(site, *removals, merge).identity, before.identity)
    assert "`different`" in caplog.text


@pytest.fixture(scope="module")
def room():
    """Four people who cross one camera, each in one track of many tracklets."""
    paths = [make_path(person, 22 * person, [(-6, -2), (6, 0)]) for person in range(4)]
    return record_paths(paths, [Camera()], np.random.default_rng(0))


def test_identify_splits_a_track_between_two_different_rows(room):
    before = identify(room)
    rows = np.flatnonzero(before.track == 1)
    first, last = rows[room.time[rows].argsort()[[0, -1]]]
    after = apply_lines(room, {"answer": "different", "row": first, "other_row": last}).identity
    assert after[first] != after[last] and after[rows].min() >= 0
    assert_array_equal(np.delete(after, rows), np.delete(before.identity, rows))
