"""`tfusion run`: from videos to people, by detection, tracking, `extract`, `link` and `report`."""

import logging
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tfusion_plugin.commands.arguments import (
    DETECTION_ARGUMENTS,
    ParserFactory,
    add_shared_arguments,
    collect_config_pairs,
)
from tfusion_plugin.errors import InputError, format_error_list

if TYPE_CHECKING:
    import numpy as np

    from tfusion_plugin import Sightings
    from tfusion_plugin.pipeline.extraction import TrackedVideo
    from tfusion_plugin.pipeline.sources import VideoSource

FEATURES_NAME, IDENTITIES_NAME, PEOPLE_NAME = "site.npz", "identities.csv", "people.csv"
REPORT_NAME, CACHE_NAME = "report.html", ".cache"


def add_parsers(add_parser: ParserFactory) -> None:
    """Add `run`."""
    summary = "find the people in some videos, give each one identity, and write a report"
    parser = add_parser("run", run_pipeline, summary, "door.mp4 hall.mp4 --out site")
    videos_help = "videos, directories of them, or one CSV manifest with path, camera and time"
    parser.add_argument("videos", nargs="+", metavar="VIDEO", help=videos_help)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIRECTORY", help="where all results are written"
    )
    annotate_help = "also write each video with boxes, identities and names"
    parser.add_argument("--annotate", action="store_true", help=annotate_help)
    registry_help = "add the people to this registry, which is created if missing, and use its ids"
    parser.add_argument("--registry", type=Path, metavar="SITE.db", help=registry_help)
    add_shared_arguments(parser, "--known", *DETECTION_ARGUMENTS, "--date-format", "options")


def run_pipeline(args: Namespace) -> None:
    """Process the videos, and write the feature file, tables, report, tracks and videos."""
    from tfusion_plugin import Sightings
    from tfusion_plugin.host import distributed
    from tfusion_plugin.pipeline.extraction import process_sources
    from tfusion_plugin.pipeline.settings import PipelineSettings
    from tfusion_plugin.pipeline.sources import list_sources

    options = collect_config_pairs(args, args.videos)
    sources = list_sources(args.videos, _get_date_format(options))
    _check_outputs(args, sources)
    settings = PipelineSettings(None, args.detector, args.classes, args.frame_rate, options)
    if args.registry:
        settings.registry_network = _check_registry(args.registry, sources[0])
    with settings.join_processes():
        videos = process_sources(sources, settings, args.out / CACHE_NAME)
        if not distributed.is_main():
            return
    sightings = Sightings.concatenate([video.sightings for video in videos])
    if args.known:
        _warn_of_renumbering(args, sightings)
    sightings.save(args.out / FEATURES_NAME)
    args.device = settings.device
    identity, names = _link_and_report(args, sightings)
    _write_videos(args, videos, identity, names)
    print(f"Open {args.out / REPORT_NAME}")


def _get_date_format(options: list[str]) -> str:
    return dict(zip(options[::2], options[1::2], strict=False)).get("data.date_format", "")


def _get_tracks_path(args: Namespace, source: VideoSource) -> Path:
    return args.out / "tracks" / f"{source.name}.txt"


def _get_video_path(args: Namespace, source: VideoSource) -> Path:
    return args.out / "videos" / f"{source.name}.mp4"


def _check_outputs(args: Namespace, sources: Sequence[VideoSource]) -> None:
    """Raise before any long work if an output would replace a file of the user's."""
    from tfusion_plugin.data.table import read_text
    from tfusion_plugin.data.video.mot import is_tracks_file
    from tfusion_plugin.pipeline.annotation import ANNOTATED_VIDEO
    from tfusion_plugin.storage import outputs

    output_types = {
        args.out / FEATURES_NAME: outputs.FEATURES,
        args.out / IDENTITIES_NAME: outputs.IDENTITIES,
        args.out / PEOPLE_NAME: outputs.PEOPLE,
        args.out / REPORT_NAME: outputs.REPORT,
    }
    tracks_type = outputs.OutputType("tracks file", (".txt",), is_tracks_file)
    for source in sources:
        output_types[_get_tracks_path(args, source)] = tracks_type
        if args.annotate:
            output_types[_get_video_path(args, source)] = ANNOTATED_VIDEO
    inputs = [path for source in sources for path in (source.video.path, source.tracks)]
    for path, output_type in output_types.items():
        outputs.check_output(path, output_type, *args.videos, *inputs, args.known, args.registry)
    if args.known:
        read_text(args.known)
    if args.registry and args.registry.resolve() in {path.resolve() for path in output_types}:
        raise InputError(f"--registry {args.registry} is an output. Name another file.")


