"""Prepares the questions of the report's review, and the corrections file that the page saves."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from tfusion_plugin.linking.identities import Identities
from tfusion_plugin.linking.questions import find_questions
from tfusion_plugin.report.thumbnails import LARGE_SIZE, ThumbnailReader
from tfusion_plugin.report.units import TimeUnit
from tfusion_plugin.search import select_best_keyframes

QUESTION_COUNT = 20
CORRECTION_COLUMNS = "round", "answer", "row", "other_row", "identity", "other_identity", "name"


class Subject(NamedTuple):
    """A sighting that a question asks about."""

    row: int
    """The number by which the user knows it."""
    identity: int
    camera: str
    time_label: str
    thumbnails: list[str]
    """Data URLs of the sighting and, if that is another, of the best one in its tracklet."""


class Question(NamedTuple):
    """Whether two `subjects` are the same person, or whether one is a person at all."""

    subjects: list[Subject]
    probability: float
    """Of the answer yes."""


def list_questions(
    identities: Identities, thumbnails: ThumbnailReader, row_ids: np.ndarray, unit: TimeUnit
) -> list[Question]:
    """List the questions whose answers are expected to correct the most, best first.

    Args:
        identities: The result of linking N sightings.
        thumbnails: A reader of those sightings.
        row_ids: The numbers by which the user knows them, shape [N].
        unit: The unit of their times.
    """
    table, sightings = find_questions(identities, QUESTION_COUNT), thumbnails.sightings
    if table.empty or identities.linkage is None:
        return []
    pairs, tracklet = table[["row", "other_row"]].to_numpy(), identities.linkage.tracklet
    rows = np.unique(pairs[pairs >= 0])
    best_rows = select_best_keyframes(sightings, tracklet, tracklet[rows])
    urls = thumbnails.read_urls([*rows, *best_rows], LARGE_SIZE)
    timestamps = unit.convert_to_local(sightings.get_timestamps()[rows])
    time_labels = unit.format_timestamps(timestamps, "%d %b %H:%M:%S")
    subjects = {
        row: Subject(
            int(row_ids[row]),
            int(identities.identity[row]),
            str(sightings.camera[row]),
            time_label,
            [urls[shown] for shown in dict.fromkeys((best_row, row)) if shown in urls],
        )
        for row, best_row, time_label in zip(rows, best_rows, time_labels, strict=True)
    }
    return [
        Question([subjects[row] for row in pair if row >= 0], probability)
        for pair, probability in zip(pairs, table["probability"], strict=True)
    ]


@dataclass(frozen=True)
class CorrectionsFile:
    """The CSV file for `--known` that the page's script completes and saves.

    Attributes:
        header: The column names, in the order of `CORRECTION_COLUMNS`.
        earlier_lines: The cells of the corrections that the report already reflects.
        round: The number of the round that the new lines form.
    """

    header: list[str]
    earlier_lines: list[list[str]]
    round: int

    @classmethod
    def from_corrections(cls, corrections: pd.DataFrame | None, is_registry: bool) -> Self:
        """Continue the earlier `corrections`.

        A registry stores its corrections, so its file holds only the new ones.
        """
        lines, round_number = [], 1
        if corrections is not None and len(corrections):
            round_number = max(int(corrections["round"].max()), 1) + 1
            table = corrections[[*CORRECTION_COLUMNS]].astype(object)
            lines = table.mask(table == -1, "").astype(str).to_numpy().tolist()
        header = [*CORRECTION_COLUMNS]
        if is_registry:
            lines, header = [], [column.replace("row", "registry_row") for column in header]
        return cls(header, lines, round_number)
