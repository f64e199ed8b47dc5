import pytest

from tfusion_plugin.pipeline.demo import _move_example_files

NAMES = "videos.csv", "network.pth", "videos/lobby.mp4"


@pytest.mark.parametrize("existing_name", NAMES)
def test_move_example_files_moves_nothing_if_a_name_exists(tmp_path, existing_name):
    example_paths = [tmp_path / "example" / name for name in NAMES]
    for path in (tmp_path / "out" / existing_name, *example_paths):
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text(path.relative_to(tmp_path).parts[0])
    _move_example_files(tmp_path / "example", tmp_path / "out")
    assert [path.read_text() for path in (tmp_path / "out").rglob("*.*")] == ["out"]
