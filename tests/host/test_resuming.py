import numpy as np
import pytest

from tfusion_plugin.data.manifest import read_manifest
from tfusion_plugin.errors import InputError
from tfusion_plugin.host import resuming
from tfusion_plugin.host.resuming import embed_manifest


@pytest.fixture
def manifest(write_numbered_video, tmp_path, monkeypatch):
    """Two rows of one video, with a track of one box in each frame."""
    monkeypatch.setattr(resuming, "PART_ROW_COUNT", 16)
    write_numbered_video(codec="bframes=0")
    (tmp_path / "a.txt").write_text("".join(f"{n},{n},0,0,96,60\n" for n in range(1, 61)))
    (tmp_path / "a.csv").write_text("path,camera,time,tracks\na.mp4,a,0,a.txt\na.mp4,b,0,a.txt")
    return read_manifest(tmp_path / "a.csv")


@pytest.fixture
def network(decode_frame_index):
    """Embeds a crop as the frame number that it shows, and is interrupted after `limit` crops."""

    def embed_crops(crops):
        numbers = [[decode_frame_index(crop)] for crop in crops]
        embed_crops.crop_count += len(numbers)
        if embed_crops.crop_count > embed_crops.limit:
            raise KeyboardInterrupt
        return {"features": np.array(numbers)}

    embed_crops.crop_count, embed_crops.limit = 0, np.inf
    return embed_crops


@pytest.mark.parametrize(
    ("change", "expected_count"),
    [("nothing", 72), ("a part", 88), ("network", 120), ("video", 120)],
)
def test_embed_manifest_resumes_only_valid_parts(
    manifest, network, write_numbered_video, tmp_path, change, expected_count
):
    network.limit = 50
    with pytest.raises(KeyboardInterrupt):
        embed_manifest(manifest, network, "A", tmp_path / "parts")
    if change == "video":
        write_numbered_video()
    if change == "a part":
        next((tmp_path / "parts").iterdir()).write_bytes(b"PK")
    network.crop_count, network.limit = 0, np.inf
    name = "B" if change == "network" else "A"
    sightings = embed_manifest(manifest, network, name, tmp_path / "parts")
    assert network.crop_count == expected_count
    assert (tmp_path / "parts").stat().st_mode & 0o077 == 0
    assert sightings.features[:, 0].tolist() == sightings.frame.tolist() == [*range(60)] * 2


def test_embed_manifest_reuses_all_parts_of_a_finished_run(manifest, network, tmp_path):
    expected = embed_manifest(manifest, network, "A", tmp_path / "parts")
    actual = embed_manifest(manifest, None, "A", tmp_path / "parts")
    assert actual.features.tolist() == expected.features.tolist()


def test_embed_manifest_drops_and_reports_corrupt_frames(
    manifest, network, corrupt_packet, tmp_path, caplog
):
    for packet_index in (13, 21):
        corrupt_packet(
            tmp_path / "a.mp4", packet_index, slice(8, None)
        )  # a decoder withholds these two frames
    (tmp_path / "a.txt").write_text("".join(f"{n},{n},0,0,96,60\n" for n in range(1, 59)))
    sightings = embed_manifest(read_manifest(tmp_path / "a.csv"), network, "A")
    assert sightings.features[:, 0].tolist() == [*range(13), 20, *range(30, 60)] * 2
    assert sightings.frame.tolist() == [*range(13), 19, *range(28, 58)] * 2
    assert "a.mp4: 28 views from frame 13 to 27, and with them 28 whole tracks" in caplog.text

    (tmp_path / "a.txt").write_text("15,1,0,0,96,60\n")
    with pytest.raises(InputError, match="Every view is in a damaged stretch"):
        embed_manifest(read_manifest(tmp_path / "a.csv"), network, "A")
