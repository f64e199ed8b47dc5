"""ONNX files as weights, and onnxruntime as the runtime of extraction."""

import os

import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from torch import nn
from torchreid import data

from tfusion_plugin import Embedder, InputError, Sightings, cli, register_backbone
from tfusion_plugin.data.preprocessing import Preprocessing
from tfusion_plugin.host.inference import runtime
from tfusion_plugin.host.inference.precision import FastPath
from tfusion_plugin.host.models.building import build_network
from tfusion_plugin.models.onnx_network import OnnxNetwork, import_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
RNG = np.random.default_rng(0)
CROPS = [RNG.integers(0, 256, (h, w, 3), np.uint8) for h, w in RNG.integers(9, 99, (11, 2))]
SIZE_KEYS = ["data.height", 64, "data.width", 32]
NORMALIZATION_KEYS = ["data.norm_mean", "0.5,0.5,0.5", "data.norm_std", "0.5,0.5,0.5"]


def preprocess_with_torchreid(crops, mean=(0.5,) * 3, std=(0.5,) * 3):
    transform = data.transforms.build_transforms(64, 32, None, mean, std)[1]
    return torch.stack([transform(Image.fromarray(crop)) for crop in crops])


class Foreign(nn.Module):
    def __init__(self, before=lambda images: images, after=lambda features: features):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.before, self.after = nn.Conv2d(3, 5, 8, 8), before, after

    def forward(self, images, *others):
        features = self.conv(self.before(images)).relu().mean((2, 3))
        return self.after(features + sum(others))

    def save(self, path, *inputs, **options):
        inputs = inputs or (torch.zeros(4, 3, 64, 32),)
        torch.onnx.export(self, inputs, path, dynamo=False, input_names=["x"], **options)
        return path


@pytest.fixture
def weights(tmp_path):
    """KEY VALUE pairs of a Σ-net whose variance differs between images."""
    register_backbone("plain", lambda: nn.Sequential(nn.Conv2d(3, 64, 8, 8), nn.ReLU()))
    network = build_network("sigma_plain", size=(64, 32))
    nn.init.normal_(network.posterior.head.first_order.weight)
    torch.save(network.state_dict(), tmp_path / "w.pth")
    keys = "model.name sigma_plain data.height 64 data.width 32 engine.precision float32"
    return f"model.load_weights {tmp_path / 'w.pth'} {keys}"


@pytest.fixture
def extract(root, tmp_path):
    def run(keys, dataset="simulated"):
        cli.main(f"extract {dataset} --root {root} --out {tmp_path / 'x.npz'} {keys}".split())
        return Sightings.load(tmp_path / "x.npz")

    return run


@pytest.fixture
def onnx_calls(monkeypatch):
    calls, columns = [], OnnxNetwork.compute_columns
    monkeypatch.setattr(
        OnnxNetwork, "compute_columns", lambda n, x: calls.append(x) or columns(n, x)
    )
    return calls


def assert_same(actual, expected):
    assert actual.network == expected.network
    assert_allclose(actual.features, expected.features, atol=1e-4)
    assert_allclose(actual.variance, expected.variance, atol=1e-4, rtol=1e-4)


def test_preprocessing_matches_torchreid():
    preprocessing = Preprocessing((64, 32), (0.4, 0.5, 0.6), (0.1, 0.2, 0.3))
    expected = preprocess_with_torchreid(CROPS, (0.4, 0.5, 0.6), (0.1, 0.2, 0.3))
    difference = (torch.stack([*map(preprocessing, CROPS)]) - expected).abs()
    assert difference.max() < 2.1 / 255 / 0.1 and difference.mean() < 1e-3


def test_runtime_exports_large_workloads_with_equal_columns(
    weights, extract, onnx_calls, monkeypatch
):
    keys = f"{weights} engine.device cpu"
    expected = extract(keys)
    assert not onnx_calls
    monkeypatch.setattr(runtime, "MIN_EXPORT_ACTIVATIONS", 0)
    assert_same(extract(keys), expected)
    assert sum(map(len, onnx_calls[1:])) == len(expected)  # after the check against torch


