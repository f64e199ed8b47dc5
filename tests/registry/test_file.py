import shutil
import sqlite3
import stat
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

from tfusion_plugin import InputError, Registry, Sightings, cli
from tfusion_plugin.registry import writer
from tfusion_plugin.registry.config import RegistryConfig

STORED = Path(__file__).parent.parent / "stored"


def test_file_and_journal_have_mode_600(tmp_path, day):
    with Registry(tmp_path / "site.db") as registry:
        registry.add(day.take(0))
        assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()] == [0o600] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": "another"}, "another"),
        ({"features": [[1.0, 2.0]]}, r"\b2\b.*\b64\b"),
        ({"time": [5.0]}, "numbers with date-times"),
    ],
)
def test_add_rejects_incompatible_sightings(registry, day, changes, message):
    with pytest.raises(InputError, match=f"incompatible with.*{message}"):
        registry.add(replace(day.take(0), **changes))


def test_add_rejects_a_frame_out_of_range(tmp_path):
    with Registry(tmp_path / "site.db") as registry, pytest.raises(InputError, match="`frame`"):
        registry.add(Sightings([[1, 0]], [0], [0], frame=[2**63]))


@pytest.mark.parametrize("content", ["text", "database", "newer", "truncated"])
def test_registry_rejects_another_file_without_changing_it(path, day, run_sql, content):
    if content == "text":
        path.write_text("camera,time\n" * 20)
    elif content == "truncated":
        path.write_bytes(path.read_bytes()[:50_000])
    else:
        run_sql("PRAGMA user_version = 3" if content == "newer" else "PRAGMA application_id = 0")
    before = path.read_bytes()
    message = {"newer": "version 3", "truncated": "corrupt"}.get(content, "is not a registry")
    with pytest.raises(InputError, match=message), Registry(path) as registry:
        registry.add(day)
    assert path.read_bytes() == before


def test_add_sees_the_tracks_of_another_writer(registry, path, day, repeat_visits):
    new_person = replace(rows := repeat_visits([3]), features=-rows.features)
    registry.add(day.take(0))
    with Registry(path) as other:
        assert_equal(other.add(new_person), registry.add(new_person))
        assert len(other) == len({*day.track}) + len({*new_person.track})


def test_write_lock_times_out_a_writer_but_not_a_reader(path, day, repeat_visits):
    with (
        Registry(path, config=RegistryConfig(lock_timeout=0.05)) as registry,
        closing(sqlite3.connect(path)) as other,
    ):
        other.execute("BEGIN IMMEDIATE")
        assert len(registry.read()[0]) == len({*day.track})
        with pytest.raises(InputError, match="another writer"):
            registry.add(repeat_visits([4]))


def test_add_rolls_back_on_a_full_disk_and_recovers(registry, day, repeat_visits):
    identity, track_count = registry.add(day), len(registry)
    registry._session.file.run_pragma("max_page_count = 1")
    with pytest.raises(InputError, match="free space"):
        registry.add(repeat_visits([*range(80)]))
    assert len(registry) == track_count
    assert_equal(registry.add(day), identity)
    registry._session.file.run_pragma("max_page_count = 100000")
    assert_equal(registry.add(repeat_visits([3])), identity[day.person == 3])


def test_add_repeats_its_result_after_a_crash(registry, path, repeat_visits, tmp_path, monkeypatch):
    def assign_and_copy(table):
        assign_identities(table)
        for file in path.parent.glob("site.db*"):
            shutil.copy(file, tmp_path / file.name.replace("site", "crashed"))

    parts = [repeat_visits([3]), repeat_visits([4, 5], 30)]
    assign_identities = writer.assign_identities
    with monkeypatch.context() as patch:
        patch.setattr(writer, "assign_identities", assign_and_copy)
        expected = [registry.add(part) for part in parts]
    with Registry(tmp_path / "crashed.db") as crashed:
        assert len(crashed) == len(registry) - len({*parts[1].track})
        assert_equal([crashed.add(part) for part in parts], expected)
        assert len(crashed) == len(registry)


def test_add_refits_a_cached_model_with_other_arrays(registry, day, repeat_visits, run_sql):
    run_sql("DELETE FROM cache WHERE name LIKE '%slope'")
    assert_equal(registry.add(repeat_visits([3])), registry.add(day)[day.person == 3])


def test_cached_model_keeps_its_stored_names(run_sql):
    names = {name for (name,) in run_sql("SELECT name FROM cache WHERE name NOT LIKE '%linker%'")}
    expected = "cohort.means", "cohort.mean_hubness", "views", "sources", "latest"
    assert names == {f"fusion.{name}" for name in expected}


def test_version_1_file_is_migrated_without_loss(tmp_path):
    rows = Sightings.load(STORED / "features-1.npz")
    with Registry(shutil.copy(STORED / "registry-1.db", tmp_path)) as registry:
        track_count = len(registry)
        identity = registry.add(rows)
        assert_equal(identity, np.loadtxt(STORED / "registry-1.txt"))
        assert len(registry) == track_count == len(registry.read()[0])
        assert registry.names().to_dict() == {identity[0]: "Ann"}
        assert {*registry.changes()["kind"]} == {"joined", "parted"}
        assert registry.retention == np.inf
        registry.add(replace(rows.take(0), time=rows.time[:1] + 10**6))
        assert len(registry) == track_count + 1


def test_backup_writes_a_complete_private_copy(registry, path, repeat_visits, tmp_path):
    registry.add(repeat_visits([3]))
    cli.main(["registry", "backup", str(path), str(copy := tmp_path / "copy.db")])
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    with Registry(copy, create=False) as restored:
        assert restored.read()[1].tracks.equals(registry.read()[1].tracks)


def test_back_up_rejects_an_existing_destination(registry, tmp_path):
    (copy := tmp_path / "copy.db").touch()
    with pytest.raises(InputError, match="exists"):
        registry.back_up(copy)
