import csv
import io
import json
import statistics
import subprocess
import sys

import pytest

from tfusion_plugin import cli


def write_run(directory, mean_ap, **other_metrics):
    """Write a `results.json` as the first release did, without mINP unless it is passed."""
    metrics = {"rank1": mean_ap + 10, "rank5": 90.0, "rank10": 95.0, "mAP": mean_ap} | other_metrics
    rows = {"visual": metrics | {"cross_camera": metrics}}
    directory.mkdir(parents=True, exist_ok=True)
    results = {"market1501": {"queries": 9, "skipped_queries": 0, "rows": rows}}
    (directory / "results.json").write_text(json.dumps(results))


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Run `tfusion compare` in `tmp_path`, and return its output."""
    monkeypatch.chdir(tmp_path)

    def run_compare(*arguments):
        cli.main(["compare", *arguments])
        return capsys.readouterr().out

    return run_compare


def read_csv_rows(text):
    return [*csv.DictReader(io.StringIO(text))]


@pytest.mark.parametrize(("prefix", "counts"), [("seed", ("3", "1")), ("fold", ("1", "3"))])
def test_compare_computes_mean_and_sample_std(compare, tmp_path, prefix, counts):
    values = 50.0, 52.0, 57.0
    write_run(tmp_path / "run", 0.0)  # the stored mean is not a sample
    for index, value in enumerate(values):
        write_run(tmp_path / "run" / f"{prefix}{index}", value)
    (row,) = read_csv_rows(compare("run", "--format", "csv"))
    assert (row["seeds"], row["folds"]) == counts
    assert float(row["mAP"]) == statistics.mean(values)
    assert float(row["mAP std"]) == pytest.approx(statistics.stdev(values), abs=1e-4)
    assert "63.0 ± 3.6" in compare("run")


def test_compare_averages_folds_before_the_std_over_seeds(compare, tmp_path):
    for seed, values in enumerate([(10, 30), (20, 40)]):
        for fold, value in enumerate(values):
            write_run(tmp_path / f"run/seed{seed}/fold{fold}", value)
    (row,) = read_csv_rows(compare("run", "--format", "csv"))
    assert (row["seeds"], row["folds"], float(row["mAP"])) == ("2", "2", 25)
    assert float(row["mAP std"]) == pytest.approx(statistics.stdev([20, 30]), abs=1e-4)


def test_compare_lists_each_run_and_stage(compare, tmp_path):
    for name, value in {"a/seed1": 10, "a/seed1/adapted": 20, "b": 30}.items():
        write_run(tmp_path / name, value)
    rows = read_csv_rows(compare("b", "a", "--format", "csv"))
    expected = [("b", 30), ("a", 10), ("a/adapted", 20)]
    assert [(row["run"], float(row["mAP"])) for row in rows] == expected


def test_compare_prints_no_std_for_a_single_result(compare, tmp_path):
    write_run(tmp_path / "run", 50.0)
    cells = compare("run").splitlines()[-1].split()
    assert cells == ["run", "market1501", "visual", "1", "1", "60.0", "90.0", "95.0", "50.0"]


def test_compare_omits_a_metric_that_one_seed_lacks(compare, tmp_path):
    write_run(tmp_path / "mixed/seed1", 50.0)
    write_run(tmp_path / "mixed/seed2", 50.0, mINP=20.0)
    rows = read_csv_rows(compare("mixed", "mixed/seed2", "--format", "csv"))
    assert [row["mINP"] for row in rows] == ["", "20.0"]


@pytest.mark.parametrize(
    ("table_format", "name", "expected"),
    [
        ("latex", "a_b&5%#{x}$", r"a\_b\&5\%\#\{x\}\$ &"),
        ("latex", "[\\input~^", r"{[}\textbackslash{}input\textasciitilde{}\textasciicircum{} &"),
        ("markdown", "a|*b*<i>", r"| a\|\*b\*\<i\> |"),
        ("csv", '=1+1,"x"', '"\'=1+1,""x""",'),
    ],
)
def test_compare_escapes_run_names(compare, tmp_path, table_format, name, expected):
    write_run(tmp_path / name, 50.0)
    assert expected in compare(name, "--format", table_format)


def test_compare_writes_a_latex_tabular(compare, tmp_path):
    for seed in (1, 2):
        write_run(tmp_path / f"run/seed{seed}", 50.0 + seed)
    text = compare("run", "--format", "latex")
    assert text.startswith(r"\begin{tabular}") and text.endswith("\\end{tabular}\n")
    assert r"51.5 $\pm$ 0.7 \\" in text


def test_compare_skips_an_unfinished_seed_with_a_warning(compare, tmp_path, caplog):
    for name in ("seed1", "seed1/fold0", "seed1/fold1", "seed2/fold0"):
        write_run(tmp_path / "run" / name, 50.0)
    (row,) = read_csv_rows(compare("run", "--format", "csv"))
    assert (row["seeds"], row["folds"]) == ("1", "2")
    assert "seed2 is left out" in caplog.text


def test_compare_warns_of_tests_after_different_epochs(compare, tmp_path, caplog):
    for seed, epoch in ((1, 60), (2, 10)):
        write_run(directory := tmp_path / f"run/seed{seed}", 50.0)
        history = [{"epoch": epoch, "target": "market1501"}]
        (directory / "results_history.json").write_text(json.dumps(history))
    compare("run")
    assert "different numbers of epochs (10, 60)" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no results.json"),
        ("", "not valid JSON"),
        ("[1]", "not a results file"),
        ("{}", "not a results file"),
        ('{"t": {"rows": {"visual": {"rank1": 1}}}}', "not a results file"),
        ('{"t": {"rows": {"visual": {"rank1": 1, "mAP": NaN}}}}', "not a results file"),
        ('{"t": {"rows": {"visual": {"rank1": 1, "mAP": 1, "mINP": "x"}}}}', "not a results file"),
    ],
)
def test_compare_rejects_invalid_results(compare, tmp_path, capsys, content, message):
    (tmp_path / "run").mkdir()
    if content is not None:
        (tmp_path / "run" / "results.json").write_text(content)
    with pytest.raises(SystemExit, match="2"):
        compare("run")
    assert message in capsys.readouterr().err


def test_compare_rejects_a_missing_directory(compare, capsys):
    with pytest.raises(SystemExit, match="2"):
        compare("missing")
    assert "missing is not a directory" in capsys.readouterr().err


def test_compare_does_not_import_torch(tmp_path):
    write_run(tmp_path, 50.0)
    code = (
        "import sys; from tfusion_plugin import cli; cli.main(); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, "compare", tmp_path], check=True)
