import json
import multiprocessing
import socket
from itertools import count
from pathlib import Path

import pytest
import torch
from PIL import Image
from tiny_networks import BUILDERS

from tfusion_plugin import FusionModel, cli, register
from tfusion_plugin.data.drawing import DrawnCrop, draw_site
from tfusion_plugin.data.simulator import Site
from tfusion_plugin.host.config.loading import load_config
from tfusion_plugin.host.registration import MODELS
from tfusion_plugin.host.workflows.building import build_engine

# Child processes then start without importing torch, which takes seconds.
multiprocessing.set_forkserver_preload(["tfusion_plugin.host.workflows.train", "torch._dynamo"])


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Block the network, because torchreid downloads missing datasets and weights."""

    def resolve_loopback_only(host, *args, resolve=socket.getaddrinfo, **kwargs):
        if host != "127.0.0.1":
            raise OSError("the tests are offline")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("TFUSION_CACHE", str(tmp_path / "cache"))
    register()


@pytest.fixture(autouse=True)
def tiny(offline, monkeypatch):
    """Register the models `tiny`, `sigma_tiny` and `siamese_tiny`."""
    for name, builder in BUILDERS.items():
        monkeypatch.setitem(MODELS, name, builder)


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """A data root with small versions of the simulated datasets."""
    directory = tmp_path_factory.mktemp("data")
    draw_site(Site(cameras=3, people=24, images=2), directory / "simulated")
    draw_site(Site(cameras=3, people=16, images=2, seed=1), directory / "simulated_source")
    return directory


@pytest.fixture(scope="session")
def busy_root(tmp_path_factory):
    """A data root whose target has enough people for a network to adapt to it."""
    directory = tmp_path_factory.mktemp("busy")
    draw_site(
        Site(cameras=3, people=160, images=1.5, noise=0.6, lighting=1), directory / "simulated"
    )
    draw_site(Site(cameras=3, people=60, images=2, seed=1), directory / "simulated_source")
    return directory


@pytest.fixture
def no_linker(monkeypatch):
    """Save fusion models without their linker, whose fit takes longer than a short round."""
    monkeypatch.setattr(FusionModel, "linker", None)


@pytest.fixture
def fast_rounds(no_linker, monkeypatch):
    """Adaptation rounds of a single pass, which save neither a linker nor `rounds.png`."""
    monkeypatch.setattr("tfusion_plugin.host.engine.adaptation.MIN_STEPS", 1)
    monkeypatch.setattr("tfusion_plugin.report.rounds.draw_rounds", lambda *args: None)


@pytest.fixture
def options(root, tmp_path):
    """Build the KEY VALUE pairs of a short run in a new directory, followed by `extra`."""
    run_indices = count()

    def build_options(extra=""):
        return f"""
            data.root {root}  data.save_dir {tmp_path / f"run{next(run_indices)}"}
            data.sources simulated_source  data.targets simulated
            data.height 64  data.width 32  data.workers 0
            model.name squeezenet1_1  model.pretrained False
            train.max_epoch 1  train.batch_size 16  engine.precision float32  use_gpu False
            {extra}
        """.split()

    return build_options


@pytest.fixture
def engine(options):
    """Build an engine from `options`."""
    return lambda extra="": build_engine(load_config(options=options(extra)))


@pytest.fixture
def train(options):
    """Run `tfusion train`, and return its `Run`."""

    def run(extra="", flags=()):
        pairs = options(extra)
        cli.main(["train", *map(str, flags), *pairs])
        return Run(load_config(options=pairs).data.save_dir)

    return run


@pytest.fixture
def get_train_error(train, capsys):
    """Run `tfusion train`, expect exit code 2, and return its error message."""

    def run(extra="", flags=()):
        with pytest.raises(SystemExit) as exit_info:
            train(extra, flags)
        assert exit_info.value.code == 2
        return capsys.readouterr().err

    return run


@pytest.fixture
def market(root):
    """Write the simulated site under `directory` with the layout and file names of Market-1501."""

    def write(directory, relabel=lambda person, row: person, root=root):
        subdirectories = {
            "train": "bounding_box_train",
            "query": "query",
            "gallery": "bounding_box_test",
        }
        for split, subdirectory in subdirectories.items():
            target = directory / "market1501" / "Market-1501-v15.09.15" / subdirectory
            target.mkdir(parents=True)
            for row, path in enumerate(sorted((root / "simulated" / split).iterdir())):
                crop = DrawnCrop.from_path(path)
                person = relabel(crop.person, row) if split == "train" else crop.person
                name = f"{person + 1:04d}_c{crop.camera + 1}s1_{int(crop.time):06d}_{row:02d}.jpg"
                Image.open(path).save(target / name)
        return f"data.root {directory} data.sources market1501 data.targets market1501"

    return write


class Run:
    """A run's output files."""

    def __init__(self, directory):
        self.directory = Path(directory)

    @property
    def results(self):
        return json.loads((self.directory / "results.json").read_text())

    @property
    def rounds(self):
        return json.loads((self.directory / "rounds.json").read_text())

    def path(self, epoch):
        return self.directory / "model" / f"model.pth.tar-{epoch}"

    def weights(self, epoch):
        return torch.load(self.path(epoch), weights_only=True)["state_dict"]
