import shutil

import av
import numpy as np
import pytest

from tfusion_plugin import InputError
from tfusion_plugin.pipeline.sources import list_sources

NINE = np.datetime64("2026-03-16T09:00")


@pytest.fixture
def copy_video(scene_directory, tmp_path):
    def write_copy(name, creation_time=None):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        if not creation_time:
            return shutil.copy(scene_directory / "door.mp4", path)
        with av.open(scene_directory / "door.mp4") as source, av.open(path, "w") as target:
            target.metadata["creation_time"] = creation_time
            stream = target.add_stream_from_template(source.streams.video[0])
            for packet in filter(lambda packet: packet.size, source.demux()):
                packet.stream = stream
                target.mux(packet)
        return path

    return write_copy


@pytest.fixture
def list_manifest(tmp_path):
    def list_lines(*lines):
        (tmp_path / "videos.csv").write_text("\n".join(lines))
        return list_sources([tmp_path / "videos.csv"])

    return list_lines


def test_list_sources_names_cameras_after_the_files_of_a_directory(copy_video, tmp_path):
    for name in ("hall.MP4", "door.mp4", ".hidden.mp4", "notes.pdf"):
        copy_video(name)
    assert [source.name for source in list_sources([tmp_path])] == ["door_door", "hall_hall"]


def test_list_sources_reads_the_containers_start(copy_video, caplog):
    (source,) = list_sources([copy_video("a.mp4", "2026-03-16T09:00:00Z")])
    assert (source.start, source.zoned, source.recording, caplog.text) == (NINE, True, "", "")


@pytest.mark.parametrize("creation_time", [None, "1970-01-01T00:00:01Z"])
def test_list_sources_warns_of_an_unknown_start(copy_video, caplog, creation_time):
    (source,) = list_sources([copy_video("a.mp4", creation_time)])
    assert source.start == 0 and source.recording
    assert "start time is unknown for a.mp4" in caplog.text


def test_list_sources_prefers_the_manifests_start(copy_video, list_manifest):
    for name in ("a.mp4", "b.mp4"):
        copy_video(name, "2026-03-16T09:00:00Z")
    sources = list_manifest("path,camera,time", "a.mp4,a,2026-03-16T19:00+09:00", "b.mp4,b,")
    assert [source.start for source in sources] == [NINE + np.timedelta64(1, "h"), NINE]


def test_list_sources_never_mixes_utc_with_local_times(copy_video, list_manifest):
    copy_video("a.mp4"), copy_video("b.mp4", "2026-03-16T01:00:00Z")
    known, unknown = list_manifest("path,camera,time", "a.mp4,a,2026-03-16 09:00", "b.mp4,b,")
    assert known.start == unknown.start == NINE
    assert not known.recording and unknown.recording


def test_list_sources_gives_outputs_distinct_safe_names(copy_video, list_manifest):
    copy_video("monday/a.mp4"), copy_video("tuesday/A.mp4")
    sources = list_manifest("path,camera", "monday/a.mp4,../x", "tuesday/A.mp4,../x")
    assert [source.name for source in sources] == ["_._x_a", "_._x_A_2"]
    assert sources[0].recording != sources[1].recording


def test_list_sources_rejects_equal_stems(copy_video):
    with pytest.raises(InputError, match='2 videos are named "a"'):
        list_sources([copy_video("door/a.mp4"), copy_video("hall/a.mp4")])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.mp4,b,5,", "cannot read it"),
        ("videos.csv,b,5,", "not a video"),
        ("a.mp4,a,9,", "listed twice"),
        ("a.mp4,,5,", "camera .* is empty"),
        ("a.mp4,b,noon,", "is no time"),
        ("a.mp4,b,1700000000000,", "not in seconds"),
        ("a.mp4,b,5,0", "stride"),
        ("rtsp://user:secret@127.0.0.1/a,b,5,", "A path is a URL. Give"),
    ],
)
def test_list_sources_names_an_invalid_line(copy_video, list_manifest, line, message):
    copy_video("a.mp4")
    with pytest.raises(InputError, match=f"line 4: .*{message}") as error:
        list_manifest("path,camera,time,stride", "a.mp4,a,0,", "a.mp4,c,1,", line)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("scheme", ["rtsp", "srt"])
def test_list_sources_hides_the_password_of_urls_with_equal_stems(scheme):
    with pytest.raises(InputError, match="A path is a URL") as error:
        list_sources([f"{scheme}://user:secret@127.0.0.{host}" for host in (1, 2)])
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("line", ["URL,,5,", "a.mp4,a,5,URL"])
def test_list_sources_hides_the_password_of_a_manifests_url(copy_video, list_manifest, line):
    copy_video("a.mp4")
    line = line.replace("URL", "rtsp://user:secret@127.0.0.1/a")
    with pytest.raises(InputError, match="line 2: A path is a URL") as error:
        list_manifest("path,camera,time,tracks", line)
    assert "secret" not in str(error.value)
