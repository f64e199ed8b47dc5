"""`tfusion train`, `tfusion compare`, and `tfusion demo`, which trains on a simulated site."""

from argparse import Namespace
from pathlib import Path

from tfusion_plugin.commands.arguments import (
    ParserFactory,
    add_shared_arguments,
    collect_config_pairs,
)


def add_parsers(add: ParserFactory) -> None:
    """Add the subcommands of this module."""
    parser = add(
        "demo", run_demo_command, "run the whole pipeline on a simulated site", "--out log/demo"
    )
    parser.add_argument("--out", type=Path, default=Path("log/demo"), help="the output directory")

    description = "train, adapt or test a network, as torchreid's scripts/main.py does"
    parser = add(
        "train",
        run_train_command,
        description,
        "-s market1501 -t market1501 --root DATA fusion.enabled True",
    )
    parser.add_argument("-s", "--sources", nargs="+", help="datasets or manifests to train on")
    parser.add_argument(
        "-t", "--targets", nargs="+", help="datasets or manifests to test on or adapt to"
    )
    parser.add_argument("--transforms", nargs="+", help="data augmentation")
    add_shared_arguments(parser, "--root", "--date-format", "--config-file", "options")

    description = "print the results of runs as mean and standard deviation over seeds and folds"
    parser = add(
        "compare", run_compare_command, description, "log/baseline log/sigma --format latex"
    )
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN_DIRECTORY", help="the data.save_dir of a run"
    )
    formats = "table", "csv", "markdown", "latex"
    parser.add_argument("--format", choices=formats, default="table", help="default: table")


def run_demo_command(args: Namespace) -> None:
    """Run `tfusion demo`."""
    from tfusion_plugin.pipeline.demo import run_demo

    run_demo(args.out, collect_config_pairs(args))


def run_train_command(args: Namespace) -> None:
    """Run `tfusion train`."""
    from tfusion_plugin.host.workflows.train import run_training

    options = collect_config_pairs(args, args.sources, args.targets, args.transforms)
    run_training(args.config_file, args.sources, args.targets, args.transforms, args.root, options)


def run_compare_command(args: Namespace) -> None:
    """Run `tfusion compare`."""
    from tfusion_plugin.evaluation.runs import summarize_runs
    from tfusion_plugin.report.runs import format_run_summary

    print(format_run_summary(summarize_runs(args.runs), args.format), end="")
