"""Complete tracks for untracked rows, by linking their fragments within each camera."""

from dataclasses import replace

import numpy as np

from tfusion_plugin.device import Device
from tfusion_plugin.geometry.overlap import Overlaps
from tfusion_plugin.linking.alignment import format_timestamps
from tfusion_plugin.linking.fitting import fit_linker
from tfusion_plugin.linking.settings import DEFAULT_SETTINGS, LinkerSettings
from tfusion_plugin.partition import Partition
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.tracklets.forming import Formation, form_tracklets


def merge_track_fragments(
    sightings: Sightings,
    formation: Formation,
    name: np.ndarray,
    device: Device,
    seed: int,
    settings: LinkerSettings = DEFAULT_SETTINGS,
) -> Formation:
    """Form the tracklets again, with the consecutive fragments of one person as one track.

    Only rows without a tracker's id are affected. Fragments of one track are far more similar than
    two tracks are, so as separate tracks they would raise the threshold for a match.
    """
    tracklets = formation.tracklets
    untracked = np.flatnonzero(~formation.is_tracked & np.isfinite(tracklets.start))
    step_count = np.bincount(formation.tracklet)[untracked] - 1
    if step_count.sum() <= settings.fit.min_fragment_fraction * (step_count + 1).sum():
        return formation
    steps = (tracklets.end - tracklets.start)[untracked] / step_count.clip(1)
    pause = settings.formation.absence_steps * np.median(np.repeat(steps, step_count))
    untracked = untracked[np.lexsort((tracklets.start[untracked], tracklets.clock[untracked]))]

    def select_adjacent(pairs: np.ndarray) -> np.ndarray:
        is_soon = tracklets.start[pairs[1]] - tracklets.end[pairs[0]] <= pause
        return pairs[:, is_soon & np.equal(*tracklets.clock[pairs])]

    adjacent_count = select_adjacent(np.stack([untracked[:-1], untracked[1:]])).shape[1]
    if adjacent_count <= settings.fit.min_fragment_fraction * len(untracked):
        return formation
    brief_fit = replace(settings.fit, pass_count=settings.fit.fragment_pass_count)
    brief_settings = replace(settings, fit=brief_fit)
    edges = [tracklets.tracks.consecutive_pairs]
    for batch in np.array_split(untracked, -(-len(untracked) // settings.blocks.max_fitted_count)):
        subset = tracklets.take(batch)
        clock = np.unique(subset.clock, return_inverse=True)[1]
        # Each clock gets a timeline of its own, so that no offset is needed.
        duration = subset.end.max() - subset.start.min()
        subset = subset.shift_times(clock * 1000 * duration - subset.start.min())
        fit = fit_linker(subset, subset.camera.max() + 1, Overlaps(), device, seed, brief_settings)
        edges.append(select_adjacent(batch[fit.people.consecutive_pairs]))
    tracks = Partition.from_edges(len(tracklets), *np.hstack(edges))
    start, end = np.full((2, len(tracks)), np.nan)
    np.fmin.at(start, tracks.label, tracklets.start)
    np.fmax.at(end, tracks.label, tracklets.end)
    track = tracks.label[formation.tracklet]
    span = np.column_stack([format_timestamps(bound[track], sightings) for bound in (start, end)])
    merged = form_tracklets(
        replace(sightings, track=track, span=span), name, settings=settings.formation
    )
    return replace(merged, tracker_id=formation.tracker_id)
