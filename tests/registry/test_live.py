import json
import shutil
import sqlite3
from concurrent.futures import Executor, Future
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from ground_plane import Camera, make_path, record_paths

from tfusion_plugin import InputError, Registry, Sightings
from tfusion_plugin.linking.metrics import compute_idf1
from tfusion_plugin.registry.config import RegistryConfig
from tfusion_plugin.registry.live import LiveLinker

NOON = np.datetime64("2026-03-17T12:00:00", "us")


class ManualExecutor(Executor):
    """Runs a submitted job only when `run_job` is called."""

    def submit(self, function, *arguments, **options):
        future = Future()
        self.run_job = lambda: future.set_result(function(*arguments, **options))
        return future


def make_keyframes(day, people, second, tracks=None, camera=0):
    """Build one keyframe of each of `people` of `day`, `second` seconds after noon."""
    features = np.stack([day.features[day.person == person].mean(0) for person in people])
    features += np.random.default_rng(second).normal(0, 0.02, features.shape)
    time = np.full(len(people), NOON + np.timedelta64(second, "s"))
    return Sightings(features, [camera] * len(people), time, track=tracks or people)


def select_events(events, event_type):
    return [event for event in events if event["event"] == event_type]


def read_identities(path):
    with closing(sqlite3.connect(path)) as connection:
        return dict(connection.execute("SELECT id, identity FROM tracks"))


