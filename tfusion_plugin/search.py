"""Finds the best matches of a row, a photo or a person, and explains their probabilities."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from tfusion_plugin.arrays import l2_normalize
from tfusion_plugin.device import Device
from tfusion_plugin.errors import InputError
from tfusion_plugin.labels import encode_labels
from tfusion_plugin.linking.identities import Identities, Linkage
from tfusion_plugin.linking.search import MatchScores, Search, compute_cosines
from tfusion_plugin.sightings import (
    Sightings,
    check_network,
    check_same_times,
    convert_to_timestamps,
)

SAME_IMAGE_COSINE = 0.95
"""A photo with a higher whitened cosine to a stored row or tracklet is a copy of it."""
DESCRIPTIVE_COLUMNS = "path", "camera", "time", "recording", "track", "frame", "tracker_id"


def tabulate_sightings(sightings: Sightings) -> pd.DataFrame:
    """Tabulate the `DESCRIPTIVE_COLUMNS` that `sightings` have, indexed by row number."""
    columns = sightings.get_columns()
    table = pd.DataFrame({name: columns[name] for name in DESCRIPTIVE_COLUMNS if name in columns})
    return table.rename_axis("row")


def make_paths_relative(directory: Path, table: pd.DataFrame) -> pd.DataFrame:
    """Make each `path` of `table` that is under `directory` relative to it, as in a manifest."""
    if "path" not in table:
        return table
    prefix = os.path.join(directory.absolute(), "")
    return table.assign(path=table["path"].astype(str).str.removeprefix(prefix))


def select_best_keyframes(
    sightings: Sightings, track: np.ndarray, requested_tracks: np.ndarray
) -> np.ndarray:
    """Select each requested track's row of highest `quality`; of equals, that nearest its middle.

    Args:
        sightings: N rows.
        track: Each row's track, shape [N].
        requested_tracks: Values of `track`, shape [M]. The result has a row for each.
    """
    rows = np.flatnonzero(np.isin(track, requested_tracks))
    timestamps = pd.Series(sightings.get_timestamps()[rows])
    distance_to_middle = (timestamps - timestamps.groupby(track[rows]).transform("median")).abs()
    quality = np.zeros(len(rows)) if sightings.quality is None else sightings.quality[rows]
    rows = rows[np.lexsort((distance_to_middle, -quality, track[rows]))]
    return rows[track[rows].searchsorted(requested_tracks)]


class Query(NamedTuple):
    """The sightings that are sought, and their scores against the gallery's tracklets."""

    sightings: Sightings
    vector: np.ndarray
    """[D]: their mean whitened embedding."""
    scores: MatchScores


