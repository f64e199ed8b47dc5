"""Training progress: the progress bar, log lines and TensorBoard scalars."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tfusion_plugin.errors import InputError
from tfusion_plugin.host.distributed import is_progress_hidden


class NullWriter:
    """A TensorBoard writer that discards everything, for all ranks but 0."""

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        """Discard a scalar."""

    def close(self) -> None:
        """Do nothing, since no file is open."""


class EpochProgress:
    """Reports one epoch's steps. The progress bar and the remaining time cover the whole run.

    Loss terms stay on their device, and are read and checked every `print_freq` steps.

    Args:
        epoch: The 0-based index of this epoch.
        epoch_count: The number of epochs in the run.
        step_count: The number of steps per epoch.
        print_freq: The number of steps between two log lines.
        writer: A TensorBoard writer, or None.
        idle_seconds: The duration of the work between two epochs, such as pseudo-labelling.
    """

    def __init__(
        self,
        epoch: int,
        epoch_count: int,
        step_count: int,
        print_freq: int,
        writer: Any,
        idle_seconds: float,
    ) -> None:
        self.epoch, self.step_count, self.print_freq = epoch, step_count, print_freq
        self.writer = writer or NullWriter()
        self.title = f"epoch {epoch + 1}/{epoch_count}"
        self.remaining_idle_seconds = idle_seconds * (epoch_count - epoch)
        self.first_step, self.total_step_count = epoch * step_count, epoch_count * step_count
        self.completed_count = 0
        self.history: dict[str, list[float]] = defaultdict(list)
        self.unread_values: list[Tensor] = []
        self.unread_steps: list[tuple[list[str], float]] = []
        self.start_time = time.monotonic()
        self.bar = tqdm(
            desc=self.title,
            initial=self.first_step,
            total=self.total_step_count,
            leave=False,
            disable=is_progress_hidden(),
        )

    def record_step(self, terms: Mapping[str, Tensor], lr: float) -> None:
        """Queue one step's scalar loss `terms`, and print a log line if one is due."""
        if terms:
            self.unread_values.append(torch.stack([*terms.values()]).flatten())
        self.unread_steps.append(([*terms], lr))
        self.completed_count += 1
        self.bar.update()
        if self.completed_count % self.print_freq == 0 or self.completed_count == self.step_count:
            self._read_terms()
            self._print_line(lr)

    def compute_means(self) -> dict[str, float]:
        """Return the mean of each loss term over the steps that have been read."""
        return {name: fmean(values) for name, values in self.history.items()}

    def close(self) -> None:
        """Remove the progress bar."""
        self.bar.close()

    def _read_terms(self) -> None:
        """Copy the queued terms to the host in one transfer, then check and log them."""
        values = iter(torch.cat(self.unread_values or [torch.empty(0)]).tolist())
        first_unread_step = self.first_step + self.completed_count - len(self.unread_steps)
        for step, (names, lr) in enumerate(self.unread_steps, first_unread_step):
            summary = dict(zip(names, values, strict=False))
            check_finite_terms(summary, self.epoch)
            for name, value in summary.items():
                self.history[name].append(value)
            for name, value in (summary | {"lr": lr}).items():
                self.writer.add_scalar(f"Train/{name}", value, step)
        self.unread_values, self.unread_steps = [], []

    def _print_line(self, lr: float) -> None:
        values = self.compute_means() | {"lr": lr}
        summary = "  ".join(f"{name} {value:.4g}" for name, value in values.items())
        step_seconds = (time.monotonic() - self.start_time) / self.completed_count
        remaining_steps = self.total_step_count - self.first_step - self.completed_count
        remaining_seconds = round(step_seconds * remaining_steps + self.remaining_idle_seconds)
        with self.bar.external_write_mode():
            print(
                f"{self.title}  step {self.completed_count}/{self.step_count}  {summary}  "
                f"time left {timedelta(seconds=remaining_seconds)}"
            )


def check_finite_terms(summary: Mapping[str, float], epoch: int) -> None:
    """Raise if a loss term of a step in `epoch`, counted from 0, is NaN or infinite."""
    for name, value in summary.items():
        if not math.isfinite(value):
            raise InputError(
                f"The term `{name}` is {value} in epoch {epoch + 1}, so training stops. "
                "Lower train.lr, or set engine.precision float32."
            )
