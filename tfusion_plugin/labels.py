"""Integer codes for cameras, clocks and tracks that do not depend on the order of the rows."""

import numpy as np

from tfusion_plugin.columns import find_missing_labels
from tfusion_plugin.sightings import Sightings

MAX_KEYFRAME_COUNT = 10
"""The number of rows that represent a track. More frames add cost but no independent evidence."""


def encode_labels(names: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each value's index in `names`, comparing as text, or -1 if it is absent."""
    index_by_label = {name: code for code, name in enumerate(names.astype(str).tolist())}
    distinct, inverse = np.unique(values, return_inverse=True)
    return np.array([index_by_label.get(name, -1) for name in distinct.astype(str).tolist()], int)[
        inverse
    ]


def encode_clocks(sightings: Sightings) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted (camera, recording) pairs as text [K, 2], and each row's index [N].

    Each pair is a clock. Timestamps of one clock are comparable; those of two need an offset.
    """
    recording = sightings.recording
    recordings, recording_index = np.unique(
        np.zeros(len(sightings), int) if recording is None else recording, return_inverse=True
    )
    cameras, camera_index = np.unique(sightings.camera, return_inverse=True)
    pairs, clock = np.unique(camera_index * len(recordings) + recording_index, return_inverse=True)
    labels = np.array([""]) if recording is None else recordings.astype(str)
    camera, label_index = np.divmod(pairs, max(len(recordings), 1))
    return np.stack([cameras.astype(str)[camera], labels[label_index]], 1), clock


def lookup_clocks(known_clocks: np.ndarray, clocks: np.ndarray) -> np.ndarray:
    """Return the index of each of `clocks` [K, 2] in `known_clocks`, or -1 if it is absent."""
    index_by_label = {tuple(clock): code for code, clock in enumerate(known_clocks.tolist())}
    return np.array([index_by_label.get(tuple(clock), -1) for clock in clocks.tolist()], int)


def argsort_rows(features: np.ndarray, group: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Sort rows by `group` and `time`. Features break ties, since file order can leak labels."""
    return np.lexsort((_compute_checksums(features), time, group))


def relabel_by_content(code: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Sort the distinct codes by row count and feature checksum, so names cannot affect a fit."""
    return np.lexsort((np.bincount(code, _compute_checksums(features)), np.bincount(code)))


def encode_tracks(sightings: Sightings) -> np.ndarray:
    """Return an id [N] per (camera, recording, track), and a negative one per untracked row."""
    singleton_ids = -1 - np.arange(len(sightings))
    if (track := sightings.track) is None:
        return singleton_ids
    track_index = np.unique(track, return_inverse=True)[1]
    return np.where(
        find_missing_labels(track),
        singleton_ids,
        encode_clocks(sightings)[1] * len(sightings) + track_index,
    )


def select_keyframes(sightings: Sightings) -> np.ndarray:
    """Mark [N] up to `MAX_KEYFRAME_COUNT` distinct, evenly spaced rows of each track."""
    is_keyframe = np.full(len(sightings), sightings.track is None)
    if is_keyframe.all():
        return is_keyframe
    keys = np.stack(
        [_compute_checksums(sightings.features), np.nan_to_num(sightings.get_timestamps())]
    )
    track = encode_tracks(sightings)
    order = np.lexsort((*keys, track))
    is_distinct = np.diff(keys[:, order]).any(0) | (np.diff(track[order]) != 0)
    order = order[np.append(True, is_distinct)]
    _, start, count = np.unique(track[order], return_index=True, return_counts=True)
    positions = count * (np.arange(MAX_KEYFRAME_COUNT)[:, None] + 0.5) / MAX_KEYFRAME_COUNT
    is_keyframe[order[start + positions.astype(int)]] = True
    return is_keyframe


def _compute_checksums(features: np.ndarray) -> np.ndarray:
    return features[:, :64].sum(1)
