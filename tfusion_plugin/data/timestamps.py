"""Parsing of a table's `time` column: numbers, date-times or video positions."""

import re

import numpy as np
import pandas as pd

from tfusion_plugin.errors import InputError

UNKNOWN = "unknown"
"""The cell value for an image whose time is unknown."""

_NUMBER = r"[-+]?(?:\d{1,3}(?:[.,]\d{3})+|\d*)[.,]?\d*(?<=[\d.,])(?:[eE][-+]?\d+)?"
_COMPACT_DATE = (
    r"^((?:19|20)\d\d)([01]\d)([0-3]\d)[ T_-]?([0-2]\d)([0-5]\d)"
    r"(?:([0-5]\d)(?:[.,_](\d+)|(\d{3}))?)?(Z|[+-]\d{4})?$"
)
_ISO = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:\d\d)?"
_NORMALIZATIONS = {
    # The date: 2026_03_16, 2026:03:16, 2026年3月16日, 20260316.
    r"^((?:19|20)\d\d)[_:年](\d\d?)[_:月](\d\d?)(?:日|(?!\d))": r"\1-\2-\3 ",
    r"^((?:19|20)\d\d)([01]\d)([0-3]\d)(?=[ T_-]\d\d?\D)": r"\1-\2-\3",
    # The separator between the date and the time of day.
    r"^(\d+([./-])[^\W_]+\2\d+)(?:[-_.:,@ T]+| AT )(?=\d)": r"\1 ",
    # The time of day: 08-00-21, 080021, 08h00m21s, and its fraction. A counter is not a zone.
    r"(?<=\d) (\d\d?)([._-])(\d\d)\2(\d\d)(?!-(?:\d\d?|\d{3}[1-9])$)": r" \1:\3:\4",
    r"(?<=\d) (\d\d)(\d\d)(\d\d)(?!\d)": r" \1:\2:\3",
    r"(?<=\d) (\d\d?)[H时時](\d\d)[M分](\d\d)[S秒]?": r" \1:\2:\3",
    r"(:\d\d:\d\d)[-_:](\d{3}|\d{6})$": r"\1.\2",
    r"(:\d\d),(?=\d)": r"\1.",
    r" +$": "",
}
"""Substitutions, applied in order, that convert file name, log and camera formats to ISO style."""
_DURATION = r"\d+:\d\d:\d\d(?:[.,]\d+)?"
_YEAR_LAST = r"^(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?:[ ,T]+(.*))?$"
_YEAR_FIRST = r"(?!.*:\d\d[+-]\d$)(?:19|20)\d\d[./-]\d\d?[./-]\d\d?(?:$|[ ,T]+\d\d?:)"
_HAS_MONTH_NAME = r"(?=.*\b\d{4}\b)(?=.*\b(?:JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC))"
_CLOCK_END = r"(?:T\d{4}|:\d\d)[\d.]* ?(?:[AP]M ?)?"
# A zone follows the time of day. The year or the date may come after it, as in `git log`.
_ZONED = rf"\d ?(?:Z|UTC|GMT)$|{_CLOCK_END}(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)(?:$|[ ,])"
_ZONE_OFFSET = rf"{_CLOCK_END}([+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?)(?:$|[ ,])"
_ZONE_SAMPLE_SIZE = 100
_NAMED_ZONE = (
    rf"(?:[A-Z]{{3,}}$|{_CLOCK_END}[A-Z]{{3,}}(?= \d{{4}}$))(?<!UTC)(?<!GMT)|(?:UTC|GMT)[+-]"
)
_DAYS_PER_FIELD = [372, 31, 1]
_NO_BREAK = str.maketrans("\xa0\u202f\u2009", "   ")


def parse_timestamps(cells: pd.Series, date_format: str = "") -> np.ndarray:
    """Parse text `cells`, indexed by line, as floats or UTC `datetime64`, whichever most are.

    Cells of the other type and invalid cells become NaN or NaT. Ambiguous formats raise InputError.
    `date_format` is a `strptime` format that disables the inference.
    """
    cells = cells.str.translate(_NO_BREAK)
    present_cells = cells[~cells.str.lower().isin(["", UNKNOWN])]
    timestamps = _parse_cells(cells, present_cells, date_format)
    if len(present_cells) and np.isnan(timestamps).all():
        raise InputError(
            f'line {present_cells.index[0]}: "{present_cells.iloc[0][:200]}" is no time like '
            f"{date_format or '2026-03-16 08:00:21'}, and neither is any other row's. Give their "
            'form with --date-format, for example "%d/%m/%Y %H:%M:%S".'
        )
    return timestamps


