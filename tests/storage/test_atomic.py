import errno
import os
import signal

import pytest

from tfusion_plugin import InputError
from tfusion_plugin.storage.atomic import write_atomically
from tfusion_plugin.storage.npz import read_arrays, write_arrays


@pytest.mark.parametrize(
    ("failure", "expected_error"),
    [
        (OSError(errno.ENOSPC, "No space left"), InputError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_write_atomically_keeps_old_file_on_failure(tmp_path, failure, expected_error):
    path = tmp_path / "kept"
    path.write_text("old")
    with pytest.raises(expected_error), write_atomically(path) as file:
        file.write(b"half")
        raise failure
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_read_arrays_rejects_other_file_type(tmp_path):
    write_arrays(tmp_path / "f", "fusion model", 2, {})
    with pytest.raises(InputError, match="is a fusion model, not a feature file"):
        read_arrays(tmp_path / "f", "feature file", 2, ".*")


def test_read_arrays_rejects_later_version(tmp_path):
    write_arrays(tmp_path / "f", "fusion model", 2, {})
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        read_arrays(tmp_path / "f", "fusion model", 1, ".*")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_write_atomically_preserves_symlink_and_mode(tmp_path, mode):
    (target := tmp_path / "target").write_text("old")
    target.chmod(mode)
    (link := tmp_path / "link").symlink_to("target")
    with write_atomically(link) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 & ~mode == 0
        file.write(b"new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert target.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_write_atomically_cleans_up_on_signal(tmp_path, number):
    previous_handler = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit) as exit_info, write_atomically(tmp_path / "a/b/c"):
        assert callable(signal.getsignal(number))
        signal.raise_signal(number)
    assert signal.signal(number, previous_handler) == signal.SIG_DFL
    assert (exit_info.value.code, [*tmp_path.iterdir()]) == (128 + number, [])


def test_write_atomically_rejects_non_regular_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a file"), write_atomically(tmp_path / "pipe"):
        pass
