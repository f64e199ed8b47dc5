import sys

import pytest
from torch.utils.data import DataLoader
from torchreid import data

from tfusion_plugin.host.data.datasets import normalize_datamanager
from tfusion_plugin.host.data.loaders import copy_loader


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_copy_loader_forks_workers_with_unpicklable_collation():
    template_loader = DataLoader(range(4), num_workers=1, collate_fn=lambda batch: sum(batch))
    assert list(copy_loader(template_loader, batch_size=2)) == [1, 5]


def test_copy_loader_keeps_an_explicit_start_method():
    template_loader = DataLoader(range(4), num_workers=1, multiprocessing_context="spawn")
    assert (
        copy_loader(template_loader).multiprocessing_context
        is template_loader.multiprocessing_context
    )
    assert list(copy_loader(template_loader, num_workers=0, batch_size=None, collate_fn=int)) == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_normalize_datamanager_forks_training_workers(root):
    manager = data.ImageDataManager(root, "simulated", height=8, width=4, workers=1)
    manager.train_loader.collate_fn = lambda batch: len(batch)
    normalize_datamanager(manager)
    assert next(iter(manager.train_loader)) == 32
