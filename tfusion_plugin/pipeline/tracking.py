"""Giving the detections of one camera track ids, with ByteTrack."""

import numpy as np
from trackforge import BYTETRACK

START_CONFIDENCE = 0.6
"""A detection needs this to start a track."""
HIGH_CONFIDENCE = 0.5
"""Detections below this only continue the tracks that the others leave unmatched."""
MIN_IOU = 0.1
"""Of a detection with a track's predicted box. It is low, so that a running person is matched."""
LOST_SECONDS = 1.0
"""How long a track survives without a detection. The linker bridges longer occlusions."""


class Tracker:
    """Follows the boxes in the frames of one camera, which come at `frame_rate` per second."""

    def __init__(self, frame_rate: float) -> None:
        self.lost_frame_count = max(1, round(LOST_SECONDS * frame_rate))
        self._tracker = BYTETRACK(
            track_thresh=HIGH_CONFIDENCE,
            det_thresh=START_CONFIDENCE,
            match_thresh=1 - MIN_IOU,
            track_buffer=self.lost_frame_count,
        )

    def assign_ids(self, detections: np.ndarray) -> np.ndarray:
        """Return the track id [N] of each of the next frame's `detections` [N, 5], or -1."""
        ids = np.full(len(detections), -1)
        rows = [(row[:4], row[4], 0) for row in detections.tolist()]
        for track_id, *_, index in self._tracker.update(rows):
            if index is not None:
                ids[index] = track_id
        return ids
