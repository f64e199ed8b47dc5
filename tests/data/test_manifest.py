import numpy as np
import pytest
from PIL import Image

from tfusion_plugin import InputError
from tfusion_plugin.data import images, table
from tfusion_plugin.data.manifest import read_manifest

VALID_CSV = "path,camera,time\nin/a.png,Tür,12.5\nin/b.png,NA,100\n"


@pytest.fixture
def read_columns(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "ab":
        Image.new("RGB", (4, 8)).save(tmp_path / "in" / f"{name}.png")

    def write_and_read(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return {k: v.tolist() for k, v in read_manifest(tmp_path / "list.csv").columns.items()}

    return write_and_read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((VALID_CSV, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        (VALID_CSV.replace("\n", "\r\n").replace("/", "\\"), "utf-8"),
        (VALID_CSV.replace("\n", "\r").replace(",", "\t"), "utf-8"),
        ("sep=;\n" + VALID_CSV.replace(",", ";").replace("12.5", "12,5"), "utf-8"),
        (
            '"Site, north"\n\n' + VALID_CSV.replace("\nin/b", "\n,,\n\npath,camera,time\nin/b"),
            "utf-8",
        ),
        ('Time, Note, CAMERA ,Path,\n"12,5","x\ny", Tür,in/a.png,\n100,,NA,in/b.png', "utf-8"),
    ],
)
def test_read_manifest_accepts_spreadsheet_dialects(read_columns, tmp_path, text, encoding):
    paths = [str(tmp_path / "in" / name) for name in ("a.png", "b.png")]
    assert read_columns(text, encoding) == {
        "path": paths,
        "camera": ["Tür", "NA"],
        "time": [12.5, 100],
    }


@pytest.mark.parametrize(
    "missing", ["", "NaN", "n/a", "#N/A", "Unknown", "<NA>", "-1", "-1.000e+00"]
)
def test_read_manifest_accepts_missing_optional_cells(read_columns, missing):
    columns = read_columns(
        "path,camera,time,person,track,split,recording\n"
        f"in/a.png,1,1,walker,7.0,Query,10\nin/a.png,1,unknown,{missing},{missing},train,9"
    )
    assert (columns["person"], columns["track"]) == ([1, -1], [7, -1])
    assert (columns["split"], columns["recording"]) == (["query", "train"], [10, 9])
    assert np.isnan(columns["time"][1])


def test_read_manifest_lists_every_error_with_line(read_columns, tmp_path):
    (tmp_path / "cut.png").write_text("no image")
    with pytest.raises(InputError) as error_info:
        read_columns(
            f'Title\n{VALID_CSV}\ngone.png,"a\nb",1\nin/a.png,,2\nin/a.png,a,soon\ncut.png,a,3\n'
        )
    lines = [line.strip() for line in str(error_info.value).splitlines()[1:]]
    starts = 'line 6: the path "gone', "line 8: the camera", 'line 9: the time "soon"', "line 10: /"
    assert all(map(str.startswith, lines, starts, strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column named path, camera, time"),
        ("path,cam,time\n", "no column named camera"),
        ("path,camera,time\n\n", "no rows"),
        ("path,camera,time,Time\n", "two columns are named time"),
        (VALID_CSV.replace("12.5", "12,5"), "line 2: there are more cells"),
        (VALID_CSV.replace("Tür", '"Tür'), "line 2: .*double quotes"),
        (VALID_CSV.replace("100", ""), "line 3: the time"),
        ("path,camera,time\nin/a.png,a,week 3\n", 'line 2: "week 3" .*--date-format'),
        (VALID_CSV.replace("in/", "out/"), r"none of its files .* relative to /.*test_\w*, "),
        ("\0\0\0 ftypisom\0\0\2", r"list.csv is not a text file: [\w ,.-]+\.$"),
        ("path,camera,time\n" + "".join(f"in/a.png,{n},0\n" for n in range(1001)), "limit is 1000"),
    ],
    ids=lambda value: value[:30],
)
def test_read_manifest_rejects_invalid_file(read_columns, text, message):
    with pytest.raises(InputError, match=message):
        read_columns(text)


def test_read_manifest_enforces_size_limits(read_columns, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 1)
    monkeypatch.setattr(images, "MAX_PIXELS", 31)
    with pytest.raises(InputError, match="limit of 1 rows"):
        read_columns(VALID_CSV * 50)
    with pytest.raises(InputError, match="limit is 31 pixels"):
        images.check_images([str(tmp_path / "in" / "a.png")])


@pytest.mark.parametrize("name", ["A→B", "№1", "入口"])
def test_read_manifest_prefers_utf_8(read_columns, name):
    assert read_columns(VALID_CSV.replace("Tür", name))["camera"][0] == name


def test_read_manifest_finds_nested_split_directories(tmp_path):
    for name in ("query", "bounding_box_train", "gt_bbox"):
        (tmp_path / "v1" / name).mkdir(parents=True)
        (tmp_path / "v1" / name / "0002_c1s3_000451_03.jpg").touch()
    assert read_manifest(tmp_path).columns["split"].tolist() == ["train", "query"]


def test_read_manifest_accepts_market_directory(tmp_path):
    for name in ("0002_c1s3_000451_03.jpg", "-1_c6s1_000007_00.JPG", "Thumbs.db", "._1.jpg"):
        (tmp_path / name).touch()
    columns = {k: v.tolist() for k, v in read_manifest(tmp_path).columns.items() if k != "path"}
    assert columns == {
        "person": [-1, 2],
        "camera": ["6", "1"],
        "recording": [1, 3],
        "time": [7, 451],
    }


def test_read_manifest_rejects_other_names_in_market_directory(tmp_path):
    (tmp_path / "0002_c1s3_000451_03.jpg").touch()
    (tmp_path / "holiday.jpg").touch()
    with pytest.raises(InputError, match=r"holiday\.jpg"):
        read_manifest(tmp_path)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("gbk", "东门 门 A门 A区 C口 1号门 大厅"),
        ("big5", "東門 入口 一樓"),
        ("shift_jis", "入口 カメラ 玄関"),
        ("euc_kr", "정문 A동"),
        ("cp1251", "Вход Зал Юг"),
        ("cp1250", "Główne Příchod Wejście"),
        ("cp1254", "Giriş Kapı İstasyon Başlangıç"),  # noqa: RUF001
        ("mac_roman", "Tür Entrée"),
        ("cp850", "Tür Entrée"),
    ],
)
def test_read_manifest_rejects_other_code_pages(read_columns, encoding, names):
    for name in names.split():
        with pytest.raises(InputError, match=r"line 2: .*Save the file as UTF-8"):
            read_columns(VALID_CSV.replace("Tür", name), encoding)


def test_read_manifest_decodes_windows_1252(read_columns):
    names = "Größe,RECEPÇÃO,Pääovi,Théâtre,créée,«Été»,Nº1,1ª planta,20°C,Café®,Ö,Þórður,Compañía"
    names += ",Alþingi,Suðurhlið,Nýbýli,Sacré-Cœur,Œil"
    rows = "".join(f"in/a.png,{name},1\n" for name in names.split(","))
    assert read_columns(f"path,camera,time\n{rows}", "cp1252")["camera"] == names.split(",")


def test_read_manifest_ignores_encoding_of_unused_columns(read_columns):
    assert read_columns("path,camera,time,备注\nin/a.png,east,1,东门", "gbk")["camera"] == ["east"]
