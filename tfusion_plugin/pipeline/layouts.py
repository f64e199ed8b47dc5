"""The input and output conventions of common ONNX detectors, recognized from their shapes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import expit, softmax

from tfusion_plugin.data.boxes import Size, from_centers, from_corners

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
YOLO_STRIDES = 8, 16, 32
SUPPORTED_LAYOUTS = (
    "The supported outputs are YOLOX's and YOLOv5's [1, N, 5 + classes], YOLOv8's "
    "[1, 4 + classes, N], final detections [1, N, 6], DETR's `logits` and `pred_boxes`, RF-DETR's "
    "`dets` and `labels`, and RT-DETR's `labels`, `boxes` and `scores`."
)

Outputs = Mapping[str, np.ndarray]
"""A graph's outputs for one image by name, without the batch axis."""
Candidates = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Boxes [N, 4] in the input's pixels, confidences [N] and class indices [N]."""


@dataclass(frozen=True)
class Layout:
    """How a family of detectors expects its input and encodes its output.

    Attributes:
        decode: Converts the outputs for an input of a width and height to candidates.
        is_letterboxed: Whether a frame keeps its aspect ratio and is padded, or is stretched.
        is_bgr: Whether the input's channels are blue, green and red.
        mean: What is subtracted from each channel's values, which range from 0 to 255.
        std: What each channel is then divided by.
        class_count: The number of classes, or 0 if the outputs do not show it.
    """

    decode: Callable[[Outputs, Size], Candidates]
    is_letterboxed: bool = True
    is_bgr: bool = False
    mean: tuple[float, ...] = (0, 0, 0)
    std: tuple[float, ...] = (255, 255, 255)
    class_count: int = 0


def recognize_layout(outputs: Outputs, size: Size) -> Layout | None:
    """Recognize a detector from its `outputs` for a blank image of `size`, or return None."""
    if {"labels", "boxes", "scores"} <= outputs.keys():
        return Layout(_decode_named_detections, is_letterboxed=False)
    if {"logits", "pred_boxes"} <= outputs.keys() or {"labels", "dets"} <= outputs.keys():
        return _recognize_query_layout(_get_queries(outputs)[1])
    table = _get_first_output(outputs)
    if table.ndim != 2:
        return None
    row_count, column_count = table.shape
    cell_count = len(_make_grid(size))
    if column_count == 6 and row_count < cell_count:
        return Layout(_decode_final_detections) if _are_probabilities(table[:, 4]) else None
    if 4 < row_count < column_count and _are_probabilities(table[4:]):
        return Layout(_decode_channels_first, class_count=row_count - 4)
    if not (5 < column_count < row_count and _are_probabilities(table[:, 4:])):
        return None
    layout = Layout(_decode_with_objectness, class_count=column_count - 5)
    if row_count != cell_count or (table[:, 4] == 1).all():  # YOLOv5 and v7; YOLOv6
        return layout
    is_decoded = table[:, 0].max() > size[0] / 2
    decode = _decode_with_objectness if is_decoded else decode_yolox
    return replace(layout, decode=decode, is_bgr=True, std=(1, 1, 1))


def decode_yolox(outputs: Outputs, size: Size) -> Candidates:
    """Decode boxes that are given relative to the cells of YOLOX's three grids."""
    table, grid = _get_first_output(outputs), _make_grid(size)
    centered = np.hstack([table[:, :2] + grid[:, :2], np.exp(table[:, 2:4])]) * grid[:, 2:]
    return _select_best_class(from_centers(centered), table[:, 4:5] * table[:, 5:])


def _recognize_query_layout(logits: np.ndarray) -> Layout:
    """Tell DETR's softmax, whose last class is the background, from its successors' sigmoids."""
    class_count = logits.shape[1]
    layout = Layout(_decode_sigmoid_queries, is_letterboxed=False, class_count=class_count)
    normalized = replace(layout, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    if np.median(logits[:, -1]) > 0:
        return replace(normalized, decode=_decode_softmax_queries, class_count=class_count - 1)
    # RT-DETR and D-FINE have 80 classes, and are trained without normalization.
    return layout if class_count == 80 else normalized


def _decode_with_objectness(outputs: Outputs, size: Size) -> Candidates:
    table = _get_first_output(outputs)
    return _select_best_class(from_centers(table[:, :4]), table[:, 4:5] * table[:, 5:])


def _decode_channels_first(outputs: Outputs, size: Size) -> Candidates:
    table = _get_first_output(outputs).T
    return _select_best_class(from_centers(table[:, :4]), table[:, 4:])


def _decode_final_detections(outputs: Outputs, size: Size) -> Candidates:
    table = _get_first_output(outputs)
    return from_corners(table[:, :4]), table[:, 4], table[:, 5].astype(int)


def _decode_named_detections(outputs: Outputs, size: Size) -> Candidates:
    return from_corners(outputs["boxes"]), outputs["scores"], outputs["labels"].astype(int)


def _decode_softmax_queries(outputs: Outputs, size: Size) -> Candidates:
    fractions, logits = _get_queries(outputs)
    box = from_centers(fractions * np.tile(size, 2))
    return _select_best_class(box, softmax(logits, axis=1)[:, :-1])


def _decode_sigmoid_queries(outputs: Outputs, size: Size) -> Candidates:
    fractions, logits = _get_queries(outputs)
    return _select_best_class(from_centers(fractions * np.tile(size, 2)), expit(logits))


def _are_probabilities(values: np.ndarray) -> bool:
    return bool((np.abs(values - 0.5) < 0.501).all())


def _get_first_output(outputs: Outputs) -> np.ndarray:
    return next(iter(outputs.values()))


def _get_queries(outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
    """Return a transformer's centred boxes [N, 4] in fractions, and its logits [N, classes]."""
    if "dets" in outputs:
        return outputs["dets"], outputs["labels"]
    return outputs["pred_boxes"], outputs["logits"]


def _select_best_class(box: np.ndarray, probability: np.ndarray) -> Candidates:
    class_index = probability.argmax(1)
    return box, probability[np.arange(len(box)), class_index], class_index


@cache
def _make_grid(size: Size) -> np.ndarray:
    """Return the column, row and stride [N, 3] of the cells of a YOLO's three feature maps."""
    grids = []
    for stride in YOLO_STRIDES:
        row, column = np.indices((size[1] // stride, size[0] // stride)).reshape(2, -1)
        grids.append(np.column_stack([column, row, np.full(len(row), stride)]))
    return np.concatenate(grids).astype(np.float32)
