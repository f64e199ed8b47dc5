"""Parses the names of the time zones in which a site's UTC date-times are shown."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from tfusion_plugin.errors import InputError

_OFFSET_PATTERN = r"(?:UTC)?([+-])([01]\d|2[0-3])(?::?([0-5]\d))?"


def parse_time_zone(name: str) -> tzinfo:
    """Parse a UTC offset such as "+09:00" or "UTC+09:00", or an IANA name such as "Asia/Tokyo".

    `str()` of the result is the zone's canonical name, which this function accepts too.

    Raises:
        InputError: If `name` is neither.
    """
    if match := re.fullmatch(_OFFSET_PATTERN, name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InputError(
            f"The time zone {name!r} is unknown. Give an offset like +09:00, or a name like "
            "Asia/Tokyo."
        ) from error


def get_time_zone_name(time: datetime) -> str:
    """Return the IANA name of the zone of an aware `time`, or else that of its offset."""
    minutes = (time.utcoffset() or timedelta()) // timedelta(minutes=1)
    return getattr(time.tzinfo, "key", None) or str(timezone(timedelta(minutes=minutes)))
