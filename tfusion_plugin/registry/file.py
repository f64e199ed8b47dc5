"""The connection to a registry's SQLite file: settings, transactions and error messages."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tfusion_plugin.errors import InputError
from tfusion_plugin.registry.schema import (
    APPLICATION_ID,
    VERSION,
    VERSION_1_SCHEMA,
    VERSION_2_ADDITIONS,
    VERSION_2_MIGRATION,
)
from tfusion_plugin.storage.atomic import check_writable, write_atomically

logger = logging.getLogger(__name__)

POLL_INTERVAL = 0.02
"""Seconds between two attempts to acquire a lock."""
PRAGMAS = {
    "synchronous": "FULL",
    "secure_delete": "ON",
    "foreign_keys": "ON",
    "temp_store": "MEMORY",  # otherwise VACUUM leaves a copy of the data in a temporary file
    "journal_size_limit": 2**23,
}
NOT_A_REGISTRY = "is not a registry. Give the path of a registry, or of a file that does not exist"


class RegistryFileError(InputError):
    """The file is locked, corrupt or not writable, regardless of the sightings that are added."""


def is_registry(path: str | Path) -> bool:
    """Check a file's header. This process must not have it open: closing it releases its locks."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        header = file.read(72)
    return header.startswith(b"SQLite format 3\0") and header[68:] == APPLICATION_ID


