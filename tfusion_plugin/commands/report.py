"""`tfusion report`: one HTML page on the people of a site."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tfusion_plugin.commands.arguments import (
    SOURCE_ARGUMENTS,
    ParserFactory,
    add_shared_arguments,
    derive_sibling_path,
    load_or_fit_model,
)
from tfusion_plugin.errors import InputError

if TYPE_CHECKING:
    from tfusion_plugin import Sightings
    from tfusion_plugin.commands.sources import Source


def add_parsers(add: ParserFactory) -> None:
    """Add the parser of `tfusion report`."""
    summary = "write one HTML page on the people: how many, when, for how long, and where they went"
    parser = add("report", run_report, summary, "site.npz --out site.html")
    parser.add_argument("--out", type=Path, help="the page to write (default: FEATURES.html)")
    parser.add_argument(
        "--anonymous", action="store_true", help="show only aggregates: no picture, name or journey"
    )
    add_page_arguments(parser)
    add_shared_arguments(parser, *SOURCE_ARGUMENTS)


def add_page_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of every command that writes an HTML page."""
    parser.add_argument(
        "--media",
        type=Path,
        metavar="DIRECTORY",
        help="where the videos or images are, if they have moved since `extract`",
    )
    parser.add_argument(
        "--time-zone",
        metavar="ZONE",
        help="show times that have a zone in this one, such as Asia/Tokyo (default: their own)",
    )


def apply_page_arguments(args: Namespace, sightings: Sightings) -> Sightings:
    """Return `sightings` with the paths under `--media`, and with the zone `--time-zone`."""
    from tfusion_plugin.report.thumbnails import relocate_media

    if args.time_zone and not sightings.zoned:
        raise InputError(
            f"--time-zone {args.time_zone} cannot apply, because the times in {args.features} "
            "have no zone and are shown as they are. Omit it."
        )
    sightings = replace(sightings, time_zone=args.time_zone) if args.time_zone else sightings
    return relocate_media(sightings, args.media)


def run_report(args: Namespace) -> None:
    """Link the feature file or read the registry, and write the report."""
    from tfusion_plugin.commands.sources import open_source
    from tfusion_plugin.storage.outputs import REPORT

    output_path = args.out or derive_sibling_path(args.features, ".html")
    source = open_source(args, {output_path: REPORT}, corrects=True)
    write_source_report(source, args.features.stem, output_path)
    print(f"Wrote {output_path}")


def write_source_report(source: Source, title: str, output_path: Path) -> None:
    """Write the report on `source`, whose arguments include those of `tfusion report`."""
    from tfusion_plugin.report.page import write_report

    args = source.args
    sightings = apply_page_arguments(args, source.sightings)
    identities, names = source.find_people()
    flags = "--model", "--known", "--since", "--until", "--media", "--time-zone"
    write_report(
        sightings,
        identities,
        title,
        output_path,
        model=load_or_fit_model(args, sightings) if args.model else None,
        names=names,
        anonymous=args.anonymous,
        row_ids=source.rows if source.stored_identities else None,
        source_path=args.features,
        options={flag: vars(args)[flag[2:].replace("-", "_")] for flag in flags},
        corrections=source.corrections,
    )
