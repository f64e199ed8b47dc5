"""`tfusion extract`: embed images or videos into a feature file."""

from argparse import Namespace
from pathlib import Path

from tfusion_plugin.commands.arguments import (
    EXAMPLE_WEIGHTS,
    ParserFactory,
    add_shared_arguments,
    collect_config_pairs,
)


def add_parsers(add_parser: ParserFactory) -> None:
    """Declare `extract`."""
    summary = "write the features of images or videos to a feature file"
    parser = add_parser(
        "extract", run_extract, summary, f"videos.csv --out site.npz {EXAMPLE_WEIGHTS}"
    )
    parser.add_argument("dataset", help="a manifest, a Market-style directory, or a torchreid name")
    parser.add_argument("--out", type=Path, required=True, help="the feature file to write")
    add_shared_arguments(parser, "--root", "--date-format", "--config-file", "options")


def run_extract(args: Namespace) -> None:
    """Write the features of `args.dataset` to `--out`."""
    from tfusion_plugin.host.workflows.extract import extract_features

    extract_features(
        args.dataset, args.out, args.config_file, args.root, collect_config_pairs(args)
    )
