"""Output types, and the rule that an output replaces only a file of the same type."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tfusion_plugin.errors import InputError
from tfusion_plugin.storage.atomic import TABLE_SUFFIXES, check_writable
from tfusion_plugin.storage.npz import detect_file_type

HEADER_BYTES = 8192
"""A file's type is detected from this many leading bytes."""


@dataclass(frozen=True)
class OutputType:
    """A type of file that a command writes.

    Attributes:
        name: The type's name in error messages.
        suffixes: The allowed file name suffixes.
        recognises: A predicate that tells whether an existing file has this type.
    """

    name: str
    suffixes: tuple[str, ...]
    recognises: Callable[[Path], bool]


def check_output(path: str | Path, output_type: OutputType, *sources: str | Path | None) -> None:
    """Validate an output path before a long computation, without creating anything.

    Args:
        path: The file that will be written.
        output_type: The type that it will have.
        *sources: The command's input files, which must not be replaced.

    Raises:
        InputError: If `path` is not writable, is one of `sources`, is a file of another type, or
            has a suffix that `output_type` does not allow.
    """
    path = Path(path)
    check_writable(path, *(Path(source) for source in sources if source))
    try:
        is_other_type = (
            os.path.isfile(path) and path.stat().st_size and not output_type.recognises(path)
        )
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Name another.") from error
    if is_other_type:
        type_names = (other.name for other in _NAMED_TYPES if other.recognises(path))
        raise InputError(
            f"{path} is a {next(type_names, 'file of another kind')}, and the "
            f"{output_type.name} would replace it. Choose another path, or remove it first."
        )
    if path.suffix.lower() not in ("", *output_type.suffixes):
        raise InputError(
            f"{path}: the {output_type.name} cannot be written as {path.suffix}. "
            f"End its name in {' or '.join(output_type.suffixes)}."
        )


def build_header_matcher(pattern: bytes) -> Callable[[Path], bool]:
    """Build a predicate for files whose leading bytes match the regular expression `pattern`."""
    return lambda path: bool(re.match(pattern, _read_header(path), re.DOTALL))


def build_column_matcher(required: str, optional: str = "") -> Callable[[Path], bool]:
    """Build a predicate for CSV or JSON tables with the given space-separated column names.

    A table with any other column contains a user's edits, and does not match.
    """
    required_names, allowed_names = {*required.split()}, {*required.split(), *optional.split()}

    def check_header(path: Path) -> bool:
        text = _read_header(path).decode("utf-8-sig", "replace").strip()
        if re.fullmatch(r"\[\s*\]", text):
            return True
        if text.startswith("["):
            names = re.findall(r'^ *"(.*?)":', text.partition("\n  }")[0], re.MULTILINE)
        else:
            names = re.findall(r'[^\s,;"]+', text.partition("\n")[0])
        return required_names <= {*names} <= allowed_names

    return check_header


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)


def _make_npz_type(name: str) -> OutputType:
    return OutputType(name, (".npz",), lambda path: detect_file_type(path) == name)


CSV_SUFFIXES = *TABLE_SUFFIXES, ".json"
_SOURCE_COLUMNS = "path time recording track frame tracker_id"

FEATURES = _make_npz_type("feature file")
FUSION_MODEL = _make_npz_type("fusion model")
IDENTITIES = OutputType(
    "list of identities",
    CSV_SUFFIXES,
    build_column_matcher("row camera identity", _SOURCE_COLUMNS + " registry_row known_as"),
)
PEOPLE = OutputType(
    "list of people",
    CSV_SUFFIXES,
    build_column_matcher(
        "identity first_seen last_seen duration cameras tracks confidence", "visits known_as"
    ),
)
MATCHES = OutputType(
    "list of matches",
    CSV_SUFFIXES,
    build_column_matcher(
        "row probability appearance timing camera gap", _SOURCE_COLUMNS + " identity known_as own"
    ),
)
MATCHES_PAGE = OutputType(
    "page of matches",
    (".html", ".htm"),
    build_header_matcher(rb"<!doctype html>.*: matches across cameras</"),
)
REPORT = OutputType(
    "report page",
    (".html", ".htm"),
    build_header_matcher(rb"<!doctype html>.*: people across cameras</"),
)
PLOT = OutputType("plot", (".png",), build_header_matcher(rb"\x89PNG.*Software\0Matplotlib"))
# A protobuf that begins with field 1, a small `ir_version`, and goes on to one of fields 2 to 8.
ONNX = OutputType(
    "ONNX network", (".onnx",), build_header_matcher(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32:B]")
)
RESULTS = OutputType("file of results", (".json",), build_header_matcher(rb'\{\s*(\}|".*"rows":)'))
ROUNDS = OutputType("list of rounds", (".json",), build_header_matcher(rb'\[\s*\{.*"agreement":'))
BENCHMARK = OutputType(
    "benchmark table", (".csv", ".md"), build_header_matcher(rb"\W*model\W+target\W+published")
)
ROBUSTNESS = OutputType(
    "robustness table", (".csv",), build_header_matcher(rb"model,damage,level,|queries,")
)

_MANIFEST = OutputType(
    "manifest", TABLE_SUFFIXES, build_header_matcher(rb"(?i)(?=.*path)(?=.*camera)(?=.*time)")
)
_NAMED_TYPES = FEATURES, FUSION_MODEL, IDENTITIES, PEOPLE, MATCHES, _MANIFEST
"""The types that an error message can name when it rejects an existing file."""