class RegistryFile:
    """One connection in WAL mode, in which readers never block and writers are serialized.

    `file[key]` gets or sets a value of the `settings` table. A missing key gives None.

    Args:
        path: The SQLite file.
        create: Whether a missing file is created.
        lock_timeout: Seconds to wait for any lock.
        write_timeout: Seconds to wait for another writer, if that differs from `lock_timeout`.
    """

    def __init__(
        self, path: Path, create: bool, lock_timeout: float, write_timeout: float | None = None
    ) -> None:
        self.path, self._lock_timeout = path, lock_timeout
        self._write_timeout = lock_timeout if write_timeout is None else write_timeout
        if not os.path.isfile(path):
            if not create:
                raise InputError(f"There is no registry {path}. Create it with `link --registry`.")
            check_writable(path)
        with self._translate_errors():
            if create and not (path.exists() and path.stat().st_size):
                _create_private_file(path.resolve())
            self.connection = sqlite3.connect(
                path.absolute(), timeout=lock_timeout, isolation_level=None, check_same_thread=False
            )
            try:
                self._initialize_schema(create)
            except BaseException:
                self.connection.close()
                raise

    def __getitem__(self, key: str) -> Any:
        row = self.connection.execute("SELECT value FROM settings WHERE key = ?", [key]).fetchone()
        return row and row[0]

    def __setitem__(self, key: str, value: Any) -> None:
        if value != self[key]:
            self.connection.execute("REPLACE INTO settings VALUES (?, ?)", [key, value])

    def run_pragma(self, pragma: str) -> Any:
        """Execute `PRAGMA <pragma>`, and return the first value of its result."""
        return self.connection.execute(f"PRAGMA {pragma}").fetchone()[0]

    @contextmanager
    def open_transaction(self, write: bool) -> Iterator[None]:
        """Commit to disk on exit, or roll back on an error. A reader sees one snapshot."""
        with self._translate_errors(), self.connection:
            if not write:
                self.connection.execute("BEGIN")
            elif not self._poll_until(
                self._try_begin, min(self._write_timeout, self._lock_timeout)
            ):
                if (remaining := self._write_timeout - self._lock_timeout) > 0:
                    logger.warning("Waiting for another process that writes to %s.", self.path)
                if not self._poll_until(self._try_begin, remaining):
                    raise sqlite3.OperationalError("database is locked")
            yield

    def vacuum_database(self) -> None:
        """Rewrite the file, because page splits leave copies that `secure_delete` misses."""
        with self._translate_errors():
            self.connection.execute("VACUUM")

    def truncate_journal(self, wait: bool) -> bool:
        """Empty the journal, which contains old pages. Return False if a reader needs them."""
        with self._translate_errors():
            return self._poll_until(
                lambda: not self.run_pragma("wal_checkpoint(TRUNCATE)"), self._lock_timeout * wait
            )

    def write_copy(self, destination: Path) -> None:
        """Write a consistent copy that only its owner can read."""
        if os.path.lexists(destination):
            raise InputError(f"{destination} exists. Give a new path, or remove the file first.")
        with write_atomically(destination) as copy:
            os.chmod(copy.name, 0o600)
            try:
                self.connection.execute("VACUUM INTO ?", [copy.name])
            except sqlite3.DatabaseError as error:
                raise OSError(error) from error

    def _poll_until(self, attempt: Callable[[], bool], timeout: float) -> bool:
        """Retry `attempt` for `timeout` seconds. SQLite's busy handler would block signals."""
        deadline = time.monotonic() + timeout
        self.run_pragma("busy_timeout = 0")
        try:
            while not (succeeded := attempt()) and time.monotonic() < deadline:
                time.sleep(POLL_INTERVAL)
        finally:
            self.run_pragma(f"busy_timeout = {self._lock_timeout * 1000:.0f}")
        return succeeded

    def _try_begin(self) -> bool:
        try:
            self.connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise
        return self.connection.in_transaction

    def _initialize_schema(self, create: bool) -> None:
        """Create or migrate the tables. Each condition is checked again under the write lock."""
        for name, value in PRAGMAS.items():
            self.connection.execute(f"PRAGMA {name} = {value}")
        if create and self._is_empty():
            self.connection.execute("PRAGMA page_size = 8192")
            with self.open_transaction(write=True):
                if self._is_empty():
                    self._execute_script(VERSION_1_SCHEMA)
                    self.connection.execute(f"PRAGMA application_id = 0x{APPLICATION_ID.hex()}")
                    self.connection.execute("PRAGMA user_version = 1")
        if self.run_pragma("application_id") != int(APPLICATION_ID.hex(), 16):
            raise InputError(f"{self.path} {NOT_A_REGISTRY}.")
        if (version := self.run_pragma("user_version")) > VERSION:
            raise InputError(
                f"{self.path} is a registry of version {version}, and this release reads up to "
                f"{VERSION}. Upgrade tfusion_plugin."
            )
        self.run_pragma("journal_mode = WAL")
        query = "SELECT 1 FROM sqlite_schema WHERE name = 'answers'"
        if version < VERSION or not self.connection.execute(query).fetchone():
            with self.open_transaction(write=True):
                if self.run_pragma("user_version") < VERSION:
                    self._execute_script(VERSION_2_MIGRATION)
                self._execute_script(VERSION_2_ADDITIONS)

    def _execute_script(self, script: str) -> None:
        """Execute statements in the open transaction, which `executescript` would commit."""
        for statement in script.split(";"):
            self.connection.execute(statement)

    def _is_empty(self) -> bool:
        return not (self.run_pragma("schema_version") or self.run_pragma("application_id"))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise SQLite's and the operating system's errors as a `RegistryFileError` with a fix."""
        try:
            yield
        except sqlite3.ProgrammingError, sqlite3.IntegrityError:
            raise
        except (sqlite3.DatabaseError, OSError) as error:
            if "locked" in str(error):
                reason = "is locked by another writer. Try again when it has finished"
            elif "not a database" in str(error):
                reason = NOT_A_REGISTRY
            elif "malformed" in str(error):
                reason = "is corrupt. Restore it from a backup"
            else:
                reason = (
                    f"cannot be used ({error}). No identity is lost: "
                    "check the free space, and the permissions of the file and its directory"
                )
            raise RegistryFileError(f"{self.path} {reason}.") from error


def _create_private_file(path: Path) -> None:
    """Create an empty file of mode 0600. SQLite gives its journal the same mode."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.chmod(0o600)
