import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import onnx
import pytest
from colored_scene import draw_frame, get_boxes
from onnx import TensorProto, helper, numpy_helper

from tfusion_plugin import InputError
from tfusion_plugin.pipeline import detection
from tfusion_plugin.pipeline.detection import OnnxDetector, normalize_detections
from tfusion_plugin.pipeline.motion import MotionGate

FRAME = np.full((64, 128, 3), (255, 102, 0), np.uint8)
CELL_COUNT = 8 * 8 + 4 * 4 + 2 * 2  # of an input of 64 x 64
LETTERBOXED_BOX, STRETCHED_BOX = [24, 8, 32, 32], [24, 4, 32, 16]
"""The input's box with the centre (20, 12) and sides of 16, in FRAME."""


def write_graph(path, outputs, extra_input=None):
    """Write a detector for 64 x 64 pixels with constant outputs, which also returns its input."""
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, 64, 64])]
    if extra_input:
        inputs.append(helper.make_tensor_value_info(extra_input, TensorProto.INT64, [1, 2]))
    nodes = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.float32([table])))
        for name, table in outputs.items()
    ]
    nodes.append(helper.make_node("Identity", ["images"], ["echo"]))
    declared = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in [*outputs, "echo"]
    ]
    graph = helper.make_graph(nodes, "detector", inputs, declared)
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return path


def make_table(row_count, column_count, index, values, fill=0.0):
    table = np.full((row_count, column_count), fill)
    table[index, : len(values)] = values
    return table


def make_queries(class_count, person, has_background=False):
    logits = np.full((5, class_count), -20.0)
    logits[:, -1] = 10 if has_background else -20
    logits[2, [person, -1]] = np.log(9), 0 if has_background else -20
    return logits, make_table(5, 4, 2, np.array([20, 12, 16, 16]) / 64)


