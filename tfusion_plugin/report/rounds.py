"""Reports the rounds of an adaptation: a log line, `rounds.json` and TFusion's Fig. 6."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tfusion_plugin.adaptation.pseudo_labels import Round
from tfusion_plugin.report.plots import draw_rounds
from tfusion_plugin.storage.atomic import write_json


def format_last_round(rounds: Sequence[Round]) -> str:
    """Format the pseudo-label statistics and the loss of the last of `rounds`."""
    last = rounds[-1]
    line = (
        f"Round {len(rounds) - 1}: {last.people} people cross cameras, in {last.linked:.0%} of "
        f"the images; time agrees with {last.agreement:.1%} of the matches"
    )
    if last.loss is not None:
        line += f"; loss {last.loss:.4f}"
    if last.undone:
        line += f"\nThis round is undone, and the last good weights stay: {last.undone}."
    return line


def write_rounds(rounds: Sequence[Round], output_directory: Path) -> None:
    """Write `rounds.json` and, if the last round was evaluated, the plot `rounds.png`."""
    write_json([asdict(record) for record in rounds], output_directory / "rounds.json")
    if rounds[-1].rows:
        results = {index: record.rows for index, record in enumerate(rounds) if record.rows}
        draw_rounds(results, output_directory / "rounds.png")