@dataclass(frozen=True, eq=False)
class Matcher:
    """Matches rows, people and photos with the N rows of a `gallery`, given its `identities`."""

    gallery: Sightings
    identities: Identities
    device: Device

    @property
    def linkage(self) -> Linkage:
        """The linker's state behind the identities."""
        assert self.identities.linkage is not None
        return self.identities.linkage

    @cached_property
    def track(self) -> np.ndarray:
        """[N]: each row's track. Rows without an identity keep those of their tracker."""
        linkage, track = self.linkage, self.identities.track
        return np.where(track < 0, -1 - linkage.tracklets.tracks.label[linkage.tracklet], track)

    def score_row(self, row: int) -> Query:
        """Score the tracklet of one gallery `row`."""
        tracklet, vector = self.linkage.tracklet[row], self._pool_rows(np.array([row]))
        scores = self._prepare_search(tracklet, vector).score_tracklet(tracklet)
        return _build_query(self.gallery.take(row), vector, scores)

    def score_person(self, rows: np.ndarray) -> Query:
        """Score the whole identity that `rows` [M], some of its keyframes, belong to."""
        tracklet, vector = self.linkage.tracklet[rows[0]], self._pool_rows(rows)
        scores = self._prepare_search(tracklet, vector).score_cluster(tracklet)
        return _build_query(self.gallery.take(rows), vector, scores)

    def score_photo(self, photo: Sightings) -> Query:
        """Score one new image. A copy of a stored one gets the scores of its tracklet."""
        linkage, features = self.linkage, l2_normalize(photo.features.astype(np.float32))
        tracklets, whitening = linkage.tracklets, linkage.linker.whitening
        vector_by_camera = whitening.transform(features, np.arange(len(whitening.centres)))
        cosine = np.append(
            compute_cosines(linkage, self.gallery.features, self._camera, vector_by_camera),
            compute_cosines(linkage, tracklets.features, tracklets.camera, vector_by_camera),
        )
        if cosine.max() > SAME_IMAGE_COSINE:
            tracklet = np.append(linkage.tracklet, np.arange(len(tracklets)))[cosine.argmax()]
            vector = vector_by_camera[tracklets.camera[tracklet]]
            scores = self._prepare_search(tracklet, vector).score_tracklet(tracklet)
            return _build_query(photo, vector, scores)
        camera = encode_labels(linkage.cameras, photo.camera)[0]
        time = self._align_clocks(photo)["time"][0]
        if camera < 0:  # an unknown camera is taken for the one whose images are most similar
            camera = np.linalg.norm(whitening.centres - features, axis=1).argmin()
        search = Search.from_linkage(linkage, vector_by_camera[camera], time, self.device)
        return _build_query(
            photo, vector_by_camera[camera], search.score_photo(features[0], camera, time)
        )

    def select_matches(
        self, query: Query, k: int, mask: np.ndarray, group: np.ndarray
    ) -> np.ndarray:
        """Select the `k` best rows of the `mask` [N], at most one of each `group` [N].

        Rows of equal probability, as it is printed, are ranked by appearance.
        """
        linkage = self.linkage
        appearance, total = (scores[linkage.tracklet] for scores in query.scores)
        vector_by_camera = np.tile(query.vector, (len(linkage.cameras), 1))
        cosine = compute_cosines(linkage, self.gallery.features, self._camera, vector_by_camera)
        rows = np.lexsort((-cosine, -appearance.round(4), -expit(total).round(4)))
        rows = rows[mask[rows]]
        return rows[~pd.Index(group[rows]).duplicated()][:k]

    def describe_matches(self, query: Query, rows: np.ndarray) -> pd.DataFrame:
        """Tabulate `rows`. Their `probability` is expit(`appearance` + `timing`)."""
        tracklet = self.linkage.tracklet[rows]
        appearance, total = (scores[tracklet] for scores in query.scores)
        explanation = {
            "probability": expit(total),
            "appearance": appearance,
            "timing": total - appearance,
        }
        matches = self.gallery.take(rows)
        table = tabulate_sightings(matches).set_axis(pd.Index(rows, name="row"))
        table = pd.DataFrame(explanation, table.index, dtype=float).round(4).join(table)
        return table.assign(gap=self._compute_time_deltas(query.sightings, matches).round(6))

    @cached_property
    def _camera(self) -> np.ndarray:
        return self.linkage.tracklets.camera[self.linkage.tracklet]

    def _pool_rows(self, rows: np.ndarray) -> np.ndarray:
        """Average the whitened embeddings of `rows`."""
        features = l2_normalize(self.gallery.features[rows].astype(np.float32))
        return self.linkage.linker.whitening.transform(features, self._camera[rows]).mean(0)

    def _prepare_search(self, tracklet: int, vector: np.ndarray) -> Search:
        time = self.linkage.tracklets.start[tracklet]
        return Search.from_linkage(self.linkage, vector, time, self.device, tracklet)

    def _align_clocks(self, sightings: Sightings) -> pd.DataFrame:
        """Give each row a `time` and a `timeline`, by the nearest linked row of its clock."""
        tracks, track = self.identities.tracks, self.identities.track
        first_timestamps = convert_to_timestamps(tracks["first_seen"].to_numpy())
        offset = tracks["start"].to_numpy(float) - first_timestamps
        linked = _list_timestamps(self.gallery)[track >= 0].assign(
            offset=offset[track[track >= 0]],
            timeline=tracks["timeline"].to_numpy()[track[track >= 0]],
        )
        rows = _list_timestamps(sightings).rename_axis("row").reset_index()
        aligned = pd.merge_asof(
            *(table.dropna().sort_values("timestamp") for table in (rows, linked)),
            on="timestamp",
            by=["camera", "recording"],
            direction="nearest",
        )
        aligned = aligned.set_index("row").reindex(rows["row"])
        return rows.assign(time=rows["timestamp"] + aligned["offset"], timeline=aligned["timeline"])

    def _compute_time_deltas(self, queries: Sightings, matches: Sightings) -> np.ndarray:
        """Compute the time to each match from the nearest of the `queries` that is not the match.

        Where no common clock spans the two, it is that of the timestamps within one recording.
        """
        query_table, match_table = self._align_clocks(queries), self._align_clocks(matches)

        def combine_pairs(column: str, operator: np.ufunc) -> np.ndarray:
            """Apply `operator` to each match's and each query's `column`: [matches, queries]."""
            return operator.outer(match_table[column].to_numpy(), query_table[column].to_numpy())

        is_same_recording = combine_pairs("recording", np.equal)
        raw = np.where(is_same_recording, combine_pairs("timestamp", np.subtract), np.nan)
        is_same_timeline = combine_pairs("timeline", np.equal)
        delta = np.where(is_same_timeline, combine_pairs("time", np.subtract), raw)
        is_same_sighting = (raw == 0) & combine_pairs("camera", np.equal)
        distance = np.where(is_same_sighting | np.isnan(delta), np.inf, np.abs(delta))
        return delta[np.arange(len(delta)), distance.argmin(1)]


def _build_query(queries: Sightings, vector: np.ndarray, scores: MatchScores) -> Query:
    """Attribute all evidence to appearance if the `queries` have no time."""
    has_timestamp = np.isfinite(queries.get_timestamps()).any()
    return Query(
        queries, vector, scores if has_timestamp else MatchScores(scores.total, scores.total)
    )


def _list_timestamps(sightings: Sightings) -> pd.DataFrame:
    recording = "" if sightings.recording is None else sightings.recording
    columns = {
        "camera": sightings.camera,
        "recording": recording,
        "timestamp": sightings.get_timestamps(),
    }
    return pd.DataFrame(columns).astype({"camera": str, "recording": str})


def check_comparable(query: Sightings, gallery: Sightings) -> None:
    """Raise an InputError unless `query` has the network and the time format of `gallery`."""
    check_network(query, gallery.features.shape[1], gallery.network)
    if gallery.time is None or query.time is None or np.isnan(query.time).all():
        return
    try:
        check_same_times(query, gallery)
    except InputError as error:
        example = str(np.sort(gallery.time)[0])
        if gallery.time.dtype.kind == "M" and gallery.zoned is not None:
            example += f", {'with' if gallery.zoned else 'without'} a time zone"
        raise InputError(
            f"The file's times are like {example}. Give --time in that form."
        ) from error
    if (query.recording is None) != (gallery.recording is None):
        raise InputError("Give --recording if the file has recordings, and only then.")
