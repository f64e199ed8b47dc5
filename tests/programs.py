"""Locates the external programs that some tests run."""

import os
import shutil

import pytest


def require_program(*names: str) -> str:
    """Return the path of the first of `names` that is on PATH.

    If there is none, the test is skipped, or it fails if TFUSION_REQUIRE_PROGRAMS is set.
    """
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    reason = f"{' or '.join(names)} is not on PATH. .ci/run installs it."
    if os.environ.get("TFUSION_REQUIRE_PROGRAMS"):
        pytest.fail(reason)
    pytest.skip(reason)
