"""Static false positives, such as a chair or a poster that a detector takes for a person."""

from dataclasses import replace

import numpy as np
import pandas as pd

from tfusion_plugin.arrays import dot_rows, l2_normalize
from tfusion_plugin.geometry.trajectories import compute_displacements
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.settings import DEFAULT_STATIC, StaticSettings
from tfusion_plugin.tracklets.tracklets import Tracklets

SAMPLE_SIZE = 512


def merge_static_tracks(
    tracklets: Tracklets, settings: StaticSettings = DEFAULT_STATIC
) -> Tracklets:
    """Give all tracks of one static false positive the same `track`.

    As separate tracks, they would be many near-duplicate matches and bias the calibration.
    """
    tracks, group = tracklets.tracks, np.full(len(tracklets), -1)
    centre = _estimate_site_mean(tracklets)
    cameras = Partition.from_labels(tracklets.camera)
    for members in cameras.split_items():
        first = members[np.unique(tracks.label[members], return_index=True)[1]]
        sample = l2_normalize(tracklets.features[first[:: len(first) // SAMPLE_SIZE + 1]] - centre)
        is_duplicate = sample @ sample.T > settings.duplicate_cosine
        while (count := is_duplicate.sum(1)).max() >= settings.min_track_durations:
            selected = is_duplicate[count.argmax()].copy()
            is_duplicate[selected] = is_duplicate[:, selected] = False
            prototype = l2_normalize(sample[selected].mean(0, keepdims=True))[0]
            cosine = l2_normalize(tracklets.features[members] - centre) @ prototype
            group[members[cosine > settings.duplicate_cosine]] = group.max() + 1
    if (group < 0).all():
        return tracklets
    clusters = tracks.merge_by_key(group)
    is_static = detect_static_clusters(tracklets, clusters, settings)[clusters.label]
    track = np.where(
        is_static, tracklets.track[clusters.first_item[clusters.label]], tracklets.track
    )
    return replace(tracklets, track=track)


def detect_static_clusters(
    tracklets: Tracklets, clusters: Partition, settings: StaticSettings = DEFAULT_STATIC
) -> np.ndarray:
    """Mark the clusters [G] that are static false positives.

    Such a cluster stays at one position of one camera from its first tracklet to its last, which
    excludes a person who enters and sits down. If other clusters have moving boxes, it also has a
    constant appearance, or recurs at a low quality. If none has, it has a constant appearance and
    a long presence. A cluster with a name or an answer is never static.
    """
    columns = {name: getattr(tracklets, name) for name in ("camera", "start", "end", "quality")}
    table = pd.DataFrame(columns).assign(duration=tracklets.end - tracklets.start)
    groups, tracks = table.groupby(clusters.label), tracklets.tracks
    has_moved, has_boxes = detect_motion(tracklets, clusters, settings)
    is_in_one_camera = (groups["camera"].min() == groups["camera"].max()).to_numpy()
    is_fixed = (
        is_in_one_camera & ~has_moved & (np.bincount(clusters.label, tracklets.is_answered) == 0)
    )

    track_duration = tracklets.end[tracks.last_item] - tracklets.start[tracks.first_item]
    if not (track_duration > 0).any():
        return np.zeros(len(clusters), bool)
    median_duration = np.median(track_duration[track_duration > 0])
    # A single detection counts as a median track, as in a file with one image per track.
    duration = np.bincount(clusters.label, table["duration"].replace(0, median_duration).fillna(0))
    span = (groups["end"].max() - groups["start"].min()).to_numpy()
    is_candidate = duration >= settings.min_track_durations * median_duration
    is_candidate &= duration >= settings.min_occupancy * span
    # Without moving objects, the reference is the maximum quality.
    is_moving = has_moved[clusters.label]
    reference = np.median(tracklets.quality[is_moving]) if is_moving.any() else 1
    track_count = np.bincount(clusters.label[clusters.split_by_key(tracks.label).first_item])
    is_low_quality = groups["quality"].median().to_numpy() < settings.low_quality * reference
    is_low_quality &= has_boxes & (track_count >= settings.min_recurrence_count)
    is_candidate = is_candidate | is_low_quality | (is_moving.any() & has_boxes & (span > 0))
    is_static = is_fixed & is_candidate
    candidates = np.flatnonzero(is_static & ~is_low_quality)
    is_static[candidates] = [
        _has_constant_appearance(tracklets, clusters, c, settings) for c in candidates.tolist()
    ]
    return is_static


def detect_motion(
    tracklets: Tracklets, clusters: Partition, settings: StaticSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the clusters [G] whose boxes move, and those that have boxes."""
    box = tracklets.knots[tracklets.boxed, :, 1:].reshape(-1, 4)
    label = np.repeat(clusters.label[tracklets.boxed], tracklets.knots.shape[1])
    median = pd.DataFrame(box).groupby(label).transform("median").to_numpy()
    distance = compute_displacements(median, box)
    is_far, count = distance > settings.moved_distance, np.bincount(label, minlength=len(clusters))
    has_moved = np.bincount(label, is_far, len(clusters)) > settings.moved_factor * np.sqrt(count)
    # A person who sits for hours has few displaced knots, but those are the first or the last.
    ends = pd.Series(is_far).groupby(label).agg(["first", "last"]).any(axis=1)
    has_moved[ends.index] |= ends.to_numpy(bool)
    return has_moved, count > 0


def _has_constant_appearance(
    tracklets: Tracklets, clusters: Partition, cluster: int, settings: StaticSettings
) -> bool:
    """Check whether a cluster's tracklets, and their first and last rows, are near-duplicates."""
    members = clusters.list_members(np.array([cluster]))[0]
    features = tracklets.features[members].astype(np.float32)
    site_mean = _estimate_site_mean(tracklets)
    mean = np.broadcast_to(features.mean(0), features.shape)
    variation = np.fmax(1 - dot_rows(features, mean), tracklets.drift[members])
    limit = settings.max_variation * (1 - site_mean @ site_mean)
    return bool(np.quantile(variation, 0.95, method="higher") < limit)


def _estimate_site_mean(tracklets: Tracklets) -> np.ndarray:
    """Average a sample of the features over the cameras, so that one object cannot dominate it."""
    stride = len(tracklets) // (8 * SAMPLE_SIZE) + 1
    camera = np.unique(tracklets.camera[::stride], return_inverse=True)[1]
    weight = 1 / np.bincount(camera)[camera] / (camera.max() + 1)
    return weight.astype(np.float32) @ tracklets.features[::stride]
