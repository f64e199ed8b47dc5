"""Atomic file writes that keep the permissions of the file that they replace."""

import json
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tfusion_plugin.errors import InputError

TABLE_SUFFIXES = ".csv", ".tsv", ".txt"

_TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextmanager
def write_atomically(path: str | Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete and synced to disk.

    If `path` is a symbolic link, its target is replaced. The owner and mode are preserved. A failed
    or interrupted write removes the temporary file and any directory created for it.
    """
    check_writable(Path(path))
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
    new_directories = [directory for directory in target.parents if not os.path.exists(directory)]
    try:
        with _exit_on_signals():
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                with _create_with_permissions(target, temporary_path) as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                temporary_path.replace(target)
            except BaseException:
                for remove in (
                    temporary_path.unlink,
                    *(directory.rmdir for directory in new_directories),
                ):
                    with suppress(OSError):
                        remove()
                raise
    except OSError as error:
        raise InputError(
            f"{path}: cannot write it ({error.strerror or error}). "
            "Choose a writable place with free space."
        ) from error


def _create_with_permissions(template_path: Path, path: Path) -> BinaryIO:
    """Create `path` with the owner and mode of `template_path`, never briefly more permissive."""
    if not template_path.exists() or os.name != "posix":
        return path.open("xb")
    status = template_path.stat()
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, status.st_mode & 0o600)
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # changing the owner needs privileges
            os.fchown(descriptor, *owner)
    same_group = os.fstat(descriptor).st_gid == status.st_gid
    with suppress(OSError):  # some file systems have no modes
        os.fchmod(descriptor, status.st_mode & (0o777 if same_group else 0o707))
    return os.fdopen(descriptor, "wb")


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Convert unhandled SIGTERM and SIGHUP to SystemExit, so that cleanup code runs."""
    is_main = threading.current_thread() is threading.main_thread()
    unhandled = [
        n for n in _TERMINATION_SIGNALS if is_main and signal.getsignal(n) == signal.SIG_DFL
    ]
    try:
        for number in unhandled:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def write_text(text: str, path: Path) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path) as file:
        file.write(text.encode(errors="replace"))


def write_json(content: Any, path: Path) -> None:
    """Write `content` to `path` atomically, as indented JSON."""
    write_text(json.dumps(content, indent=2) + "\n", path)


def check_writable(path: Path, *sources: Path) -> None:
    """Raise InputError if `path` is not a writable file path, or is one of `sources`."""
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not os.path.isfile(target):
        raise InputError(f"{path} is a directory or a device, not a file. Name a file to write.")
    if os.path.exists(target) and any(os.path.exists(s) and target.samefile(s) for s in sources):
        raise InputError(f"{path} is the input itself. Name another file to write.")
    directory = next(parent for parent in target.parents if os.path.exists(parent))
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise InputError(f"{path}: cannot write into {directory}. Choose a writable place.")
