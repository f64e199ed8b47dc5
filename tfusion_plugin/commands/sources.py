"""The input of `link`, `search` and `report`: a feature file, or a time range of a registry."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from tfusion_plugin import Sightings, identify
from tfusion_plugin.commands.arguments import load_or_fit_model, load_sightings
from tfusion_plugin.errors import InputError
from tfusion_plugin.linking.answers import parse_corrections
from tfusion_plugin.linking.identities import Identities
from tfusion_plugin.linking.known import NOT_A_PERSON
from tfusion_plugin.registry.file import is_registry
from tfusion_plugin.storage.outputs import OutputType, check_output

# The registry and the CSV reader are imported where they are used, which shortens the start.
if TYPE_CHECKING:
    from tfusion_plugin import Registry

NamedIdentities = tuple[Identities, pd.Series]
"""The identities, and the names that the user has given, indexed by identity."""


@dataclass(frozen=True, eq=False)
class Source:
    """The N sightings that a command reads, and their identities."""

    args: Namespace
    sightings: Sightings
    rows: np.ndarray
    """[N]: the row numbers that the outputs show."""
    stored_identities: NamedIdentities | None = None
    """The stored identities of a registry, whose sightings are tracklets; None for a file."""

    @cached_property
    def corrections(self) -> pd.DataFrame:
        """The lines of `--known`, whose rows index `sightings`; none without that option."""
        if not self.args.known:
            return parse_corrections(pd.DataFrame())
        from tfusion_plugin.data.known import read_corrections

        return read_corrections(
            self.args.known, self.sightings, self.rows if self.stored_identities else None
        )

    def find_people(self) -> NamedIdentities:
        """Get the identities that a registry stores, or link the feature file."""
        return self.stored_identities or self._linked_people

    @cached_property
    def _linked_people(self) -> NamedIdentities:
        if self.args.model:
            model = load_or_fit_model(self.args, self.sightings)
            identities = model.identify(self.sightings, self.corrections)
        else:
            identities = identify(self.sightings, self.corrections, device=self.args.device)
        return identities, identities.names


def correct_registry(registry: Registry, corrections: pd.DataFrame, rows: np.ndarray) -> None:
    """Store `corrections` of N sightings in the `registry`, in which those have the `rows` [N]."""
    padded_rows = np.append(rows, -1)
    table = corrections.assign(
        row=padded_rows[corrections["row"]], other_row=padded_rows[corrections["other_row"]]
    )
    if mark_row_names(table).all():
        registry.name(dict(zip(table["row"].tolist(), table["name"], strict=True)))
    else:
        registry.correct(table)


def mark_row_names(corrections: pd.DataFrame) -> pd.Series:
    """Mark the lines that only give a row a person's name."""
    is_name = (corrections["answer"] == "") & (corrections["name"] != NOT_A_PERSON)
    return is_name & (corrections["row"] >= 0)


def open_source(
    args: Namespace, outputs: Mapping[Path, OutputType], corrects: bool = False
) -> Source:
    """Check that the `outputs` may be written, and read the command's input.

    Args:
        args: The values of `SOURCE_ARGUMENTS`, and `device`.
        outputs: The paths that the command will write.
        corrects: Whether `--known` may be written to a registry.
    """
    if not is_registry(args.features):
        if args.since is not None or args.until is not None:
            raise InputError(f"{args.features} is no registry. Leave out --since and --until.")
        sightings = load_sightings(args, outputs)
        return Source(args, sightings, np.arange(len(sightings)))
    for path, output_type in outputs.items():
        check_output(path, output_type, args.features, args.model, args.known)
    if args.known and not corrects:
        raise InputError(f"A registry keeps names. Give them by `link {args.features} --known`.")
    from tfusion_plugin import Registry

    with Registry(args.features, create=False, device=args.device) as registry:
        source = _read_time_range(args, registry)
        if not args.known:
            return source
        correct_registry(registry, source.corrections, source.rows)
        return _read_time_range(args, registry)


def _read_time_range(args: Namespace, registry: Registry) -> Source:
    sightings, identities, rows = registry.read_all(args.since, args.until)
    if not len(sightings):
        fix = "Add sightings" if not len(registry) else "Widen --since and --until"
        raise InputError(f"{args.features} holds no track to show. {fix}.")
    names = registry.names()
    names = names[names.index.isin(identities.identity)]
    return Source(args, sightings, rows, (identities, names))
