from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from tfusion_plugin import InputError
from tfusion_plugin.data import preprocessing
from tfusion_plugin.host.data.image_cache import ImageCache, PixelFormat, resolve_budget_bytes

SIZE = 16, 8
IMAGE_BYTES = 3 * 16 * 8
AUGMENTED = "model.name tiny data.transforms random_flip,random_crop,color_jitter,random_erase"


@pytest.fixture
def read_counts(monkeypatch):
    """How often each path has been decoded for the batched data path."""
    counts, read_image = Counter(), preprocessing.read_image
    monkeypatch.setattr(
        preprocessing, "read_image", lambda path: counts.update([path]) or read_image(path)
    )
    return counts


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("capacity", "worker_count"), [(0, 0), (4, 0), (4, 1), (10, 0)])
def test_read_batches_gives_the_same_pixels_under_any_budget(root, device, capacity, worker_count):
    paths = [*map(str, sorted(root.glob("simulated/train/*")))][:10]
    batches = [[paths[index] for index in batch] for batch in ([3, 0, 0], [9, 1, 8, 2], [7, 5])]
    cache, pixel_format = (
        ImageCache(capacity * IMAGE_BYTES),
        PixelFormat(SIZE, torch.device(device)),
    )
    for subset in (paths[:2], paths):
        cache.store_images(subset, pixel_format, worker_count)
    actual = [*cache.read_batches(batches, pixel_format, worker_count)]
    assert {pixels.device.type for pixels in actual} == {device}
    expected = [preprocessing.resize_crops(batch, SIZE) for batch in batches]
    assert_close([pixels.cpu() for pixels in actual], expected, rtol=0, atol=0)
    assert cache.stored_bytes == capacity * IMAGE_BYTES


def test_training_decodes_each_image_once(train, read_counts, root):
    train("model.name tiny train.max_epoch 3 test.eval_freq 1")
    patterns = "simulated_source/train/*", "simulated/query/*", "simulated/gallery/*"
    assert read_counts == {str(path): 1 for pattern in patterns for path in root.glob(pattern)}


def test_adaptation_decodes_each_image_once(train, read_counts, busy_root, fast_rounds):
    train(f"model.name tiny adapt.method contrast data.root {busy_root} train.max_epoch 2")
    assert read_counts == {str(path): 1 for path in busy_root.glob("simulated/*/*.png")}


def test_trained_weights_do_not_depend_on_the_budget(train):
    partial_gib = 20 * 3 * 64 * 32 / 2**30
    expected, *others = (
        train(f"{AUGMENTED} train.max_epoch 2 engine.cache_gib {gib}").weights(2)
        for gib in ("auto", partial_gib, 0)
    )
    assert_close(others, [expected, expected], rtol=0, atol=0)


@pytest.mark.parametrize("cache_gib", [-1, "all", float("nan")])
def test_resolve_budget_bytes_rejects_an_invalid_size(cache_gib):
    with pytest.raises(InputError, match="cache_gib is"):
        resolve_budget_bytes(cache_gib, torch.device("cpu"))


@pytest.mark.parametrize("custom_part", ["dataset", "transform", "collate_fn"])
def test_training_runs_custom_data_code(engine, tmp_path, custom_part):
    trainer, calls = engine("model.name tiny"), []
    loader = trainer.train_loader

    class CustomDataset(type(loader.dataset)):
        def __getitem__(self, index):
            return calls.append(index) or super().__getitem__(index)

    if custom_part == "dataset":
        loader.dataset.__class__ = CustomDataset
    elif custom_part == "transform":
        loader.dataset.transform.transforms.append(lambda image: calls.append(0) or image)
    else:
        collate = loader.collate_fn
        loader.collate_fn = lambda items: calls.extend(items) or collate(items)
    trainer.run(tmp_path / "log", 1)
    assert len(calls) == len(loader) * loader.batch_size


def test_training_batches_pair_each_view_with_its_label(engine):
    trainer = engine("data.k_tfm 2 data.transforms [] sampler.train_sampler SequentialSampler")
    batches, _ = trainer._draw_batches(trainer.train_loader)
    for actual, expected in zip(batches, trainer.train_loader, strict=True):
        assert_close(
            trainer.parse_data_for_train(actual),
            trainer.parse_data_for_train(expected),
            atol=0.04,
            rtol=0,
        )
