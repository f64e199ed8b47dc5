"""Formats the summary of a fitted model that `tfusion fit` prints."""

from collections.abc import Sequence

from tabulate import tabulate

from tfusion_plugin.fusion.diagnosis import tabulate_clock_offsets
from tfusion_plugin.fusion.index import CalibratedFusion
from tfusion_plugin.fusion.paper import PaperFusion
from tfusion_plugin.model import FusionModel
from tfusion_plugin.report.routes import CameraPair, Route
from tfusion_plugin.report.units import TimeUnit, format_number

MAX_ROUTE_COUNT = 15
MAX_CLOCK_COUNT = 30


def format_model_summary(model: FusionModel, routes: Sequence[Route], unit: TimeUnit) -> str:
    """Describe the cameras, the gain from time, the transit times and the clock offsets."""
    fusion = model.fusion
    if isinstance(fusion, PaperFusion):
        return f"Cameras: {len(fusion.cameras)}. Eq. 11, alpha {fusion.alpha}, beta {fusion.beta}."
    assert isinstance(fusion, CalibratedFusion)
    pair_routes = [pair.merge_directions() for pair in CameraPair.list_linked(routes)]
    transits = fusion.across if len(fusion.cameras) > 1 else fusion.within
    verdict = "Time does not help here, so matches rest on appearance alone."
    if transits.gain:
        verdict = (
            f"Time helps by {transits.gain:.1f} bits a match, on held-out pairs. "
            f"{transits.outlier_weight:.0%} of matches have an atypical transit time."
        )
    paragraphs = [
        f"Cameras: {len(fusion.cameras)}. Clocks: {len(fusion.clocks.names)}. "
        f"Linked pairs of cameras: {len(pair_routes)}.\n{verdict}"
    ]
    if pair_routes:
        paragraphs.append(_format_routes(pair_routes, sum(route.count for route in routes)))
    if transits.gain:
        paragraphs.append(_format_clocks(fusion, unit))
    if len(paragraphs) > 1:
        paragraphs.append(f"Times are in {unit.name}. A transit runs from exit to entry.")
    return "\n\n".join(paragraphs)


def _format_routes(routes: Sequence[Route], transition_count: float) -> str:
    lines = [
        (
            route.source,
            route.target,
            f"{route.count / transition_count:.1%}",
            *(format_number(route.compute_quantile(quantile)) for quantile in (0.5, 0.25, 0.75)),
        )
        for route in routes
    ]
    headers = ["from", "to", "walks", "typical transit", "25% within", "75% within"]
    return _format_first_lines(lines, headers, MAX_ROUTE_COUNT)


def _format_clocks(fusion: CalibratedFusion, unit: TimeUnit) -> str:
    clocks = tabulate_clock_offsets(fusion)
    if all(offset is not None and not unit.round_offset(offset) for *_, offset in clocks):
        return "The timestamps agree as they are: no clock needs an offset."
    lines = [
        (
            camera,
            recording,
            str(timeline or "not used"),
            "" if offset is None else format_number(unit.round_offset(offset)),
        )
        for camera, recording, timeline, offset in clocks
    ]
    headers = ["camera", "recording", "timeline", "offset"]
    return _format_first_lines(lines, headers, MAX_CLOCK_COUNT)


def _format_first_lines(lines: Sequence[Sequence[str]], headers: list[str], limit: int) -> str:
    table = tabulate(lines[:limit], headers, disable_numparse=True, stralign="right")
    return table + (f"\n… and {len(lines) - limit} more" if len(lines) > limit else "")
