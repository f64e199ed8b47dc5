"""`tfusion robustness` and `tfusion zoo`: listing trained networks, and comparing them."""

from argparse import Namespace
from pathlib import Path

from tfusion_plugin.commands.arguments import (
    ParserFactory,
    add_shared_arguments,
    collect_config_pairs,
)
from tfusion_plugin.errors import InputError

_MODELS_HELP = "zoo names, checkpoints, or ARCHITECTURE=FILE"


def add_parsers(add_parser: ParserFactory) -> None:
    """Declare `robustness`, `zoo list` and `zoo benchmark`."""
    summary = "test networks on blurred, shrunk and erased queries"
    parser = add_parser(
        "robustness", run_robustness_command, summary, "A.pth.tar B.pth.tar --root DATA"
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help=_MODELS_HELP)
    parser.add_argument("-t", "--target", default="market1501", help="a dataset or manifest")
    damage_help = "some of gaussian_blur, motion_blur, low_resolution and erasing (default: all)"
    parser.add_argument("--damage", nargs="+", default=[], help=damage_help)
    parser.add_argument(
        "--out", type=Path, default=Path("log/robustness"), help="the output directory"
    )
    add_shared_arguments(parser, "--root", "--date-format", "options")

    summary = "list torchreid's trained models with their published figures"
    parser = add_parser("zoo list", run_zoo_list, summary, "osnet msmt17")
    parser.add_argument("words", nargs="*", default=[], help="keep the models that match all")

    summary = "measure models with every method, beside their published figures"
    example = "osnet_x0_25_market1501 mine.pth.tar -t market1501 --root DATA"
    parser = add_parser("zoo benchmark", run_zoo_benchmark, summary, example)
    parser.add_argument("models", nargs="+", metavar="MODEL", help=_MODELS_HELP)
    targets_help = "datasets or manifests (default: market1501)"
    parser.add_argument("-t", "--targets", nargs="+", default=["market1501"], help=targets_help)
    parser.add_argument(
        "--out", type=Path, default=Path("log/benchmark"), help="the output directory"
    )
    add_shared_arguments(parser, "--root", "--date-format", "options")


def run_robustness_command(args: Namespace) -> None:
    """Evaluate each of `args.models` on corrupted queries."""
    from tfusion_plugin.host.workflows.robustness import run_robustness

    options = collect_config_pairs(args, args.models, args.damage)
    run_robustness(args.models, args.target, args.root, args.damage, args.out, options)


def run_zoo_list(args: Namespace) -> None:
    """Print the zoo's models that match all of `args.words`."""
    from tfusion_plugin.host.models.zoo import build_zoo_table

    print(build_zoo_table(args.words))


def run_zoo_benchmark(args: Namespace) -> None:
    """Evaluate each of `args.models` on each of `args.targets`, and print the table."""
    from tfusion_plugin.host.workflows.benchmark import format_benchmark_table, run_benchmark

    options = collect_config_pairs(args, args.models, args.targets)
    table = run_benchmark(args.models, args.targets, args.root, args.out, options)
    print(f"\n{format_benchmark_table(table, 'table')}", end="")
    if table["visual mAP"].isna().all():
        raise InputError("No model could be measured. The table gives each one's cause.")
    print(f"See benchmark.csv and benchmark.md in {args.out}")
