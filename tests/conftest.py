import os

import av
import numpy as np
import pytest

from tfusion_plugin import FusionModel
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.data.video.encoding import write_video

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports onnxruntime


@pytest.fixture(scope="session")
def site():
    return simulate(Site(people=400, noise=1.35))


@pytest.fixture(scope="session")
def train(site):
    return site.part("train")


@pytest.fixture(scope="session")
def query(site):
    return site.part("query")


@pytest.fixture(scope="session")
def gallery(site):
    return site.part("gallery")


@pytest.fixture(scope="session")
def model(site):
    return FusionModel.fit(site)


@pytest.fixture
def write_numbered_video(tmp_path):
    """Return a function that writes a 96 x 64 video whose frames show their index in binary."""

    def render_frame(number):
        pixels = np.full((64, 96, 3), 128, np.uint8)
        pixels[:32] = np.repeat(255 * (number >> np.arange(6) & 1), 16)[:, None]
        return pixels

    def write_numbered_video(name="a.mp4", seconds=None, codec="b-adapt=0"):
        seconds = np.arange(60) / 25 if seconds is None else seconds
        frames = ((second, render_frame(number)) for number, second in enumerate(seconds))
        options = {"x264-params": f"keyint=10:scenecut=0:{codec}", "crf": "10"}
        write_video(tmp_path / name, frames, 25, **options)
        return tmp_path / name

    return write_numbered_video


@pytest.fixture
def decode_frame_index():
    """Return a function that decodes the index from a frame or crop of full width."""
    return lambda pixels: int((np.asarray(pixels)[4, 8::16, 0] > 128) @ 2 ** np.arange(6))


@pytest.fixture
def corrupt_packet():
    """Return a function that overwrites some bytes of one packet of a video."""

    def corrupt_packet(path, packet_index, part=slice(None)):
        with av.open(path) as container:
            packet = [*container.demux()][packet_index]
        content = np.fromfile(path, np.uint8)
        content[packet.pos :][: packet.size][part] = 255
        content.tofile(path)
        return path

    return corrupt_packet
