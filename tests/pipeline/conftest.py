import pytest
from colored_scene import export_networks, write_scene

VISITS = {"door": [(0, 0.5, 4.5), (1, 3, 7), (2, 6, 10)], "hall": [(0, 7, 11), (1, 10, 14)]}


@pytest.fixture(autouse=True)
def isolated_cache(monkeypatch, tmp_path):
    """No test reads the user's cache, or reaches the default detector's real address."""
    monkeypatch.setenv("TFUSION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("tfusion_plugin.pipeline.detection.DEFAULT_URL", "")


@pytest.fixture(scope="session")
def visits():
    return VISITS


@pytest.fixture(scope="session")
def scene_directory(tmp_path_factory):
    """Holds door.mp4, hall.mp4, empty.mp4, detector.onnx and network.onnx."""
    directory = tmp_path_factory.mktemp("scene")
    export_networks(directory)
    for camera, visits in (VISITS | {"empty": []}).items():
        write_scene(directory / f"{camera}.mp4", visits, 15)
    return directory


@pytest.fixture(scope="session")
def network_arguments(scene_directory):
    detector, network = scene_directory / "detector.onnx", scene_directory / "network.onnx"
    normalization = "data.norm_mean", "[0.5,0.5,0.5]", "data.norm_std", "[0.25,0.25,0.25]"
    return ["--detector", str(detector), "model.load_weights", str(network), *normalization]
