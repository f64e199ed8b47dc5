"""`tfusion search`: the best matches of a row, an image or a person."""

import io
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tfusion_plugin.commands.arguments import (
    SOURCE_ARGUMENTS,
    ParserFactory,
    add_shared_arguments,
    collect_config_pairs,
)
from tfusion_plugin.commands.report import add_page_arguments, apply_page_arguments
from tfusion_plugin.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from tfusion_plugin import Sightings
    from tfusion_plugin.linking.identities import Identities
    from tfusion_plugin.search import Matcher

MAX_QUERY_KEYFRAME_COUNT = 12
"""The best keyframes of at most this many of a person's tracks break ties and give the `gap`."""


def add_parsers(add: ParserFactory) -> None:
    """Add the parser of `tfusion search`."""
    summary = "list the best matches of a row, a photo or a person"
    example = "site.npz --row 12 --other-cameras --out matches.html"
    parser = add("search", run_search, summary, example)
    query = parser.add_mutually_exclusive_group(required=True)
    query.add_argument("--row", type=int, help="a row of the feature file, counted from 0")
    query.add_argument("--image", help="a photo of one person; give model.load_weights too")
    query.add_argument("--identity", help="a person's number from `link`, or their --known name")
    for name in ("camera", "time", "recording"):
        parser.add_argument(f"--{name}", help=f"the photo's {name} if known, as in a manifest")
    parser.add_argument("-k", type=int, default=10, help="the number of matches (default: 10)")
    parser.add_argument(
        "--per",
        choices=("row", "track", "person"),
        default="track",
        help="list one match for each of these (default: track)",
    )
    parser.add_argument("--other-cameras", action="store_true", help="exclude the query's camera")
    parser.add_argument("--format", choices=("table", "csv", "json"), help="default: table")
    parser.add_argument("--out", type=Path, help="a .csv, a .json, or an .html with the pictures")
    add_page_arguments(parser)
    add_shared_arguments(parser, *SOURCE_ARGUMENTS, "--date-format", "--config-file", "options")


def run_search(args: Namespace) -> None:
    """Link the feature file or read the registry, and print or write the matches."""
    from tfusion_plugin.commands.sources import open_source
    from tfusion_plugin.device import choose_device
    from tfusion_plugin.report.formats import format_table, infer_table_format, write_table
    from tfusion_plugin.search import Matcher, make_paths_relative
    from tfusion_plugin.storage.outputs import MATCHES, MATCHES_PAGE

    is_page = args.out and args.out.suffix.lower() in MATCHES_PAGE.suffixes
    _check_flags(args, is_page)
    table_format = infer_table_format(args.out, args.format) if args.out else args.format or "table"
    source = open_source(args, {args.out: MATCHES_PAGE if is_page else MATCHES} if args.out else {})
    gallery, row_ids = apply_page_arguments(args, source.sightings), source.rows
    if args.row is not None and args.row not in row_ids:
        raise InputError(
            f"There is no row {args.row}. Choose from {row_ids.min()} to {row_ids.max()}."
        )
    photo = None if args.image is None else _extract_photo(args, gallery)
    identities, names = source.find_people()
    matcher = Matcher(gallery, identities, choose_device(args.device))
    identity = None if args.identity is None else _find_identity(args.identity, identities, names)
    query, matches = _find_matches(args, matcher, row_ids, photo, identity)
    matches["identity"] = identities.identity[matches.index]
    matches = matches.assign(known_as=matches["identity"].map(names)) if len(names) else matches
    matches = make_paths_relative(args.out.parent if args.out else Path(), matches)

    table = matches.reset_index().assign(row=row_ids[matches.index])
    if is_page:
        from tfusion_plugin.report.matches import write_matches

        write_matches(gallery, identities, query, matches, _format_title(args), args.out, row_ids)
    elif args.out:
        write_table(table, table_format, args.out)
    elif table_format == "csv" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # the bytes that --out would get
    print(f"Wrote {args.out}\n" if args.out else format_table(table, table_format), end="")


