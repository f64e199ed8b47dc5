import av
import cv2
import numpy as np
import pytest

from tfusion_plugin.data.video import decoding
from tfusion_plugin.data.video.decoding import open_video
from tfusion_plugin.errors import InputError

REQUESTED_FRAMES = np.array([0, 3, 9, 10, 11, 37, 58, 59])


def decode_frame_labels(video, frame_numbers, decode_frame_index):
    return {
        number: decode_frame_index(pixels) for number, pixels in video.read_frames(frame_numbers)
    }


def remux_video(source, target, first=0, shift=0, rotation=0, **options):
    with (
        av.open(source) as source_container,
        av.open(target, "w", options=options) as target_container,
    ):
        stream = target_container.add_stream_from_template(source_container.streams.video[0])
        if rotation:
            stream.set_display_rotation(rotation)
        for packet in [packet for packet in source_container.demux() if packet.size][first:]:
            ticks = round(shift / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
            target_container.mux(packet)
    return target


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi", "h264", "flv"])
@pytest.mark.parametrize("codec", ["bframes=0", "bframes=3:b-adapt=0", "open-gop=1:b-adapt=0"])
def test_open_video_numbers_frames_in_display_order(
    write_numbered_video, decode_frame_index, suffix, codec
):
    video = open_video(write_numbered_video(f"a.{suffix}", codec=codec))
    assert decode_frame_labels(video, REQUESTED_FRAMES, decode_frame_index) == {
        number: number for number in REQUESTED_FRAMES
    }
    if suffix not in ("avi", "h264"):
        np.testing.assert_allclose(video.seconds, np.arange(60) / 25, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.avi", "mpeg4", {"bf": "2"}),
        ("a.avi", "mjpeg", {}),
        ("a.mpg", "mpeg2video", {"bf": "2"}),
        ("a.webm", "libvpx-vp9", {"deadline": "realtime"}),
        ("a.mp4", "libx265", {"x265-params": "log-level=none"}),
    ],
)
def test_open_video_supports_codecs_other_than_h264(
    write_numbered_video, decode_frame_index, tmp_path, name, codec, options
):
    with (
        av.open(write_numbered_video("source.mp4")) as source_container,
        av.open(tmp_path / name, "w") as target_container,
    ):
        pixel_format = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream = target_container.add_stream(codec, 25, options | {"g": "10"}, width=96, height=64)
        stream.codec_context.pix_fmt = pixel_format
        for frame in source_container.decode():
            target_container.mux(stream.encode(av.VideoFrame.from_image(frame.to_image())))
        target_container.mux(stream.encode())
    video = open_video(tmp_path / name)
    assert decode_frame_labels(video, REQUESTED_FRAMES, decode_frame_index) == {
        number: number for number in REQUESTED_FRAMES
    }
    np.testing.assert_allclose(video.seconds, np.arange(60) / 25, atol=1e-3)


def test_open_video_keeps_timestamps_at_a_variable_frame_rate(write_numbered_video):
    seconds = np.cumsum(np.random.default_rng(0).choice([0.02, 0.04, 3], 60))
    video = open_video(write_numbered_video(seconds=seconds))
    np.testing.assert_allclose(video.seconds, seconds - seconds[0], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("cut.ts", {"first": 4}),
        ("trimmed.mp4", {"shift": -0.2}),
        *((f"{angle}.mp4", {"rotation": angle}) for angle in (90, 180, -90)),
    ],
)
def test_frames_match_opencv_after_trimming_or_rotation(
    write_numbered_video, tmp_path, name, change
):
    path = remux_video(write_numbered_video(), tmp_path / name, **change)
    capture = cv2.VideoCapture(str(path))
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    expected = []
    while (frame := capture.read()[1]) is not None:
        expected.append(frame[..., ::-1])
    video = open_video(path)
    assert (len(video), *video.size[::-1], 3) == np.shape(expected)
    actual = dict(video.read_frames(np.array([0, 7, 31])))
    assert (
        np.abs(np.array([*actual.values()], float) - [expected[n] for n in (0, 7, 31)]).mean() < 2
    )


