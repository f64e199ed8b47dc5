"""Finding people in a frame, with an ONNX file or any callable."""

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import onnx
from numpy.typing import ArrayLike

from tfusion_plugin.data.boxes import Size, clip_boxes, is_empty
from tfusion_plugin.device import Device, choose_device
from tfusion_plugin.errors import InputError, suggest_name
from tfusion_plugin.host.models.zoo import download_to_cache
from tfusion_plugin.models.onnx_network import create_session
from tfusion_plugin.pipeline.layouts import (
    SUPPORTED_LAYOUTS,
    YOLO_STRIDES,
    Outputs,
    decode_yolox,
    recognize_layout,
)

DEFAULT_URL = (
    "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_nano.onnx"
)
"""YOLOX-Nano (Megvii, Apache-2.0), trained on COCO. Its publisher states no hash."""
DEFAULT_INPUT_SIZE = 640, 640
"""For a graph that accepts any size."""
MIN_CONFIDENCE = 0.1
"""Lower than that which starts a track, since a weak detection can continue one."""
NMS_IOU = 0.5
PADDING_VALUE = 114
COCO_CLASS_COUNT = 91
"""With the background and the ids that COCO leaves unused. Without them there are 80."""

Detector = Callable[[np.ndarray], ArrayLike]
"""Maps an RGB frame [H, W, 3] to boxes [N, 4 or 5]: left, top, width, height and confidence."""