def _check_flags(args: Namespace, is_page: bool) -> None:
    photo_values = args.camera, args.time, args.recording, args.date_format, args.config_file
    if args.image is None and (args.options or any(photo_values)):
        raise InputError(
            "--camera, --time, --recording, --date-format and config keys describe a photo. "
            "Omit them, or use --image."
        )
    if args.image is not None and not args.camera and (args.other_cameras or args.time):
        flag = "--time" if args.time else "--other-cameras"
        raise InputError(f"{flag} requires the photo's camera. Add --camera.")
    if args.k < 1:
        raise InputError(f"k is {args.k}, but must be at least 1.")
    if is_page and args.format:
        raise InputError(f"{args.out} cannot hold --format {args.format}. Omit --format.")


def _find_matches(
    args: Namespace,
    matcher: Matcher,
    row_ids: np.ndarray,
    photo: Sightings | None,
    identity: int | None,
) -> tuple[Sightings, pd.DataFrame]:
    """Return the query's sightings, and the matches of `identity`, `photo` or else `args.row`.

    The table of an `identity` begins with its own tracks, which the column `own` marks.
    """
    import numpy as np
    import pandas as pd

    from tfusion_plugin.search import select_best_keyframes

    gallery, identities = matcher.gallery, matcher.identities
    group = np.arange(len(gallery)) if args.per == "row" else matcher.track
    is_excluded = np.isin(group, group[row_ids == args.row])
    if args.per == "person":
        group = np.where(identities.identity < 0, group, identities.identity)

    if identity is not None:
        is_excluded = identities.identity == identity
        tracks = np.unique(identities.track[is_excluded])
        keyframes = select_best_keyframes(gallery, identities.track, tracks)
        indices = np.linspace(0, len(tracks) - 1, min(len(tracks), MAX_QUERY_KEYFRAME_COUNT))
        query = matcher.score_person(keyframes[indices.astype(int)])
    elif photo is not None:
        query = matcher.score_photo(photo)
    else:
        query = matcher.score_row(int(np.argmax(row_ids == args.row)))
    if args.other_cameras:
        is_excluded |= np.isin(gallery.camera.astype(str), query.sightings.camera.astype(str))
    rows = matcher.select_matches(query, args.k, ~is_excluded, group)
    matches = matcher.describe_matches(query, rows)
    if identity is not None:
        journey = matcher.describe_matches(query, keyframes)
        if len(keyframes) == 1:  # there is no other track to compare it with
            journey[["probability", "appearance", "timing", "gap"]] = np.nan
        matches = pd.concat([journey.assign(own=True), matches.assign(own=False)])
    return query.sightings, matches


def _find_identity(name_or_number: str, identities: Identities, names: pd.Series) -> int:
    """Look up `--identity`. Names take precedence, as staff may be named by their numbers."""
    numbers = identities.tracks["identity"]
    if len(named_identities := names.index[names == name_or_number]):
        return int(named_identities[0])
    if name_or_number.isdecimal() and (numbers == int(name_or_number)).any():
        return int(name_or_number)
    raise InputError(
        f"There is no identity {name_or_number!r}. Give a number that `link` gives on this file, "
        f"from {numbers.min()} to {numbers.max()}, or a name from --known."
    )


def _extract_photo(args: Namespace, gallery: Sightings) -> Sightings:
    """Embed `args.image`, and check that it can be compared with `gallery`."""
    import numpy as np

    from tfusion_plugin.data.manifest import UNKNOWN
    from tfusion_plugin.host.workflows.extract import extract_image
    from tfusion_plugin.search import check_comparable

    cells = {"path": args.image, "camera": args.camera or UNKNOWN, "time": args.time or UNKNOWN}
    cells |= {} if args.recording is None else {"recording": args.recording}
    photo = extract_image(cells, args.config_file, collect_config_pairs(args))
    photo = photo if args.time else replace(photo, time=None)
    check_comparable(photo, gallery)
    return photo if args.camera else replace(photo, camera=np.array([""]))


def _format_title(args: Namespace) -> str:
    if args.identity is not None:
        return f"Person {args.identity}"
    return f"Search for {f'row {args.row}' if args.image is None else Path(args.image).name}"