def test_frames_decodes_only_the_required_packets(write_numbered_video, monkeypatch):
    video, decoded_packets, decode = (
        open_video(write_numbered_video(codec="bframes=0")),
        [],
        decoding.decode_packet,
    )
    monkeypatch.setattr(
        decoding,
        "decode_packet",
        lambda *arguments: decoded_packets.append(arguments[1]) or decode(*arguments),
    )
    assert [number for number, _ in video.read_frames(np.array([42, 20]))] == [20, 42]
    assert [packet.pts for packet in filter(None, decoded_packets)] == [20, 40, 41, 42]


def read_with_opencv(path, decode_frame_index):
    """Return the number that each frame shows, reading on after a failure as a camera loop does."""
    capture = cv2.VideoCapture(str(path))
    frames = (capture.read()[1] for _ in range(100))
    return [decode_frame_index(frame) for frame in frames if frame is not None]


def reencode_video(source, path, codec, parameters, lost_packet=None, rate=25):
    options = {f"{codec[3:]}-params": f"keyint=20:min-keyint=20:scenecut=0:{parameters}"}
    options[f"{codec[3:]}-params"] += ":log-level=none:open-gop=0" * (codec == "libx265")
    with av.open(source) as source_container, av.open(path, "w") as target_container:
        stream = target_container.add_stream(codec, rate, options, width=96, height=64)
        frames = [av.VideoFrame.from_image(frame.to_image()) for frame in source_container.decode()]
        packets = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        target_container.mux(
            [packet for index, packet in enumerate(packets) if index != lost_packet]
        )
    return path


@pytest.mark.parametrize("part", [slice(None), slice(8, None)], ids=["whole", "inside"])
def test_frames_skips_from_a_corrupt_packet_to_the_next_keyframe(
    write_numbered_video, corrupt_packet, decode_frame_index, part
):
    video = open_video(corrupt_packet(write_numbered_video(codec="bframes=0"), 23, part))
    expected = enumerate(read_with_opencv(video.path, decode_frame_index))
    assert decode_frame_labels(video, np.arange(len(video)), decode_frame_index) == {
        number: actual for number, actual in expected if actual < 23 or actual >= 30
    }


@pytest.mark.parametrize("suffix", ["mp4", "ts", "raw"])
@pytest.mark.parametrize("lost_packet", [20, 25], ids=["keyframe", "predicted frame"])
@pytest.mark.parametrize("parameters", ["bframes=0", "bframes=3:b-adapt=0"])
@pytest.mark.parametrize(("codec", "raw_suffix"), [("libx264", "h264"), ("libx265", "hevc")])
def test_open_video_numbers_frames_like_opencv_after_a_loss(
    write_numbered_video,
    decode_frame_index,
    tmp_path,
    codec,
    raw_suffix,
    parameters,
    lost_packet,
    suffix,
):
    path = tmp_path / f"lost.{suffix.replace('raw', raw_suffix)}"
    video = open_video(reencode_video(write_numbered_video(), path, codec, parameters, lost_packet))
    expected = read_with_opencv(path, decode_frame_index)
    assert len(video) == len(expected) < 60
    last = len(video) - 1
    assert decode_frame_labels(video, [5, last - 9, last], decode_frame_index) == {
        5: 5,
        last - 9: 50,
        last: 59,
    }
    if suffix != "raw":
        assert video.seconds[last] == pytest.approx(59 / 25)


@pytest.mark.parametrize("suffix", ["mp4", "ts", "h264"])
def test_frames_reads_all_of_a_stream_with_intra_refresh(
    write_numbered_video, decode_frame_index, suffix
):
    video = open_video(write_numbered_video(f"a.{suffix}", codec="intra-refresh=1:bframes=0"))
    for number in (11, 31, 52):
        assert decode_frame_labels(video, [number], decode_frame_index) == {number: number}


@pytest.mark.parametrize("rate", [12, 13, 25])
def test_open_video_times_a_raw_stream_by_its_frame_rate(write_numbered_video, tmp_path, rate):
    video = open_video(
        reencode_video(
            write_numbered_video(), tmp_path / "a.h264", "libx264", "bframes=2", rate=rate
        )
    )
    np.testing.assert_allclose(video.seconds, np.arange(60) / rate, atol=1e-3)


