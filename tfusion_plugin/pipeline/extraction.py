"""From recorded videos to sightings: detection, tracking, sampling and embedding."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from tfusion_plugin.data.images import ListedPath
from tfusion_plugin.data.manifest import Manifest
from tfusion_plugin.data.video.content import find_alignment
from tfusion_plugin.data.video.mot import format_mot
from tfusion_plugin.data.video.rows import add_seconds
from tfusion_plugin.data.video.sampling import load_boxes, sample_video_boxes
from tfusion_plugin.data.video.track_files import read_tracks
from tfusion_plugin.host import distributed
from tfusion_plugin.host.resuming import embed_manifest
from tfusion_plugin.host.workflows.embedder import Embedder
from tfusion_plugin.pipeline.detection import Detector
from tfusion_plugin.pipeline.recorded import choose_stride, track_video
from tfusion_plugin.pipeline.settings import PipelineSettings
from tfusion_plugin.pipeline.sources import VideoSource, list_sources
from tfusion_plugin.settings import DEFAULT_FRAME_RATE
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.storage.atomic import write_text

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TrackedVideo:
    """A video with all its boxes, as `track_video` returns them, and the sampled `sightings`."""

    source: VideoSource
    boxes: pd.DataFrame
    sightings: Sightings


def extract_videos(
    videos: str | Path | Sequence[str | Path],
    weights: str | Path | None = None,
    *,
    detector: str | Path | Detector | None = None,
    classes: Sequence[int | str] = (),
    frame_rate: float = DEFAULT_FRAME_RATE,
    cache_directory: str | Path | None = None,
    options: Sequence[object] = (),
) -> Sightings:
    """Detect, track and embed the people in some videos, as `tfusion run` does.

    Args:
        videos: Video files, directories of them, or one manifest.
        weights: A checkpoint, a zoo name or an ONNX file. The default is downloaded once.
        detector: An ONNX file, or a function from an RGB frame [H, W, 3] to boxes [N, 4 or 5] of
            left, top, width, height and confidence. The default is downloaded once.
        classes: The classes of an ONNX detector to keep, as numbers or COCO's names.
        frame_rate: How many frames of each second are examined.
        cache_directory: Stores finished work, which a later call reuses.
        options: Config keys and values, such as `["engine.device", "cpu"]`.

    Returns:
        A few rows for each track, for `identify` or `Registry.add`. There may be none.

    Raises:
        InputError: A video, the manifest, the detector or the weights are invalid.
    """
    settings = PipelineSettings(weights, detector, classes, frame_rate, options)
    paths = [videos] if isinstance(videos, str | Path) else videos
    sources = list_sources(paths, settings.date_format)
    with TemporaryDirectory() as temporary_directory:
        tracked = process_sources(sources, settings, Path(cache_directory or temporary_directory))
    return Sightings.concatenate([video.sightings for video in tracked])


def process_sources(
    sources: Sequence[VideoSource], settings: PipelineSettings, cache_directory: Path
) -> list[TrackedVideo]:
    """Track and embed each video. torchrun's processes share the work, and all get the result."""

    @cache
    def load_detector(classes: str) -> Detector:
        return settings.load_detector([name.strip() for name in classes.split(";") if name.strip()])

    # Everything that can fail does so before the first video is decoded.
    tables = [_load_listed_boxes(source) if source.tracks else None for source in sources]
    pending = [index for index, table in enumerate(tables) if table is None]
    total_seconds = sum(source.video.seconds[-1] for source in sources)  # about one crop each
    with distributed.run_main_process_first():
        detectors = {index: load_detector(sources[index].classes) for index in pending}
        embedder = settings.load_embedder(total_seconds / distributed.get_process_count())

    local_tables = {
        index: _track_source(sources[index], detectors[index], settings, cache_directory)
        for index in pending[distributed.get_rank() :: distributed.get_process_count()]
    }
    tracked = {
        index: table
        for part in distributed.gather_from_all(local_tables)
        for index, table in part.items()
    }
    return [
        _embed_source(source, *(tables[index] or tracked[index]), embedder, cache_directory)
        for index, source in enumerate(sources)
    ]


def _load_listed_boxes(source: VideoSource) -> tuple[pd.DataFrame, float]:
    """Read the boxes of the manifest's `tracks` file, and the stride of its tracker."""
    inputs = read_tracks(Path(source.tracks), source.classes), source.camera, source.video
    alignment = find_alignment(*inputs, source.stride)
    return load_boxes(*inputs, alignment), alignment.stride


def _track_source(
    source: VideoSource, detector: Detector, settings: PipelineSettings, cache_directory: Path
) -> tuple[pd.DataFrame, float]:
    if source.video.is_truncated:
        _log.warning("%s is truncated after %d frames.", source.video.path, len(source.video))
    boxes = track_video(source.video, detector, settings.frame_rate, cache_directory / "detections")
    return boxes, choose_stride(source.video, settings.frame_rate)


def _embed_source(
    source: VideoSource,
    boxes: pd.DataFrame,
    stride: float,
    embedder: Embedder,
    cache_directory: Path,
) -> TrackedVideo:
    tracks_path = source.tracks
    if not tracks_path:  # the feature file names it, so that `link --mot` works on it too
        tracks_path = str(cache_directory.absolute() / "tracks" / f"{source.name}.txt")
        distributed.run_on_main(lambda: write_text(format_mot(boxes), Path(tracks_path)))
    columns = sample_video_boxes(boxes, source.video, stride)
    row_count = len(columns["frame"])
    constants = {"camera": source.camera, "path": source.video.path, "tracks": tracks_path}
    if source.tracks and source.classes:
        constants["classes"] = source.classes
    if source.recording:
        constants["recording"] = source.recording
    columns |= {name: np.full(row_count, value) for name, value in constants.items()}
    columns |= {name: add_seconds(source.start, columns[name]) for name in ("time", "span")}
    if not row_count:
        return TrackedVideo(source, boxes, embedder.sightings([], **columns, zoned=source.zoned))
    paths = [ListedPath.from_row(source.video.path, row, 0) for row in range(row_count)]
    manifest, parts_directory = (
        Manifest(columns, paths, source.zoned, source.time_zone),
        cache_directory / "features",
    )
    sightings = embed_manifest(
        manifest, embedder.compute_columns, embedder.network, parts_directory
    )
    return TrackedVideo(source, boxes, sightings)
