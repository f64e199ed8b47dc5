"""`tfusion link`: give every sighting an identity."""

import math
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from tfusion_plugin.commands.arguments import SOURCE_ARGUMENTS, ParserFactory, add_shared_arguments
from tfusion_plugin.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from tfusion_plugin.commands.sources import Source

    LinkResult = tuple[dict[str, np.ndarray], pd.DataFrame | None, pd.Series]
    """The columns that each row gains, the table of people, and the names by identity."""


def add_parsers(add: ParserFactory) -> None:
    """Add the parser of `link`."""
    summary = "give every sighting an identity that holds across cameras"
    parser = add("link", run_link, summary, "site.npz --out identities.csv")
    parser.add_argument("--out", type=Path, help="the CSV to write, with a line for each row")
    parser.add_argument(
        "--people",
        type=Path,
        metavar="PEOPLE.csv",
        help="write a line for each person: times, route and confidence",
    )
    parser.add_argument(
        "--mot",
        type=Path,
        metavar="DIRECTORY",
        help="write a copy of each video's tracks file there, with identities as ids",
    )
    parser.add_argument(
        "--registry",
        type=Path,
        metavar="SITE.db",
        help="add the sightings to this registry, which is created if missing, and use its ids",
    )
    add_shared_arguments(parser, *SOURCE_ARGUMENTS)


def run_link(args: Namespace) -> None:
    """Link a feature file or read a registry, and write the requested outputs."""
    from tfusion_plugin.commands.sources import open_source
    from tfusion_plugin.storage.outputs import IDENTITIES, PEOPLE

    _check_arguments(args)
    outputs = {
        path: output_type
        for path, output_type in ((args.out, IDENTITIES), (args.people, PEOPLE))
        if path
    }
    source = open_source(args, outputs, corrects=True)
    if args.mot:
        # PyAV takes a tenth of a second to import.
        from tfusion_plugin.data.video.mot import check_mot_outputs, write_mot

        check_mot_outputs(source.sightings, args.mot)
    identity, _ = write_identities(source)
    if args.mot:
        mot_paths = write_mot(source.sightings, identity, args.mot)
        print(f"Wrote {len(mot_paths)} tracks files in {args.mot}")


def write_identities(source: Source) -> tuple[np.ndarray, pd.Series]:
    """Write `--out` and `--people`. Returns each row's identity [N], and the names by identity."""
    from tfusion_plugin.report.formats import infer_table_format, write_table
    from tfusion_plugin.search import make_paths_relative, tabulate_sightings

    args, sightings = source.args, source.sightings
    columns, people, names = (
        _add_to_registry(args, source) if args.registry else _link_source(source)
    )
    identity = columns["identity"]

    rows = tabulate_sightings(sightings).assign(**columns).reset_index().assign(row=source.rows)
    for path in filter(None, (args.out, args.people)):
        table = make_paths_relative(path.parent, rows if path == args.out else people)
        table = table.assign(known_as=table["identity"].map(names)) if len(names) else table
        write_table(table, infer_table_format(path), path)
    summary = f"{len(sightings)} sightings of {len({*identity.tolist()} - {-1})} people"
    print(f"Wrote {args.out}: {summary}" if args.out else summary)
    if args.people:
        print(f"Wrote {args.people}")
    return identity, names


def _check_arguments(args: Namespace) -> None:
    from tfusion_plugin.registry.file import is_registry

    reads_registry = is_registry(args.features)
    if not (
        args.out or args.people or args.mot or args.registry or (reads_registry and args.known)
    ):
        raise InputError("There is nothing to write. Give --out, --people, --mot or --registry.")
    files = [path.resolve() for path in (args.out, args.people, args.registry) if path]
    if len({*files}) < len(files):
        duplicate = max(files, key=files.count)
        raise InputError(f"Two options both name {duplicate}. Give each a file of its own.")
    if args.model and (args.registry or reads_registry):
        raise InputError("A registry learns its own model. Leave out --model.")
    if reads_registry and (args.registry or args.mot):
        raise InputError(f"{args.features} is a registry. Leave out --registry and --mot.")


def _link_source(source: Source) -> LinkResult:
    identities, names = source.find_people()
    if not source.stored_identities and len(identities) == len(identities.tracks) > 1:
        print("Each person has one track. If some returned, give more sightings.")
    return {"identity": identities.identity}, identities.people(), names


def _add_to_registry(args: Namespace, source: Source) -> LinkResult:
    """Add the sightings to `--registry`. Their people are summarized over all stored tracks."""
    from tfusion_plugin import Registry
    from tfusion_plugin.commands.sources import correct_registry, mark_row_names
    from tfusion_plugin.data.known import get_row_names

    is_row_name = mark_row_names(source.corrections)
    known = get_row_names(source.corrections[is_row_name], len(source.sightings))
    with Registry(args.registry, timeout=math.inf, device=args.device) as registry:
        identity, rows = registry.insert(source.sightings, known)
        if not is_row_name.all():
            correct_registry(registry, source.corrections[~is_row_name], rows)
            identity = registry.add(source.sightings)  # stored rows are only looked up
        people = registry.read()[1].people() if args.people else None
        people = None if people is None else people[people["identity"].isin(identity)]
        return {"identity": identity, "registry_row": rows}, people, registry.names()
