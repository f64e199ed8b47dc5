"""Four sites of real tracks with features from Market-1501, as feature files.

python benchmarks/real_sites.py CLONES MARKET.npz OUT

Who passes which camera when is real, and comes from the annotations of the RPIfield, NLPR_MCT and
CityFlow datasets. Those come without images here, so each person gets the features of one
Market-1501 identity. The drift of appearance within a track is simulated.

CLONES holds clones of these GitHub repositories, each under its own name:
MZhengRPI/RPIfield, lockxuan/python-MCTA-Multiple-Camera-Tracking-Accuracy and
elun15/Graph-Convolutional-Network-for-Multi-Camera-Vehicle-Tracking.
MARKET.npz is `tfusion extract market1501`, by a network that has not seen Market-1501.
"""

import sys
from collections import deque
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.interpolate import make_interp_spline
from scipy.io import loadmat

from tfusion_plugin import Sightings
from tfusion_plugin.arrays import l2_normalize

FIRST_PASSER_BY_ID = 10_000
"""RPIfield's ids from this value on are people who appear once, numbered for each camera."""
MAX_GAP_SECONDS = 2.0
"""A longer gap between two detections starts a new track."""
ROWS_PER_IMAGE, MAX_IMAGES, JITTER = 20, 3, 0.25


def read_rpifield(clones: Path) -> pd.DataFrame:
    """Read 2.8 hours of 12 outdoor cameras, at 3 rows/s, with a quarter of the passers-by."""
    tracks = []
    for camera in range(1, 13):
        annotations = loadmat(clones / f"RPIfield/Data_Mat/Avg_Cam_{camera}.mat", squeeze_me=True)
        columns = {
            "id": annotations["Ids"],
            "first": annotations["First_T"],
            "last": annotations["Last_T"],
        }
        tracks.append(pd.DataFrame(columns).astype(int).assign(camera=camera))
    table = pd.concat(tracks).query(f"id < {FIRST_PASSER_BY_ID} or id % 4 == 0")
    passer_by_camera = table["camera"].where(table["id"] >= FIRST_PASSER_BY_ID, 0)
    frames = [
        range(start, end + 1, 10) for start, end in zip(table["first"], table["last"], strict=True)
    ]
    rows = (
        table.assign(person=table["id"] * 100 + passer_by_camera, frame=frames)
        .explode("frame")
        .dropna()
    )
    return rows.assign(time=rows["frame"].astype(float) / 30)


def read_nlpr(clones: Path) -> pd.DataFrame:
    """Read two cameras that do not overlap, for 20 minutes, at 10 rows a second."""
    directory = clones / "python-MCTA-Multiple-Camera-Tracking-Accuracy/example/gt"
    boxes = pd.concat(pd.read_csv(directory / name) for name in ("Cam1.csv", "Cam2.csv"))
    rows = boxes[boxes["fid"] % 2 == 0].rename(columns={"cid": "camera", "pid": "person"})
    return rows.assign(time=rows["fid"] / 20)


def read_cityflow(clones: Path, first: int, last: int) -> pd.DataFrame:
    """Read the vehicles of the cameras `first` to `last`, at 10 rows a second. Clocks differ."""
    directory = clones / "Graph-Convolutional-Network-for-Multi-Camera-Vehicle-Tracking/eval"
    boxes = np.loadtxt(directory / "ground_truth_train.txt", int, usecols=range(3))
    rows = pd.DataFrame({"camera": boxes[:, 0], "person": boxes[:, 1], "time": boxes[:, 2] / 10})
    return rows[rows["camera"].between(first, last)]


def list_image_pools(market: Sightings) -> list[list[deque[int]]]:
    """List each Market identity's rows by camera, starting with those in the most cameras."""
    images = pd.DataFrame(
        {"train": market.split == "train", "id": market.person, "camera": market.camera}
    )
    images = images[(market.split != "query") & (images["train"] | (market.person > 0))]
    identities = [
        [deque(rows.index) for _, rows in person_images.groupby("camera")]
        for _, person_images in images.groupby(["train", "id"])
    ]
    return sorted(identities, key=lambda pools: (-len(pools), -sum(map(len, pools))))


def attach_features(rows: pd.DataFrame, market: Sightings, rng: np.random.Generator) -> Sightings:
    """Interpolate each track's features between its person's unused images of one Market camera."""
    rows = rows.sort_values(["person", "camera", "time"], ignore_index=True)
    time_delta = rows.groupby(["person", "camera"])["time"].diff().fillna(np.inf)
    rows["track"] = (time_delta > MAX_GAP_SECONDS).cumsum()
    track_counts = (
        rows.groupby("person")["track"].nunique().sort_values(ascending=False, kind="stable")
    )
    pools_by_person = dict(zip(track_counts.index, list_image_pools(market), strict=False))
    use_counts = {person: np.zeros(len(pools)) for person, pools in pools_by_person.items()}
    vectors = l2_normalize(market.features)
    features = np.empty((len(rows), vectors.shape[1]), np.float32)
    for (person, camera, _), track in rows.groupby(["person", "camera", "track"]):
        pools = pools_by_person[person]
        reuse_counts = use_counts[person] // [len(images) for images in pools]
        pool_index = np.argmin(
            reuse_counts + (np.arange(len(pools)) - camera) % len(pools) / len(pools)
        )
        count = min(1 + len(track) // ROWS_PER_IMAGE, MAX_IMAGES, len(pools[pool_index]))
        key_vectors = vectors[list(pools[pool_index])[:count]]
        pools[pool_index].rotate(-count)
        use_counts[person][pool_index] += count
        interpolate = make_interp_spline(range(count), key_vectors, min(count - 1, 1))
        features[track.index] = interpolate(np.linspace(0, count - 1, len(track)))
    features += JITTER / vectors.shape[1] ** 0.5 * rng.standard_normal(features.shape, np.float32)
    track = rng.permutation(rows["track"].max() + 1)[rows["track"]]
    site = Sightings(features, rows["camera"], rows["time"], person=rows["person"], track=track)
    return site.take(np.lexsort((track, site.time)))


def main() -> None:
    clones, market, output_directory = (
        Path(sys.argv[1]),
        Sightings.load(sys.argv[2]),
        Path(sys.argv[3]),
    )
    sites = {
        "rpifield": read_rpifield(clones),
        "nlpr": read_nlpr(clones),
        "crossing": read_cityflow(clones, 1, 5),
        "avenue": read_cityflow(clones, 16, 40),
    }
    for name, rows in sites.items():
        attach_features(rows, market, np.random.default_rng(0)).save(
            output_directory / f"{name}.npz"
        )


if __name__ == "__main__":
    main()
