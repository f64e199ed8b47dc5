"""The corrections that map the stored timestamps to the common clock.

A camera's `epoch` counts how often its clock has been set during recording.
"""

import logging

import numpy as np
import pandas as pd
import torch

from tfusion_plugin.geometry.overlap import Overlaps
from tfusion_plugin.identification import make_offset_estimator
from tfusion_plugin.linking.alignment import synchronize_by_geometry
from tfusion_plugin.partition import Partition
from tfusion_plugin.registry.table import Columns, TrackletTable, hash_clocks
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.synchronization.steps import detect_clock_step
from tfusion_plugin.tracklets.tracklets import Tracklets
from tfusion_plugin.transit.traffic import Traffic

logger = logging.getLogger(__name__)


def add_clock_columns(table: TrackletTable, new: Columns) -> Columns:
    """Give `new` tracklets the latest `correction` and `epoch` of their clocks, or defaults."""
    clock, count = hash_clocks(new["camera"], new["recording"]), len(new["size"])
    new = new | {"correction": np.full(count, np.nan), "epoch": np.zeros(count, int)}
    for key in np.unique(clock):
        if len(same_clock := np.flatnonzero(table["clock"] == key)):
            for name in ("correction", "epoch"):
                new[name][clock == key] = table[name][same_clock[-1]]
    if (is_new_clock := np.isnan(new["correction"])).any():
        names = "camera", "recording", "first", "last", "correction", "epoch"
        rows = pd.DataFrame({name: np.append(table[name], new[name]) for name in names})
        clocks = rows.groupby(np.append(table["clock"], clock), sort=False).agg(
            dict.fromkeys(names, "last") | {"first": "min", "last": "max"}
        )
        for key in clocks[clocks["correction"].isna()].sort_values(["recording", "camera"]).index:
            clocks.loc[key, ["correction", "epoch"]] = _choose_default_correction(
                table, clocks.loc[key], clocks.dropna(subset="correction")
            )
        for name in ("correction", "epoch"):
            new[name][is_new_clock] = clocks.loc[clock[is_new_clock], name]
    return new


def _choose_default_correction(
    table: TrackletTable, clock: pd.Series, aligned: pd.DataFrame
) -> tuple[float, int]:
    """Choose the correction and epoch of a new `clock`, given the `aligned` ones.

    It continues its camera's last clock, or else agrees with the other cameras of its recording,
    or else has restarted and is moved far past all others.
    """
    same_camera = aligned[aligned["camera"] == clock["camera"]]
    same_recording = aligned[aligned["recording"] == clock["recording"]]
    if not len(same_camera):
        return (same_recording["correction"].median() if len(same_recording) else 0.0), 0
    epoch = same_camera["epoch"].iloc[-1]
    if table.file["dated"] or not clock["first"] <= same_camera["last"].max():
        return same_camera["correction"].iloc[-1], epoch
    if len(same_recording):
        return same_recording["correction"].median(), epoch
    duration = np.nan_to_num(clock["last"] - clock["first"])
    duration = max((aligned["last"] - aligned["first"]).max(), duration, 1)
    end = (aligned["last"] + aligned["correction"]).max()
    return end + table.config.restart_gap * duration - clock["first"], epoch


def align_clocks(
    table: TrackletTable, indices: np.ndarray, camera: np.ndarray, device: torch.device
) -> Overlaps:
    """Estimate the corrections at `indices` again, and find which `camera` indices overlap."""
    tracklets, old = table.build_tracklets(indices, camera), table["correction"][indices]
    new = old
    if len(tracklets.tracks) >= table.config.min_fit_track_count:
        new = _estimate_corrections(table, indices, tracklets, device)
    overlaps, new = synchronize_by_geometry(tracklets.shift_times(-old), new, camera.max() + 1)
    has_changed = np.abs(new - old) > 1e-6
    table.update(indices[has_changed], correction=new[has_changed])
    return overlaps


def _estimate_corrections(
    table: TrackletTable, indices: np.ndarray, tracklets: Tracklets, device: torch.device
) -> np.ndarray:
    """Estimate corrections from appearance, preserving the median correction of each timeline."""
    tracks, old = tracklets.tracks, table["correction"][indices]
    # After a clock step, the raw timestamps are known to be wrong.
    initial = np.where(table["epoch"][indices] > 0, old, 0)
    start, end = table["first"][indices] + initial, table["last"][indices] + initial
    recording = table["recording"][indices[tracks.first_item]].astype(str)
    by_track = Sightings(
        np.ones((len(tracks), 1)),
        tracklets.camera[tracks.first_item],
        (start[tracks.first_item] + end[tracks.last_item]) / 2,
        recording if len(np.unique(recording)) > 1 else None,
    )
    offset, timeline = make_offset_estimator(device, 0)(by_track, tracklets.pool_features(tracks))
    new = offset[tracks.label] + initial
    by_timeline = pd.Series(old - new).groupby(timeline[tracks.label])
    return new + by_timeline.transform("quantile", 0.5, "lower").to_numpy()


def correct_clock_step(
    table: TrackletTable, indices: np.ndarray, tracklets: Tracklets, people: Partition
) -> bool:
    """Correct one clock step among the `tracklets` at `indices`. Return whether there was one."""
    tracks = tracklets.tracks
    step = detect_clock_step(Traffic.from_tracklets(tracklets), people.label[tracks.first_item])
    if not step:
        return False
    shifted = indices[np.isin(tracks.label, step.tracks)]
    camera = table["camera"][shifted[0]]
    epoch = table["epoch"][table["camera"] == camera].max() + 1
    table.update(shifted, correction=table["correction"][shifted] + step.correction, epoch=epoch)
    logger.warning("The clock of camera %s was set by %+.0f, and is corrected.", camera, step.size)
    return True


def label_timelines(table: TrackletTable, order: np.ndarray) -> np.ndarray:
    """Number the runs of the tracklets at `order`, sorted by start, between clock restarts."""
    if table.file["dated"] or len(set(table["recording"][order])) < 2:
        return np.zeros(len(order), int)
    first = pd.Series(table["first"][order]).groupby(table["clock"][order])
    min_gap = table.config.restart_gap / 10 * (first.max() - first.min()).max()
    return (np.diff(table.aligned_start[order], prepend=np.nan) > min_gap).cumsum()
