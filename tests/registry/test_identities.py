from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_equal

from tfusion_plugin import InputError, Registry, Sightings, identify
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.linking.metrics import compute_idf1
from tfusion_plugin.registry.config import RegistryConfig


def split_by_track(rows, count):
    """Split the row indices into about `count` parts, at the boundaries of tracks."""
    firsts = np.flatnonzero(np.diff(rows.track)) + 1
    return np.split(np.arange(len(rows)), firsts[:: len(firsts) // count + 1][1:])


def test_add_links_a_first_batch_like_identify(registry, day):
    assert compute_idf1(identify(day).identity, registry.add(day)) > 0.97


def test_add_is_idempotent_for_any_subset(registry, day):
    identity, before = registry.add(day), [*registry._session.file.connection.iterdump()]
    subset = np.random.default_rng(0).permutation(len(day))[:100]
    assert_equal(registry.add(day.take(subset)), identity[subset])
    assert [*registry._session.file.connection.iterdump()] == before
    assert len(registry) == len({*day.track})


@pytest.mark.parametrize("hours", [24, -24], ids=["next day", "late footage"])
def test_add_gives_returning_people_their_identities(path, day, repeat_visits, hours):
    with Registry(path) as registry:
        before = registry.add(day)
    with Registry(path) as registry:
        assert_equal(
            registry.add(repeat_visits([3, 4], hours)), before[np.isin(day.person, [3, 4])]
        )


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "backwards"])
def test_changes_turn_initial_identities_into_current_ones(tmp_path, day, order):
    config = RegistryConfig(refit_growth=1.0, refit_window=100, min_fit_track_count=10**6)
    reported, last_change = np.full(len(day), -1), 0
    with Registry(tmp_path / "new" / "site.db", config=config) as registry:
        for number, rows in enumerate(split_by_track(day, 15)[::order]):
            if number == 10:
                registry.name({1: "Ann", 100: "Ann"})
            identity = registry.add(day.take(rows))
            for change in registry.changes(last_change).itertuples():
                mask, last_change = day.track == int(change.track), change.change
                assert (reported[mask] == change.old).all()
                reported[mask] = change.new
            reported[rows] = identity
        assert last_change
        assert_equal(registry.add(day), reported)
    assert compute_idf1(day.person, reported) > 0.93


def test_add_stores_a_track_of_many_calls_once(registry):
    rng = np.random.default_rng(0)
    features = rng.normal(size=64) + 0.1 * rng.normal(size=(12, 64))
    time = np.datetime64("2026-03-16T12:00:00") + np.arange(12).astype("m8[s]")
    rows, track_count = Sightings(features, [0] * 12, time, track=[5] * 12), len(registry)
    parts = [registry.add(rows.take(part)) for part in ([4], [5], [0, 1, 2, 3], slice(3, 12))]
    assert len({*np.concatenate(parts)}) == 1
    assert len(registry) == track_count + 1
    assert_equal(registry.read("2026-03-16 12:00:05")[0].span, [time[[0, -1]]])

    other_person = replace(rows, features=-features, time=time + np.timedelta64(12, "s"))
    assert registry.add(other_person)[0] != parts[0][0]


def test_add_separates_similar_concurrent_tracks(registry, day):
    original = day.take(day.track == np.bincount(day.track).argmax())
    twin = replace(original, features=original.features + 1e-3, track=np.full(len(original), 9999))
    assert registry.add(twin)[0] != registry.add(original)[0]


def test_name_merges_and_splits_keeping_the_older_identity(registry, run_sql):
    tracks = registry.read()[1].tracks
    rows = tracks.groupby("identity")["row"].agg(list)
    older, younger = rows[rows.str.len() > 1].index[[2, 40]]

    def get_identity(row):
        return run_sql(f"SELECT identity FROM tracks WHERE id = {row}")[0][0]

    registry.name({rows[younger][0]: "Ann", rows[older][0]: "Ann"})
    assert get_identity(rows[younger][0]) == get_identity(rows[older][0]) == older
    assert registry.names().to_dict() == {older: "Ann"}
    assert (registry.changes().query("old == @younger")["kind"] == "joined").all()

    registry.name({rows[younger][0]: "Bo", rows[older][1]: "Cy"})
    assert get_identity(rows[younger][0]) == younger
    assert get_identity(rows[older][0]) == older
    assert get_identity(rows[older][1]) > tracks["identity"].max()


def test_add_prefers_names_to_appearance(registry, day, repeat_visits):
    first = int(np.argmax(day.person == 3))
    registry.add(day, {first: "Ann"})
    other, same = repeat_visits([4]), repeat_visits([3], 48)
    ann = registry.add(other, ["Ann"] * len(other))
    assert {*ann} == {registry.add(day)[first]}
    assert not {*registry.add(same, ["Bo"] * len(same))} & {*ann}
    assert sorted(registry.names()) == ["Ann", "Bo"]


def test_add_rejects_two_names_for_one_stored_track(registry, day):
    first, second = np.flatnonzero(day.track == np.bincount(day.track).argmax())[:2]
    with pytest.raises(InputError, match="both 'Ann' and 'Bo'"):
        registry.add(day, {first: "Ann", second: "Bo"})
    assert registry.names().empty


def test_add_stores_a_static_false_positive_as_minus_one(tmp_path):
    rows = simulate(Site(cameras=2, people=15, noise=0.6, frame_rate=2, duration=600))
    rng = np.random.default_rng(0)
    features = rng.normal(size=64) + 0.02 * rng.normal(size=(500, 64))
    poster = Sightings(features, [0] * 500, np.arange(500.0), [0] * 500, track=[999] * 500)
    rows = Sightings.concatenate([poster, rows])
    with Registry(tmp_path / "site.db") as registry:
        identity = registry.add(rows)
        assert_equal(identity < 0, np.arange(len(rows)) < 500)
        assert_equal(registry.add(rows.take(slice(490, 510))), identity[490:510])


@pytest.mark.parametrize("defect", ["no time", "no track", "restarting clocks"])
def test_add_links_sightings_with_incomplete_columns(tmp_path, defect):
    rows = simulate(Site(cameras=3, people=80, noise=0.5, look_alikes=1, images=1, recordings=2))
    changes = {"no time": {"time": None}, "no track": {"track": None}}.get(defect, {})
    rows = replace(rows, **changes)
    with Registry(tmp_path / "site.db") as registry:
        for part in (rows.recording == 0, rows.recording == 1):
            registry.add(rows.take(part))
        assert compute_idf1(rows.person, registry.add(rows)) > 0.85
        assert len(registry.read()[1].people()) == len({*registry.add(rows)})


def test_refit_corrects_a_clock_step(tmp_path, caplog):
    rows = simulate(Site(cameras=4, people=500, images=1, noise=1.0, duration=20_000))
    rows = rows.take(rows.time.argsort())
    is_shifted = (rows.camera == 1) & (rows.time > 12_000)
    rows = replace(rows, time=rows.time - 864_000 * is_shifted, recording=None)
    with Registry(tmp_path / "site.db") as registry:
        for part in np.split(np.arange(len(rows)), [920, 1030]):
            registry.add(rows.take(part))
        tracks = registry.read()[1].tracks
    assert [record.args[0] for record in caplog.records if "was set" in record.msg] == ["1"]
    correction = (tracks["start"] - tracks["first_seen"])[tracks["camera"] == "1"]
    assert correction.max() - correction.min() == pytest.approx(864_000, abs=60)
