"""Deciding whether a frame differs enough from the last detected one to run the detector."""

import cv2
import numpy as np

THUMBNAIL_WIDTH = 160
"""Pixels. Averaging down to this width removes sensor and compression noise."""
MIN_DIFFERENCE = 12
"""Of a thumbnail's pixel in any channel, from 0 to 255, for it to count as changed."""
MIN_CHANGED_COUNT = 3
"""Pixels of the thumbnail. The smallest person whom a detector finds covers about 12."""


class MotionGate:
    """Compares each frame with the last one that it passed, so that slow changes add up."""

    def __init__(self) -> None:
        self._reference: np.ndarray | None = None

    def has_changed(self, frame: np.ndarray) -> bool:
        """Return whether the RGB `frame` [H, W, 3] needs detecting, and if so remember it."""
        height, width = frame.shape[:2]
        size = THUMBNAIL_WIDTH, max(1, round(THUMBNAIL_WIDTH * height / width))
        # Area averaging is fast only for an integer factor, so a linear step comes first.
        thumbnail = cv2.resize(frame, (4 * size[0], 4 * size[1]))
        thumbnail = cv2.resize(thumbnail, size, interpolation=cv2.INTER_AREA)
        if self._reference is not None and self._reference.shape == thumbnail.shape:
            is_changed = (cv2.absdiff(thumbnail, self._reference) > MIN_DIFFERENCE).any(2)
            if np.count_nonzero(is_changed) < MIN_CHANGED_COUNT:
                return False
        self._reference = thumbnail
        return True
