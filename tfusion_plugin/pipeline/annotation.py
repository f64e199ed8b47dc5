"""A video's boxes with their identities in every frame: as MOTChallenge text, and drawn."""

import colorsys
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from tqdm import tqdm

from tfusion_plugin.arrays import expand_ranges
from tfusion_plugin.data.boxes import to_corners
from tfusion_plugin.data.video.decoding import Video
from tfusion_plugin.data.video.encoding import write_video
from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.data.video.mot import label_boxes
from tfusion_plugin.data.video.packets import open_stream
from tfusion_plugin.errors import InputError
from tfusion_plugin.pipeline.extraction import TrackedVideo
from tfusion_plugin.storage.atomic import write_atomically
from tfusion_plugin.storage.outputs import OutputType

MAX_GAP_SECONDS = 1.25
"""A person's boxes are interpolated between two detections that are at most this far apart."""
HUE_STEP = (5**0.5 - 1) / 2
"""The golden ratio spreads any run of consecutive identities evenly over the hues."""
MAX_NAME_LENGTH = 30
WRITER_COMMENT = "Annotated by tfusion"
"""Marks the videos that an output may replace."""

_log = logging.getLogger(__name__)


def _is_annotated_video(path: Path) -> bool:
    with suppress(InputError), open_stream(str(path)) as stream:
        return stream.container.metadata.get("comment") == WRITER_COMMENT
    return False


ANNOTATED_VIDEO = OutputType("annotated video", (".mp4",), _is_annotated_video)


def label_videos(videos: Sequence[TrackedVideo], identity: np.ndarray) -> Iterator[pd.DataFrame]:
    """Yield each video's `interpolate_boxes`, given the `identity` [N] of all their sightings."""
    ends = np.cumsum([len(video.sightings) for video in videos])
    for video, video_identity in zip(videos, np.split(identity, ends[:-1]), strict=True):
        boxes = label_boxes(video.boxes, video.sightings, video_identity)
        yield interpolate_boxes(boxes, video.source.video)


def interpolate_boxes(boxes: pd.DataFrame, video: Video) -> pd.DataFrame:
    """Fill in the frames between each person's detections.

    Args:
        boxes: `frame` from 0, the identity as `id` (-1 for none), the box, and perhaps
            `confidence`.
        video: The video of the boxes.

    Returns:
        The same columns, sorted by frame, with at most one box for each identity and frame.
    """
    boxes = boxes.reindex(columns=["frame", "id", *BOX, "confidence"]).fillna({"confidence": 1})
    boxes = boxes[boxes["id"] >= 0].sort_values(["id", "frame", "confidence"])
    boxes = boxes.drop_duplicates(["id", "frame"], keep="last")
    frame, identity = boxes[["frame", "id"]].to_numpy(int).T
    values = boxes[[*BOX, "confidence"]].to_numpy(float)
    following = np.minimum(np.arange(len(frame)) + 1, len(frame) - 1)
    gap = video.seconds[frame[following]] - video.seconds[frame]
    is_bridged = (identity[following] == identity) & (gap <= MAX_GAP_SECONDS)
    length = np.where(is_bridged, frame[following] - frame, 1).clip(1)
    filled_frame, row = expand_ranges(frame, length)
    fraction = ((filled_frame - frame[row]) / length[row])[:, None]
    filled = values[row] + fraction * (values[following[row]] - values[row])
    table = pd.DataFrame(filled, columns=[*BOX, "confidence"])
    return table.assign(frame=filled_frame, id=identity[row]).sort_values(["frame", "id"])


def write_annotated_video(
    video: Video, boxes: pd.DataFrame, names: Mapping[int, str], path: Path
) -> None:
    """Write `video` as MP4 with the `boxes` of `interpolate_boxes`, and `names` by identity."""
    frame_rate = round((len(video) - 1) / video.seconds[-1]) if video.seconds[-1] else 1
    frames = tqdm(
        _draw_frames(video, boxes, names),
        f"Writing {path.name}",
        len(video),
        unit="frame",
        leave=False,
        disable=None,
    )
    with write_atomically(path) as file:
        write_video(file, frames, max(frame_rate, 1), WRITER_COMMENT, preset="veryfast")


