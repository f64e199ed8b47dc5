"""The exception for invalid user input, and formatting for its messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MAX_LISTED_ERRORS = 20


class InputError(ValueError):
    """An invalid argument, file or configuration value.

    The message names the cause and the fix. The `tfusion` command prints it without a traceback and
    exits with status 2.
    """


def format_error_list(errors: Sequence[str]) -> str:
    """Format up to `MAX_LISTED_ERRORS` errors as indented lines, to append to a message."""
    remainder = [f"… and {len(errors) - MAX_LISTED_ERRORS:,} more"] * (
        len(errors) > MAX_LISTED_ERRORS
    )
    return "".join(f"\n  {error}" for error in [*errors[:MAX_LISTED_ERRORS], *remainder])


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return the entry of `valid_names` that is most similar to a mistyped `name`."""
    return get_close_matches(name, valid_names, n=1, cutoff=0)[0]
