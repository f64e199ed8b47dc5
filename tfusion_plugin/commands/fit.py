"""`tfusion fit`: fit a fusion model, and write its summary and plots."""

from argparse import Namespace
from pathlib import Path

from tfusion_plugin.commands.arguments import (
    ParserFactory,
    add_shared_arguments,
    derive_sibling_path,
    load_evaluation_settings,
    load_sightings,
)


def add_parsers(add_parser: ParserFactory) -> None:
    """Declare `fit`."""
    summary = "learn clock offsets and transit times from a feature file, and describe them"
    parser = add_parser("fit", run_fit, summary, "site.npz --out site.fusion.npz")
    parser.add_argument(
        "--out", type=Path, help="the model to write (default: FEATURES.fusion.npz)"
    )
    add_shared_arguments(parser, "features", "options")


def run_fit(args: Namespace) -> None:
    """Fit and save a model, plot its transit times and camera graph, and print a summary."""
    settings = load_evaluation_settings(args, "fit").fusion
    assert settings is not None

    from tfusion_plugin import FusionModel
    from tfusion_plugin.report.graph import draw_camera_graph
    from tfusion_plugin.report.plots import draw_transits
    from tfusion_plugin.report.routes import summarize_model_routes
    from tfusion_plugin.report.summary import format_model_summary
    from tfusion_plugin.report.units import TimeUnit
    from tfusion_plugin.storage.outputs import FUSION_MODEL, PLOT

    model_path = args.out or derive_sibling_path(args.features, ".fusion.npz")
    plots = {".transits.png": draw_transits, ".cameras.png": draw_camera_graph}
    plots = plots if settings.method == "calibrated" else {}
    outputs = {model_path: FUSION_MODEL} | {
        derive_sibling_path(model_path, suffix): PLOT for suffix in plots
    }
    sightings = load_sightings(args, outputs)
    model = FusionModel.fit(sightings, settings, device=args.device).fit_linker()
    model.save(model_path)
    routes, unit = summarize_model_routes(model), TimeUnit.from_sightings(sightings)
    for suffix, draw_plot in plots.items():
        draw_plot(routes, unit, derive_sibling_path(model_path, suffix))
    print(format_model_summary(model, routes, unit), end="\n\n")
    print("\n".join(f"Wrote {path}" for path in outputs))