@pytest.fixture
def linker(registry):
    with LiveLinker(registry) as opened:
        yield opened


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    """Replay four people who cross one camera in pairs, three times, with a small cache."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("live") / "site.db"
    paths = [
        make_path(index % 4, 8 * (index // 2), [[-5, y], [5, y]], speed=2)
        for index, y in enumerate([-3, 3] * 6)
    ]
    rows = record_paths(paths, [Camera()], rng, noise=0.4)
    rows = rows.take((rows.time * 5).round() % 2 == 0)
    config = RegistryConfig(
        refit_growth=1, refit_window=30, cached_count=32, representative_count=2
    )
    call, events = rows.time.astype(int), []
    with Registry(path, config=config) as registry, LiveLinker(registry) as linker:
        for second in range(call.max() + 2):
            ended = {*rows.track[call == second - 1]} - {*rows.track[call >= second]}
            new = rows.take(call == second)
            result = linker.update(new, [(0, track) for track in ended], wait=True)
            events += [event | {"second": second} for event in result]
        events += linker.finish()
        cached_count = len(registry._session._writer.table)
        identity = registry.add(rows)
    return {
        "rows": rows,
        "events": events,
        "identity": identity,
        "path": path,
        "cached_count": cached_count,
    }


def test_update_reports_each_track_in_the_call_of_its_first_keyframe(replay):
    rows, events = replay["rows"], select_events(replay["events"], "provisional")
    first_second = {event["track"]: event["second"] for event in reversed(events)}
    assert first_second == {t: int(rows.time[rows.track == t].min()) for t in {*rows.track}}
    assert all(0 <= event["probability"] <= 1 for event in events)


def test_update_returns_json_serializable_events(replay):
    assert json.loads(json.dumps(replay["events"])) == replay["events"]


def test_update_links_returning_people(replay):
    assert compute_idf1(replay["rows"].person, replay["identity"]) > 0.95


def test_track_and_change_events_reproduce_the_stored_identities(replay):
    identity = {}
    for event in replay["events"]:
        if event["event"] == "track":
            identity |= dict.fromkeys(event["rows"], event["identity"])
        elif "change" in event:
            identity[event["row"]] = event["new"]
    assert identity == read_identities(replay["path"])


def test_update_evicts_old_tracklets_from_memory(replay):
    assert replay["cached_count"] < len(read_identities(replay["path"]))


def test_update_identifies_the_first_keyframe_of_an_empty_registry(tmp_path):
    with Registry(tmp_path / "new.db") as registry, LiveLinker(registry) as linker:
        assert linker.update() == []
        events = linker.update(Sightings([[1, 0]], ["door"], [NOON], track=[7]))
    labels = {"event": "provisional", "camera": "door", "track": 7}
    assert events == [labels | {"identity": 0, "probability": 1, "time": str(NOON)}]


def test_update_reports_the_name_of_a_known_person(registry, linker, day):
    identity, rows = registry.insert(day.take(day.person == 3))
    registry.name({int(rows[0]): "Ann"})
    (event,) = select_events(linker.update(make_keyframes(day, [3], 0)), "provisional")
    assert (event["identity"], event["name"]) == (identity[0], "Ann")


def test_update_separates_identical_tracks_in_one_camera(linker, day):
    linker.update(make_keyframes(day, [3], 0, [1]))
    linker.update(make_keyframes(day, [3], 5, [2]))
    assert len({*linker.identities.values()}) == 2


def test_update_separates_open_tracks_that_another_writer_merged(registry, linker, day):
    linker.update(make_keyframes(day, [3], 0))
    linker.update(make_keyframes(day, [4], 5))
    rows = registry.read_all(NOON)[2]
    registry.name(dict.fromkeys(rows.tolist(), "Ann"))
    assert len({*registry.read(NOON)[1].identity}) == 1
    linker.update(make_keyframes(day, [4], 6))
    assert len({*linker.identities.values()}) == 2


def test_update_revises_an_identity_on_later_evidence(registry, linker, day):
    expected = registry.add(day)[day.person == 3][0]
    first = make_keyframes(day, [3], 0)
    noise = np.random.default_rng(0).normal(size=64)
    noise *= 2 * np.linalg.norm(first.features) / np.linalg.norm(noise)
    events = linker.update(replace(first, features=first.features + noise))
    for second in range(1, 4):
        events += linker.update(make_keyframes(day, [3], second))
    identities = [event["identity"] for event in select_events(events, "provisional")]
    assert identities[0] != expected == identities[-1]


def test_update_starts_a_new_track_when_an_ended_id_recurs(linker, day):
    (first,) = select_events(linker.update(make_keyframes(day, [3], 0, [1]), [(0, 1)]), "track")
    (second,) = select_events(linker.update(make_keyframes(day, [4], 1, [1]), [(0, 1)]), "track")
    assert first["identity"] != second["identity"]


def test_provisional_identity_survives_a_crash(linker, path, day, tmp_path):
    known = make_keyframes(day, [3, 4], 0, [1, 1])
    new_people = replace(known, features=-known.features)
    (before,) = linker.update(new_people.take(0))
    for file in path.parent.glob("site.db*"):
        shutil.copy(file, tmp_path / file.name.replace("site", "crashed"))
    with Registry(tmp_path / "crashed.db") as registry, LiveLinker(registry) as restarted:
        (after,) = restarted.update(new_people.take(1))
        assert after["identity"] > before["identity"] == registry.add(new_people.take(0))[0]


def test_update_reports_identities_while_a_refit_is_running(path, day, run_sql):
    executor, query = ManualExecutor(), "SELECT array FROM cache WHERE name LIKE '%latest'"
    config = RegistryConfig(refit_growth=0, refit_window=40, min_fit_track_count=10**6)
    with (
        Registry(path, config=config) as registry,
        LiveLinker(registry, executor=executor) as linker,
    ):
        old_model = run_sql(query)
        linker.update(make_keyframes(day, [3], 0))
        assert select_events(linker.update(make_keyframes(day, [4], 1)), "provisional")
        executor.run_job()
        assert run_sql(query) == old_model
        linker.update()
        assert run_sql(query) != old_model


def test_update_discards_a_refit_on_an_erased_person(path, day, run_sql):
    executor = ManualExecutor()
    config = RegistryConfig(refit_growth=0, refit_window=40, min_fit_track_count=10**6)
    with (
        Registry(path, config=config) as registry,
        LiveLinker(registry, executor=executor) as linker,
    ):
        (event,) = select_events(linker.update(make_keyframes(day, [3], 0)), "provisional")
        executor.run_job()
        registry.erase(event["identity"])
        linker.update()
    assert not run_sql("SELECT name FROM cache")


def test_update_moves_evicted_tracklets_with_their_person(path, day, run_sql):
    # Person 3 is stored as two identities, of which the live linker caches one tracklet each.
    config = RegistryConfig(cached_count=8, representative_count=1, refit_growth=9)
    with Registry(path, config=config) as registry:
        identity, rows = registry.insert(day)
        person = np.bincount(day.person).argmax()
        moved = np.unique(rows[day.person == person])[-3:].tolist()
        run_sql(f"UPDATE tracks SET identity = 999, cluster = {moved[0]} WHERE id IN {(*moved,)}")
        with LiveLinker(registry) as linker:
            events = linker.update(make_keyframes(day, [person], 0))
            assert (registry._session._writer.table.find_indices(moved) < 0).any()
    assert sorted(event["row"] for event in select_events(events, "joined")) == moved
    assert {read_identities(path)[row] for row in moved} == {identity[day.person == person][0]}


def test_update_expires_evicted_tracklets(path, day):
    config = RegistryConfig(cached_count=8, representative_count=1, min_jump_count=1)
    with Registry(path, retention="1h") as registry:
        assert len(registry) > 16
    with Registry(path, config=config) as registry, LiveLinker(registry) as linker:
        parts = [make_keyframes(day, [camera], 0, camera=camera) for camera in range(4)]
        linker.update(Sightings.concatenate(parts))
        assert len(read_identities(path)) == 4


@pytest.mark.parametrize(
    "changes", [{"time": None}, {"track": None}, {"features": [[1, 2]]}], ids=str
)
def test_update_rejects_invalid_keyframes_without_opening_a_track(linker, day, changes):
    with pytest.raises(InputError):
        linker.update(replace(make_keyframes(day, [3], 0), **changes))
    assert linker.finish() == []