def test_open_video_rejects_a_raw_stream_without_a_frame_rate(write_numbered_video, tmp_path):
    with pytest.raises(InputError, match="neither timestamps nor a frame rate"):
        open_video(
            reencode_video(
                write_numbered_video(), tmp_path / "a.hevc", "libx265", "vui-timing-info=0"
            )
        )


@pytest.mark.parametrize("codec", ["bframes=0", "bframes=3:b-adapt=0"])
def test_open_video_keeps_the_order_when_the_clock_steps_back(
    write_numbered_video, decode_frame_index, tmp_path, codec
):
    source, path = write_numbered_video(codec=codec), tmp_path / "step.ts"
    early = remux_video(source, tmp_path / "early.ts", shift=1).read_bytes()
    late = remux_video(source, tmp_path / "late.ts", shift=1 - 10 / 25).read_bytes()
    with av.open(tmp_path / "early.ts") as container:
        boundary = [*container.demux()][33].pos
    path.write_bytes(early[:boundary] + late[boundary:])
    video = open_video(path)
    assert decode_frame_labels(video, np.arange(60), decode_frame_index) == {
        n: n for n in range(60)
    }
    np.testing.assert_allclose(video.seconds, np.arange(60) / 25, atol=1e-3)


def test_frames_yields_no_corrupt_frame_after_transport_loss(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(60, 64, 96, 3), dtype=np.uint8)
    with av.open(
        tmp_path / "a.ts", "w"
    ) as target_container:  # H.265's decoder would not notice by itself
        options = {"x265-params": "log-level=none:keyint=10:bframes=0", "preset": "ultrafast"}
        stream = target_container.add_stream("libx265", 25, options, width=96, height=64)
        for frame in (*map(av.VideoFrame.from_ndarray, noise), None):
            target_container.mux(stream.encode(frame))
    intact_video = open_video(tmp_path / "a.ts")
    with av.open(intact_video.path) as container:
        lost = [*container.demux()][23].pos + 3 * 188
    content = (tmp_path / "a.ts").read_bytes()
    (tmp_path / "b.ts").write_bytes(content[:lost] + content[lost + 188 :])
    expected = dict(intact_video.read_frames(np.arange(60)))
    actual = dict(open_video(tmp_path / "b.ts").read_frames(np.arange(60)))
    assert 45 <= len(actual) < 60
    assert all(np.array_equal(pixels, expected[number]) for number, pixels in actual.items())


def test_open_video_detects_a_truncated_file(write_numbered_video, tmp_path):
    intact_video = remux_video(write_numbered_video(), tmp_path / "whole.mp4", movflags="faststart")
    with av.open(intact_video) as container:
        end = [*container.demux()][20].pos
    (tmp_path / "short.mp4").write_bytes(intact_video.read_bytes()[:end])
    assert open_video(tmp_path / "short.mp4").is_truncated
    assert not open_video(intact_video).is_truncated


@pytest.mark.parametrize("byte_count", [0, 900])
def test_open_video_rejects_a_file_without_a_complete_header(write_numbered_video, byte_count):
    path = write_numbered_video("short.mp4")
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=r"short\.mp4 is truncated or not a video"):
        open_video(path)


@pytest.mark.parametrize(
    ("name", "playlist"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:8\n#EXTINF:8,\na.ts\n#EXT-X-ENDLIST\n"),
        ("list.mp4", "ffconcat version 1.0\nfile a.ts\n"),
    ],
    ids=["hls", "ffconcat"],
)
def test_open_video_rejects_a_playlist(write_numbered_video, tmp_path, name, playlist):
    write_numbered_video("a.ts")
    (tmp_path / name).write_text(playlist)
    with pytest.raises(InputError, match=f"{name}.*not a video"):
        open_video(tmp_path / name)


def test_open_video_rejects_a_clock_that_restarts(write_numbered_video):
    path = write_numbered_video("twice.ts", seconds=np.arange(200) / 25)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match=r"twice\.ts.*backwards at frame 200"):
        open_video(path)


def test_open_video_rejects_more_than_max_frames(write_numbered_video, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FRAMES", 50)
    with pytest.raises(InputError, match="exceeds the limit"):
        open_video(write_numbered_video("a.ts"))
