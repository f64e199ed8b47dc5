"""`tfusion registry`: list changes, erase a person, write a backup, and set the retention."""

import math
from argparse import Namespace
from pathlib import Path

from tfusion_plugin.commands.arguments import ParserFactory
from tfusion_plugin.errors import InputError


def add_parsers(add_parser: ParserFactory) -> None:
    """Add the `registry` subcommands."""
    summary = "list the tracks whose identity has changed"
    parser = add_parser(
        "registry changes", list_changes, summary, "site.db --after 120 --format json"
    )
    parser.add_argument("registry", type=Path)
    parser.add_argument("--after", type=int, default=0, metavar="CHANGE", help="only later ones")
    parser.add_argument("--format", choices=("table", "csv", "json"), default="table")

    summary = "permanently delete one person from the file"
    parser = add_parser("registry erase", erase_identity, summary, "site.db 17")
    parser.add_argument("registry", type=Path)
    identity_help = "the person's number or --known name, or -1 for static false positives"
    parser.add_argument("identity", help=identity_help)

    summary = "write a consistent copy that only its owner can read"
    parser = add_parser("registry backup", write_backup, summary, "site.db copy.db")
    parser.add_argument("registry", type=Path)
    parser.add_argument("destination", type=Path, help="a file that does not exist yet")

    summary = "show or set how long tracks are kept, and remove those that are older"
    parser = add_parser("registry retention", apply_retention, summary, "site.db 7days")
    parser.add_argument(
        "registry", type=Path, help="it is created if missing and a period is given"
    )
    parser.add_argument("period", nargs="?", help="such as 7days, 12h or forever")
    unit_help = "the unit of numeric times, such as s, ms or 25fps; without it, they are ignored"
    parser.add_argument("--time-unit", metavar="UNIT", help=unit_help)
    parser.add_argument("--dry-run", action="store_true", help="only count what would be deleted")


def list_changes(args: Namespace) -> None:
    """Print the changes after `--after`, in the `--format`."""
    from tfusion_plugin import Registry
    from tfusion_plugin.report.formats import format_table

    with Registry(args.registry, create=False) as registry:
        print(format_table(registry.changes(args.after), args.format), end="")


def erase_identity(args: Namespace) -> None:
    """Erase the person with this name or number, and print the count of deleted tracks."""
    from tfusion_plugin import Registry
    from tfusion_plugin.linking.known import normalize_name

    with Registry(args.registry, create=False) as registry:
        names, requested = registry.names().map(normalize_name), normalize_name(args.identity)
        named, is_number = (
            names.index[names == requested],
            requested.isdecimal() or requested == "-1",
        )
        if not (len(named) or is_number):
            raise InputError(f"{args.registry} has nobody named {requested!r}. Give their number.")
        if len(named) and is_number and named[0] != int(requested):
            raise InputError(
                f"{requested} is a number, and the name of identity {named[0]} too. "
                f"Give 0{requested} for the number, or 0{named[0]} for the person of that name."
            )
        for identity in named.tolist() or [int(requested)]:
            print(f"Erased identity {identity}: {registry.erase(identity)} tracks")


def write_backup(args: Namespace) -> None:
    """Copy the registry to `destination`."""
    from tfusion_plugin import Registry

    with Registry(args.registry, create=False) as registry:
        registry.back_up(args.destination)
    print(f"Wrote {args.destination}")


def apply_retention(args: Namespace) -> None:
    """Set or show the retention period, and delete the expired tracks."""
    from tfusion_plugin import Registry
    from tfusion_plugin.registry.retention import format_period, parse_period, parse_time_unit

    period = None if args.period is None else parse_period(args.period)
    unit = None if args.time_unit is None else parse_time_unit(args.time_unit)
    with Registry(args.registry, create=period is not None and not args.dry_run) as registry:
        count = registry.expire(period, time_unit=unit, dry_run=args.dry_run)
        if args.dry_run:
            print(f"This would delete {count} tracks. Nothing was changed.")
            return
        duration = format_period(registry.retention)
        print(f"{args.registry} keeps tracks for {duration}, and holds {len(registry)}")
        print(f"Deleted {count} tracks")
        if registry.time_unit is None and registry.retention < math.inf:
            print(
                "Numeric times have no known unit, so such tracks age from when they were added. "
                "To count their times too, give --time-unit."
            )