def get_identity_color(identity: int) -> tuple[int, ...]:
    """Return an identity's RGB colour, which is light enough for black text."""
    rgb = colorsys.hsv_to_rgb(identity * HUE_STEP % 1, 0.7 if identity % 2 else 0.5, 1)
    return tuple(round(255 * channel) for channel in rgb)


def _draw_frames(
    video: Video, boxes: pd.DataFrame, names: Mapping[int, str]
) -> Iterator[tuple[float, np.ndarray]]:
    width, height = video.size
    bounds = boxes["frame"].to_numpy().searchsorted(np.arange(len(video) + 1))
    corners = to_corners(boxes[BOX].to_numpy()).round().astype(int)
    identities = boxes["id"].to_numpy()
    labels = {each: _make_label(each, names.get(each, "")) for each in {*identities.tolist()}}
    font_size, thickness = max(12, height // 25), max(2, round(height / 300))
    for number, pixels in video.read_frames(np.arange(len(video))):
        # H.264's chroma subsampling needs even sides.
        image = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        rows = slice(bounds[number], bounds[number + 1])
        for identity, box in zip(identities[rows].tolist(), corners[rows].tolist(), strict=True):
            color = get_identity_color(identity)
            cv2.rectangle(image, box[:2], box[2:], color, thickness)
            text, font = labels[identity]
            _draw_label(image, text, box[:2], color, font, font_size)
        yield video.seconds[number], image


def _make_label(identity: int, name: str) -> tuple[str, cv2.FontFace]:
    """Return an identity's text and its font. A name that no font can draw is omitted."""
    name = " ".join(name.split())[:MAX_NAME_LENGTH]
    if font := _find_font(name):
        return f"{identity} {name}".strip(), font
    return _make_label(identity, "")


@cache
def _find_font(name: str) -> cv2.FontFace | None:
    """Return OpenCV's font, or else the first installed one, that has all characters of `name`."""
    if _has_glyphs(font := cv2.FontFace("sans"), name):
        return font
    from matplotlib.font_manager import fontManager, get_font

    entries = sorted(
        (entry for entry in fontManager.ttflist if not entry.name.startswith("Last Resort")),
        key=lambda entry: (entry.style != "normal", entry.weight != 400, entry.name),
    )
    for entry in entries:
        with suppress(OSError, RuntimeError):  # matplotlib's list can name a deleted file
            is_covered = all(map(get_font(entry.fname).get_char_index, map(ord, name)))
            if is_covered and _has_glyphs(font := cv2.FontFace(entry.fname), name):
                return font
    _log.warning('No installed font has the characters of "%s", so only its number is drawn.', name)
    return None


def _has_glyphs(font: cv2.FontFace, text: str) -> bool:
    """Return whether `font` covers `text`. OpenCV draws a missing glyph as a question mark."""

    def draw_character(character: str) -> bytes:
        image = np.zeros((32, 32), np.uint8)
        cv2.putText(image, character, (4, 24), (255,), font, 16)
        return image.tobytes()

    return draw_character("?") not in map(draw_character, {*text} - {"?"})


def _draw_label(
    image: np.ndarray,
    text: str,
    corner: list[int],
    color: tuple[int, ...],
    font: cv2.FontFace,
    font_size: int,
) -> None:
    """Draw `text` on a tab above a box's top left `corner`, moved as needed into the image."""
    margin = font_size // 4
    width = cv2.getTextSize((0, 0), text, (0, 0), font, font_size)[2] + 2 * margin
    height = font_size + margin
    left, top = max(0, min(corner[0], image.shape[1] - width)), max(0, corner[1] - height)
    cv2.rectangle(image, (left, top), (left + width, top + height), color, cv2.FILLED)
    cv2.putText(image, text, (left + margin, top + height - margin), (0, 0, 0), font, font_size)
