"""Read a registry as `Sightings`, `Identities` and a table of changes."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from tfusion_plugin.data.timestamps import parse_timestamps
from tfusion_plugin.errors import InputError
from tfusion_plugin.linking.confidence import estimate_confidences
from tfusion_plugin.linking.identities import Identities, Linkage, group_into_tracks
from tfusion_plugin.linking.people import BLOCK_SIZE
from tfusion_plugin.linking.visits import has_times_in_seconds
from tfusion_plugin.partition import Partition
from tfusion_plugin.registry.clocks import label_timelines
from tfusion_plugin.registry.config import RegistryConfig
from tfusion_plugin.registry.file import RegistryFile
from tfusion_plugin.registry.model import RegistryModel
from tfusion_plugin.registry.retention import compute_ages
from tfusion_plugin.registry.table import NO_PERSON, TrackletTable
from tfusion_plugin.sightings import Sightings, convert_to_timestamps


def load_interval(
    file: RegistryFile, config: RegistryConfig, start: Any, end: Any
) -> TrackletTable:
    """Load the tracklets that overlap the time from `start` to `end`. None is unbounded."""
    bounds = {"last >= ?": start, "first <= ?": end}
    bounds = {sql: _parse_time(file, time) for sql, time in bounds.items() if time is not None}
    return TrackletTable(file, config, " AND ".join(["1", *bounds]), tuple(bounds.values()))


def read_identities(
    table: TrackletTable, device: torch.device, include_non_people: bool
) -> tuple[Sightings, Identities, np.ndarray]:
    """Read the unexpired tracklets, sorted by start, with their identities and their ids [N].

    With `include_non_people`, the tracklets of identity -1 follow the others.
    """
    order = table.sort_by_start()
    order = order[compute_ages(table)[order] <= 1]
    is_person = table["identity"][order] != NO_PERSON
    order, non_people = order[is_person], order[~is_person & include_non_people]
    identity, indices = table["identity"][order], np.append(order, non_people)
    tracks = group_into_tracks(table.build_tracklets(order, with_features=False), identity)
    first, last = order[tracks.first_item], order[tracks.last_item]
    columns = {
        "row": table["id"][first],
        "identity": table["identity"][first],
        "camera": table["camera"][first].astype(str),
        "first_seen": convert_to_times(table.file, table["first"][first]),
        "last_seen": convert_to_times(table.file, table["last"][last]),
        "start": table.aligned_start[first],
        "end": (table["last"] + table["correction"])[last],
        "timeline": label_timelines(table, order)[tracks.first_item],
    }
    confidence, linkage = np.empty(0), None
    if len(order):
        if (model := RegistryModel.load(table.file)) is None:
            window = order[-table.config.refit_window :]
            model = RegistryModel.fit(table, window, device, align=False)[0]
        model.index(table, indices)
        confidence = _estimate_confidences(table, model, order, device)
        linkage = _build_linkage(table, model, indices)
    track = np.append(tracks.label, np.full(len(non_people), -1))
    sightings = _build_sightings(table, indices)
    identities = Identities(
        table["identity"][indices],
        track,
        pd.DataFrame(columns),
        confidence,
        linkage=linkage,
        is_seconds=has_times_in_seconds(sightings),
    )
    return sightings, identities, table["id"][indices]


def read_changes(file: RegistryFile, after: int) -> pd.DataFrame:
    """Read the changes whose id exceeds `after`, each with its tracklet's labels."""
    query = """
        SELECT changes.id AS change, at, kind, old, new, tracks.id AS row, camera, recording,
            tracker AS track, first AS first_seen
        FROM changes JOIN tracks ON tracks.id = changes.track WHERE changes.id > ? ORDER BY 1
    """
    changes = pd.read_sql(query, file.connection, params=(int(after),))
    return changes.assign(
        at=pd.to_datetime(changes["at"].astype(float).round(), unit="s", utc=True),
        first_seen=convert_to_times(file, changes["first_seen"].to_numpy(float)),
    )


def convert_to_times(file: RegistryFile, timestamps: np.ndarray) -> np.ndarray:
    """Convert stored `timestamps` to date-times, if the registry was given date-times."""
    if not file["dated"]:
        return timestamps
    dates = pd.to_datetime(timestamps.ravel(), unit="s").round("us")
    return dates.to_numpy("datetime64[us]").reshape(timestamps.shape)


def _build_sightings(table: TrackletTable, indices: np.ndarray) -> Sightings:
    """Build one sighting for each tracklet, without the optional columns that are all empty."""
    file = table.file
    span = convert_to_times(file, np.stack([table["first"][indices], table["last"][indices]], 1))
    texts = {
        "recording": table["recording"][indices],
        "track": table["tracker"][indices],
        "path": np.array(table.fetch_column("path", indices)),
    }
    columns: dict[str, Any] = {
        name: text.astype(str) for name, text in texts.items() if (text != "").any()
    }
    if (box := np.frombuffer(b"".join(table.fetch_column("box", indices)), "<f4")).any():
        columns["box"] = box.reshape(-1, 4)
    if ((frame := np.array(table.fetch_column("frame", indices), int)) >= 0).any():
        columns["frame"] = frame
    features = table["features"][indices].reshape(len(indices), file["width"] or 1)
    zoned = None if file["zoned"] is None else bool(file["zoned"])
    columns["time_zone"] = file["time_zone"]
    camera, network = table["camera"][indices].astype(str), file["network"]
    return Sightings(
        features, camera, span[:, 0], span=span, network=network, zoned=zoned, **columns
    )


def _build_linkage(table: TrackletTable, model: RegistryModel, indices: np.ndarray) -> Linkage:
    by_start = table.aligned_start[indices].argsort(kind="stable")
    tracklets = table.build_tracklets(indices[by_start], table["camera_index"][indices[by_start]])
    cameras = np.array([key.rpartition("/")[0] for key in model.camera_keys.tolist()] + [""])
    clusters = Partition.from_labels(table["cluster"][indices[by_start]])
    return Linkage(tracklets, clusters, by_start.argsort(), model.linker, cameras)


def _parse_time(file: RegistryFile, time: Any) -> float:
    """Convert a number, a date-time, or text for either, to a timestamp of the file."""
    try:
        times = parse_timestamps(pd.Series([str(time)]))
    except InputError:
        times = np.array([np.nan])
    if np.isnan(times[0]) or file["dated"] not in (None, times.dtype.kind == "M"):
        expected = "a date-time like 2026-03-16T09:00" if file["dated"] else "a number"
        raise InputError(f"{str(time)!r} is not a valid time for {file.path}. Give {expected}.")
    return float(convert_to_timestamps(times)[0])


def _estimate_confidences(
    table: TrackletTable, model: RegistryModel, order: np.ndarray, device: torch.device
) -> np.ndarray:
    """Estimate each identity's confidence, as its minimum over blocks of the tracklets."""
    identity, confidence = table["identity"][order], np.empty(len(order))
    for block in np.array_split(np.arange(len(order)), len(order) // BLOCK_SIZE + 1):
        posterior = model.build_posterior(table, order, block, device)
        people = Partition.from_labels(identity[block])
        is_person = np.ones(len(people), bool)
        confidence[block] = estimate_confidences(posterior, people, is_person)[people.label]
    return pd.Series(confidence).groupby(identity).min().to_numpy()
