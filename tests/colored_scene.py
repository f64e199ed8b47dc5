"""Videos of three textured boxes, one for each colour channel, and networks that work on them."""

import numpy as np
import torch
from torch import nn

from tfusion_plugin.data.video.encoding import write_video

SIZE, BOX_SIZE, FRAME_RATE = (160, 96), (20, 40), 10
TEXTURES = np.random.default_rng(0).integers(0, 110, (3, 4, 2, 3)).repeat(10, 1).repeat(10, 2)


def get_boxes(visits, seconds):
    """Return each visible person's box. A visit is a person, a start and an end in seconds."""
    return {
        person: (round(5 + 130 * (seconds - start) / (end - start)), 4 + 24 * person, *BOX_SIZE)
        for person, start, end in visits
        if start <= seconds < end
    }


def draw_frame(visits, seconds):
    frame = np.full((*SIZE[::-1], 3), 40, np.uint8)
    noise = np.random.default_rng(round(seconds * FRAME_RATE)).integers(0, 30, (4, 2, 3))
    for person, (left, top, width, height) in get_boxes(visits, seconds).items():
        pixels = TEXTURES[person] + noise.repeat(10, 0).repeat(10, 1)
        pixels[..., person] = 255
        frame[top : top + height, left : left + width] = pixels
    return frame


def write_scene(path, visits, duration):
    times = np.arange(duration * FRAME_RATE) / FRAME_RATE
    frames = ((seconds, draw_frame(visits, seconds)) for seconds in times)
    write_video(path, frames, FRAME_RATE, preset="ultrafast", crf="8", g="5")
    return path


class ChannelDetector(nn.Module):
    """Gives final detections [1, 3, 6]: the bounds of the saturated pixels of each channel."""

    def forward(self, images):
        is_set = (images[0] > 0.8).float()
        corners = []
        for axis, length in ((1, SIZE[0]), (2, SIZE[1])):
            is_covered = (is_set.sum(axis) > 5).float()
            index = torch.arange(length)
            corners.append(length - (is_covered * (length - index)).amax(1))
            corners.append((is_covered * (index + 1)).amax(1))
        left, right, top, bottom = corners
        confidence = 0.9 * (right > left)
        return torch.stack([left, top, right, bottom, confidence, 0 * confidence], 1)[None]


def export_networks(directory):
    """Write a detector and an embedding network, and return their paths."""
    detector, network = directory / "detector.onnx", directory / "network.onnx"
    torch.onnx.export(ChannelDetector(), torch.zeros(1, 3, *SIZE[::-1]), detector, dynamo=False)
    pooling = nn.Sequential(nn.AvgPool2d(8), nn.Flatten())
    torch.onnx.export(pooling, torch.zeros(1, 3, 32, 16), network, dynamo=False)
    return detector, network
