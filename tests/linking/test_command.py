import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tfusion_plugin import Sightings, cli
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.linking.metrics import compute_idf1


@pytest.mark.parametrize("person", [None, [-1, -1]])
def test_evaluate_raises_without_labels(tmp_path, capsys, person):
    Sightings(np.eye(2), [0, 1], [0, 1], person=person).save(tmp_path / "site.npz")
    with pytest.raises(SystemExit):
        cli.main(["evaluate", str(tmp_path / "site.npz")])
    assert "needs labels" in capsys.readouterr().err


@pytest.fixture(scope="module")
def site():
    return replace(simulate(Site(cameras=3, people=15, noise=0.8)), split=None)


@pytest.fixture
def run_link(site, tmp_path, monkeypatch):
    """Run `link` with the text of a `--known` file, and return its tables of rows and people."""
    monkeypatch.chdir(tmp_path)
    site.save("site.npz")

    def run(known=None, source="site.npz", *options):
        if known:
            (tmp_path / "known.csv").write_text(known)
            options = *options, "--known", "known.csv"
        cli.main(["link", source, "--out", "ids.csv", "--people", "people.csv", *options])
        return pd.read_csv("ids.csv"), pd.read_csv("people.csv")

    return run


def test_link_writes_a_line_for_each_person(run_link):
    rows, people = run_link()
    assert (
        ",".join(people)
        == "identity,first_seen,last_seen,duration,cameras,tracks,confidence,visits"
    )
    np.testing.assert_allclose(people["first_seen"], rows.groupby("identity")["time"].min())


def test_link_escapes_a_name_that_is_a_formula(run_link):
    assert run_link("row,name\n0,=guard\n")[1]["known_as"].dropna().tolist() == ["'=guard"]


def test_evaluate_scores_the_identities_that_link_writes(site, run_link, capsys):
    rows, people = run_link()
    capsys.readouterr()
    cli.main(["evaluate", "site.npz", "--json"])
    metrics = json.loads(capsys.readouterr().out)["link"]
    assert metrics["idf1"] == compute_idf1(site.person, rows["identity"].to_numpy())
    assert (metrics["people"], metrics["identities"]) == (15, len(people))


CORRECTIONS = "answer,identity,other_identity,name\nsame,3,7,\n,5,,not a person\n,9,,Ann\n"


@pytest.mark.parametrize(
    "arguments",
    [["site.npz"], ["site.db"], ["site.npz", "--registry", "site.db"]],
    ids=["feature file", "registry", "feature file into a registry"],
)
def test_link_applies_corrections_by_identity_number(run_link, arguments):
    if "site.db" in arguments:
        run_link(None, "site.npz", "--registry", "site.db")
    before, (after, people) = run_link(None, *arguments)[0], run_link(CORRECTIONS, *arguments)
    expected = before.set_index("row")["identity"].replace({7: 3, 5: -1})
    assert after.set_index("row")["identity"].to_dict() == expected.to_dict()
    assert people.set_index("identity")["known_as"].dropna().to_dict() == {9: "Ann"}


def test_link_takes_an_edited_identities_file(run_link):
    rows = run_link()[0]
    edited = rows.assign(identity=rows["identity"].replace(7, 3))
    result = run_link(edited.to_csv(index=False))[0]["identity"]
    assert result.replace(7, 3).tolist() == edited["identity"].tolist()
    assert result.nunique() == edited["identity"].nunique()
