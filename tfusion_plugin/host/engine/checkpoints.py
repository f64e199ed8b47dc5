"""A run's directory of checkpoints, with torchreid's file names."""

import io
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tfusion_plugin.errors import InputError
from tfusion_plugin.host.models.weights import find_non_finite_tensor, read_checkpoint
from tfusion_plugin.model import FusionModel
from tfusion_plugin.storage.atomic import write_atomically

FORMAT_VERSION = 1
FILE_PREFIX = "model.pth.tar-"


@dataclass
class Checkpoints:
    """Keeps the newest checkpoint and all tested ones, and never modifies another run's files."""

    save_dir: Path
    _owned_paths: set[Path] = field(default_factory=set)
    _untested_path: Path | None = None
    _pending_write: Future[None] | None = None

    def get_path(self, epoch: int) -> Path:
        """Return the path of the checkpoint after `epoch` finished epochs."""
        return self.save_dir / "model" / f"{FILE_PREFIX}{epoch}"

    def find_newest(self) -> Path | None:
        """Return the checkpoint of the highest epoch, or None if there is none."""
        suffixes = (
            path.name.removeprefix(FILE_PREFIX) for path in self.get_path(0).parent.glob("*")
        )
        epochs = [int(suffix) for suffix in suffixes if suffix.isdecimal()]
        return self.get_path(max(epochs)) if epochs else None

    def claim_directory(self, resume_path: str | Path) -> None:
        """Raise unless the directory has no checkpoint, or `resume_path` is its newest one."""
        if newest := self.find_newest():
            if not (resume_path and Path(resume_path).expanduser().resolve() == newest.resolve()):
                raise InputError(
                    f"{self.save_dir} already holds a run, up to {newest}. Choose another "
                    "data.save_dir, or continue it with model.resume auto (in a script: "
                    "start_epoch=engine.resume(PATH))."
                )
            self._owned_paths.add(newest)

    def claim_after(self, epoch: int, weights: Mapping[str, Tensor]) -> Path | None:
        """Claim the directory for a run that starts with `weights` after `epoch` epochs.

        Returns:
            That epoch's checkpoint, if another engine wrote it and it holds `weights`. The caller
            restores the rest of its state from it. Otherwise None.
        """
        path = self.get_path(epoch)
        is_resumed = path not in self._owned_paths and path.exists() and _has_weights(path, weights)
        self.claim_directory(path if is_resumed or path in self._owned_paths else "")
        return path if is_resumed else None

    def check_origin(self, weights: str) -> None:
        """Raise if the directory's run started from a file other than `weights`."""
        if newest := self.find_newest():
            origin = Path(read_checkpoint(newest)["config"]["model"]["load_weights"])
            if origin.name != Path(weights).name:
                raise InputError(
                    f"{self.save_dir} was adapted from {origin}, and the source has since trained "
                    f"up to {weights}. Move that directory away, and run again."
                )

    def save(
        self, state: dict[str, Any], fusion: FusionModel | None = None, blocking: bool = True
    ) -> None:
        """Write one epoch's state. Unless `blocking`, a thread writes a copy of it.

        That thread's error is raised by the next `save` or `wait_for_write`.
        """
        self.wait_for_write()
        path, state = self.get_path(state["epoch"]), _copy_to_host(state)
        if path.exists() and path not in self._owned_paths:
            raise InputError(f"Another run has written {path}. Give each its own data.save_dir.")
        if tensor_name := find_non_finite_tensor(state["state_dict"]):
            raise InputError(
                f"{tensor_name} became NaN or infinite in epoch {state['epoch']}, which is not "
                "saved. Lower train.lr, or set engine.precision float32."
            )
        if fusion:  # first, so that a checkpoint is never without its fusion model
            fusion.save(_get_fusion_path(path))
        if blocking:
            self._write_state(state, path)
        else:
            executor = ThreadPoolExecutor(1)
            self._pending_write = executor.submit(self._write_state, state, path)
            executor.shutdown(wait=False)

    def wait_for_write(self) -> None:
        """Wait until the checkpoint that a thread is writing is on disk, or raise its error."""
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()

    def _write_state(self, state: dict[str, Any], path: Path) -> None:
        """Write the file, and only then delete the previous checkpoint if it was not tested."""
        # Serialize in memory, because torch reports a full disk as an unexplained RuntimeError.
        buffer = io.BytesIO()
        torch.save(state | {"format_version": FORMAT_VERSION}, buffer)
        with write_atomically(path) as file:
            file.write(buffer.getbuffer())
        if self._untested_path and self._untested_path != path:
            self._untested_path.unlink(missing_ok=True)
            _get_fusion_path(self._untested_path).unlink(missing_ok=True)
        self._owned_paths.add(path)
        self._untested_path = None if "rank1" in state else path
        print(f"Saved {path}\n", end="")  # one write, which another thread's line cannot split


def _copy_to_host(state: dict[str, Any]) -> dict[str, Any]:
    """Deep-copy `state` with its tensors on the CPU, synchronizing once per GPU."""
    tensors = [*_iterate_tensors(state)]
    copies = {id(t): t.detach().to("cpu", non_blocking=True, copy=True) for t in tensors}
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    return deepcopy(state, copies)


def _iterate_tensors(value: object) -> Iterator[Tensor]:
    """Yield the tensors in nested dicts, lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_tensors(child)


def _has_weights(checkpoint: Path, weights: Mapping[str, Tensor]) -> bool:
    stored = read_checkpoint(checkpoint)["state_dict"]
    return stored.keys() == weights.keys() and all(
        stored[name].equal(weights[name].cpu()) for name in stored
    )


def _get_fusion_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.fusion.npz")


def read_training_state(path: str | Path) -> dict[str, Any]:
    """Read a resumable checkpoint of the plugin or of torchreid."""
    state = read_checkpoint(path)
    if (version := state.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade tfusion_plugin."
        )
    if not {"epoch", "optimizer"} <= state.keys():
        raise InputError(
            f"{path} holds weights but no optimiser state. Pass it as model.load_weights."
        )
    return state
