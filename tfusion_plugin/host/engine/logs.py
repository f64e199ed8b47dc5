"""Saving a run's resolved config and its log in the output directory."""

import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from itertools import count
from pathlib import Path
from typing import TextIO

from tfusion_plugin.errors import InputError
from tfusion_plugin.host.distributed import is_main
from tfusion_plugin.storage.atomic import write_text


@contextmanager
def record_run(directory: Path, prefix: str, config_text: str) -> Iterator[None]:
    """Save `<prefix>-<time>.yaml`, and copy stdout to `<prefix>-<time>.log`.

    Other ranks than 0 discard their stdout. If the run raises an InputError before it has written
    any other file, both files and the directories created for them are removed.
    """
    if not is_main():
        with open(os.devnull, "w") as null_file, redirect_stdout(null_file):
            yield
        return
    new_directories = [path for path in (directory, *directory.parents) if not os.path.exists(path)]
    stem = f"{prefix}-{time.strftime('%Y-%m-%d-%H-%M-%S')}"
    candidates = (directory / f"{stem}{f'-{n}' * (n > 1)}.yaml" for n in count(1))
    config_path = next(path for path in candidates if not os.path.exists(path))
    write_text(config_text, config_path)
    log_path = config_path.with_suffix(".log")
    initial_paths = {*directory.iterdir(), log_path}
    try:
        with open(log_path, "ab", buffering=0) as log_file, redirect_stdout(_Tee(log_file)):
            yield
    except InputError:
        if {*directory.iterdir()} <= initial_paths:
            config_path.unlink()
            log_path.unlink()
            with suppress(OSError):  # another run may have started to use a parent directory
                for path in new_directories:
                    path.rmdir()
        raise


class _Tee(io.StringIO):
    """Writes to stdout and a log. torchreid's `Logger` would close stdout on garbage collection."""

    def __init__(self, log_file: io.FileIO) -> None:
        super().__init__()
        self.console: TextIO = sys.stdout
        self.log_file = log_file

    def write(self, text: str) -> int:
        with suppress(OSError):  # a full disk is reported by the next checkpoint, not by a print
            self.log_file.write(text.encode(errors="replace"))
        return self.console.write(text)

    def flush(self) -> None:
        self.console.flush()