def _check_registry(path: Path, source: VideoSource) -> str | None:
    """Raise if the registry's time format is not that of `source`. Returns its network."""
    from tfusion_plugin import Registry
    from tfusion_plugin.registry.live import LiveLinker

    with Registry(path) as registry, LiveLinker(registry) as linker:
        actual = _describe_times(source.start.dtype.kind == "M", source.zoned)
        is_dated, zoned = linker.time_format or (source.start.dtype.kind == "M", None)
        expected = _describe_times(is_dated, source.zoned if zoned is None else zoned)
        if actual != expected:
            raise InputError(
                f"The times in {path} are {expected}, but those of these videos are {actual}. "
                f"Give the starts as {expected} in a manifest, or use a new registry."
            )
        return registry.network


def _describe_times(is_dated: bool, zoned: bool) -> str:
    return f"date-times {'with' if zoned else 'without'} a zone" if is_dated else "seconds"


def _warn_of_renumbering(args: Namespace, sightings: Sightings) -> None:
    """Warn if `sightings` differ from the last run's, to whose numbers `--known` may refer."""
    import numpy as np

    from tfusion_plugin import Sightings

    try:
        previous = Sightings.load(args.out / FEATURES_NAME)
    except InputError:  # there is no readable earlier run
        return
    if not np.array_equal(previous.features, sightings.features):
        logging.getLogger(__name__).warning(
            "The sightings differ from the last run's, so the row and identity numbers in %s may "
            "now refer to other people. Check them in the report.",
            args.known,
        )


def _link_and_report(args: Namespace, sightings: Sightings) -> tuple[np.ndarray, dict[int, str]]:
    """Run `link` and `report`. Returns each sighting's identity [N], and the names by identity."""
    import numpy as np

    from tfusion_plugin.commands.link import write_identities
    from tfusion_plugin.commands.report import write_source_report
    from tfusion_plugin.commands.sources import Source, open_source

    source_args = Namespace(
        **vars(args) | {"out": args.out / IDENTITIES_NAME},
        people=args.out / PEOPLE_NAME,
        features=args.out / FEATURES_NAME,
        **dict.fromkeys(["model", "since", "until", "media", "time_zone", "anonymous"]),
    )
    source = Source(source_args, sightings, np.arange(len(sightings)))
    identity, names = write_identities(source)
    if args.registry and sightings.span is not None and len(sightings):
        since, until = str(sightings.span.min()), str(sightings.span.max())
        changes = {"features": args.registry, "known": None, "since": since, "until": until}
        source = open_source(Namespace(**vars(source_args) | changes), {})
        _warn_of_other_recordings(sightings, source.sightings)
    write_source_report(source, args.out.resolve().name, args.out / REPORT_NAME)
    return identity, dict(names)


def _warn_of_other_recordings(sightings: Sightings, reported: Sightings) -> None:
    """Warn if the registry's time range also holds other videos, as unknown starts are all 0."""
    if sightings.recording is None or reported.recording is None:
        return
    if others := sorted({*reported.recording.tolist()} - {*sightings.recording.tolist(), ""}):
        logging.getLogger(__name__).warning(
            "The report also counts these earlier recordings, whose times in the registry overlap "
            "this run's. To separate them, give the videos' starts in a manifest:%s",
            format_error_list(others),
        )


def _write_videos(
    args: Namespace, videos: Sequence[TrackedVideo], identity: np.ndarray, names: Mapping[int, str]
) -> None:
    """Write each video's tracks file and, with `--annotate`, the annotated video."""
    from tfusion_plugin.data.video.mot import format_mot
    from tfusion_plugin.pipeline.annotation import label_videos, write_annotated_video
    from tfusion_plugin.storage.atomic import write_text

    written = set()
    for video, boxes in zip(videos, label_videos(videos, identity), strict=True):
        source = video.source
        write_text(format_mot(boxes), path := _get_tracks_path(args, source))
        written.add(path)
        if args.annotate:
            write_annotated_video(source.video, boxes, names, path := _get_video_path(args, source))
            written.add(path)
            print(f"Wrote {path}")
    _warn_of_earlier_outputs(args.out, written)


def _warn_of_earlier_outputs(directory: Path, written: set[Path]) -> None:
    from tfusion_plugin.pipeline.annotation import ANNOTATED_VIDEO

    annotated = filter(ANNOTATED_VIDEO.recognises, directory.glob("videos/*.mp4"))
    if earlier := sorted({*directory.glob("tracks/*.txt"), *annotated} - written):
        logging.getLogger(__name__).warning(
            "These files are not from this run, so their identities may differ:%s",
            format_error_list([*map(str, earlier)]),
        )
