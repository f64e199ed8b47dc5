import numpy as np
import pytest
from known_names import read_row_names

from tfusion_plugin import InputError, Sightings
from tfusion_plugin.data.known import read_corrections


@pytest.fixture
def read_names(tmp_path):
    """Read the text of a file of names for four rows."""
    paths = [str(tmp_path / f"{row}.jpg") for row in range(4)]
    rows = Sightings(np.eye(4), ["-a", "-a", "b", "b"], path=paths, track=[1, 1, 1, 2])

    def read(text):
        (tmp_path / "known.csv").write_text(text)
        return read_row_names(tmp_path / "known.csv", rows).tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        "row,name\n0,x\n1,x\n2,\n3,y\n",
        "Our staff\n\nName;Row\n x ;0.0\nx;1\n\ny;3\nx;0\n",
        "path,person\n0.jpg,x\n./1.jpg,x\n3.jpg,y\n",
        "camera,track,name\n'-a,1,x\nb,2,y\n",
        "row,camera,track,identity,name\n0,-a,1,5,x\n1,-a,1,5,x\n2,b,1,6,\n3,b,2,7,y\n",
    ],
)
def test_read_known_selects_rows_by_each_type_of_key(read_names, text):
    assert read_names(text) == ["x", "x", "", "y"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("row,name\n0,x\n4,y\n", "line 3: no sighting has row '4'"),
        ("row,name\n0,x\n1,z\n0,y\n", "lines 2 and 4: one sighting has two names"),
        ("track,name\n1,x\n", "does not say which sightings"),
        ("row,name\n0,\n1,n/a\n", "names nobody"),
        ("row,who\n1,x\n", "no column named name"),
    ],
)
def test_read_known_reports_the_line_and_cause_of_an_error(read_names, text, message):
    with pytest.raises(InputError, match=message):
        read_names(text)


def test_read_known_normalizes_accents(tmp_path):
    (tmp_path / "known.csv").write_text("row,name\n0,Jos\u00e9\n1,Jose\u0301\n", "utf-8")
    assert len({*read_row_names(tmp_path / "known.csv", Sightings(np.eye(2), [0, 1]))}) == 1


@pytest.mark.parametrize("track", [None, [1, 2, 3, 3], [-1, -1, 3, 3]])
def test_read_known_rejects_a_path_that_shows_several_people(tmp_path, track):
    box = [[0, 0, 9, 9], [20, 0, 9, 9], [0, 0, 9, 9], [0 if track is None else 5, 0, 9, 9]]
    rows = Sightings(np.eye(4), [0] * 4, path=[*"aabb"], track=track, box=box)
    (known := tmp_path / "known.csv").write_text("path,name\nb,x\n")
    assert read_row_names(known, rows).tolist() == ["", "", "x", "x"]
    known.write_text("path,name\nb,x\na,y\n")
    with pytest.raises(InputError, match="line 3: a shows several"):
        read_row_names(known, rows)


@pytest.fixture
def read_lines(tmp_path):
    """Read the text of a file of corrections for four rows, as lists of cells."""
    rows = Sightings(np.eye(4), [*"aaab"], track=[1, 1, 1, 2])

    def read(text, registry_rows=None):
        (tmp_path / "known.csv").write_text(text)
        return read_corrections(tmp_path / "known.csv", rows, registry_rows).to_numpy().tolist()

    return read


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("answer,row,other_row\nSame Person,0,3.0\n", [-1, "same", 0, 3, -1, -1, ""]),
        (
            "round;answer;identity;other_identity\n2;different;4,0;5\n",
            [2, "different", -1, -1, 4, 5, ""],
        ),
        ("identity,cameras,name\n4,a > b,'=Ann\n5,b,\n", [-1, "", -1, -1, 4, -1, "=Ann"]),
        ("row,identity,name\n2,4,NOT A PERSON\n", [-1, "", 2, -1, -1, -1, "not a person"]),
        ("camera,track,answer\na,1,remove\n", [-1, "remove", 1, -1, -1, -1, ""]),
        ("row,identity\n2,4\n", [-1, "", 2, -1, -1, -1, "4"]),
    ],
)
def test_read_corrections_parses_each_type_of_line(read_lines, text, expected):
    assert read_lines(text) == [expected]


def test_read_corrections_mixes_rows_and_identities_in_line_order(read_lines):
    lines = read_lines("row,identity,name\n,4,Ann\n2,,Bob\n,5,Cy\n")
    assert [(line[2], line[4], line[6]) for line in lines] == [
        (-1, 4, "Ann"),
        (2, -1, "Bob"),
        (-1, 5, "Cy"),
    ]


def test_read_corrections_maps_registry_rows_to_indices(read_lines):
    text = "answer,registry_row,other_registry_row\nsame,50,20\n"
    assert read_lines(text, np.array([10, 20, 30, 50])) == [[-1, "same", 3, 1, -1, -1, ""]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("answer,row,other_row\nmaybe,0,1\n", "line 2: answer 'maybe' is unknown"),
        ("answer,row,other_row\nsame,0,1\nsame,0,\n", "line 3: answer 'same' needs an `other_row`"),
        ("answer,row,other_row\nsame,0,9\n", "line 2: no sighting has other_row '9'"),
        ("row,name\n1.000,Ann\n", "line 2: row '1.000' is ambiguous"),
        ("answer,identity\nremove,1\n", "needs a `row`"),
        ("identity,name\nfour,Ann\n", "identity 'four' is not an integer"),
        ("identity,name\n-1,Ann\n", "an `identity` from 0 up"),
        ("row,identity,name\n0,,Ann\n,,Bob\n", "line 3: it has neither"),
        ("answer,row,name\nperson,0,not a person\n", "contradicts the name"),
    ],
)
def test_read_corrections_reports_the_line_and_cause_of_an_error(read_lines, text, message):
    with pytest.raises(InputError, match=message):
        read_lines(text)
