"""A simulated camera network with ground truth, in which people move over a graph of cameras."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist

from tfusion_plugin.arrays import expand_ranges
from tfusion_plugin.sightings import Sightings

NUISANCE_RANK = 6
"""Pose and lighting move a feature along a few directions only, as they do in real networks."""
FRAME_NOISE = 0.3
"""The feature noise between consecutive frames, relative to the distance between people."""


@dataclass(frozen=True)
class Site:
    """The parameters of a simulated site. Times are in seconds.

    Attributes:
        cameras: The number of cameras.
        people: The number of people. Half form the training split, and the rest the queries and the
            gallery.
        visits: The mean number of cameras on one trajectory, at least 2.
        images: The mean number of images per tracklet, at least 1.
        duration: The length of one recording.
        transit: The median transit time between neighbouring cameras.
        spread: The standard deviation of the logarithm of a transit time.
        rush: The fraction of people who arrive during one of 12 short peaks.
        returning: The fraction of people who have a second trajectory, at a random time.
        recordings: The number of recordings. Every clock restarts with each recording.
        clock_offset: The standard deviation of the clock offset of each camera and recording.
        dimensions: The feature dimension D.
        noise: The scatter of one person's features, relative to the distance between people.
        lighting: The size of each camera's feature bias, on the same scale.
        look_alikes: The mean number of people who wear the same outfit.
        seed: The random seed.
        in_view: How long a person stays in a camera's view, as a fraction of `transit`. From about
            1, the cameras' views overlap.
        frame_rate: If positive, a track has one row per frame at this rate instead of `images`
            rows, and its features drift.
    """

    cameras: int = 6
    people: int = 300
    visits: float = 3.0
    images: float = 3.0
    duration: float = 7200.0
    transit: float = 40.0
    spread: float = 0.15
    rush: float = 0.0
    returning: float = 0.0
    recordings: int = 1
    clock_offset: float = 0.0
    dimensions: int = 64
    noise: float = 1.0
    lighting: float = 0.5
    look_alikes: int = 4
    seed: int = 0
    in_view: float = 0.15
    frame_rate: float = 0.0


def simulate(site: Site) -> Sightings:
    """Generate the labelled sightings of a site.

    Args:
        site: The site's parameters. Equal parameters give equal sightings.

    Returns:
        The sightings of all three splits in random order, with `features` [N, D], `camera`, `time`,
        `recording`, `person`, `split` and `track`.

    Examples:
        >>> from tfusion_plugin.data.simulator import Site, simulate
        >>> sightings = simulate(Site(cameras=3, people=20, dimensions=16))
        >>> sightings.features.shape[1], len(set(sightings.person))
        (16, 20)
    """
    rng = np.random.default_rng(site.seed)
    person, camera, recording, arrival = _simulate_tracklets(site, rng)
    if site.frame_rate:
        return _simulate_dense_tracks(site, person, camera, recording, arrival, rng)
    track = np.repeat(np.arange(len(person)), 1 + rng.poisson(site.images - 1, len(person)))
    track = rng.permutation(track)
    features = _simulate_features(site, person, camera, track, rng)
    person, camera, recording = person[track], camera[track], recording[track]
    clock_error = rng.normal(0, site.clock_offset, (site.cameras, site.recordings))
    time_in_view = rng.uniform(0, site.in_view * site.transit, len(track))
    time = arrival[track] + time_in_view + clock_error[camera, recording]
    split = _assign_splits(site, person, camera)
    return Sightings(features, camera, time, recording, person, split, track=track)


def _simulate_dense_tracks(
    site: Site,
    person: np.ndarray,
    camera: np.ndarray,
    recording: np.ndarray,
    arrival: np.ndarray,
    rng: np.random.Generator,
) -> Sightings:
    """Generate a row per frame, interpolating each tracklet between two random features."""
    seconds = site.in_view * site.transit * rng.lognormal(0, site.spread, len(person))
    frames = 1 + (seconds * site.frame_rate).astype(int)
    frame, track = expand_ranges(np.zeros_like(frames), frames)
    endpoints = _simulate_features(site, person, camera, np.tile(np.arange(len(person)), 2), rng)
    progress = (frame / frames[track]).astype(np.float32)[:, None]
    features = (1 - progress) * endpoints[track] + progress * endpoints[len(person) + track]
    features += FRAME_NOISE / site.dimensions**0.5 * rng.standard_normal(features.shape, np.float32)
    person, camera, recording = person[track], camera[track], recording[track]
    clock_error = rng.normal(0, site.clock_offset, (site.cameras, site.recordings))
    time = (np.ceil(arrival * site.frame_rate)[track] + frame) / site.frame_rate
    time += clock_error[camera, recording]
    split = _assign_splits(site, person, camera)
    rows = Sightings(features, camera, time, recording, person, split, track=track)
    return rows.take(rng.permutation(len(rows)))


def _build_transit_graph(site: Site, rng: np.random.Generator) -> np.ndarray:
    """Draw a connected map's transit times [C, C], with 0 between non-adjacent cameras."""
    positions = rng.uniform(size=(site.cameras, 2))
    distance = cdist(positions, positions)
    is_edge = minimum_spanning_tree(distance).toarray() > 0
    is_edge |= distance.argsort().argsort() <= 2
    lengths = distance * (is_edge | is_edge.T)
    if site.cameras == 1:
        return np.full((1, 1), site.transit)
    return site.transit * np.sqrt(lengths / np.median(lengths[lengths > 0]))


