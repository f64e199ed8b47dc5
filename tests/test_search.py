import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import adjusted_rand_score

from tfusion_plugin import FusionModel, Registry, Sightings, cli, identify
from tfusion_plugin.linking import search
from tfusion_plugin.search import Matcher

FORMULAS = np.array(["=1+1", "+x", "-x", "@x", "-3", 'a,"b"'])


@pytest.fixture(scope="module")
def gallery(gallery):
    """The rows of 80 people, which link several times as fast as the whole gallery."""
    return gallery.take(np.isin(gallery.person, np.unique(gallery.person)[:80]))


@pytest.fixture(scope="module")
def files(gallery, model, tmp_path_factory):
    """The arguments that name the gallery's feature file and the model."""
    directory = tmp_path_factory.mktemp("search")
    gallery.save(directory / "site.npz")
    model.save(directory / "model.npz")
    return [str(directory / "site.npz"), "--model", str(directory / "model.npz")]


@pytest.fixture(scope="module")
def residents():
    """Three residents with 40 tracks of 3 rows each, in two cameras."""
    rng, track = np.random.default_rng(0), np.arange(120).repeat(3)
    person, camera = rng.integers(3, size=120)[track], rng.integers(2, size=120)[track]
    features = rng.normal(size=(3, 64))[person] + 0.6 * rng.normal(size=(120, 64))[track]
    features += 0.4 * rng.normal(size=features.shape)
    time = rng.uniform(30, 300, 120).cumsum()[track] + np.arange(360) % 3
    return Sightings(features, camera, time, track=track, person=person)


@pytest.fixture(scope="module")
def matcher(gallery):
    return Matcher(gallery, identify(gallery), "cpu")


def get_probabilities(matcher, query):
    return expit(query.scores.total[matcher.linkage.tracklet])


def run_search(capsys, *arguments):
    capsys.readouterr()
    cli.main(["search", *map(str, arguments), "--format", "json"])
    return pd.DataFrame(json.loads(capsys.readouterr().out))


@pytest.mark.parametrize("source", ["file", "model", "registry"])
def test_search_finds_exactly_the_tracks_of_a_resident(residents, tmp_path, capsys, source):
    residents.save(path := tmp_path / "site.npz")
    flags = []
    if source == "model":
        FusionModel.fit(residents).save(tmp_path / "model.npz")
        flags = ["--model", tmp_path / "model.npz"]
    if source == "registry":
        with Registry(path := tmp_path / "site.db") as registry:
            registry.add(replace(residents, person=None))
    matches = run_search(capsys, path, *flags, "--row", 1, "-k", 999)
    person = residents.person[
        np.abs(matches["time"].to_numpy()[:, None] - residents.time).argmin(1)
    ]
    assert len(matches) == 119
    assert ((matches["probability"] > 0.5) == (person == residents.person[1])).all()


def test_search_columns_explain_the_probability_and_the_order(files, gallery, capsys):
    matches = run_search(capsys, *files, "--row", 3, "-k", 200, "--per", "row")
    expected = expit(matches["appearance"] + matches["timing"])
    np.testing.assert_allclose(matches["probability"], expected, atol=1e-3)
    assert matches["timing"].abs().max() > 1 and 3 not in matches["row"].tolist()
    ranked = matches.sort_values(["probability", "appearance"], ascending=False, kind="stable")
    assert ranked["row"].tolist() == matches["row"].tolist()
    same_camera = matches[matches["camera"] == gallery.camera[3]]
    np.testing.assert_allclose(same_camera["gap"], same_camera["time"] - gallery.time[3], atol=1e-3)


@pytest.mark.parametrize("max_tracklet_count", [search.MAX_TRACKLET_COUNT, 0])
def test_score_row_agrees_with_link(matcher, monkeypatch, max_tracklet_count):
    monkeypatch.setattr(search, "MAX_TRACKLET_COUNT", max_tracklet_count)
    monkeypatch.setattr(search, "CANDIDATE_COUNT", 30)
    identity, rows = matcher.identities.identity, np.arange(0, len(matcher.gallery), 20)
    is_match = np.array([get_probabilities(matcher, matcher.score_row(row)) > 0.5 for row in rows])
    is_linked = identity[rows, None] == identity
    is_other_track = matcher.track[rows, None] != matcher.track
    assert is_match[is_linked & is_other_track].mean() > 0.93
    assert is_match[~is_linked].sum() < 0.05 * is_linked.sum()


def test_score_row_respects_known_names(residents):
    first, second = np.flatnonzero(residents.person == 0)[[0, -1]]
    other_person = np.flatnonzero(residents.person == 1)[0]
    matcher = Matcher(
        residents, identify(residents, {first: "Ann", second: "Bob", other_person: "Ann"}), "cpu"
    )
    probability = get_probabilities(matcher, matcher.score_row(first))
    assert probability[other_person] > 0.999 and probability[second] < 0.001


def test_score_photo_ranks_the_row_of_a_copy_first(matcher):
    gallery = matcher.gallery
    query = matcher.score_photo(Sightings(gallery.features[[7]], [""]))
    rows = matcher.select_matches(query, 1, np.ones(len(gallery), bool), matcher.track)
    assert rows.tolist() == [7] and get_probabilities(matcher, query)[7] > 0.999


@pytest.mark.parametrize("time", [None, [5000.0]])
def test_score_photo_finds_a_resident_and_no_match_for_an_unseen_person(residents, time):
    site = residents.take(np.arange(3, len(residents)))
    matcher = Matcher(site, identify(site), "cpu")
    resident, other_person = (
        get_probabilities(
            matcher, matcher.score_photo(Sightings(features, residents.camera[:1], time))
        )
        for features in (residents.features[:1], np.random.default_rng(1).normal(size=(1, 64)))
    )
    assert ((resident > 0.5) == (site.person == residents.person[0])).all()
    assert other_person.max() < 0.5


