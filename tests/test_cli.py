import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tfusion_plugin import FusionModel, Sightings, evaluate
from tfusion_plugin.cli import main
from tfusion_plugin.data.simulator import Site, simulate


@pytest.fixture(scope="module")
def small_site():
    return simulate(Site(people=100, cameras=3, duration=900, noise=1.35, dimensions=32))


@pytest.fixture(scope="module")
def small_model(small_site):
    return FusionModel.fit(small_site)


@pytest.fixture(autouse=True)
def feature_file(small_site, tmp_path, monkeypatch):
    """Run each test in a directory that holds `small_site` as site.npz."""
    monkeypatch.chdir(tmp_path)
    small_site.save("site.npz")


def run_evaluate(capsys, *arguments):
    main(["evaluate", "site.npz", "--json", *arguments])
    return json.loads(capsys.readouterr().out)


def test_evaluate_prints_one_json_object_without_importing_torchreid(small_site, small_model):
    program = (
        "import sys; from tfusion_plugin.cli import main; main(); "
        "assert 'torchreid' not in sys.modules"
    )
    arguments = ["evaluate", "site.npz", "fusion.rerank", "true", "--json", "test.rerank", "True"]
    result = json.loads(subprocess.check_output([sys.executable, "-c", program, *arguments]))
    assert list(result["rows"]) == ["visual", "k_reciprocal", "without_time", "fused", "reranked"]
    expected_keys = ["rank1", "rank5", "rank10", "mAP", "mINP", "cross_camera"]
    assert list(result["rows"]["fused"]) == expected_keys
    query, gallery = small_site.part("query"), small_site.part("gallery")
    expected = evaluate(small_model.score(query, gallery), query, gallery)
    assert result["rows"]["fused"]["mAP"] == pytest.approx(expected.mAP)
    assert result["rows"]["fused"]["mAP"] > result["rows"]["without_time"]["mAP"]
    assert (result["queries"], result["skipped_queries"]) == (len(query), expected.skipped_queries)


@pytest.mark.parametrize(
    ("has_queries", "flags", "expected_keys"),
    [(True, [], {"rows"}), (True, ["--link"], {"rows", "link"}), (False, [], {"link"})],
    ids=["queries", "queries and --link", "no queries"],
)
def test_evaluate_links_only_without_queries_or_on_request(
    small_site, capsys, has_queries, flags, expected_keys
):
    site = small_site.take(small_site.person % 4 == 0)
    replace(site, split=site.split if has_queries else None).save("site.npz")
    assert run_evaluate(capsys, *flags).keys() & {"rows", "link"} == expected_keys


def test_fit_prints_a_summary_and_writes_plots(capsys):
    main(["fit", "site.npz"])
    assert "Cameras: 3" in capsys.readouterr().out
    for plot in ("transits", "cameras"):
        assert Path(f"site.fusion.{plot}.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_gives_the_same_output_with_the_model_of_fit(small_site, capsys):
    small_site.take(small_site.person % 2 == 0).save("site.npz")
    main(["fit", "site.npz"])
    capsys.readouterr()
    main(["evaluate", "site.npz", "--link"])
    expected = capsys.readouterr().out
    main(["evaluate", "site.npz", "--link", "--model", "site.fusion.npz"])
    assert capsys.readouterr().out == expected


def test_sweep_equals_evaluate_for_one_setting(capsys):
    main(["sweep", "site.npz", "fusion.window", "10"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    options = "fusion.method paper fusion.window 10 fusion.alpha 0.25 fusion.beta 0.5"
    fused = run_evaluate(capsys, *options.split())["rows"]["fused"]
    assert ["0.25", "0.50", f"{fused['rank1']:.1f}", f"{fused['mAP']:.1f}"] in rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate site.npz fusion.rernak True", "Did you mean fusion.rerank"),
        ("evaluate site.npz fusion.alpha 0.5 fusion.beta 0.5", "below 1"),
        ("evaluate site.npz fusion.method paper fusion.rerank True", "probabilities"),
        ("evaluate site.npz --link fusion.method paper", "got fusion.method paper"),
        ("evaluate site.npz --link fusion.enabled False", "got fusion.enabled False"),
        ("evaluate absent.npz", "absent.npz: cannot read"),
        *((f"{command} site.csv", "tfusion extract") for command in ("evaluate", "fit", "sweep")),
        ("fit absent.csv", "absent.csv: cannot read"),
        *(
            (f"{command} --out site.csv", "is a manifest")
            for command in ("fit site.npz", "link site.npz", "extract other.csv", "export")
        ),
        ("evaluate site.npz --model site.npz", "not a fusion model"),
        ("evaluate no_time.npz", "needs times"),
        ("evaluate no_person.npz", "needs labels"),
        ("link zeros.npz --out ids.csv", "zeros.npz: `features` is all zero"),
        *(
            (f"{command} site.npz --device cuda:99", "no device cuda:99")
            for command in ("fit", "evaluate", "sweep", "report", "search --row 0", "link --out i")
        ),
        ("extract site.csv --out f.npz --device tpu model.pretrained False", "tpu"),
        ("fit site.npz --out site.npz", "the input itself"),
        ("fit site.npz --out site.npz/model.npz", "cannot write"),
    ],
)
def test_main_reports_invalid_input_in_one_line_with_status_2(
    small_site, capsys, arguments, message
):
    Path("site.csv").write_text("row,path,camera,time,person\n1,a.png,door,3,ann\n")
    replace(small_site, time=None).save("no_time.npz")
    replace(small_site, person=None).save("no_person.npz")
    replace(small_site, features=0 * small_site.features).save("zeros.npz")
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split())
    output = capsys.readouterr()
    assert (exit_info.value.code, output.out, output.err.count("\n")) == (2, "", 1)
    assert message in output.err
    assert len(Sightings.load("site.npz")) == len(small_site)


