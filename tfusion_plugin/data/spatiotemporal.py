"""A batch sampler that groups images by person, camera and time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from torch import distributed
from torch.utils.data import Sampler

from tfusion_plugin.data.samplers import shard_batches
from tfusion_plugin.errors import InputError

GROUPS_PER_BLOCK = 4
"""This many groups, adjacent in camera and time, stay together. More would reduce diversity."""


class IdentityGroups:
    """Groups of images of one person, spread over as many cameras and times as possible.

    People who pass a camera at about the same time are drawn consecutively. They are hard
    negatives, because they have the same lighting, background and timing. `len()` is the number of
    labelled images.

    Args:
        person: Each image's person id, shape [N]. Images with a negative id are never drawn.
        camera: Each image's camera, shape [N].
        time: Each image's time, shape [N].
        recording: Each image's recording, shape [N]. By default there is one recording.
        size: The number of images per group. A person with fewer images has some repeated.

    Raises:
        InputError: If the arrays differ in length, or no image has a person.
    """

    def __init__(
        self,
        person: ArrayLike,
        camera: ArrayLike,
        time: ArrayLike,
        recording: ArrayLike | None = None,
        size: int = 4,
    ) -> None:
        person, camera, time = map(np.asarray, (person, camera, time))
        recording = np.zeros(len(person)) if recording is None else np.asarray(recording)
        if not len(person) == len(camera) == len(time) == len(recording):
            raise InputError("person, camera and time differ in length. Give one row per image.")
        chronological_order = np.lexsort((time, recording, camera))
        rows = chronological_order[person[chronological_order].argsort(kind="stable")]
        self.rows, self.size, self._chronological_rank = (
            rows[person[rows] >= 0],
            size,
            chronological_order.argsort(),
        )
        if not len(self.rows):
            raise InputError("No image has a person. Number people from 0.")
        self.person = np.unique(person[self.rows], return_inverse=True)[1]
        self._camera_rows = [
            _split_runs(person_rows, camera[person_rows])
            for person_rows in _split_runs(self.rows, self.person)
        ]

    def __len__(self) -> int:
        return len(self.rows)

    def draw_groups(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw groups, choosing each person in proportion to their number of images.

        Args:
            count: The number of groups.
            rng: The random generator.

        Returns:
            Image indices, shape [count, size].
        """
        people = self.person[_sample_evenly(len(self.rows), count, rng)]
        groups = np.stack([self._draw_group(self._camera_rows[person], rng) for person in people])
        # Sort by occurrence first, or one person's groups would be adjacent and share a block.
        occurrence = np.arange(count) - people.searchsorted(people)
        period = occurrence.max() + 1
        occurrence += rng.integers(period, size=len(self._camera_rows))[people]
        occurrence %= period
        groups = groups[np.lexsort((self._chronological_rank[groups[:, 0]], occurrence))]
        block = rng.permutation(count)[np.arange(count) // GROUPS_PER_BLOCK]
        return groups[block.argsort(kind="stable")]

    def _draw_group(self, camera_rows: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """Draw one person's group: round-robin over cameras, evenly spaced in time within each."""
        camera_rows = [camera_rows[index] for index in rng.permutation(len(camera_rows))]
        camera_sequence = [
            v
            for t in range(self.size)
            for v, rows_in_camera in enumerate(camera_rows)
            if t < len(rows_in_camera)
        ]
        quotas = np.bincount(camera_sequence[: self.size]).tolist()
        rows = [
            rows_in_camera[_sample_evenly(len(rows_in_camera), n, rng)]
            for rows_in_camera, n in zip(camera_rows, quotas, strict=False)
        ]
        return np.resize(np.concatenate(rows), self.size)


@dataclass(frozen=True, eq=False)
class Shuffled:
    """Groups of one image, drawn without replacement until all have been drawn.

    Attributes:
        rows: The image indices to draw from, shape [N].
    """

    rows: np.ndarray
    size: ClassVar[int] = 1

    def __len__(self) -> int:
        return len(self.rows)

    def draw_groups(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw single images.

        Args:
            count: The number of images.
            rng: The random generator.

        Returns:
            Image indices, shape [count, 1].
        """
        repeats = np.tile(self.rows, (count // len(self) + 1, 1))
        return rng.permuted(repeats, axis=1).reshape(-1, 1)[:count]


@dataclass(frozen=True, eq=False)
class RankTriplets:
    """Triplets for learning to rank (TFusion, section 4.6).

    A triplet is an anchor followed, in random order, by one of its top n matches and one of its
    next n.

    Attributes:
        ranking: The indices of each image's best matches, best first and excluding the image
            itself, shape [N, 2n].

    Raises:
        InputError: If `ranking` is not a matrix of at least two columns.
    """

    ranking: np.ndarray
    size: ClassVar[int] = 3

    def __post_init__(self) -> None:
        if self.ranking.ndim != 2 or self.ranking.shape[1] < 2:
            raise InputError(f"The ranking has shape {self.ranking.shape}. Give N x 2n rows.")

    def __len__(self) -> int:
        return len(self.ranking)

    def draw_groups(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw triplets, using every image as an anchor before repeating one.

        Args:
            count: The number of triplets.
            rng: The random generator.

        Returns:
            Image indices, shape [count, 3].
        """
        anchor, n = np.resize(rng.permutation(len(self)), count), self.ranking.shape[1] // 2
        ranks = rng.permuted(rng.integers(n, size=(count, 2)) + np.array([0, n]), axis=1)
        return np.column_stack([anchor, self.ranking[anchor[:, None], ranks]])


Groups = IdentityGroups | Shuffled | RankTriplets


class SpatioTemporalSampler(Sampler[int]):
    """A torch sampler that yields image indices in full batches of complete groups.

    Each iteration advances the epoch, unless `set_epoch` sets it. In distributed training, all
    processes draw the same batches and each yields its slice.

    Args:
        groups: The source of groups: `IdentityGroups`, `Shuffled` or `RankTriplets`.
        batch_size: The number of images per batch, summed over all processes.
        seed: The random seed, which is combined with the epoch.
        min_batches: The minimum number of batches per epoch. Otherwise an epoch has `len(groups) //
            batch_size` batches.
        rank: This process's rank. It is ignored if `processes` is taken from `torch.distributed`.
        processes: The number of processes. By default, this and `rank` come from
            `torch.distributed` if it is initialized.

    Raises:
        InputError: If `batch_size` is not a positive multiple of the group size times `processes`.

    Examples:
        >>> from tfusion_plugin.data.simulator import Site, simulate
        >>> from tfusion_plugin.data.spatiotemporal import IdentityGroups, SpatioTemporalSampler
        >>> site = simulate(Site(people=20))
        >>> groups = IdentityGroups(site.person, site.camera, site.time, size=4)
        >>> indices = list(SpatioTemporalSampler(groups, batch_size=16))
        >>> len(set(site.person[indices[:4]]))
        1
    """

    def __init__(
        self,
        groups: Groups,
        batch_size: int,
        seed: int = 0,
        min_batches: int = 1,
        rank: int = 0,
        processes: int | None = None,
    ) -> None:
        if processes is None and distributed.is_initialized():
            rank, processes = distributed.get_rank(), distributed.get_world_size()
        self.rank, self.processes = rank, processes or 1
        check_batch_size(batch_size, groups.size, self.processes)
        self.groups, self.batch_size, self.seed, self.epoch = groups, batch_size, seed, 0
        self.batch_count = max(len(groups) // batch_size, min_batches)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration, for example to resume training.

        Args:
            epoch: The epoch's index, from 0.
        """
        self.epoch = epoch

    def __len__(self) -> int:
        return self.batch_count * self.batch_size // self.processes

    def __iter__(self) -> Iterator[int]:
        # A generator, because a loader with workers creates two iterators and consumes only one.
        rng = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        rows = self.groups.draw_groups(self.batch_count * self.batch_size // self.groups.size, rng)
        for shard in shard_batches(
            rows.reshape(self.batch_count, -1).tolist(), self.rank, self.processes
        ):
            yield from shard


def check_batch_size(batch_size: int, group_size: int, processes: int) -> None:
    """Check that a batch gives every process the same number of complete groups.

    Args:
        batch_size: The number of images per batch, summed over all processes.
        group_size: The number of images per group.
        processes: The number of processes.

    Raises:
        InputError: If `batch_size` is not a positive multiple of `group_size * processes`.
    """
    multiple = group_size * processes
    if batch_size < 1 or batch_size % multiple:
        raise InputError(
            f"A batch of {batch_size} does not split into whole groups of {group_size} images for "
            f"each process. Make train.batch_size a multiple of {multiple}."
        )


def _split_runs(rows: np.ndarray, key: np.ndarray) -> list[np.ndarray]:
    """Split `rows` wherever `key`, of the same length, changes."""
    return np.split(rows, np.flatnonzero(key[1:] != key[:-1]) + 1)


def _sample_evenly(length: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` evenly spaced indices in `range(length)`, with a random offset."""
    return (np.arange(count) * length + rng.integers(length)) // count
