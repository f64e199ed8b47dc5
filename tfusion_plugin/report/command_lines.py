"""Formats the shell commands that a page prints, so that they run from any directory."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path


def format_command(command: str, source_path: Path | None, options: Mapping[str, object]) -> str:
    """Format `tfusion COMMAND SOURCE OPTIONS…`, quoted for this system's shell.

    `Path` values are made absolute, and options whose value is None are omitted.
    """
    arguments = ["tfusion", command, _format_value(source_path or "FEATURES.npz")]
    for flag, value in options.items():
        if value is not None:
            text = _format_value(value)
            arguments += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def _format_value(value: object) -> str:
    return os.path.abspath(value) if isinstance(value, Path) else str(value)