@pytest.mark.parametrize("command", ["link", "search --row 0"])
def test_main_replaces_an_earlier_output(small_site, capsys, command):
    replace(small_site.take(slice(30)), path=["a.png"] * 30).save("site.npz")
    for _ in range(2):
        main([*command.split(), "site.npz", "--out", "output.csv"])
    assert capsys.readouterr().out.count("Wrote output.csv") == 2


@pytest.mark.parametrize(
    "options", ["fusion.method paper", "fusion.alpha 0.2", "fusion.enabled False"]
)
def test_evaluate_rejects_keys_that_a_fitted_model_would_ignore(small_model, capsys, options):
    small_model.for_ranking().save("model.npz")
    with pytest.raises(SystemExit, match="2"):
        run_evaluate(capsys, "--model", "model.npz", *options.split())
    assert "cannot change a fitted model" in capsys.readouterr().err


def test_main_exits_silently_with_status_130_after_ctrl_c(monkeypatch, capsys):
    def raise_interrupt(path):
        raise KeyboardInterrupt

    monkeypatch.setattr(Sightings, "load", raise_interrupt)
    with pytest.raises(SystemExit, match="130"):
        main(["link", "site.npz", "--out", "ids.csv"])
    assert capsys.readouterr() == ("", "")


def test_main_exits_silently_with_status_141_on_a_closed_pipe(monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, pytest.raises(SystemExit, match="141"):
        monkeypatch.setattr(sys, "stdout", pipe)
        main(["evaluate", "site.npz", "fusion.enabled", "False"])
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("output_format", "expected"), [("table", rb"\u4e1c"), ("csv", "东".encode())]
)
def test_main_keeps_names_that_stdout_cannot_encode(
    small_site, monkeypatch, output_format, expected
):
    replace(small_site.take(slice(30)), path=["东.png"] * 30).save("site.npz")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    main(["search", "site.npz", "--row", "0", "--format", output_format])
    assert expected in sys.stdout.buffer.getvalue()


def test_help_is_encodable_as_cp1252_without_importing_torch():
    program = (
        "import sys; from tfusion_plugin import cli; "
        "cli._build_parsers()[0].format_help().encode('cp1252'); assert 'torch' not in sys.modules"
    )
    assert subprocess.check_output([sys.executable, "-c", program], stderr=subprocess.STDOUT) == b""


def test_cli_import_suppresses_torchreids_cython_warning():
    program = (
        "import warnings; from tfusion_plugin import cli; "
        "warnings.warn('Cython evaluation (very fast) is unavailable')"
    )
    assert subprocess.check_output([sys.executable, "-c", program], stderr=subprocess.STDOUT) == b""


def test_evaluate_quotes_only_the_typed_options_if_one_is_unpaired(capsys):
    with pytest.raises(SystemExit):
        main(["evaluate", "site.npz", "--json", "results.json"])
    assert capsys.readouterr().err.endswith("do not: results.json\n")
