import numpy as np
import pandas as pd

from tfusion_plugin.linking.answers import Answers, parse_corrections, resolve_corrections

IDENTITY, TRACK = np.array([0, 0, 0, 1, 2, -1]), np.array([0, 0, 1, 2, 3, 4])


def resolve_lines(*lines, earlier=None):
    table = parse_corrections(pd.DataFrame(lines))
    return resolve_corrections(table, IDENTITY, TRACK, TRACK, earlier or Answers.create_empty(6))


def make_pair(answer, row, other_row):
    return {"answer": answer, "row": row, "other_row": other_row}


def test_resolve_corrections_drops_the_oldest_answer_of_a_contradiction():
    answers, _ = resolve_lines(
        make_pair("same", 0, 3), make_pair("same", 3, 4), make_pair("different", 1, 4)
    )
    assert (answers.same.T.tolist(), answers.different.T.tolist()) == ([[3, 4]], [[1, 4]])


def test_resolve_corrections_never_joins_two_names():
    names = {"row": 0, "name": "Ann"}, {"row": 3, "name": "Bob"}
    assert resolve_lines(*names, make_pair("same", 1, 3))[0].same.size == 0


def test_resolve_corrections_never_merges_the_identities_of_two_names():
    names = {"identity": 0, "name": "Ann"}, {"identity": 1, "name": "Bob"}
    _, label = resolve_lines(*names, {"answer": "same", "identity": 0, "other_identity": 1})
    assert label.tolist() == IDENTITY.tolist()


def test_resolve_corrections_renames_an_identity():
    earlier, _ = resolve_lines({"row": 2, "name": "Ann"})
    assert {*resolve_lines({"identity": 0, "name": "Bob"}, earlier=earlier)[0].name[:3]} - {""} == {
        "Bob"
    }


def test_resolve_corrections_withdraws_not_a_person_for_a_later_answer():
    earlier, _ = resolve_lines({"row": 0, "name": "not a person"})
    assert earlier.name[:3].tolist() == ["not a person", "not a person", ""]
    assert {*resolve_lines({"row": 1, "answer": "person"}, earlier=earlier)[0].name} == {""}


def test_resolve_corrections_is_idempotent_for_a_repeated_pair():
    earlier, _ = resolve_lines(make_pair("remove", 2, 0))
    assert resolve_lines(make_pair("remove", 2, 0), earlier=earlier)[0].different.T.tolist() == [
        [2, 0]
    ]


def test_resolve_corrections_keeps_a_cannot_link_within_a_merged_identity():
    merge = {"answer": "same", "identity": 0, "other_identity": 1}
    answers, _ = resolve_lines(make_pair("different", 0, 2), make_pair("different", 2, 3), merge)
    assert answers.different.T.tolist() == [[0, 2]]


def test_resolve_corrections_ignores_a_cannot_link_within_a_tracklet(caplog):
    assert resolve_lines(make_pair("different", 0, 1))[0].different.size == 0
    assert "rows 0 and 1 is ignored" in caplog.text
