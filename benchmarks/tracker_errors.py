"""Simulated tracker and detector errors, for tests and benchmarks."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from tfusion_plugin.sightings import Sightings

TrackerError = Callable[[Sightings, np.random.Generator], Sightings]
"""Takes sightings with numeric times, tracks and people."""


def subsample_frames(site: Sightings, rng: np.random.Generator) -> Sightings:
    """Keep every tenth row of each track."""
    return site.take(
        _tabulate_rows(site).groupby("id").cumcount().sort_index().to_numpy() % 10 == 0
    )


def remove_track_ids(site: Sightings, rng: np.random.Generator) -> Sightings:
    return replace(site, track=None)


def restart_ids(site: Sightings, rng: np.random.Generator) -> Sightings:
    """Split each camera's recording into six files, and restart the ids in each."""
    rows = _tabulate_rows(site)
    return replace(
        site, track=_number_tracks(rows, [rows["camera"], pd.cut(rows["time"], 6).cat.codes])
    )


def wrap_ids(site: Sightings, rng: np.random.Generator) -> Sightings:
    """Number each camera's tracks modulo 16."""
    rows = _tabulate_rows(site)
    return replace(site, track=_number_tracks(rows, [rows["camera"]]) % 16)


def reuse_ids(site: Sightings, rng: np.random.Generator) -> Sightings:
    """Give a tenth of the tracks the id of their camera's previous track, if that has ended."""
    rows = _tabulate_rows(site)
    tracks = rows.groupby(["camera", "id"], sort=False)["time"].agg(["min", "max"]).reset_index()
    previous = tracks.groupby("camera").shift()
    is_reused = (tracks["min"] > previous["max"]) & (rng.random(len(tracks)) < 0.1)
    new_id = previous["id"].where(is_reused, tracks["id"]).set_axis(tracks["id"])
    return replace(site, track=rows["id"].map(new_id).sort_index().to_numpy(int))


def fragment_tracks(site: Sightings, rng: np.random.Generator) -> Sightings:
    """Give a third of the tracks a new id at their median time."""
    rows = _tabulate_rows(site).sort_index()
    is_second_half = rows["time"] > rows.groupby("id")["time"].transform("median")
    is_fragmented = (rng.random(rows["id"].max() + 1) < 1 / 3)[rows["id"]]
    return replace(site, track=(2 * rows["id"] + (is_second_half & is_fragmented)).to_numpy())


def add_poster(site: Sightings, rng: np.random.Generator, frames: int = 1000) -> Sightings:
    """Add a static false positive with `person` -1 to one camera, over the whole recording."""
    row = site.take(np.full(frames, rng.integers(len(site))))
    dimension = site.features.shape[1]
    embedding = site.features[rng.integers(len(site), size=dimension), np.arange(dimension)]
    noise = (
        0.2 * np.linalg.norm(embedding) * rng.standard_normal((frames, dimension)) / dimension**0.5
    )
    timestamps, missing_id = site.get_timestamps(), np.full(frames, -1)
    time = np.linspace(timestamps.min(), timestamps.max(), frames)
    poster = replace(
        row, features=embedding + noise, time=time, track=missing_id, person=missing_id
    )
    return Sightings.concatenate([site, poster])


def _tabulate_rows(site: Sightings) -> pd.DataFrame:
    """Return the rows sorted by time, with a distinct `id` for each track of each camera."""
    rows = pd.DataFrame({"camera": site.camera, "track": site.track, "time": site.get_timestamps()})
    return rows.assign(id=rows.groupby(["camera", "track"]).ngroup()).sort_values("time")


def _number_tracks(rows: pd.DataFrame, files: list[pd.Series]) -> np.ndarray:
    """Number the tracks from 0 in each file, in order of appearance."""
    track_id = rows.groupby(files)["id"].transform(lambda ids: pd.factorize(ids)[0])
    return track_id.sort_index().to_numpy()


TRACKER_ERRORS: dict[str, TrackerError] = {
    "a tenth of the frames": subsample_frames,
    "no tracks": remove_track_ids,
    "ids restart": restart_ids,
    "ids wrap": wrap_ids,
    "ids jump": reuse_ids,
    "fragments": fragment_tracks,
    "a poster": add_poster,
}