def test_describe_matches_corrects_the_gap_for_a_clock_offset(gallery):
    is_shifted = gallery.camera == gallery.camera[0]
    site = replace(gallery, time=gallery.time + 3600 * is_shifted)
    matcher, rows = Matcher(site, identify(site), "cpu"), np.flatnonzero(is_shifted)
    row = np.flatnonzero(~is_shifted)[0]
    gaps = matcher.describe_matches(matcher.score_row(row), rows)["gap"]
    np.testing.assert_allclose(gaps, gallery.time[rows] - gallery.time[row], atol=60)


def test_search_lists_the_identities_of_link(files, tmp_path, capsys):
    (known := tmp_path / "known.csv").write_text("row,name\n3,Ann\n")
    cli.main(["link", *files, "--known", str(known), "--out", str(tmp_path / "identities.csv")])
    identities = pd.read_csv(tmp_path / "identities.csv")
    ann = identities[identities["known_as"] == "Ann"]
    matches = run_search(capsys, *files, "--identity", "Ann", "--known", known, "--per", "person")
    journey, others = matches[matches["own"]], matches[~matches["own"]]
    assert matches["identity"].tolist() == identities["identity"][matches["row"]].tolist()
    assert (
        sorted(journey["track"]) == sorted({*ann["track"]})
        and journey["time"].is_monotonic_increasing
    )
    assert len({*others["identity"]} - {*ann["identity"]}) == len(others) == 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--row -1", "no row -1"),
        ("--row 0 -k 0", "at least 1"),
        ("--image x.png --time 3", "Add --camera"),
        ("--image x.png --other-cameras", "Add --camera"),
        ("--identity Ann", "no identity 'Ann'"),
        ("--row 0 --out m.html --format csv", "cannot hold --format"),
        ("--row 0 --camera x", "use --image"),
    ],
)
def test_search_rejects_invalid_flags(files, flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["search", *files, *flags.split()])
    assert message in capsys.readouterr().err


def test_describe_matches_gives_no_gap_between_unlinked_recordings(gallery):
    site = replace(gallery, recording=gallery.person % 2)
    matcher = Matcher(site, identify(site), "cpu")
    assert matcher.identities.tracks["timeline"].nunique() > 1
    gaps = matcher.describe_matches(matcher.score_row(0), np.arange(len(site)))["gap"]
    assert gaps.isna().any() and gaps.abs().max() < 2 * np.ptp(site.time)


def test_link_finds_the_people_without_reading_their_labels(model, gallery):
    identity = model.link(gallery)
    assert adjusted_rand_score(gallery.person, identity) > 0.85
    assert (model.link(replace(gallery, person=gallery.person[::-1])) == identity).all()
    assert pd.unique(identity).tolist() == list(range(identity.max() + 1))


@pytest.mark.parametrize(("track", "missing_track"), [(5, -1), ("a", "")])
def test_link_keeps_a_cameras_track_whole_and_untracked_rows_separate(
    model, gallery, track, missing_track
):
    distinct_people = gallery.take(np.unique(gallery.person, return_index=True)[1][:4])
    untracked = replace(
        distinct_people, camera=[0, 0, 1, 0], time=[0, 1e3, 2e3, 3e3], track=[missing_track] * 4
    )
    assert model.link(untracked).tolist() == [0, 1, 2, 3]
    assert model.link(replace(untracked, track=[track] * 3 + [missing_track])).tolist() == [
        0,
        0,
        1,
        2,
    ]
    assert model.link(untracked.take(0)).tolist() == [0]


def test_link_writes_rows_in_order_and_escapes_formulas(gallery, tmp_path):
    site = replace(gallery, camera=FORMULAS[gallery.camera], path=FORMULAS[gallery.camera])
    site.save(tmp_path / "site.npz")
    cli.main(["link", str(tmp_path / "site.npz"), "--out", str(tmp_path / "identities.csv")])
    table = pd.read_csv(tmp_path / "identities.csv", dtype={"camera": str})
    np.testing.assert_allclose(table["time"], site.time)
    assert (table["identity"] == FusionModel.fit(site).link(site)).all()
    assert {*table["camera"]} == {*table["path"]} == {"'=1+1", "'+x", "'-x", "'@x", "-3", 'a,"b"'}


def test_commands_on_a_feature_file_do_not_load_torchreid(files, tmp_path):
    commands = [
        ["search", *files, "--row", "0"],
        ["link", *files, "--out", str(tmp_path / "identities.csv")],
        ["report", *files],
        ["zoo", "list"],
    ]
    script = f"import sys; from tfusion_plugin import cli; [*map(cli.main, {commands})]"
    subprocess.run(
        [sys.executable, "-c", f"{script}; sys.exit('torchreid' in sys.modules)"], check=True
    )


@pytest.mark.parametrize("query_flag", ["--row", "--identity"])
@pytest.mark.parametrize("time", [None, np.nan, np.datetime64("NaT", "s")])
def test_search_uses_appearance_alone_without_times(gallery, tmp_path, capsys, query_flag, time):
    site = gallery.take(np.argsort(gallery.person)[-60:])
    site = replace(site, time=None if time is None else np.full(len(site), time))
    site.save(tmp_path / "site.npz")
    matches = run_search(capsys, str(tmp_path / "site.npz"), query_flag, "0")
    assert len(matches) >= 10 and not matches["timing"].any()
