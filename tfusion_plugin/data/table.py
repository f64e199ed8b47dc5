"""Reading of CSV tables with any common separator and encoding.

Text in GBK, Shift JIS, Cyrillic and other code pages is rejected. A word in another Latin code page
is accepted if it decodes to plausible Western text: Czech `č.` is read as `è.`.
"""

# ruff: noqa: RUF001

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import pandas as pd
from bs4 import UnicodeDammit

from tfusion_plugin.errors import InputError

MAX_ROWS = 5_000_000
MAX_BYTES = 2**30
SEPARATORS = ",;\t|"
ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
"""Tried in this order, unless the file begins with a byte-order mark. The last reads any bytes."""
TITLE_LINES = 100
"""The header must be within this many lines of the start."""

_HIGH, _UPPER, _LOWER = "[^\0-\x7f\xa0–—]", "[À-ÖØ-ÞŒŠŽŸ]", "[à-öø-ÿœšž]"
_SIGN = "[¢-ª®-³µ¹º¼-¾×€•™]"
MOJIBAKE_PATTERN = re.compile(
    "[\x80-\x9fƒ†‡ˆ‰˜¤¦¨¬¯¶¸¹÷]"  # signs that no name has
    f"|{_HIGH}{{4}}|(?<![A-Za-z])(?<!{_HIGH}){_HIGH}{{2,3}}(?![A-Za-z]|{_HIGH})"  # no Latin word
    f"|{_SIGN}(?:{_UPPER}|{_LOWER}|{_SIGN})|{_UPPER}{_SIGN}|[Â-Å][¡-¿]|[a-z][³£¥¼-¾‚„][a-z]"
    f"|{_LOWER}{_UPPER}|[A-Za-z]{_UPPER}{_LOWER}|[a-z][ŒŠŽŸ]"  # capitals within a word
    "|(?i:(?![äöåæø]{2})[à-æèê-ïò-öø-ûý]{2})|[A-Za-zµ][¡¿]"  # neighbours that no word has
    # Turkish, Polish and Mac letters, read as Western ones where no word has those.
    r"|(?i:þ(?![aeiouyáéíóúýæöjrv])|\w\wý\b|œ(?![uil]))|\bÝ[a-z]|Ÿ[a-z]"
)
"""Matches GBK, Shift JIS, Cyrillic and other code pages that were decoded as Windows-1252."""


def read_table(path: Path, required: Sequence[str], optional: Sequence[str]) -> pd.DataFrame:
    """Read the named columns as stripped text, indexed by line number, skipping empty rows."""
    content, is_unicode = read_text(path)
    text = io.StringIO(content, newline=None)
    header_line, separator, header = _find_header(path, text, required)
    column_indices = {name: header.index(name) for name in (*required, *optional) if name in header}
    if repeated := [name for name in column_indices if header.count(name) > 1]:
        raise InputError(
            f"{path}, line {header_line}: two columns are named {repeated[0]}. Rename one."
        )

    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = {}, header_line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise InputError(
                    f"{path}, line {line}: there are more cells than columns. "
                    f'Put double quotes around a cell that holds "{separator}".'
                )
            cells += [""] * (len(header) - len(cells))
            row = tuple(cells[index].strip() for index in column_indices.values())
            # Files that were concatenated repeat their header.
            if any(row) and (row[0].lower() != required[0] or _normalize_names(cells) != header):
                rows[line] = row
                if not is_unicode and MOJIBAKE_PATTERN.search("\n".join(row)):
                    raise InputError(
                        f"{path}, line {line}: the text is neither UTF-8 nor Western European. "
                        'Save the file as UTF-8 (in Excel, "CSV UTF-8").'
                    )
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check its double quotes.") from error
    if not rows:
        raise InputError(f"{path} has no rows under its header. Add some.")
    return pd.DataFrame(
        list(rows.values()), pd.Index(list(rows)), list(column_indices), dtype=object
    )


def read_text(path: Path) -> tuple[str, bool]:
    """Return the file's decoded text, and whether its encoding was a Unicode encoding."""
    size_error = InputError(
        f"{path} is past the limit of {MAX_ROWS:,} rows and {MAX_BYTES >> 20} MiB. "
        "Split it by site or by period."
    )
    try:
        if path.stat().st_size > MAX_BYTES:
            raise size_error
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from error
    if content.count(b"\n") > MAX_ROWS + TITLE_LINES:
        raise size_error
    if not content:  # UnicodeDammit would warn of characters that it cannot decode
        return "", True
    decoded = UnicodeDammit(content, user_encodings=ENCODINGS)
    if "\0" in (text := decoded.unicode_markup or ""):
        raise InputError(f"{path} is not a text file: it holds NUL bytes. Give a CSV in UTF-8.")
    return text, (decoded.original_encoding or "").startswith("utf")


def _find_header(
    path: Path, text: io.StringIO, required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Advance `text` past the header, and return its line number, separator and column names."""
    fewest_missing, best_names = list(required), list[str]()
    for number, line in enumerate(islice(text, TITLE_LINES), 1):
        for separator in SEPARATORS:
            cells = csv.reader([line[: csv.field_size_limit()]], delimiter=separator)
            names = _normalize_names(next(cells, []))
            missing = [name for name in required if name not in names]
            if (len(missing), -len(names)) < (len(fewest_missing), -len(best_names)):
                fewest_missing, best_names = missing, names
            if not fewest_missing:
                return number, separator, names
    raise InputError(
        f"{path} has no column named {', '.join(fewest_missing)}, only {str(best_names)[:200]}. "
        f"It must be a CSV with a header such as: {','.join(required)}"
    )


def _normalize_names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"\ufeff').strip().lower() for cell in cells]
