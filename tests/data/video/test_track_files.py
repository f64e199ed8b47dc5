import pytest

from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.data.video.track_files import read_tracks
from tfusion_plugin.errors import InputError

SUPERVISION = "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id"
# Track 7 in the third and the fourth frame of a video, in each supported format.
TEXT_BY_FORMAT = {
    "trackers": "3,7,10.00,20.00,30.00,40.00,0.9000,-1,-1,-1\n3,-1,1.00,1.00,9.00,9.00,0.3,-1,-1,-1"
    "\n4,7,11.00,20.00,30.00,40.00,0.9000,-1,-1,-1\n",
    "boxmot": "3,7,10.0,20.0,30.0,40.0,0.9,0,0\n3,8,1,1,9,9,0.8,2,1\n4,7,11,20,30,40,0.9,0,0\n",
    "ground truth": "3,7,10,20,30,40,1,1,0.8\n4,7,11,20,30,40,1,1,1\n3,9,1,1,9,9,0,7,1\n",
    "with world": "3,7,10,20,30,40,1,-7.2,-2.1,0\n4,7,11,20,30,40,1,-8,-2.2,0\n",
    "named classes": "3,7,10,20,30,40,1,person\n4,7,11,20,30,40,1,Person\n3,9,1,1,9,9,1,car\n",
    "oriented": "3,7,15,20,40,30,35,60,10,50,0.9,0,0\n4,7,11,20,41,20,41,60,11,60,0.9,0,0\n",
    "centres": "frame,track_id,cx,cy,w,h,note\n3,7,25,40,30,40,\n4,7,26,40,30,40,left 11\n",
    "sports": "3,7,10,20,30,40,1,player\n4,7,11,20,30,40,1,player\n3,9,1,1,9,9,1,ball\n",
    "six numbers": "3 7 10 20 30 40\n4 7 11 20 30 40",
    "savetxt": "3.0e+00 7.0e+00 1e1 2e1 3e1 4e1 9e-01 0 0\n4.0 7.0 11 20 30 40 0.9 0 0\n",
    "AI City": "12 7 2 10 20 30 40 1.5 -2.5\n12 7 3 11 20 30 40 1.5 -2.5\n",
    "AI City with commas": "12,7,2,10,20,30,40,-1,-1\n12,7,3,11,20,30,40,-1,-1\n",
    "supervision": f"{SUPERVISION},class_name,frame_index\r\n10.0,20.0,40.0,60.0,1,0.9,7,person,2"
    "\r\n1,1,9,9,0,0.9,8,ball,2\r\n1,1,9,9,1,0.9,,person,3\r\n11,20,41,60,1,0.9,7,person,3\r\n",
    "spreadsheet": "\ufeffMy tracks\n\nFrame;ID;Left;Top;Width;Height\n3;7;10,0;20;30;40\n;;;;;\n"
    "Frame;ID;Left;Top;Width;Height\n4;7;11,0;20;30;40\n",
    "spaced": "# frame, id, x, y, w, h\n3, 7, 10, 20, 30, 40\n\n# note\n4, 7, 11, 20, 30, 40, \n",
}


def read_tracks_text(text, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode())
    return read_tracks(tmp_path / "a.txt")


@pytest.mark.parametrize("format_name", TEXT_BY_FORMAT)
def test_read_tracks_gives_the_same_boxes_for_every_format(format_name, tmp_path):
    tracks = read_tracks_text(TEXT_BY_FORMAT[format_name], tmp_path)
    table = tracks.table[tracks.table["id"] >= 0]
    assert (table["frame"] - tracks.first_frame).tolist() == [2, 3]
    assert table[["id", *BOX]].to_numpy().tolist() == [[7, 10, 20, 30, 40], [7, 11, 20, 30, 40]]
    assert "11" in TEXT_BY_FORMAT[format_name].splitlines()[table.index[1] - 1]


def test_read_tracks_counts_from_0_if_frame_0_occurs(tmp_path):
    assert read_tracks_text("0,1,10,20,30,40\n", tmp_path).first_frame == 0


def test_select_video_matches_the_camera_number(tmp_path):
    tracks = read_tracks_text("1 7 0 10 20 30 40 0 0\n12 7 0 10 20 30 40 0 0\n", tmp_path)
    assert tracks.select_video("c012", "a.mp4").index.tolist() == [2]
    assert tracks.select_video("door", "scene_12/camera_0001/video.mp4").index.tolist() == [1]
    with pytest.raises(InputError, match="holds the cameras 1, 12"):
        tracks.select_video("door", "a.mp4")


@pytest.mark.parametrize("text", ["", "\n", f"{SUPERVISION},frame\n"])
def test_read_tracks_accepts_a_file_without_boxes(text, tmp_path):
    assert read_tracks_text(text, tmp_path).table.empty


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,-1,10,20,30,40,45.5,-1,-1\n" * 3, "line 1 .*no ids"),
        (f"{SUPERVISION},frame\n1,2,30,40,0,0.9,,0\n", "line 2 .*no ids"),
        (f"{SUPERVISION}\n1,2,30,40,0,0.9,1\n", "no column holds the frame"),
        ("1,1,10,20,30,40\n\n2,1,10,2", "line 3: the width"),
        (
            "1,1,10,20,30,40\n2,x,10,20,30,40\n3,1,nan,20,30,40",
            "line 2: the id\n.*line 3: the left",
        ),
        ("1.5,1,10,20,30,40\n-1,1,10,20,30,40", "line 1: the frame\n.*line 2: the frame"),
        ("x,1,10,20,30,40\n2,1,10,20,30,40", "line 1: the frame"),
        ("1,1,10,20,30\n2,1,10,20,30,40", "line 1: there are too few"),
        ("1,1,10,20,30,40\n#VALUE!,1,10,20,30,40", "line 2: the frame"),
        ('{"frames": []}', "JSON.*not a supported tracks format"),
        ("17 0 3 0 -4.2 7.5 0.9 0.6 0.4 1.8 1.57", "AI City 2025, which are 3D boxes"),
        ("1,1,10,20,30,40,0.9,car", "only the classes car"),
        ("1,1,10,20,30,40,0.9,2,0\n1,2,10,20,30,40,0.9,7,1", "only the classes 2, 7"),
    ],
)
def test_read_tracks_names_the_invalid_line(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_tracks_text(text, tmp_path)


def test_read_tracks_strips_spaces_from_class_names(tmp_path):
    lines = [f"{n},1,5,5,9,9,{name}" for n, name in enumerate(["person", "Person ", "car"], 1)]
    text = "\n".join(["frame,id,x,y,w,h,class_name", *lines])
    assert read_tracks_text(text, tmp_path).table["id"].tolist() == [1, 1, -1]


def test_read_tracks_logs_no_warning_for_an_empty_file(tmp_path, caplog):
    read_tracks_text("", tmp_path)
    assert not caplog.text


def test_read_tracks_keeps_the_requested_classes(tmp_path, caplog):
    text = "frame,id,x,y,w,h,class_id,class_name\n1,1,5,5,9,9,0,ball\n1,2,5,5,9,9,1,player\n"
    assert read_tracks_text(text, tmp_path).table["id"].tolist() == [-1, 2]
    assert "ball are left out" in caplog.text
    for classes in ("Ball", "0;5"):
        assert read_tracks(tmp_path / "a.txt", classes).table["id"].tolist() == [1, -1]
    with pytest.raises(InputError, match="Its classes are: ball, player"):
        read_tracks(tmp_path / "a.txt", "car")
