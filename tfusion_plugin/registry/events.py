"""The events of a live linker, as dictionaries that can be written as JSON."""

import json
from typing import Any

import numpy as np

from tfusion_plugin.registry.file import RegistryFile
from tfusion_plugin.registry.keyframes import OpenTrack, find_last_tracklets
from tfusion_plugin.registry.reading import convert_to_times, read_changes
from tfusion_plugin.registry.table import NO_PERSON, TrackletTable

Event = dict[str, Any]


def get_last_change(file: RegistryFile) -> int:
    """Get the number of the latest change, or 0."""
    return file.connection.execute("SELECT coalesce(max(id), 0) FROM changes").fetchone()[0]


def read_change_events(file: RegistryFile, after: int) -> list[Event]:
    """Read the changes with a higher number than `after`, as `joined` and `parted` events."""
    if get_last_change(file) <= after:
        return []
    changes = read_changes(file, after).drop(columns="at").rename(columns={"kind": "event"})
    return json.loads(changes.to_json(orient="records", date_format="iso", date_unit="us"))


def build_provisional_events(
    table: TrackletTable, tracks: list[OpenTrack], probability: dict[int, float]
) -> list[Event]:
    """Report each track whose identity or name differs from what was last reported."""
    events, named = [], np.flatnonzero(table["name"] != "")
    names = dict(zip(table["identity"][named].tolist(), table["name"][named], strict=True))
    names.pop(NO_PERSON, None)
    for track, index in zip(tracks, find_last_tracklets(table, tracks).tolist(), strict=True):
        if index < 0:
            continue
        identity = int(table["identity"][index])
        if track.reported != (state := (identity, names.get(identity, ""))):
            track.reported = state
            time = convert_to_times(table.file, np.array([track.timestamp]))[0]
            event = {"event": "provisional", **track.labels, "identity": identity}
            event["probability"] = round(probability.get(track.row_ids[-1], 1.0), 3)
            event["time"] = str(time) if table.file["dated"] else float(time)
            events.append(event | ({"name": state[1]} if state[1] else {}))
    return events


def build_track_events(table: TrackletTable, track: OpenTrack) -> list[Event]:
    """Report an ended track, with one event for each identity among its stored tracklets."""
    rows: dict[int, list[int]] = {}
    query = (
        "SELECT identity, id FROM tracks WHERE id IN (SELECT value FROM json_each(?)) ORDER BY 2"
    )
    for identity, row_id in table.file.connection.execute(query, [json.dumps(track.row_ids)]):
        rows.setdefault(identity, []).append(row_id)
    return [
        {"event": "track", **track.labels, "identity": identity, "rows": row_ids}
        for identity, row_ids in rows.items()
    ]