@pytest.mark.parametrize(
    ("channels", "dtype", "precision", "is_exported"),
    [
        (8, torch.bfloat16, "auto", True),
        (8, torch.bfloat16, "bfloat16", False),
        (512, torch.bfloat16, "auto", False),
        (512, torch.float32, "auto", True),
    ],
)
def test_runtime_keeps_torch_for_requested_or_faster_bfloat16(
    channels, dtype, precision, is_exported
):
    layers = nn.Conv2d(3, channels, 4, 4), nn.Conv2d(channels, channels, 1), nn.Flatten()
    fast = FastPath(torch.device("cpu"), dtype, torch.channels_last)
    selected = runtime.Runtime.from_workload(
        nn.Sequential(*layers), fast, (8, 4), np.inf, precision
    )
    assert isinstance(selected.network, OnnxNetwork) == is_exported


@pytest.mark.parametrize(
    "before",
    [
        lambda images: torch.from_numpy(images.numpy() + 1),
        lambda images: -images if images.any() else images,
        lambda images: torch.fft.fft(images).real,
    ],
    ids=["leaves torch", "branches", "has no operator"],
)
def test_runtime_falls_back_to_torch_when_export_fails(before, capfd):
    torch._C._jit_set_onnx_log_enabled(True)  # as a user's own export leaves it
    fast = FastPath(torch.device("cpu"), torch.float32, torch.contiguous_format)
    selected = runtime.Runtime.from_workload(Foreign(before), fast, (8, 8), np.inf, "auto")
    assert isinstance(selected.network, Foreign)
    assert capfd.readouterr() == ("", "")


@pytest.fixture
def three_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("worker_count", [1, 3])
def test_map_in_threads_keeps_the_order(three_threads, worker_count):
    assert runtime._map_in_threads(str, iter(range(50)), worker_count) == [*map(str, range(50))]


def test_map_in_threads_stops_at_an_error_and_restores_the_thread_count(three_threads):
    numbers = iter(range(10**7))
    with pytest.raises(ZeroDivisionError):
        runtime._map_in_threads(lambda number: 1 / (number - 50), numbers, 3)
    assert next(numbers) < 10**6
    assert torch.get_num_threads() == 3


def test_exported_file_is_equivalent_to_its_checkpoint(
    weights, extract, train, get_train_error, tmp_path
):
    weights += " data.norm_std 0.1,0.2,0.3"
    cli.main(f"export --out {tmp_path / 'net.onnx'} {weights}".split())
    file, expected = f"model.load_weights {tmp_path / 'net.onnx'}", extract(weights)
    assert_same(extract(file), expected)
    assert_same(extract(f"{weights} {file}"), expected)  # the keys are not applied twice
    tested = (train(f"{keys} test.evaluate True").results["simulated"] for keys in (file, weights))
    assert len({round(results["rows"]["visual"]["mAP"], 1) for results in tested}) == 1
    assert "is an ONNX file, which serves" in get_train_error(file)
    for key in ("data.height 96", "data.norm_std 0.5,0.5,0.5"):
        assert "built in" in get_train_error(f"{file} test.evaluate True {key}")


@pytest.mark.parametrize(
    ("network", "inputs", "options"),
    [
        (Foreign(), (), {}),
        (Foreign(), (torch.zeros(1, 3, 64, 32),), {}),
        (Foreign(), (), {"dynamic_axes": {"x": {0: "b", 2: "h", 3: "w"}}}),
        (Foreign(lambda x: x.permute(0, 3, 1, 2)), (torch.zeros(3, 64, 32, 3),), {}),
        (Foreign(torch.Tensor.float, torch.Tensor.half), (torch.zeros(4, 3, 64, 32).half(),), {}),
        (Foreign(after=lambda f: f[..., None, None]), (), {}),
        (Foreign(after=lambda f: (f.softmax(1), f)), (), {"output_names": ["logits", "Feat"]}),
    ],
    ids=["batch 4", "batch 1", "any size", "channels last", "half", "pooled map", "with logits"],
)
def test_foreign_file_matches_its_torch_network(network, inputs, options, tmp_path):
    path = network.save(tmp_path / "net.onnx", *inputs, **options)
    actual = Embedder(path, NORMALIZATION_KEYS + SIZE_KEYS * ("dynamic_axes" in options))(CROPS)
    assert_allclose(actual, Foreign()(preprocess_with_torchreid(CROPS)).detach(), atol=2e-3)


