"""Running a network over a dataset's images."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader
from tqdm import tqdm

from tfusion_plugin.data.images import report_unreadable_images
from tfusion_plugin.device import retain_freed_memory
from tfusion_plugin.host import distributed
from tfusion_plugin.host.data.batches import BatchReader
from tfusion_plugin.host.data.items import get_frame_paths
from tfusion_plugin.host.inference.runtime import Columns, Runtime, concatenate_batches


def extract_columns(
    embed: Callable[[Any], Columns],
    dataset: Any,
    template_loader: DataLoader[Any],
    runtime: Runtime,
    reader: BatchReader | None,
) -> Columns:
    """Apply `embed` to every batch of `dataset`, and concatenate the results.

    Under torchrun, each process embeds a contiguous range of batches. All return the full result.

    Args:
        embed: Takes one of torchreid's batches.
        dataset: The items and their transform, which with a `reader` is a `Preprocessing`.
        template_loader: The test loader, whose batch size, workers and collation are used.
        runtime: Runs `embed`.
        reader: The batched data path, which gives no labels. Without it, a loader reads.
    """

    def embed_pixels(pixels: Tensor) -> Columns:
        return embed(
            {"img": dataset.transform.normalize_pixels(pixels), "pid": None, "camid": None}
        )

    batch_size = runtime.choose_batch_size(template_loader.batch_size or 1)
    batches = list(BatchSampler(range(len(dataset)), batch_size, drop_last=False))
    batches_per_process = -(-len(batches) // distributed.get_process_count())
    batches = batches[distributed.get_rank() * batches_per_process :][:batches_per_process]
    paths = (path for item in dataset.data for path in get_frame_paths(item))
    inputs: Iterable[Any]
    with report_unreadable_images(paths), retain_freed_memory():
        if reader:
            reader.store_items([dataset.data[index] for batch in batches for index in batch])
            inputs = reader.read_pixels(dataset.data, batches)
        else:
            inputs = runtime.fast.build_loader(template_loader, dataset, batches)
        inputs = tqdm(
            inputs, "Extracting", len(batches), False, disable=distributed.is_progress_hidden()
        )
        outputs = runtime.map_batches(embed_pixels if reader else embed, inputs)
    return concatenate_batches(
        [batch for part in distributed.gather_from_all(outputs) for batch in part]
    )
