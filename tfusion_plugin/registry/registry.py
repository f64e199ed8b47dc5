"""Registry: one persistent identity for each person of a site."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from tfusion_plugin.device import Device, choose_device
from tfusion_plugin.linking.answers import parse_corrections
from tfusion_plugin.linking.identities import Identities
from tfusion_plugin.linking.known import Known, expand_known_names
from tfusion_plugin.registry.config import RegistryConfig
from tfusion_plugin.registry.file import RegistryFile
from tfusion_plugin.registry.reading import load_interval, read_changes, read_identities
from tfusion_plugin.registry.retention import (
    Period,
    get_period,
    get_time_unit,
    parse_period,
    parse_time_unit,
)
from tfusion_plugin.registry.session import Session
from tfusion_plugin.registry.validation import check_storable
from tfusion_plugin.sightings import Sightings


class Registry:
    """The tracklets and identities of one site, in an SQLite file.

    Any number of processes and threads may use one file. `len(registry)` counts the people's
    tracks. Each stored tracklet has a `row` number that never changes.

    Args:
        path: The SQLite file.
        retention: A new retention period, in seconds or as text such as `7days`. A new file keeps
            its tracklets forever.
        time_unit: The unit of numeric times, such as `s`, `ms` or `25fps`. Until it is set,
            tracklets with numeric times age only from when they were added.
        timeout: Seconds to wait for another writer: 30 by default, and `math.inf` for no limit.
        create: Whether a missing file is created.
        device: Where nearest neighbours are searched.
        config: Hyperparameters in place of the defaults.

    Raises:
        InputError: If `path` is not a usable registry, or `retention` or `time_unit` is invalid.

    Examples:
        >>> import tempfile
        >>> people = Sightings([[1, 0], [0, 1]], camera=["door", "door"], time=[0, 0], track=[1, 2])
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     with Registry(f"{directory}/site.db") as registry:
        ...         sorted(registry.add(people).tolist())
        [0, 1]
    """

    def __init__(
        self,
        path: str | Path,
        *,
        retention: Period | None = None,
        time_unit: float | str | None = None,
        timeout: float | None = None,
        create: bool = True,
        device: Device = "auto",
        config: RegistryConfig | None = None,
    ) -> None:
        period = None if retention is None else parse_period(retention)
        unit = None if time_unit is None else parse_time_unit(time_unit)
        config, device = config or RegistryConfig(), choose_device(device)
        file = RegistryFile(Path(path), create, config.lock_timeout, timeout)
        self._session = Session(file, config, device)
        if period or unit:
            self._set_retention(period, unit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        with self._session.open_reader() as file:
            query = "SELECT DISTINCT track, identity FROM tracks WHERE identity >= 0"
            return file.connection.execute(f"SELECT count(*) FROM ({query})").fetchone()[0]

    def close(self) -> None:
        """Close the file, and free the cached tracklets."""
        self._session.close()

    def add(self, sightings: Sightings, known: Known = None) -> np.ndarray:
        """Store and link sightings. Those that are already stored change nothing.

        Args:
            sightings: N sightings.
            known: Names for some of them, as `identify` takes them.

        Returns:
            Each sighting's current identity, shape [N], or -1 for a static false positive or a
            fragment. The identities are committed to disk.

        Raises:
            InputError: If the features or times are incompatible with the stored ones, one
                tracklet gets two names, or the file cannot be written. Nothing is stored then.
        """
        return self.insert(sightings, known)[0]

    def insert(self, sightings: Sightings, known: Known = None) -> tuple[np.ndarray, np.ndarray]:
        """Do what `add` does, and also return where each sighting is stored.

        Args:
            sightings: N sightings.
            known: Names for some of them, as `identify` takes them.

        Returns:
            Each sighting's identity and the `row` of its tracklet, both of shape [N].

        Raises:
            InputError: As `add` does.
        """
        check_storable(sightings)
        name = expand_known_names(known, len(sightings))
        if not len(sightings):
            return np.empty(0, np.int64), np.empty(0, np.int64)
        with self._session.open_writer(expire=True) as writer:
            return writer.add(sightings, name)

    def name(self, known: Mapping[int, Any]) -> None:
        """Name stored tracklets, and link again. One name is one person, and two names are two.

        Args:
            known: A name for each `row`, as `read` gives it. An empty name removes the stored one.

        Raises:
            InputError: If a `row` does not exist.
        """
        with self._session.open_writer() as writer:
            writer.set_names([*known], expand_known_names([*known.values()], len(known)))

    def correct(self, corrections: pd.DataFrame) -> None:
        """Store corrections, which later refits respect, and repair the identities that they name.

        Args:
            corrections: Lines with any of the columns `answer`, `row`, `other_row`, `identity`,
                `other_identity` and `name`, as `identify` takes them. The rows are those that
                `read_all` gives.

        Raises:
            InputError: If a line is invalid, or its row or identity does not exist. Nothing is
                stored then.
        """
        corrections = parse_corrections(corrections, "`corrections`")
        with self._session.open_writer() as writer:
            writer.apply_corrections(corrections)

    def read(self, start: Any = None, end: Any = None) -> tuple[Sightings, Identities]:
        """Read the people's tracklets in a time interval.

        Args:
            start: Tracklets that ended before this time are left out.
            end: Tracklets that began after this time are left out.

        Returns:
            One sighting for each tracklet, sorted by start, and their identities, whose `tracks`
            table has the additional column `row`.

        Raises:
            InputError: If `start` or `end` is not in the format of the stored times.
        """
        return self._read_interval(start, end, include_non_people=False)[:2]

    def read_all(
        self, start: Any = None, end: Any = None
    ) -> tuple[Sightings, Identities, np.ndarray]:
        """Do what `read` does, and append the tracklets of identity -1.

        Args:
            start: Tracklets that ended before this time are left out.
            end: Tracklets that began after this time are left out.

        Returns:
            N sightings, their identities, and the `row` of each, shape [N].

        Raises:
            InputError: As `read` does.
        """
        return self._read_interval(start, end, include_non_people=True)

    def names(self) -> pd.Series:
        """Read the names.

        Returns:
            The name of each identity that has one, indexed by identity.
        """
        with self._session.open_reader() as file:
            query = "SELECT DISTINCT identity, name FROM tracks WHERE name != '' AND identity >= 0"
            return pd.Series(dict(file.connection.execute(query)), dtype=object)

    def changes(self, after: int = 0) -> pd.DataFrame:
        """Read the log of the tracklets whose identity has changed.

        Args:
            after: Only changes with a higher `change` number are returned.

        Returns:
            The columns `change`, `at`, `kind`, `old`, `new`, `row`, `camera`, `recording`, `track`
            and `first_seen`. `kind` is `joined` if the `old` identity ceased, and else `parted`.
        """
        with self._session.open_reader() as file:
            return read_changes(file, after)

    def erase(self, identity: int) -> int:
        """Delete one person and the model that was fitted on them, and rewrite the file.

        Args:
            identity: The person's identity, or -1 for all static false positives and fragments.

        Returns:
            The number of deleted tracklets.

        Raises:
            InputError: If the identity does not exist, or the file cannot be rewritten.
        """
        with self._session.open_writer() as writer:
            count = writer.erase_identity(identity)
        self._session.purge_deleted_data(f"Identity {identity} is erased ({count} tracks)")
        return count

    def back_up(self, destination: str | Path) -> None:
        """Write a consistent copy that only its owner can read, even while others write.

        Args:
            destination: The path of the copy.

        Raises:
            InputError: If `destination` exists or cannot be written.
        """
        with self._session.lock:
            self._session.file.write_copy(Path(destination))

    @property
    def network(self) -> str | None:
        """The fingerprint of the network that made the features, or None if it is unknown."""
        with self._session.open_reader() as file:
            return file["network"]

    @property
    def time_unit(self) -> float | None:
        """The seconds in one unit of the stored times, or None if that is unknown."""
        with self._session.open_reader() as file:
            return None if np.isnan(seconds := get_time_unit(file)) else seconds

    @property
    def retention(self) -> float:
        """The retention period in seconds. Setting it deletes the older tracklets at once."""
        with self._session.open_reader() as file:
            return get_period(file)

    @retention.setter
    def retention(self, period: Period) -> None:
        self._set_retention(parse_period(period), None)

    def expire(
        self,
        retention: Period | None = None,
        *,
        time_unit: float | str | None = None,
        dry_run: bool = False,
    ) -> int:
        """Delete the tracklets that are past the retention period, and rewrite the file.

        Args:
            retention: A new period, which is set first.
            time_unit: A new unit of numeric times, which is set first.
            dry_run: Only count the tracklets, and change neither them nor the settings.

        Returns:
            The number of expired tracklets.

        Raises:
            InputError: If `retention` or `time_unit` is invalid, or the file cannot be rewritten.
        """
        period = None if retention is None else parse_period(retention)
        unit = None if time_unit is None else parse_time_unit(time_unit)
        count = self._session.apply_retention(period, unit, dry_run)
        if not dry_run:
            outcome = f"The retention is applied and {count} expired tracks are deleted"
            self._session.purge_deleted_data(outcome)
        return count

    def _set_retention(self, period: float | None, unit: float | None) -> None:
        if count := self._session.apply_retention(period, unit):
            self._session.purge_deleted_data(f"{count} expired tracks are deleted")

    def _read_interval(
        self, start: Any, end: Any, include_non_people: bool
    ) -> tuple[Sightings, Identities, np.ndarray]:
        with self._session.open_reader() as file:
            table = load_interval(file, self._session.config, start, end)
            return read_identities(table, self._session.device, include_non_people)