RAW_BGR, UNIT_RGB = [0, 102, 255], [1, 0.4, 0]
IMAGENET_RGB = (np.array(UNIT_RGB) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
YOLOV6 = make_table(CELL_COUNT, 85, 3, [20, 12, 16, 16, 1, 0.9])
YOLOV6[:, 4] = 1
LAYOUTS = {
    # Cell 10 is in column 2 and row 1 of the grid of stride 8.
    "yolox": ({"out": make_table(CELL_COUNT, 8, 10, [0.5, 0.5, *np.log([2, 2]), 0.9, 1])}, RAW_BGR),
    "yolov5": ({"out": make_table(3 * CELL_COUNT, 85, 3, [20, 12, 16, 16, 0.9, 1])}, UNIT_RGB),
    "yolov6": ({"out": YOLOV6[:, :8]}, UNIT_RGB),
    "yolov8": ({"out": make_table(CELL_COUNT, 7, 3, [20, 12, 16, 16, 0.9]).T}, UNIT_RGB),
    "final": ({"out": make_table(30, 6, 3, [12, 4, 28, 20, 0.9, 0])}, UNIT_RGB),
    "detr": (
        dict(zip(["logits", "pred_boxes"], make_queries(92, 1, True), strict=True)),
        IMAGENET_RGB,
    ),
    "rf-detr": (dict(zip(["labels", "dets"], make_queries(91, 1), strict=True)), IMAGENET_RGB),
    "d-fine": (dict(zip(["logits", "pred_boxes"], make_queries(80, 0), strict=True)), UNIT_RGB),
    "rt-detr": ({"labels": [0, 2], "boxes": [[12, 4, 28, 20]] * 2, "scores": [0.9, 1]}, UNIT_RGB),
}
STRETCHING_LAYOUTS = "detr", "rf-detr", "d-fine", "rt-detr"


@pytest.fixture
def make_detector(tmp_path):
    def create_detector(name, classes=()):
        extra_input = "orig_target_sizes" if name == "rt-detr" else None
        return OnnxDetector(
            write_graph(tmp_path / "a.onnx", LAYOUTS[name][0], extra_input), classes
        )

    return create_detector


@pytest.mark.parametrize("name", LAYOUTS)
def test_detector_decodes_a_layout_to_frame_pixels(make_detector, name):
    box = STRETCHED_BOX if name in STRETCHING_LAYOUTS else LETTERBOXED_BOX
    np.testing.assert_allclose(make_detector(name)(FRAME), [[*box, 0.9]], atol=1e-3)


@pytest.mark.parametrize("name", LAYOUTS)
def test_detector_normalizes_the_input_of_a_layout(make_detector, name):
    detector = make_detector(name)
    echo = detector._run(detector._resize_frame(FRAME)[0])["echo"]
    np.testing.assert_allclose(echo[:, 0, 0], LAYOUTS[name][1], atol=1e-4)


def test_detector_finds_drawn_boxes(scene_directory):
    visits = [(0, 0, 4), (2, 0, 2)]
    boxes = OnnxDetector(scene_directory / "detector.onnx")(draw_frame(visits, 1))
    assert sorted(boxes[:, :4].tolist()) == sorted(map(list, get_boxes(visits, 1).values()))


def test_detector_suppresses_overlapping_boxes(tmp_path):
    table = [[10, 10, 30, 30, 0.8, 0], [11, 10, 31, 30, 0.9, 0], [40, 10, 60, 30, 0.7, 0]]
    boxes = OnnxDetector(write_graph(tmp_path / "a.onnx", {"out": table}))(FRAME)
    assert boxes[:, 4] == pytest.approx([0.9, 0.7])


@pytest.mark.parametrize("classes", [["car"], ["2"], [2]])
def test_detector_keeps_the_requested_class(make_detector, classes):
    assert make_detector("rt-detr", classes)(FRAME)[:, 4].tolist() == [1]


@pytest.mark.parametrize(
    ("name", "classes", "message"),
    [("yolov5", ["cra"], "Try"), ("yolov5", [80], "0 to 79"), ("yolov8", ["car"], "3 classes")],
)
def test_detector_rejects_an_unknown_class(make_detector, name, classes, message):
    with pytest.raises(InputError, match=message):
        make_detector(name, classes)


@pytest.mark.parametrize("table", [np.zeros(512), np.zeros((3, 3)), np.full((100, 20), 7.0)])
def test_detector_rejects_an_unknown_layout(tmp_path, table):
    with pytest.raises(InputError, match=r"out \[1, .* no known layout"):
        OnnxDetector(write_graph(tmp_path / "a.onnx", {"out": table}))


def test_detector_rejects_a_file_that_is_no_graph(tmp_path):
    (tmp_path / "a.onnx").write_text("text")
    with pytest.raises(InputError, match=r"a\.onnx cannot be run"):
        OnnxDetector(tmp_path / "a.onnx")


@pytest.fixture
def serve_as_default(scene_directory, monkeypatch):
    handler = partial(SimpleHTTPRequestHandler, directory=scene_directory)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        yield lambda name: monkeypatch.setattr(detection, "DEFAULT_URL", url + name)
        server.shutdown()


def test_default_detector_is_downloaded_once(serve_as_default):
    serve_as_default("detector.onnx")
    fingerprint = OnnxDetector().fingerprint
    serve_as_default("missing.onnx")
    assert OnnxDetector().fingerprint == fingerprint


@pytest.mark.parametrize("name", ["missing.onnx", "door.mp4"])
def test_failed_download_says_where_to_save_the_file(serve_as_default, tmp_path, name):
    serve_as_default(name)
    with pytest.raises(InputError, match=rf"open http.*{name} in a browser .*yolox_nano\.onnx"):
        OnnxDetector()
    assert not [*(tmp_path / "cache").iterdir()]


def test_normalize_detections_clips_boxes_and_drops_empty_ones():
    boxes = normalize_detections([[-5, 10, 20, 100], [500, 0, 10, 10]], FRAME)
    assert boxes.tolist() == [[0, 10, 15, 54, 1]]


@pytest.mark.parametrize("boxes", [[[1, 2, 3]], [[1, 2, 3, np.nan]], "text", [[1], [1, 2]], None])
def test_normalize_detections_rejects_invalid_boxes(boxes):
    with pytest.raises(InputError, match=r"shape \[N, 4\]"):
        normalize_detections(boxes, FRAME)


def test_motion_gate_ignores_noise_and_passes_a_small_person():
    rng, gate = np.random.default_rng(0), MotionGate()
    frames = rng.normal(100, 6, (3, 720, 1280, 3)).astype(np.uint8)
    frames[2, 300:340, 600:616] += 30
    assert [gate.has_changed(frame) for frame in frames] == [True, False, True]


def test_motion_gate_accumulates_slow_changes():
    gate = MotionGate()
    changes = [gate.has_changed(np.full((90, 160, 3), 5 * step, np.uint8)) for step in range(4)]
    assert changes == [True, False, False, True]
