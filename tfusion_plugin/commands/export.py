"""`tfusion export`: export a network to ONNX."""

from argparse import Namespace
from pathlib import Path

from tfusion_plugin.commands.arguments import (
    EXAMPLE_WEIGHTS,
    ParserFactory,
    add_shared_arguments,
    collect_config_pairs,
)


def add_parsers(add_parser: ParserFactory) -> None:
    """Declare `export`."""
    summary = "write a network as ONNX, checked against torch"
    parser = add_parser("export", run_export, summary, f"--out network.onnx {EXAMPLE_WEIGHTS}")
    parser.add_argument("--out", type=Path, required=True, help="the file to write")
    add_shared_arguments(parser, "--config-file", "options")


def run_export(args: Namespace) -> None:
    """Export the configured network to `--out`."""
    from tfusion_plugin.host.workflows.export import export_network

    export_network(args.out, args.config_file, collect_config_pairs(args))
