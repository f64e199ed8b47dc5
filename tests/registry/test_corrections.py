import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from tfusion_plugin import InputError, Registry, Sightings, cli
from tfusion_plugin.registry.config import RegistryConfig

CONFIG = RegistryConfig(min_fit_track_count=10**6, refit_growth=0)


def read_identities(path):
    with closing(sqlite3.connect(path)) as connection:
        return pd.Series(dict(connection.execute("SELECT id, identity FROM tracks")))


@pytest.fixture(scope="module")
def people(template_path):
    """The rows of each identity of at least three tracks, by ascending identity."""
    identity = read_identities(template_path)
    groups = identity.groupby(identity).groups.items()
    return {number: rows.tolist() for number, rows in groups if len(rows) >= 3}


@pytest.fixture(scope="module")
def corrections(people):
    """One line of each type. They concern the first six of `people` in order, and the last."""
    numbers, rows = [*people], [*people.values()]
    lines = [
        {"answer": "same", "identity": numbers[0], "other_identity": numbers[-1]},
        {"answer": "different", "row": rows[1][0], "other_row": rows[1][-1]},
        {"answer": "remove", "row": rows[2][0]},
        {"name": "not a person", "identity": numbers[3]},
        {"name": "not a person", "row": rows[4][0]},
        {"name": "Ann", "identity": numbers[5]},
    ]
    return pd.DataFrame(lines)


@pytest.fixture(scope="module")
def corrected_path(template_path, corrections, tmp_path_factory):
    path = shutil.copy(template_path, tmp_path_factory.mktemp("corrected") / "site.db")
    with Registry(path, config=CONFIG) as registry:
        registry.correct(corrections)
    return path


@pytest.fixture(scope="module")
def refitted_path(corrected_path, day, tmp_path_factory):
    path = shutil.copy(corrected_path, tmp_path_factory.mktemp("refitted") / "site.db")
    row = day.take(0)
    with Registry(path, config=CONFIG) as registry:
        registry.add(Sightings(-row.features, row.camera, row.time + np.timedelta64(3, "h")))
    return path


@pytest.fixture(params=["corrected_path", "refitted_path"])
def identity(request):
    """Each row's identity after the corrections, and again after a later refit."""
    return read_identities(request.getfixturevalue(request.param))


def test_same_merges_two_identities_into_the_older(identity, people):
    (older, first), (_, second) = [*people.items()][:: len(people) - 1]
    assert {*identity[first + second]} == {older}


def test_different_splits_an_identity(identity, people):
    number, rows = [*people.items()][1]
    assert identity[rows[0]] != identity[rows[-1]]
    assert number in identity[rows].mode().tolist()


def test_remove_leaves_the_identity_with_the_other_tracks(identity, people):
    number, rows = [*people.items()][2]
    assert {*identity[rows[1:]]} == {number}
    assert identity[rows[0]] not in {-1, *people}


def test_not_a_person_rejects_a_whole_identity(identity, people):
    assert {*identity[[*people.values()][3]]} == {-1}


def test_not_a_person_rejects_only_the_given_track(identity, people):
    number, rows = [*people.items()][4]
    assert identity[rows].tolist() == [-1] + [number] * (len(rows) - 1)


def test_correct_names_an_identity(corrected_path, people):
    with Registry(corrected_path) as registry:
        assert registry.names().to_dict() == {[*people][5]: "Ann"}


def test_correct_renumbers_nobody_else(template_path, corrected_path, people):
    before, after = read_identities(template_path), read_identities(corrected_path)
    is_other = ~before.isin([*people][:5] + [*people][-1:])
    assert after[is_other].equals(before[is_other])


def test_same_on_identities_overrides_an_earlier_different(corrected_path, people, tmp_path):
    number, rows = [*people.items()][1]
    first, second = read_identities(corrected_path)[[rows[0], rows[-1]]]
    with Registry(path := shutil.copy(corrected_path, tmp_path), config=CONFIG) as registry:
        registry.correct(
            pd.DataFrame([{"answer": "same", "identity": first, "other_identity": second}])
        )
    assert {*read_identities(path)[rows]} == {number}


def test_correct_changes_nothing_when_repeated(corrected_path, corrections, tmp_path):
    with Registry(path := shutil.copy(corrected_path, tmp_path), config=CONFIG) as registry:
        registry.correct(corrections)
    assert read_identities(path).equals(read_identities(corrected_path))


@pytest.mark.parametrize("subject", ["row", "identity"])
def test_correct_stores_nothing_if_a_subject_does_not_exist(registry, subject):
    lines = pd.DataFrame([{"row": 1, "name": "Ann"}, {subject: 10**6, "name": "not a person"}])
    with pytest.raises(InputError, match=f"{subject} 1000000"):
        registry.correct(lines)
    assert registry.names().empty


def test_erase_deletes_a_persons_answers(corrected_path, people, tmp_path):
    with Registry(path := shutil.copy(corrected_path, tmp_path)) as registry:
        registry.erase(next(iter(people)))
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT same FROM answers").fetchall() == [(0,), (0,)]


def test_link_known_corrects_a_file_without_an_answers_table(path, people, run_sql, tmp_path):
    run_sql("DROP TABLE answers")
    first, second = next(iter(people.values()))[:2]
    text = f"answer,registry_row,other_registry_row\ndifferent people,{first},{second}\n"
    (known := tmp_path / "known.csv").write_text(text)
    cli.main(["link", str(path), "--known", str(known)])
    assert read_identities(path)[[first, second]].nunique() == 2
