import json
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from PIL import Image

from tfusion_plugin import FusionModel, InputError, Sightings
from tfusion_plugin.cli import main
from tfusion_plugin.report.plots import draw_sweep
from tfusion_plugin.storage import outputs
from tfusion_plugin.storage.outputs import OutputType, check_output

STORED = Path(__file__).parents[1] / "stored"
OUTPUT_TYPES = {
    name: output_type
    for name, output_type in vars(outputs).items()
    if isinstance(output_type, OutputType)
}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """A directory of files of many types. A name in capitals is that of the file's `OutputType`."""
    directory = tmp_path_factory.mktemp("outputs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        Sightings.load(STORED / "few-2.npz").take(slice(60)).save("FEATURES.npz")
        np.savez_compressed("FEATURES.bare.npz", Features=np.eye(2), camera=[0, 1])
        FusionModel.load(STORED / "calibrated-2.npz").save("FUSION_MODEL.npz")
        draw_sweep({(0, 0): 1}, "PLOT.png")
        onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [])), "ONNX.onnx")
        for command in (
            "report --out REPORT.html",
            "search --row 0 --out MATCHES_PAGE.html",
            "search --identity 0 --out MATCHES.tsv",
            *(f"link --out IDENTITIES.{suffix}" for suffix in ("csv", "tsv", "json")),
            *(f"search --row 0 --out MATCHES.{suffix}" for suffix in ("csv", "json")),
            "search --row 0 --format table --out MATCHES.txt",
        ):
            main([*command.split(), "FEATURES.npz", "--model", "FUSION_MODEL.npz"])
        pd.read_csv("IDENTITIES.csv").assign(name="Ann").to_csv("annotated.csv", index=False)
        Image.new("RGB", (4, 8)).save("crop.png")
        np.savez("arrays.npz", a=[1])
        torch.save({}, "network.pth")
        Path("page.html").write_text("<!doctype html><title>Notes</title>")
        Path("notes.json").write_text('[{"row": 1}]')
    return directory


def test_check_output_replaces_only_same_type(output_directory, tmp_path):
    for path in output_directory.iterdir():
        (old := tmp_path / "old").write_bytes(path.read_bytes())
        for name, output_type in OUTPUT_TYPES.items():
            if path.name.startswith(f"{name}."):
                check_output(old, output_type)
            elif not name.startswith("_"):
                with pytest.raises(InputError, match="would replace it"):
                    check_output(old, output_type)


def test_link_writes_format_of_suffix(output_directory):
    table = pd.read_csv(output_directory / "IDENTITIES.csv")
    assert table.equals(pd.read_csv(output_directory / "IDENTITIES.tsv", sep="\t"))
    records = json.loads((output_directory / "IDENTITIES.json").read_text())
    assert [record["identity"] for record in records] == table["identity"].tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit FEATURES.npz --out FEATURES.bare.npz", "is a feature file"),
        ("link FEATURES.npz --out FEATURES.bare.npz", "is a feature file"),
        ("report FEATURES.npz --out page.html", "another kind"),
        ("fit FEATURES.npz", "FEATURES.fusion.cameras.png is a file of another kind"),
        ("sweep FEATURES.npz", "FEATURES.sweep.png is a file of another kind"),
        ("search FEATURES.npz --row 0 --out new/m.png", "cannot be written as .png"),
        ("search FEATURES.npz --row 0 --out m.csv --format json", "cannot hold --format json"),
        ("link FEATURES.npz --out new/m.xlsx", "cannot be written as .xlsx"),
        ("report FEATURES.npz --out new/m.pdf", "cannot be written as .pdf"),
        ("fit absent.npz --out new/m.npz", "cannot read"),
        ("fit .", "cannot read"),
    ],
)
def test_rejected_command_changes_no_file(
    output_directory, tmp_path, monkeypatch, capsys, arguments, message
):
    before = {path.name: path.read_bytes() for path in output_directory.iterdir()}
    before["FEATURES.fusion.cameras.png"] = before["FEATURES.sweep.png"] = before["crop.png"]
    for name, content in before.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