def test_foreign_file_with_uint8_input_needs_no_normalization(tmp_path):
    network = Foreign(lambda images: images.float() / 127.5 - 1)
    path = network.save(tmp_path / "net.onnx", torch.zeros(1, 3, 64, 32, dtype=torch.uint8))
    assert_allclose(
        Embedder(path)(CROPS), Foreign()(preprocess_with_torchreid(CROPS)).detach(), atol=2e-3
    )


def test_foreign_file_never_gets_a_normalization_silently(tmp_path, caplog):
    path = Foreign().save(tmp_path / "net.onnx")
    for keys in ([], NORMALIZATION_KEYS[:2]):
        with pytest.raises(InputError, match="does not say how its images are normalised"):
            Embedder(path, keys)
    Embedder(path.rename(tmp_path / "osnet_x0_25_msmt17.onnx"))
    assert "gets torchreid's normalisation" in caplog.text


def test_foreign_fingerprint_covers_normalization_and_external_data(tmp_path):
    model = onnx.load(path := Foreign().save(tmp_path / "net.onnx"))
    onnx.save(model, path, save_as_external_data=True, location="tensors")
    names = [
        Embedder(path, [*NORMALIZATION_KEYS, "data.norm_std", f"1,1,{n}"]).network
        for n in (1, 1, 2)
    ]
    (-np.fromfile(tmp_path / "tensors", np.float32)).tofile(tmp_path / "tensors")
    names.append(Embedder(path, [*NORMALIZATION_KEYS, "data.norm_std", "1,1,1"]).network)
    assert names[0] == names[1] and len({*names}) == 3


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no such weights file"),
        (lambda path: path.write_text("<html>"), "is no ONNX file"),
        (lambda path: path.touch(), "cannot be run"),
        (lambda path: os.truncate(Foreign().save(path), 999), "is damaged"),
        (lambda path: Foreign().save(path, torch.zeros(1, 3, 8, 8), torch.ones(1)), "alone"),
        (lambda path: Foreign(after=lambda f: (f, -f)).save(path), "Export the features alone"),
        (lambda path: Foreign(after=lambda f: f[:, None] * f[..., None]).save(path), "one vector"),
    ],
)
def test_embedder_rejects_a_file_without_usable_features(write, message, tmp_path):
    write(tmp_path / "net.onnx")
    with pytest.raises(InputError, match=message):
        Embedder(tmp_path / "net.onnx", NORMALIZATION_KEYS)


def test_embedder_matches_extract_for_every_crop_type(weights, extract):
    expected, (_, path, *keys) = extract(weights).take(slice(20)), weights.split()
    embedder, opened = Embedder(path, keys), [*map(Image.open, expected.path)]
    flipped_twice = (np.array(image)[..., ::-1].copy()[..., ::-1] for image in opened)
    for crops in (
        expected.path,
        opened,
        flipped_twice,
        [image.convert("RGBA") for image in opened],
    ):
        assert_same(embedder.sightings(crops, camera=expected.camera, time=expected.time), expected)
    assert embedder([]).shape == (0, 64)
    for invalid_crops in (CROPS[0], opened[0], [CROPS[0] / 255], [CROPS[0][:0]], [CROPS[0].T]):
        with pytest.raises(InputError, match="list of"):
            embedder(invalid_crops)


def test_extract_decodes_each_image_once(weights, extract, monkeypatch):
    opened, original_open = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(str(path)) or original_open(path))
    paths = extract(f"{weights} data.workers 0").path  # a worker's calls would go unrecorded
    assert sorted(opened) == sorted(paths)


def test_import_onnxruntime_disables_telemetry(monkeypatch):
    import_onnxruntime()
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    import_onnxruntime()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_extract_counts_all_corrupt_images(weights, extract, tmp_path, capsys):
    for name in "abc":
        Image.fromarray(CROPS[0]).save(path := tmp_path / f"{name}.png")
        if name != "a":
            path.write_bytes(path.read_bytes()[:60] + path.read_bytes()[-12:])
    (tmp_path / "site.csv").write_text("path,camera,time\na.png,1,1\nb.png,1,2\nc.png,2,3")
    with pytest.raises(SystemExit):
        extract(weights, tmp_path / "site.csv")
    assert "Cannot read 2 of the images" in capsys.readouterr().err