class OnnxDetector:
    """An object detector from an ONNX file. A call uses one core, and threads may call at once.

    Args:
        path: The file. By default, YOLOX-Nano is downloaded once.
        classes: The classes to keep, as the detector's numbers or COCO's names. By default, people.
        device: A GPU is used if onnxruntime was built for it.

    Attributes:
        fingerprint: Identifies the file's content and the classes.

    Raises:
        InputError: The file cannot be read or downloaded, is no detector of a known layout, or
            lacks one of the `classes`.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        classes: Sequence[int | str] = (),
        device: Device = "auto",
    ) -> None:
        self._path = Path(path).expanduser() if path else _download_default_detector()
        try:
            graph = self._path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the detector {path} ({error.strerror}).") from error
        device = choose_device(device)
        self._cuda_index = (device.index or 0) if device.type == "cuda" else None
        self._session = create_session(graph, str(self._path), self._cuda_index)
        self._read_inputs()
        outputs = self._run_blank(self._input_size)
        if not (layout := recognize_layout(outputs, self._input_size)):
            shapes = ", ".join(f"{name} {[1, *array.shape]}" for name, array in outputs.items())
            raise InputError(
                f"The detector {self._path} gives {shapes}, which is no known layout. "
                + SUPPORTED_LAYOUTS
            )
        self._layout = layout
        self._classes = _resolve_classes(classes, layout.class_count)
        self._is_resizable = layout.decode is decode_yolox and self._make_resizable(graph)
        self.fingerprint = f"{hashlib.sha256(graph).hexdigest()} {self._classes}"

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """Detect in an RGB `frame` [H, W, 3].

        Returns:
            Left, top, width, height and confidence, shape [N, 5].
        """
        image, scale = self._resize_frame(frame)
        size = image.shape[1], image.shape[0]
        box, confidence, class_index = self._layout.decode(self._run(image), size)
        is_candidate = (confidence >= MIN_CONFIDENCE) & np.isin(class_index, self._classes)
        box, confidence = box[is_candidate] / np.tile(scale, 2), confidence[is_candidate]
        kept_indices = [*cv2.dnn.NMSBoxes(box.tolist(), confidence.tolist(), 0, NMS_IOU)]
        return np.column_stack([box, confidence])[kept_indices]

    def _read_inputs(self) -> None:
        """Find the image input and its size. RT-DETR also takes the size to scale its boxes to."""
        image, *others = self._session.get_inputs()
        shape = [length if isinstance(length, int) and length > 0 else 0 for length in image.shape]
        self._dtype = {"tensor(float)": np.float32, "tensor(float16)": np.float16}.get(image.type)
        self._input_names = [image.name, *(other.name for other in others)]
        has_known_inputs = {*self._input_names[1:]} <= {"orig_target_sizes", "pixel_mask"}
        if not (self._dtype and has_known_inputs and len(shape) == 4 and shape[1] in (0, 3)):
            inputs = ", ".join(
                f"{each.name} {each.shape} of {each.type}" for each in (image, *others)
            )
            raise InputError(
                f"The detector {self._path} takes {inputs}. Export it for one float image "
                "[1, 3, height, width]."
            )
        self._input_size = (shape[3], shape[2]) if all(shape[2:]) else DEFAULT_INPUT_SIZE

    def _make_resizable(self, graph: bytes) -> bool:
        """Free YOLOX's input size, so that no time goes into padding a wide frame to a square."""
        model, fixed_session = onnx.load_from_string(graph), self._session
        for axis, name in ((2, "height"), (3, "width")):
            model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
        model.graph.output[0].type.tensor_type.ClearField("shape")
        model.graph.ClearField("value_info")
        size = 2 * YOLO_STRIDES[-1], YOLO_STRIDES[-1]
        with suppress(InputError, ValueError):  # an export may have its size in constants too
            self._session = create_session(model.SerializeToString(), "", self._cuda_index)
            decode_yolox(self._run_blank(size), size)
            return True
        self._session = fixed_session
        return False

    def _resize_frame(self, frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the network's input [H, W, 3], and its pixels per frame pixel along x and y."""
        frame_size, input_size = np.array(frame.shape[1::-1]), np.array(self._input_size)
        if self._is_resizable:  # as many pixels as the graph's own size, in the frame's shape
            sides = frame_size * math.sqrt(input_size.prod() / frame_size.prod())
            input_size = YOLO_STRIDES[-1] * (sides / YOLO_STRIDES[-1]).round().clip(1).astype(int)
        size = input_size
        if self._layout.is_letterboxed:
            size = (frame_size * (input_size / frame_size).min()).round().clip(1).astype(int)
        right, bottom = input_size - size
        image = cv2.resize(frame, size.tolist())
        image = cv2.copyMakeBorder(
            image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=[PADDING_VALUE] * 3
        )
        return image, size / frame_size

    def _run(self, image: np.ndarray) -> Outputs:
        layout = self._layout
        channels = np.moveaxis(image[..., :: -1 if layout.is_bgr else 1], 2, 0)
        pixels = np.ascontiguousarray(channels, np.float32)
        pixels -= np.float32(layout.mean)[:, None, None]
        pixels /= np.float32(layout.std)[:, None, None]
        return self._run_graph(pixels)

    def _run_blank(self, size: Size) -> Outputs:
        return self._run_graph(np.zeros((3, *size[::-1])))

    def _run_graph(self, pixels: np.ndarray) -> Outputs:
        feeds = {
            self._input_names[0]: pixels[None].astype(self._dtype, copy=False),
            "orig_target_sizes": np.array([pixels.shape[:0:-1]], np.int64),
            "pixel_mask": np.ones((1, *pixels.shape[1:]), np.int64),
        }
        try:
            arrays = self._session.run(None, {name: feeds[name] for name in self._input_names})
        except Exception as error:  # onnxruntime's errors have no base class of their own
            shape = [1, *pixels.shape]
            raise InputError(f"The detector {self._path} fails on {shape}: {error}") from error
        return {
            output.name: np.atleast_2d(array)[0].astype(np.float32, copy=False)
            for output, array in zip(self._session.get_outputs(), arrays, strict=True)
        }


def normalize_detections(boxes: ArrayLike, frame: np.ndarray) -> np.ndarray:
    """Check a detector's `boxes`, and return those within `frame` with confidences, as [N, 5]."""
    try:
        table = np.array(boxes, float, ndmin=2)
    except TypeError, ValueError:
        table = np.full((1, 1), np.nan)
    if not table.size:
        return np.zeros((0, 5))
    if table.ndim != 2 or table.shape[1] not in (4, 5) or not np.isfinite(table).all():
        raise InputError(
            "boxes must be finite numbers of shape [N, 4] or [N, 5]: left, top, width and height "
            f"in pixels, and optionally a confidence from 0 to 1. Got {boxes!r:.200}."
        )
    box = clip_boxes(table[:, :4], (frame.shape[1], frame.shape[0]))
    confidence = table[:, 4] if table.shape[1] == 5 else np.ones(len(table))
    return np.column_stack([box, confidence])[~is_empty(box)]


def _download_default_detector() -> Path:
    return download_to_cache(
        "yolox_nano.onnx",
        [DEFAULT_URL],
        lambda path: create_session(path.read_bytes(), str(path), None),
    )


def _resolve_classes(classes: Sequence[int | str], class_count: int) -> list[int]:
    """Convert numbers and COCO's names to the class indices of a detector."""
    if not classes:
        return [int(class_count == COCO_CLASS_COUNT)]
    indices = [
        int(name) if str(name).isdecimal() else _find_coco_class(str(name), class_count)
        for name in classes
    ]
    if 0 < class_count <= max(indices):
        raise InputError(
            f"classes has {max(indices)}, but the detector's classes are 0 to {class_count - 1}."
        )
    return indices


def _find_coco_class(name: str, class_count: int) -> int:
    from torchvision.models.detection import SSD300_VGG16_Weights

    names = SSD300_VGG16_Weights.COCO_V1.meta["categories"]
    if class_count != COCO_CLASS_COUNT:
        names = [category for category in names[1:] if category != "N/A"]
    if class_count not in (0, len(names)):
        raise InputError(
            f'classes has "{name}", but the detector has {class_count} classes, which are not '
            "COCO's. Give their numbers."
        )
    if name.lower() not in names:
        raise InputError(
            f'classes has "{name}", which COCO lacks. Try "{suggest_name(name, names)}".'
        )
    return names.index(name.lower())