def _simulate_tracklets(site: Site, rng: np.random.Generator) -> list[np.ndarray]:
    """Draw the person, camera, recording and arrival time of every tracklet."""
    transit_times = _build_transit_graph(site, rng)
    edge_weights = (transit_times > 0) * rng.uniform(0.2, 1, transit_times.shape)
    person = np.arange(site.people)
    person = np.concatenate([person, person[rng.random(site.people) < site.returning]])
    trajectory_count = len(person)
    recording = rng.integers(site.recordings, size=trajectory_count)
    peak_times = rng.uniform(0, site.duration, 12)
    peak_arrival = rng.choice(peak_times, trajectory_count) + rng.normal(
        0, site.duration / 200, trajectory_count
    )
    time = np.where(
        rng.random(trajectory_count) < site.rush,
        peak_arrival,
        rng.uniform(0, site.duration, trajectory_count),
    )
    length = 2 + rng.poisson(site.visits - 2, trajectory_count)
    person_log_delay = rng.normal(0, site.spread / np.sqrt(2), trajectory_count)
    camera = previous = rng.integers(site.cameras, size=trajectory_count)
    tracklets = []
    for step in range(length.max()):
        tracklets.append([column[step < length] for column in (person, camera, recording, time)])
        transition_weights = edge_weights[camera]
        transition_weights[np.arange(trajectory_count), previous] *= (
            0.05  # returning to the previous camera is rare
        )
        previous, camera = (
            camera,
            (transition_weights / rng.exponential(size=transition_weights.shape)).argmax(1),
        )
        time_factor = np.exp(
            person_log_delay + rng.normal(0, site.spread / np.sqrt(2), trajectory_count)
        )
        time = time + transit_times[previous, camera] * time_factor
    return [np.concatenate(column) for column in zip(*tracklets, strict=True)]


def _simulate_features(
    site: Site, person: np.ndarray, camera: np.ndarray, track: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw a feature for each entry of `track`, which indexes `person` and `camera`."""

    def draw_vectors(rows: int, columns: int = site.dimensions) -> np.ndarray:
        return rng.standard_normal((rows, columns), np.float32) / np.float32(np.sqrt(columns))

    outfit = rng.integers(max(1, site.people // site.look_alikes), size=site.people)
    identity = 0.6 * draw_vectors(site.people)[outfit] + 0.8 * draw_vectors(site.people)
    pose = draw_vectors(len(person), NUISANCE_RANK) @ draw_vectors(NUISANCE_RANK)
    tracklet_features = identity[person] + site.lighting * draw_vectors(site.cameras)[camera]
    tracklet_features += site.noise * (0.4 * pose + 0.6 * draw_vectors(len(person)))
    features = draw_vectors(len(track))
    features *= 0.7 * site.noise * rng.lognormal(0, 0.2, (len(track), 1)).astype(np.float32)
    features += tracklet_features[track]
    return features


def _assign_splits(site: Site, person: np.ndarray, camera: np.ndarray) -> np.ndarray:
    """Assign each row's split."""
    # A test person has one query in their lowest camera, and in each other with several images.
    split = np.full(len(person), "gallery")
    _, first, count = np.unique(
        person * site.cameras + camera, return_index=True, return_counts=True
    )
    new_person = np.diff(person[first], prepend=-1) > 0
    split[first[(count > 1) | new_person]] = "query"
    split[person < site.people // 2] = "train"
    return split
