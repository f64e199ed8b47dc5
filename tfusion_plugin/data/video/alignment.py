"""Mapping a tracker's frame numbers and coordinates to the frames and pixels of its video."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from tfusion_plugin.data.boxes import from_centers
from tfusion_plugin.data.video.decoding import Video
from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.data.video.track_files import TrackFile


@dataclass(frozen=True)
class Alignment:
    """An affine mapping from a tracker's frames and boxes to those of its video.

    Attributes:
        stride: Frames of the video from one of the tracker's frames to the next.
        offset: The video's frame that is the tracker's first.
        has_centers: Whether the first two numbers of a box are its centre.
        scale: The video's frame width divided by the width at which it was tracked.
    """

    stride: float = 1
    offset: int = 0
    has_centers: bool = False
    scale: float = 1

    def convert_frames(self, frame: np.ndarray) -> np.ndarray:
        """Return the video's frames [N] for the tracker's [N], both counted from 0."""
        return np.round(frame * self.stride).astype(np.int64) + self.offset

    def convert_boxes(self, box: np.ndarray) -> np.ndarray:
        """Return left, top, width and height [N, 4] in the video for the tracker's `box` [N, 4]."""
        return self.scale * (from_centers(box) if self.has_centers else box)

    def convert_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Convert `frame` and the boxes of a result of `select_boxes`."""
        table = table.assign(frame=self.convert_frames(table["frame"].to_numpy()))
        table[BOX] = self.convert_boxes(table[BOX].to_numpy())
        return table


def select_boxes(tracks: TrackFile, camera: str, video: Video) -> pd.DataFrame:
    """Return the lines of one video, with boxes in pixels and `frame` counted from 0.

    The column `tracker_frame` keeps the number that is in the file.

    Args:
        tracks: The tracker's output, which may hold other videos too.
        camera: The manifest's name of the video's camera.
        video: The video that was tracked.
    """
    table = tracks.select_video(camera, video.path)
    frame = table["frame"]
    # Where the format counts from 0, a box one frame past the end shows that the writer did not.
    first_frame = tracks.first_frame or int(frame.min() > 0 and frame.max() == len(video))
    table = table.assign(frame=frame - first_frame, tracker_frame=frame)
    if tracks.is_ultralytics:
        table[BOX] = table[BOX] * np.tile(video.size, 2)
    return table
