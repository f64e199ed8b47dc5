import io
import os
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pandas as pd
import pytest
import torch

from tfusion_plugin import InputError, cli
from tfusion_plugin.host import evaluator
from tfusion_plugin.host.models import zoo
from tfusion_plugin.host.models.building import build_network
from tfusion_plugin.host.models.weights import resolve_weights_file
from tfusion_plugin.host.patches import MODELS

NAME = "osnet_x0_25_market1501"


@pytest.fixture
def serve(monkeypatch):
    """Run a fake zoo server on loopback. The returned setter gives the list of requests."""
    response, requests = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            is_missing = self.path.startswith("/missing/")
            self.send_response(404 if is_missing else response["status"])
            if response["length"]:
                self.send_header("Content-Length", response["length"])
            self.end_headers()
            self.wfile.write(b"Not found" if is_missing else response["body"])

    def set_response(body, status=200, length=None):
        response.update(body=body, status=status, length=length)
        return requests

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(zoo, "DRIVE_URL", f"http://127.0.0.1:{server.server_port}/{{}}")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield set_response
        server.shutdown()


@pytest.fixture
def weights():
    torch.save(MODELS["osnet_x0_25"](751, pretrained=False).state_dict(), file := io.BytesIO())
    return file.getvalue()


def test_zoo_has_66_downloads_of_registered_architectures():
    models = zoo.load_zoo().values()
    assert len({model.download_id for model in models}) == len(models) == 66
    assert {model.architecture for model in models} <= MODELS.keys()
    assert zoo.load_zoo()[NAME].published == {"market1501": (91.2, 75.0)}


def test_zoo_list_filters_by_every_word(capsys):
    cli.main(["zoo", "list", "HACNN", "market"])
    (line,) = capsys.readouterr().out.splitlines()[2:]
    assert "160x64" in line and "90.9 / 75.6" in line


def test_zoo_name_is_downloaded_once_and_sets_the_architecture(serve, weights, root, tmp_path):
    requests = serve(weights)
    keys = f"model.load_weights {NAME} data.height 64 data.width 32"
    for _ in range(2):
        cli.main(f"extract simulated --root {root} --out {tmp_path / 'site.npz'} {keys}".split())
    assert requests == [f"/{zoo.load_zoo()[NAME].download_id}"]
    assert (zoo.get_cache_directory() / f"{NAME}.pth").read_bytes() == weights


@pytest.mark.parametrize(
    "failure", ["quota page", "get_train_error", "cut", "cut without a length"]
)
def test_failed_download_reports_the_cache_path_and_leaves_no_file(serve, weights, failure):
    serve(
        *{
            "quota page": (b"<html>Too many users have viewed this file</html>",),
            "get_train_error": (b"", 403),
            "cut": (weights[:9999], 200, len(weights)),
            "cut without a length": (weights[:9999],),
        }[failure]
    )
    with pytest.raises(InputError, match=rf"open http://127.* and save the file as .*/{NAME}\.pth"):
        resolve_weights_file(NAME)
    assert list(zoo.get_cache_directory().iterdir()) == []


def test_zoo_benchmark_flags_misses_survives_failures_and_caches(
    train, root, tmp_path, monkeypatch
):
    run = train("model.name tiny test.dist_metric cosine")
    visual = run.results["simulated"]["rows"]["visual"]
    data = shutil.copytree(root, tmp_path / "data")
    for name, error in (("right", 0), ("wrong", 20)):
        published = {"simulated": (visual["rank1"], visual["mAP"] + error)}
        monkeypatch.setitem(
            zoo.load_zoo(), name, replace(zoo.load_zoo()[NAME], published=published)
        )
        shutil.copy(run.path(1), tmp_path / f"{name}.pth")
    extractions, extract = [], evaluator.extract_columns
    monkeypatch.setattr(
        evaluator, "extract_columns", lambda *a: extractions.append(1) or extract(*a)
    )

    def run_benchmark(models, keys=""):
        models = " ".join(str(tmp_path / f"{name}.pth") for name in models.split())
        flags = f"-t simulated --root {data} --out {tmp_path} engine.precision float32 {keys}"
        cli.main(f"zoo benchmark {models} {flags}".split())
        return pd.read_csv(tmp_path / "benchmark.csv")

    table = run_benchmark("gone right wrong")
    gone, right, wrong = table["note"].fillna("")
    assert gone.startswith("failed") and not right and "misses" in wrong
    assert table.drop(columns="note").iloc[1].notna().all()
    assert table["setting"][1] == "64x32 cosine"
    assert (tmp_path / "benchmark.md").read_text().count("|\n") == 5
    assert len(extractions) == 1
    with pytest.raises(SystemExit):
        run_benchmark("gone")
    assert len(pd.read_csv(tmp_path / "benchmark.csv")) == 3
    run_benchmark("right", "data.height 48")
    next(data.glob("simulated/query/*")).touch()
    run_benchmark("right")
    assert len(extractions) == 3


AIN_FILE = (
    "osnet_ain_x1_0_msmt17_256x128_amsgrad_ep50_lr0.0015_coslr_b64_fb10_softmax_labsmth_flip_jitter"
    ".pth"
)
SMALL_FILE = (
    "osnet_x0_25_msmt17_combineall_256x128_amsgrad_ep150_stp60_lr0.0015_b64_fb10_softmax_"
    "labelsmooth_flip_jitter.pth"
)


@pytest.mark.parametrize(
    ("name", "file_name"),
    [
        ("osnet_ain_x1_0_msmt17", AIN_FILE),
        ("osnet_x0_25_msmt17_combineall", SMALL_FILE),
        ("osnet_x1_0_imagenet", "osnet_x1_0_imagenet.pth"),
    ],
)
def test_resolve_weights_file_tries_hugging_face_first(serve, weights, name, file_name):
    requests = serve(weights)
    assert zoo.find_zoo_model(resolve_weights_file(name)) == zoo.find_zoo_model(
        f"downloads/{file_name}"
    )
    assert requests == [f"/kaiyangzhou/osnet/resolve/main/{file_name}"]


def test_resolve_weights_file_falls_back_to_google_drive(serve, weights, monkeypatch):
    requests = serve(weights)
    monkeypatch.setenv("HF_ENDPOINT", os.environ["HF_ENDPOINT"] + "/missing")
    resolve_weights_file("osnet_ain_x1_0_msmt17")
    assert requests[1:] == ["/1SigwBE6mPdqiJMqhuIY4aqC7--5CsMal"]


@pytest.mark.parametrize("name", ["mobilenetv2_x1_0", "siamese_shufflenet"])
def test_build_network_loads_imagenet_weights_from_the_zoo(serve, name):
    saved = MODELS[name.removeprefix("siamese_")](1000, "softmax", False).state_dict()
    torch.save(saved, file := io.BytesIO())
    serve(file.getvalue())
    first_name, first_tensor = next(iter(saved.items()))
    assert build_network(name, pretrained=True).state_dict()[first_name].equal(first_tensor)
