"""Thread-safe transactions on a registry file, with a writer that is cached between them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from tfusion_plugin.registry.config import RegistryConfig
from tfusion_plugin.registry.file import RegistryFile, RegistryFileError
from tfusion_plugin.registry.retention import compute_ages, set_time_unit
from tfusion_plugin.registry.writer import RegistryWriter


class Session:
    """One process's access to a registry file."""

    def __init__(self, file: RegistryFile, config: RegistryConfig, device: torch.device) -> None:
        self.file, self.config, self.device = file, config, device
        self.lock = threading.RLock()
        self._writer: RegistryWriter | None = None
        self._journal_has_deleted_rows = False

    def close(self) -> None:
        """Close the connection, and free the cached writer."""
        with self.lock:
            self._writer = None
            self.file.connection.close()

    @contextmanager
    def open_reader(self) -> Iterator[RegistryFile]:
        """Open a read transaction, which sees one snapshot of the file."""
        with self.lock, self.file.open_transaction(write=False):
            yield self.file

    @contextmanager
    def open_writer(self, expire: bool = False, evict: bool = False) -> Iterator[RegistryWriter]:
        """Open a write transaction, which with `expire` ends by deleting the expired tracklets.

        The writer is reloaded after a failed transaction, and after another process has written.
        With `evict`, it may lack old tracklets.
        """
        with self.lock:
            with self.file.open_transaction(write=True):
                writer, self._writer = self._writer, None
                if (
                    writer is None
                    or writer.data_version != self.file.run_pragma("data_version")
                    or (writer.table.evicted_id and not evict)
                ):
                    del writer  # frees its memory before the next one is loaded
                    writer = RegistryWriter(self.file, self.config, self.device, evict)
                yield writer
                if expire and writer.delete_expired(self.config.expiry_grace):
                    self._journal_has_deleted_rows = True
            self._writer = writer
            if self._journal_has_deleted_rows:
                # The transaction is committed, so neither a reader nor a full disk may fail it.
                with suppress(RegistryFileError):
                    self._journal_has_deleted_rows = not self.file.truncate_journal(wait=False)

    def apply_retention(
        self, period: float | None, unit: float | None, dry_run: bool = False
    ) -> int:
        """Store a `period` and a time `unit` in seconds, and delete and count what has expired."""
        with self.lock:
            with self.open_writer() as writer:
                if period:
                    self.file["retention"] = period
                if unit:
                    set_time_unit(writer.table, unit)
                if not dry_run:
                    return writer.delete_expired(grace=0)
                count = int((compute_ages(writer.table) > 1).sum())
                self.file.connection.rollback()
            self._writer = None
        return count

    def purge_deleted_data(self, outcome: str) -> None:
        """Rewrite the file and its journal. An error begins with `outcome`, which is committed."""
        with self.lock:
            try:
                try:
                    self.file.vacuum_database()
                finally:
                    is_truncated = self.file.truncate_journal(wait=True)
                if is_truncated:
                    return
                cause = "another process is still reading it"
            except RegistryFileError as error:
                cause = str(error.__cause__)
        raise RegistryFileError(
            f"{outcome}, but data of deleted tracks may be left in {self.file.path}, which "
            f"could not be rewritten ({cause}). Once it is idle and its disk has space for a copy, "
            f"run `tfusion registry retention {self.file.path}` to remove that data."
        )
