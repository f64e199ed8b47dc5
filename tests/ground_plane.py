"""People who walk on a ground plane, as pinhole cameras and a tracker record them.

Lengths are in metres and times in seconds. A path is a table of `person`, `time`, `x` and `y`.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from tfusion_plugin import Sightings

FRAME_RATE, SPEED, PERSON_HEIGHT, FEATURE_SIZE = 5, 1.3, 1.7, 64
SWAP_DISTANCE = 0.5
"""Two boxes cross when their foot points are this many box widths apart."""


@dataclass(frozen=True)
class Camera:
    """Sees the square of 10 m around (`centre_x`, 0), from 14 m away in the direction `azimuth`."""

    centre_x: float = 0.0
    azimuth: float = 0.0
    clock_offset: float = 0.0

    def project_boxes(self, position):
        """Compute the boxes [N, 4] of people at `position` [N, 2], by the ground's homography."""
        cos, sin = np.cos(self.azimuth), np.sin(self.azimuth)
        to_camera = np.array([[cos, sin, 0], [0, 0, 5], [-sin, cos, 14]])
        homography = np.array([[800, 0, 640], [0, 800, 100], [0, 0, 1]]) @ to_camera
        point = np.column_stack([position - [self.centre_x, 0], np.ones(len(position))])
        u, v, depth = homography @ point.T
        height = 800 * PERSON_HEIGHT / depth
        return np.column_stack([u / depth - 0.2 * height, v / depth - height, 0.4 * height, height])


CORRIDOR = Camera(0), Camera(25), Camera(50)
"""Three views that do not overlap."""


def make_path(person, start, waypoints, speed=SPEED):
    """Walk through `waypoints` at a constant `speed`, with a row in every frame."""
    waypoints = np.asarray(waypoints, float)
    distance = np.append(0, np.linalg.norm(np.diff(waypoints, axis=0), axis=1).cumsum())
    arrival = start + distance / speed
    time = np.arange(np.ceil(start * FRAME_RATE), arrival[-1] * FRAME_RATE) / FRAME_RATE
    x, y = (np.interp(time, arrival, coordinate) for coordinate in waypoints.T)
    return pd.DataFrame({"person": person, "time": time, "x": x, "y": y})


def make_stationary_path(person, start, duration, position):
    time = (round(start * FRAME_RATE) + np.arange(duration * FRAME_RATE)) / FRAME_RATE
    return pd.DataFrame({"person": person, "time": time, "x": position[0], "y": position[1]})


def make_corridor_paths(people, interval, rng):
    """Send each of `people` along the `CORRIDOR` in either direction, one per `interval`."""
    paths = []
    for index, person in enumerate(people):
        ends = np.column_stack([rng.permutation([-6, 56]), rng.uniform(-4, 4, 2)])
        start = interval * (index + rng.uniform(0, 0.4))
        paths.append(make_path(person, start, ends, SPEED * rng.lognormal(0, 0.08)))
    return paths


def make_random_paths(person_count, duration, rng, centre_x=0):
    """Let everyone walk between random points of one square for the whole `duration`."""
    waypoints = rng.uniform(-4.5, 4.5, (person_count, duration, 2)) + np.array([centre_x, 0])
    paths = (make_path(person, 0, points) for person, points in enumerate(waypoints))
    return [path[path["time"] < duration] for path in paths]


def record_paths(paths, cameras, rng, noise=0.7, swap_ids=False):
    """Make a row of each person in each frame of each camera, with `person` as the ground truth.

    A feature is the sum of the person's, the camera's, a pose that changes within 3 s, and jitter.
    A negative `person` is an object, which has no pose. `noise` is the norm of the pose, relative
    to the person's.
    """
    table, views = pd.concat(paths).sort_values(["person", "time"], ignore_index=True), []
    for index, camera in enumerate(cameras):
        view = table[((table[["x", "y"]] - [camera.centre_x, 0]).abs() < 5).all(axis=1)]
        box = camera.project_boxes(view[["x", "y"]].to_numpy())
        box += 0.01 * box[:, 3:] * rng.normal(size=box.shape)
        track = (view.groupby("person")["time"].diff().fillna(np.inf) > 1).cumsum().to_numpy()
        view = view.assign(camera=index, true_track=track + index * len(table), box=list(box))
        track = swap_ids_at_crossings(view["time"].to_numpy(), box, track) if swap_ids else track
        views.append(view.assign(track=track, time=view["time"] + camera.clock_offset))
    rows = pd.concat(views, ignore_index=True)

    def draw_vectors(key):
        values, index = np.unique(key, return_inverse=True)
        return rng.normal(0, FEATURE_SIZE**-0.5, (len(values), FEATURE_SIZE))[index]

    step, phase = np.divmod(rows["time"].to_numpy() / 3, 1)
    key = rows["true_track"].to_numpy() * 1e6 + step
    before, after = np.split(draw_vectors(np.append(key, key + 1)), 2)
    pose = (1 - phase[:, None]) * before + phase[:, None] * after
    change = noise * pose + 0.2 * draw_vectors(rows.index)
    features = draw_vectors(rows["person"]) + 0.3 * draw_vectors(rows["camera"])
    features += change * np.where(rows[["person"]] < 0, 0.15, 1)
    features += draw_vectors(np.zeros(len(rows)))  # all of a network's features have a common part
    columns = {name: rows[name].to_numpy() for name in ("camera", "time", "person", "track")}
    return Sightings(features, box=np.stack(rows["box"]), **columns)


def swap_ids_at_crossings(time, box, track):
    """Exchange two tracks' ids from each frame on in which their boxes begin to cross."""
    ids, swapped, crossing = np.arange(track.max() + 1), track.copy(), set()
    foot = box[:, :2] + box[:, 2:] * [0.5, 1]
    for rows in pd.Series(time).groupby(time).indices.values():
        previous, crossing = crossing, set()
        for first, second in combinations(rows, 2):
            if np.linalg.norm(foot[first] - foot[second]) < SWAP_DISTANCE * box[first, 2]:
                crossing.add((track[first], track[second]))
        for first, second in sorted(crossing - previous):
            ids[[first, second]] = ids[[second, first]]
        swapped[rows] = ids[track[rows]]
    return swapped
