import numpy as np
import onnxruntime
import pytest
from child_processes import run_command
from PIL import Image

from tfusion_plugin import Sightings, cli
from tfusion_plugin.models import exporting


@pytest.mark.parametrize(
    ("keys", "outputs"),
    [
        ("data.norm_std 1,1,1", ["features"]),
        ("model.name sigma_squeezenet1_1 loss.name gm", ["features", "variance"]),
    ],
)
def test_export_reproduces_extracted_columns_for_any_batch_size(
    train, root, tmp_path, keys, outputs
):
    weights = f"model.load_weights {train(keys).path(1)} engine.precision float32"
    # A new process, in which the plugin's models are not registered yet.
    result = run_command(["export", "--out", tmp_path / "net.onnx", *weights.split()])
    assert result.returncode == 0, result.stderr
    cli.main(f"extract simulated --root {root} --out {tmp_path / 'site.npz'} {weights}".split())
    site = Sightings.load(tmp_path / "site.npz").take(slice(7))
    images = np.stack([Image.open(path) for path in site.path]).transpose(0, 3, 1, 2) / 255
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert [output.name for output in session.get_outputs()] == outputs
    assert session.get_modelmeta().custom_metadata_map["network"] == site.network
    for name, actual in zip(
        outputs, session.run(None, {"images": np.float32(images)}), strict=True
    ):
        np.testing.assert_allclose(actual, site.get_columns()[name], rtol=1e-3, atol=1e-3)


def test_export_writes_nothing_if_outputs_differ_from_torch(options, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(exporting, "TOLERANCE", -1)
    # The fallback exporter is slow, and fails the same comparison.
    monkeypatch.setattr(
        exporting.ExportWrapper, "compile_graph", exporting.ExportWrapper.trace_graph
    )
    with pytest.raises(SystemExit):
        cli.main(["export", "--out", str(tmp_path / "net.onnx"), *options("model.name tiny")])
    assert "differs from torch" in capsys.readouterr().err
    assert not (tmp_path / "net.onnx").exists()
