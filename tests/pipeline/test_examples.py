import re
import shutil
from pathlib import Path

import pytest
from colored_scene import draw_frame

from tfusion_plugin.pipeline import settings

PAGE = (Path(__file__).parents[2] / "docs/run.md").read_text("utf-8")
VIDEO_EXAMPLE, FRAME_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.S)


@pytest.fixture(autouse=True)
def use_scene_networks_by_default(scene_directory, network_arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(scene_directory, tmp_path / "cache"))
    Path("detector.onnx").rename("yolox_nano.onnx")
    config = settings.resolve_inference_config("", network_arguments[2:])
    monkeypatch.setattr(settings, "resolve_inference_config", lambda *_: config)


def test_video_example_prints_three_people(capsys):
    exec(VIDEO_EXAMPLE, {})
    assert re.findall(r"^(\d) ", capsys.readouterr().out, re.M) == ["0", "1", "2"]


def test_frame_example_prints_a_provisional_identity(capsys):
    frames = [("door", step / 5, draw_frame([(0, 0, 4)], step / 5)) for step in range(15)]
    exec(FRAME_EXAMPLE, {"frames": frames})
    assert "'event': 'provisional'" in capsys.readouterr().out
