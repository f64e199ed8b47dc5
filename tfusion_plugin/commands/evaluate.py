"""`tfusion evaluate` and `tfusion sweep`: accuracy on a feature file that has labels."""

import json
from argparse import Namespace

from tfusion_plugin.commands.arguments import (
    ParserFactory,
    add_shared_arguments,
    derive_sibling_path,
    load_evaluation_settings,
    load_sightings,
)
from tfusion_plugin.errors import InputError


def add_parsers(add_parser: ParserFactory) -> None:
    """Declare `evaluate` and `sweep`."""
    summary = "print the ranking or linking accuracy on a feature file that has labels"
    parser = add_parser("evaluate", run_evaluate, summary, "market.npz fusion.rerank True")
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
    parser.add_argument(
        "--link",
        action="store_true",
        help="also link the rows and print IDF1, which is the default for a file without queries",
    )
    add_shared_arguments(parser, "features", "--model", "options")

    summary = "evaluate TFusion's Eq. 11 over alpha and beta, as in its Fig. 5"
    add_shared_arguments(
        add_parser("sweep", run_sweep, summary, "market.npz"), "features", "options"
    )


def run_evaluate(args: Namespace) -> None:
    """Print the ranking metrics if there are queries, and IDF1 otherwise or with `--link`."""
    for key in args.options[::2] if args.model else ():
        if key.startswith("fusion.") and key != "fusion.rerank":
            raise InputError(f"{key} cannot change a fitted model. Remove the key or --model.")
    settings = load_evaluation_settings(args, "evaluate")

    from tfusion_plugin import FusionModel, identify
    from tfusion_plugin.evaluation.methods import compare_methods
    from tfusion_plugin.linking.metrics import evaluate_identities
    from tfusion_plugin.report.tables import format_linking_scores, format_results_table

    model = FusionModel.load(args.model, args.device) if args.model else None
    sightings, fusion, name = load_sightings(args, {}), model or settings.fusion, args.features.stem
    person, split = sightings.person, sightings.split
    if person is None or (person < 0).all():
        raise InputError(f"Evaluation needs labels. Give the rows of {args.features} a `person`.")
    can_link = fusion is not None and fusion.method == "calibrated"
    if args.link and not can_link:
        actual = f"fusion.method {fusion.method}" if fusion else "fusion.enabled False"
        raise InputError(f"--link requires fusion.method calibrated, got {actual}.")
    has_queries = split is not None and (split == "query").any()
    results, tables = {}, []
    if has_queries or not can_link:
        comparison = compare_methods(sightings, settings, model, device=args.device)
        results, tables = comparison.as_dict(), [format_results_table(comparison, name)]
    if args.link or not has_queries:
        identities = model.identify(sightings) if model else identify(sightings, device=args.device)
        results["link"] = evaluate_identities(person, identities.identity)
        tables.append(format_linking_scores(results["link"]))
    print(json.dumps(results) if args.json else "\n\n".join(tables))


def run_sweep(args: Namespace) -> None:
    """Print and plot the accuracy of TFusion's Eq. 11 for each α and β."""
    settings = load_evaluation_settings(args, "sweep").fusion

    from tfusion_plugin.evaluation.methods import sweep_fusion_weights
    from tfusion_plugin.report.plots import draw_sweep
    from tfusion_plugin.report.tables import format_sweep_table
    from tfusion_plugin.storage.outputs import PLOT

    plot_path = derive_sibling_path(args.features, ".sweep.png")
    results = sweep_fusion_weights(
        load_sightings(args, {plot_path: PLOT}), settings, device=args.device
    )
    draw_sweep({weights: metrics.rank1 for weights, metrics in results.items()}, plot_path)
    print(f"{format_sweep_table(results)}\n\nWrote {plot_path}")
