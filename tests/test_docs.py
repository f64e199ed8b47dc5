import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree
from sklearn.metrics import adjusted_rand_score

from tfusion_plugin import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_examples(page_name, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page_name).read_text(), re.S)


def test_features_example_ranks_accurately(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(read_examples("features.md")[0], {})
    fused, reranked = map(float, capsys.readouterr().out.split())
    assert 90 < fused <= reranked


def test_losses_example_computes_gradients():
    namespace = {}
    exec(read_examples("torchreid.md")[-1], namespace)
    assert namespace["priors"].mean.grad.any()


def test_sampler_example_groups_people():
    namespace = {}
    exec(read_examples("adaptation.md")[0], namespace)
    people = next(iter(namespace["loader"])).view(16, 4)
    assert (people == people[:, :1]).all()


def test_tutorial_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs = {"tfusion": cli.main, "cd": lambda arguments: monkeypatch.chdir(*arguments)}
    for line in "".join(read_examples("tutorial.md", "sh")).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        programs[program](arguments)

    rows = json.loads(Path("results.json").read_text())["simulated"]["rows"]
    assert 20 < rows["visual"]["mAP"] < rows["fused"]["mAP"] - 10
    for page in ("report.html", "site/report.html"):
        assert "<b>Yes.</b>" in Path(page).read_text()
    assert len(pd.read_csv("matches.csv")) == 10
    assert all(map(Path.exists, map(Path, pd.read_csv("sightings.csv")["path"])))
    assert compute_demo_agreement(Path("site")) > 0.8
    assert Path("network.onnx").exists() and Path("annotated.mp4").exists()


def compute_demo_agreement(output_directory):
    """Return the adjusted Rand index of the demo's true boxes and the nearest output boxes."""
    people, identities = [], []
    for camera in pd.read_csv("videos.csv")["camera"]:
        truth = np.loadtxt(f"videos/{camera}.gt.txt", delimiter=",")
        boxes = np.loadtxt(output_directory / f"tracks/{camera}_{camera}.txt", delimiter=",")
        scale = [1000, 1, 1]  # of the frame, left and top: a match must be in the same frame
        distance, row = KDTree(boxes[:, [0, 2, 3]] * scale).query(truth[:, [0, 2, 3]] * scale)
        people.extend(truth[:, 1])
        identities.extend(np.where(distance < 8, boxes[row, 1], -1))
    return adjusted_rand_score(people, identities)


def test_configuration_page_matches_the_code():
    page = (ROOT / "docs/configuration.md").read_text()
    assert runpy.run_path(ROOT / "tools/keys.py")["regenerate_tables"](page) == page, (
        "Run tools/keys.py"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