def _parse_cells(cells: pd.Series, present_cells: pd.Series, date_format: str) -> np.ndarray:
    if date_format:
        try:
            return _convert_to_datetime64(
                pd.to_datetime(cells, format=date_format, errors="coerce", utc=True)
            )
        except (ValueError, re.error) as error:
            raise InputError(f"the date format cannot be used ({error}). Correct it.") from error
    sample = present_cells.iloc[:: len(present_cells) // 1000 + 1]

    def is_majority(pattern: str) -> bool:
        return sample.str.replace(r"[ ']", "", regex=True).str.fullmatch(pattern).mean() >= 0.5

    if is_majority(_NUMBER) and not is_majority(_COMPACT_DATE):
        return _parse_numbers(cells.str.replace(r"(?<=\d)[ '](?=\d{3})", "", regex=True))
    if sample.str.fullmatch(_DURATION).mean() >= 0.5:
        durations = cells.where(cells.str.fullmatch(_DURATION), "").str.replace(",", ".")
        return pd.to_timedelta(durations, errors="coerce").dt.total_seconds().to_numpy()
    return _parse_dates(_normalize_datetimes(cells))


def has_zones(cells: pd.Series, date_format: str = "") -> bool:
    """Return whether date-times that `parse_timestamps` has accepted include a time zone."""
    if "%z" in date_format.lower():
        return True
    first_cell = cells[cells.str.lower() != UNKNOWN].iloc[:1].str.translate(_NO_BREAK)
    return bool(_normalize_datetimes(first_cell).str.contains(_ZONED).any())


def infer_time_zone(cells: pd.Series, date_format: str = "") -> str | None:
    """Return the commonest UTC offset, such as "+09:00", of date-times that have one."""
    cells = cells[~cells.str.lower().isin(["", UNKNOWN])].str.translate(_NO_BREAK)
    cells = cells.iloc[:: len(cells) // _ZONE_SAMPLE_SIZE + 1]
    if "%z" in date_format:
        times = (pd.to_datetime(cell, format=date_format, errors="coerce") for cell in cells)
        offsets = pd.Series([time.strftime("%z") for time in times if pd.notna(time)], dtype=str)
    else:
        offsets = _normalize_datetimes(cells).str.extract(_ZONE_OFFSET, expand=False)
    return next(iter(offsets.mode()), None)


def _normalize_datetimes(cells: pd.Series) -> pd.Series:
    """Rewrite file name formats with colons, since pandas would parse their dashes as a zone."""

    def expand_compact_date(match: re.Match[str]) -> str:
        year, month, day, hour, minute, second, fraction, milli, zone = match.groups("")
        return f"{year}-{month}-{day} {hour}:{minute}:{second or '00'}.{fraction or milli}0{zone}"

    cells = cells.str.upper()
    non_iso = cells[~cells.str.fullmatch(_ISO)].str.replace(
        _COMPACT_DATE, expand_compact_date, regex=True
    )
    for pattern, replacement in _NORMALIZATIONS.items():
        non_iso = non_iso.str.replace(pattern, replacement, regex=True)
    return cells.mask(cells.index.isin(non_iso.index), non_iso)


def _parse_numbers(cells: pd.Series) -> np.ndarray:
    numeric = cells[cells.str.fullmatch(_NUMBER)]
    marked = numeric[numeric.str.contains("[.,]")]
    for mark in ".,":
        with_mark = marked[marked.str.contains(mark, regex=False)]
        grouped = rf"[-+]?[1-9]\d?\d?(?:[{mark}]\d{{3}})+"
        if with_mark.empty or not with_mark.str.fullmatch(rf"{grouped}(?:[^\d{mark}]\d*)?").all():
            continue
        if with_mark.str.count("[.,]").max() > 1:  # as in 1,234,567 or 1.234,5
            cells = cells.str.replace(mark, "")
        elif len(with_mark) < len(numeric):
            # If every cell had the mark, the two interpretations would differ only in unit.
            raise InputError(
                f'line {with_mark.index[0]}: cannot tell whether "{with_mark.iloc[0]}" has '
                "decimals or thousands. Save the times without thousands marks, and with "
                "equally many decimals."
            )
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").to_numpy(float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _parse_dates(cells: pd.Series) -> np.ndarray:
    cells = _move_year_first(cells)
    is_year_first = cells.str.match(_YEAR_FIRST)
    timestamps = _convert_to_datetime64(
        pd.to_datetime(cells.where(is_year_first), format="ISO8601", errors="coerce", utc=True)
    )
    unparsed = cells[np.isnat(timestamps)]
    unparsed = unparsed[
        (is_year_first[unparsed.index] | unparsed.str.match(_HAS_MONTH_NAME))
        & ~unparsed.str.contains(_NAMED_ZONE)
    ]
    for date_format in ("%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M:%S.%f %p", "mixed"):  # slowest last
        unparsed = unparsed[
            ~unparsed.str.match(r"\d{4}[./-](?:1[3-9]|[2-9]\d)")
        ]  # or a month becomes the day
        parsed = _convert_to_datetime64(
            pd.to_datetime(unparsed, format=date_format, errors="coerce", utc=True)
        )
        timestamps[cells.index.get_indexer(unparsed.index)] = parsed
        unparsed = unparsed[np.isnat(parsed)]
    zoned = cells[~np.isnat(timestamps)].str.contains(_ZONED)
    if zoned.any() and not zoned.all():
        raise InputError(
            f"line {zoned.idxmax()} has a time zone and line {zoned.idxmin()} has none. "
            "Give every time a zone, or none."
        )
    return timestamps


def _move_year_first(cells: pd.Series) -> pd.Series:
    """Rewrite dates such as 31.12.2026 and 12/31/26 year first, with one field order for all."""
    year_last = cells[cells.str.match(_YEAR_LAST)]
    if year_last.empty:
        return cells
    first, mark, second, year, clock = (
        part for _, part in year_last.str.extract(_YEAR_LAST).items()
    )
    numbers = np.stack([part.astype(int) for part in (first, second, year)], 1)
    days_first, days_second = (numbers[:, :2] > 12).T
    if (numbers <= [99, 12, 31]).all() and np.ptp(numbers @ _DAYS_PER_FIELD) < np.ptp(
        numbers @ _DAYS_PER_FIELD[::-1]
    ):
        raise _make_ambiguity_error(year_last, "year")  # year first spans less time
    if days_first.any() or days_second.any():
        day_first = days_first.sum() >= days_second.sum()  # the minority becomes invalid
    else:
        if len(ambiguous := year_last[(mark != ".") & (numbers[:, 0] != numbers[:, 1])]):
            raise _make_ambiguity_error(ambiguous, "month")
        day_first = True
    day, month = (first, second) if day_first else (second, first)
    year = year.where(year.str.len() == 4, "20" + year)
    reordered = year + "-" + month + "-" + day + " " + clock.fillna("")
    return reordered.str.strip().reindex(cells.index).fillna(cells)


def _make_ambiguity_error(cells: pd.Series, alternative: str) -> InputError:
    """Build the error for an ambiguous date, suggesting the day-first format of the first cell."""
    (_, mark, _, year, clock), *_ = re.findall(_YEAR_LAST, cell := cells.iloc[0])
    clock = re.sub(r"\d+:\d+", "%I:%M" if "M" in clock else "%H:%M", clock, count=1)
    for digits, code in (
        (r":\d\d", ":%S"),
        (r"\.\d+", ".%f"),
        (r"[AP]M", "%p"),
        (r"Z|[+-].*", "%z"),
    ):
        clock = re.sub(f"(?<![+-]\\d\\d)(?:{digits})", code, clock, count=1)
    example = f"%d{mark}%m{mark}{'%Y' if len(year) == 4 else '%y'} {clock}".strip()
    return InputError(
        f'line {cells.index[0]}: cannot tell whether "{cell}" begins with the day or the '
        f'{alternative}. Pass --date-format, for example "{example}".'
    )


def _convert_to_datetime64(timestamps: pd.Series) -> np.ndarray:
    return timestamps.dt.tz_localize(None).to_numpy("datetime64[us]", copy=True)
