"""Decoded images, stored as bytes on the network's device within a memory budget."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from tfusion_plugin.data.preprocessing import resize_crops
from tfusion_plugin.errors import InputError
from tfusion_plugin.host.data.workers import fork_workers
from tfusion_plugin.host.distributed import is_progress_hidden

GIB = 2**30
CPU_BUDGET_BYTES = 2 * GIB
"""Enough for Market-1501's training split at 256 x 128, which takes 1.2 GiB."""
GPU_BUDGET_FRACTION = 1 / 8
"""The default budget as a fraction of GPU memory. The rest is left to the network's activations."""
DECODING_BATCH_SIZE = 64


def resolve_budget_bytes(cache_gib: float | str, device: torch.device) -> int:
    """Convert `cache_gib`, a number of GiB or "auto", to the bytes that `device` may store."""
    if cache_gib == "auto":
        if device.type == "cpu":
            return CPU_BUDGET_BYTES
        return int(GPU_BUDGET_FRACTION * torch.cuda.get_device_properties(device).total_memory)
    if isinstance(cache_gib, str) or not 0 <= cache_gib < float("inf"):
        raise InputError(f"cache_gib is {cache_gib!r}, but must be 'auto' or a number from 0.")
    return int(cache_gib * GIB)


@dataclass(frozen=True)
class PixelFormat:
    """The height and width to which images are resized, and the device that receives them."""

    size: tuple[int, int]
    device: torch.device


@dataclass
class _Store:
    pixels: Tensor
    row_by_path: dict[str, int] = field(default_factory=dict)


class ImageCache:
    """Stores the first images that fit into `budget_bytes`, and decodes the others at every read.

    Nothing is evicted: an epoch reads every image once, so no image is likelier to be read again
    than another. A read returns the same bytes whether or not the image is stored.
    """

    def __init__(self, budget_bytes: int = 0) -> None:
        self.budget_bytes = budget_bytes
        self._stores: dict[PixelFormat, _Store] = {}

    def __contains__(self, path: object) -> bool:
        return any(path in store.row_by_path for store in self._stores.values())

    @property
    def stored_bytes(self) -> int:
        """The memory that the stored images occupy, over all pixel formats."""
        return sum(store.pixels.numel() for store in self._stores.values())

    def store_images(
        self, paths: Iterable[str], pixel_format: PixelFormat, worker_count: int
    ) -> None:
        """Decode and store those of `paths` that are new and fit, in `worker_count` processes."""
        store, (height, width) = self._get_store(pixel_format), pixel_format.size
        free_rows = (self.budget_bytes - self.stored_bytes) // (3 * height * width)
        new_paths = [p for p in dict.fromkeys(paths) if p not in store.row_by_path][:free_rows]
        if not new_paths:
            return
        old_count = len(store.pixels)
        pixels = store.pixels.new_empty(old_count + len(new_paths), height, width, 3)
        pixels[:old_count] = store.pixels
        starts = range(0, len(new_paths), DECODING_BATCH_SIZE)
        batches = [new_paths[start : start + DECODING_BATCH_SIZE] for start in starts]
        decoded = _decode_batches(batches, pixel_format, worker_count)
        decoded = tqdm(
            decoded, "Decoding images", len(batches), False, disable=is_progress_hidden()
        )
        for rows, batch in zip(pixels[old_count:].split(DECODING_BATCH_SIZE), decoded, strict=True):
            rows.copy_(batch, non_blocking=True)
        store.pixels = pixels
        store.row_by_path.update(zip(new_paths, range(old_count, len(pixels)), strict=True))

    def read_batches(
        self, batches: Sequence[Sequence[str]], pixel_format: PixelFormat, worker_count: int
    ) -> Iterator[Tensor]:
        """Yield each batch of paths as uint8 on the device, shape [batch, height, width, 3].

        Images that are not stored are decoded ahead, in `worker_count` processes.
        """
        store, device = self._get_store(pixel_format), pixel_format.device
        rows = torch.tensor([store.row_by_path.get(path, 0) for path in chain(*batches)])
        rows = rows.to(device, non_blocking=True)
        missing = [[p for p in batch if p not in store.row_by_path] for batch in batches]
        decoded = _decode_batches([*filter(None, missing)], pixel_format, worker_count)
        batch_rows = rows.split([*map(len, batches)])
        for batch, stored_rows, missing_paths in zip(batches, batch_rows, missing, strict=True):
            if len(missing_paths) == len(batch):
                yield next(decoded).to(device, non_blocking=True)
                continue
            pixels = store.pixels.index_select(0, stored_rows)
            if missing_paths:
                index = torch.tensor([i for i, p in enumerate(batch) if p not in store.row_by_path])
                index, streamed = (t.to(device, non_blocking=True) for t in (index, next(decoded)))
                pixels.index_copy_(0, index, streamed)
            yield pixels

    def _get_store(self, pixel_format: PixelFormat) -> _Store:
        empty = torch.empty(0, *pixel_format.size, 3, dtype=torch.uint8, device=pixel_format.device)
        return self._stores.setdefault(pixel_format, _Store(empty))


@dataclass(frozen=True)
class _PathBatches(Dataset[Tensor]):
    batches: Sequence[Sequence[str]]
    size: tuple[int, int]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Tensor:
        return resize_crops(self.batches[index], self.size)


def _decode_batches(
    batches: Sequence[Sequence[str]], pixel_format: PixelFormat, worker_count: int
) -> Iterator[Tensor]:
    loader = DataLoader(
        _PathBatches(batches, pixel_format.size),
        batch_size=None,
        num_workers=min(worker_count, len(batches)),
        pin_memory=pixel_format.device.type == "cuda",
        generator=torch.Generator(),  # or starting the loader would advance the global generator
    )
    fork_workers(loader)
    yield from loader
