"""The fusion evaluator: torchreid's test loop, extended by spatio-temporal fusion."""

from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchreid import engine
from torchvision.transforms import Compose, Normalize

from tfusion_plugin.data.corruptions import Corruption
from tfusion_plugin.data.preprocessing import Preprocessing
from tfusion_plugin.errors import InputError
from tfusion_plugin.evaluation.methods import Comparison, compare_methods
from tfusion_plugin.evaluation.results import (
    HISTORY,
    HISTORY_NAME,
    RESULTS_NAME,
    ResultHistory,
    Results,
    write_results,
)
from tfusion_plugin.host import distributed
from tfusion_plugin.host.data.batches import BatchReader, is_plain_image_loader
from tfusion_plugin.host.data.datasets import normalize_datamanager
from tfusion_plugin.host.data.image_cache import ImageCache, PixelFormat
from tfusion_plugin.host.data.items import (
    Item,
    build_columns,
    check_testable,
    get_target_splits,
    is_left_out_of_fusion,
    sort_by_content,
)
from tfusion_plugin.host.data.transforms import translate_test_transform
from tfusion_plugin.host.inference.extraction import extract_columns
from tfusion_plugin.host.inference.flipping import FINGERPRINT_SUFFIX, embed_images
from tfusion_plugin.host.inference.precision import FastPath
from tfusion_plugin.host.inference.runtime import Columns, Runtime
from tfusion_plugin.host.models.weights import compute_fingerprint
from tfusion_plugin.host.multi_query import (
    POOLING_FUNCTIONS,
    TARGET_SUFFIX,
    find_ground_truth_items,
    pool_query_features,
)
from tfusion_plugin.host.visrank import draw_ranks
from tfusion_plugin.model import FusionModel
from tfusion_plugin.models.backbone import Backbone
from tfusion_plugin.report.tables import format_results_table
from tfusion_plugin.settings import EvaluationSettings, FusionSettings, KReciprocalSettings
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.storage.outputs import FUSION_MODEL, RESULTS, check_output


class FusionEvaluator(engine.Engine):
    """A mixin for torchreid engines whose tests compare the methods and write `results.json`.

    Each setting is a keyword argument of the constructor, or a class attribute of a subclass.

    Args:
        datamanager: torchreid's image or video data manager.
        *args: Passed on to the torchreid engine.
        **kwargs: The settings under Attributes. Others are passed on to the torchreid engine.

    Attributes:
        fusion: The fusion settings, which add the rows `without_time` and `fused`. None disables
            fusion.
        k_reciprocal: The settings of k-reciprocal re-ranking, which add its row. None disables it.
        precision: `auto`, `float32`, `bfloat16` or `float16`, as in the key `engine.precision`.
        fusion_seed: The random seed of the fusion model's fit and of re-ranking.
        flip: Average the features of each image and its mirror image, as the key `test.flip` does.
        multi_query: `avg` or `max` adds a multi-query test with that pooling, as the key
            `test.multi_query` does. "" disables it.

    Raises:
        InputError: `fusion` or `k_reciprocal` has the wrong type, or `multi_query` is unknown.

    Examples:
        >>> from torchreid import engine
        >>> class MyEngine(FusionEvaluator, engine.ImageSoftmaxEngine):
        ...     fusion = FusionSettings()
    """

    model: Any
    train_loader: Any
    writer: Any
    fusion: FusionSettings | None = None
    k_reciprocal: KReciprocalSettings | None = None
    precision = "auto"
    fusion_seed = 0
    flip = False
    multi_query = ""
    _history: ResultHistory | None = None

    def __init__(self, datamanager: Any, *args: Any, **kwargs: Any) -> None:
        for name in ("fusion", "k_reciprocal", "precision", "fusion_seed", "flip", "multi_query"):
            if (value := kwargs.pop(name, None)) is not None:
                setattr(self, name, value)
        for name, cls in (("fusion", FusionSettings), ("k_reciprocal", KReciprocalSettings)):
            if not isinstance(value := getattr(self, name), cls | None):
                raise InputError(f"{name} is {value!r}, but must be {cls.__name__}(…) or None.")
        if self.multi_query not in ("", *POOLING_FUNCTIONS):
            raise InputError(
                f"multi_query is {self.multi_query!r}, but must be 'avg', 'max' or ''."
            )
        normalize_datamanager(datamanager)
        super().__init__(datamanager, *args, **kwargs)

    @property
    def backbone(self) -> Backbone:
        """The adapter of `self.model` or, if that is None, of all registered models."""
        models = [*self._models.values()] if self.model is None else [self.model]
        networks = [Backbone.from_network(model).network for model in models]
        return Backbone.from_network(networks[0] if len(networks) == 1 else nn.ModuleList(networks))

    @cached_property
    def fast(self) -> FastPath:
        """The network's device, number type and memory layout. Fusion uses the same device."""
        size = self.datamanager.height, self.datamanager.width
        forward = self.extract_features if self._is_overridden("extract_features") else None
        return FastPath.from_hardware(self.backbone.network, size, self.precision, forward)

    @cached_property
    def image_cache(self) -> ImageCache:
        """The cache of decoded images. It has no capacity here, as a test reads each image once."""
        return ImageCache()

    @cached_property
    def results(self) -> Results:
        """The content of `results.json`: the latest evaluation of each target."""
        return {}

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Validate the targets, then train and test as torchreid's `Engine.run` does.

        torchreid saves a checkpoint only after a test, so a failed test would lose the training.

        Args:
            *args: The arguments of `Engine.run`.
            **kwargs: The keyword arguments of `Engine.run`.

        Raises:
            InputError: A target has no labelled queries, or lacks the times that fusion needs or
                the images that `multi_query` needs.
        """
        for target in self.test_loader:
            self._find_ground_truth_items(target)
            if not self._is_overridden("parse_data_for_eval"):
                check_testable(self.datamanager, target)
            if self.fusion and not is_left_out_of_fusion(self.datamanager, target):
                splits = get_target_splits(self.datamanager, target, True)
                for items in filter(None, splits.values()):
                    build_columns(target, items, timed=True)
        super().run(*args, **kwargs)

    def extract_sightings(self, target: str, with_train: bool, with_times: bool) -> Sightings:
        """Extract the features of a target's query and gallery splits.

        Args:
            target: The name of one of the data manager's targets.
            with_train: Also extract the training split.
            with_times: Read each image's time from its name.

        Returns:
            One sighting per image or tracklet, with its split in the column `split`.
        """
        splits = get_target_splits(self.datamanager, target, with_train)
        if with_train:
            splits["train"] = sort_by_content(splits["train"])
        # Machines list a directory in different orders, and their rows must be aligned.
        return self.extract_items(target, distributed.broadcast_from_main(splits), with_times)

    def extract_items(
        self,
        target: str,
        splits: dict[str, list[Item]],
        with_times: bool,
        corruption: Corruption | None = None,
    ) -> Sightings:
        """Extract the features of selected items of a target.

        Args:
            target: The name of the target whose test transform and time parser apply.
            splits: torchreid's (path, person, camera, dataset) tuples, by split name.
            with_times: Read each image's time from its name.
            corruption: Applied to each image before the test transform.

        Returns:
            One sighting per item, in the order of `splits`.
        """
        self.set_model_mode("eval")
        query_loader = self.test_loader[target]["query"]
        dataset = copy(query_loader.dataset)
        dataset.data = [item for items in splits.values() for item in items]
        dataset.transform = translate_test_transform(dataset.transform) or dataset.transform
        runtime = self._choose_runtime(dataset)
        if corruption:
            dataset.transform = Compose([corruption, dataset.transform])
        extractor = copy(self)  # runs the runtime's network, which may be an exported copy
        extractor.model, extractor.fast = runtime.network, runtime.fast
        reader = None if corruption else self._build_test_reader(target, runtime.fast.device)
        outputs = extract_columns(extractor._embed_batch, dataset, query_loader, runtime, reader)
        columns: dict[str, Any] = build_columns(target, dataset.data, with_times)
        columns |= {name: rows.numpy() for name, rows in outputs.items()}
        columns["split"] = np.repeat(list(splits), [len(items) for items in splits.values()])
        return Sightings(**columns, network=self.compute_fingerprint())

    def embed(self, images: Tensor) -> Columns:
        """Run the network on one batch.

        Args:
            images: Normalized images [B, C, H, W], or tracklets [B, S, C, H, W].

        Returns:
            `features`, shape [B, D], and for a Σ-net also `variance`.
        """
        backbone = self.backbone
        has_columns = backbone.is_gaussian or (backbone.is_onnx and images.ndim == 4)
        columns = backbone.compute_columns(images) if has_columns else {}
        if not columns or self._is_overridden("extract_features"):
            columns["features"] = self.extract_features(images)
        return columns

    def compute_fingerprint(self) -> str:
        """Return the identifier of the weights and preprocessing, as in `Sightings.network`."""
        height, width, *normalization = self._get_preprocessing_keys().values()
        mean_and_std = [value for channel_values in normalization for value in channel_values]
        pooling = getattr(self, "pooling_method", "avg")
        fingerprint = compute_fingerprint(
            self.backbone.network, (height, width), mean_and_std, pooling
        )
        return fingerprint + (FINGERPRINT_SUFFIX if self.flip else "")

    def _build_test_reader(self, target: str, device: torch.device) -> BatchReader | None:
        """Return the batched image reader, or None if user code reads or transforms the images."""
        loader = self.test_loader[target]["query"]
        if not is_plain_image_loader(loader) or self._is_overridden("parse_data_for_eval"):
            return None
        preprocessing = translate_test_transform(loader.dataset.transform)
        if not preprocessing or loader.dataset.k_tfm != 1:
            return None
        pixel_format = PixelFormat(preprocessing.size, device)
        return BatchReader(self.image_cache, pixel_format, loader.num_workers)

    def _choose_runtime(self, dataset: Any) -> Runtime:
        """Choose between torch and onnxruntime for extracting `dataset`."""
        if self._is_overridden("extract_features") or self._is_overridden("embed"):
            return Runtime(self.model, self.fast)  # user code may access any layer or wrapper
        # An exported graph takes single images of a known size. A workload of 0 selects torch.
        size, frames_per_item = (0, 0), 0
        has_custom_parser = self._is_overridden("parse_data_for_eval")
        if isinstance(dataset.transform, Preprocessing) and not has_custom_parser:
            size, frames_per_item = dataset.transform.size, getattr(dataset, "seq_len", 1)
        if self.backbone.is_gaussian and hasattr(dataset, "seq_len"):
            frames_per_item = 0
        image_count = (
            frames_per_item * len(dataset) * (1 + self.flip) / distributed.get_process_count()
        )
        network = self.backbone.network
        return Runtime.from_workload(network, self.fast, size, image_count, self.precision)

    def _embed_batch(self, batch: dict[str, Any]) -> Columns:
        images, people, cameras = self.parse_data_for_eval(batch)
        columns = embed_images(self.embed, images, self.fast, self.flip)
        for name, key, labels in (("person", "pid", people), ("camera", "camid", cameras)):
            if labels is not batch.get(key):  # an overridden `parse_data_for_eval` replaced them
                columns[name] = torch.as_tensor(labels)
        return columns

    def _get_preprocessing_keys(self) -> dict[str, Any]:
        """Return the image size and normalization as `data.*` keys, without the prefix."""
        keys = {"height": self.datamanager.height, "width": self.datamanager.width}
        for step in getattr(self.datamanager.transform_te, "transforms", ()):
            if isinstance(step, Normalize):
                keys |= {"norm_mean": [*map(float, step.mean)], "norm_std": [*map(float, step.std)]}
        return keys

    def _get_fitted_fusion(self) -> FusionModel | None:
        """Return a fusion model already fitted for the current weights, for a test to reuse."""
        return None

    def _check_outputs(self, directory: str | Path) -> None:
        """Raise if a test's output files would overwrite files of another type."""
        check_output(Path(directory, RESULTS_NAME), RESULTS)
        check_output(Path(directory, HISTORY_NAME), HISTORY)
        for target in self.test_loader if self.fusion else ():
            check_output(Path(directory, f"fusion_{self._get_file_stem(target)}.npz"), FUSION_MODEL)

    def _is_overridden(self, method_name: str) -> bool:
        """Return whether a method is defined outside torchreid and the plugin."""
        package = getattr(getattr(self, method_name), "__module__", "").partition(".")[0]
        return package not in ("torchreid", "tfusion_plugin")

    def _evaluate(
        self,
        dataset_name: str,
        dist_metric: str,
        normalize_feature: bool,
        use_metric_cuhk03: bool,
        ranks: list[int],
        rerank: bool,
        visrank: bool,
        visrank_topk: int,
        save_dir: str,
        **loaders: Any,
    ) -> tuple[float, float]:
        """Test one target. Return the last row's rank-1 and mAP as fractions, as torchreid does."""
        k_reciprocal = self.k_reciprocal or (KReciprocalSettings() if rerank else None)
        fusion = None if is_left_out_of_fusion(self.datamanager, dataset_name) else self.fusion
        if self.fusion and not fusion:
            print(f"{dataset_name} has no times, so it is ranked by appearance alone.")
        settings = EvaluationSettings(
            dist_metric, normalize_feature, tuple(ranks), use_metric_cuhk03, fusion, k_reciprocal
        )
        self._check_outputs(save_dir)
        uses_fusion, model = fusion is not None, self._get_fitted_fusion()
        sightings = self.extract_sightings(dataset_name, uses_fusion and not model, uses_fusion)

        pool = self._extract_query_pool(dataset_name, sightings) if self.multi_query else None

        def evaluate_methods() -> Results:
            compare = partial(compare_methods, device=self.fast.device, seed=self.fusion_seed)
            comparison = compare(sightings, settings, model)
            comparisons = {dataset_name: comparison}
            if pool is not None:
                pooled_sightings = pool_query_features(sightings, pool, self.multi_query)
                name = dataset_name + TARGET_SUFFIX
                comparisons[name] = compare(pooled_sightings, settings, comparison.model)
            results = self._report_comparisons(comparisons, Path(save_dir))
            stem = self._get_file_stem(dataset_name)
            if comparison.model:
                comparison.model.save(Path(save_dir, f"fusion_{stem}.npz"))
            if visrank:
                *_, last_scores = comparison.scores.values()
                directory = Path(save_dir, f"visrank_{stem}")
                draw_ranks(last_scores, self.datamanager, dataset_name, directory, visrank_topk)
            return results

        self.results.update(distributed.run_on_main(evaluate_methods))
        *_, last_row = self.results[dataset_name]["rows"].values()
        return last_row["rank1"] / 100, last_row["mAP"] / 100

    def _find_ground_truth_items(self, target: str) -> list[Item]:
        query_items, _ = self.datamanager.fetch_test_loaders(target)
        return find_ground_truth_items(target, query_items) if self.multi_query else []

    def _extract_query_pool(self, target: str, sightings: Sightings) -> Sightings:
        """Return the sightings to pool: Market-1501's `gt_bbox`, or else the queries themselves."""
        if items := self._find_ground_truth_items(target):
            return self.extract_items(target, {"query": items}, with_times=False)
        return sightings.part("query")

    def _count_trained_epochs(self) -> int | None:
        """Return the number of finished epochs, or None in a test-only run."""
        has_trained = hasattr(self, "start_epoch")  # torchreid sets it when training starts
        return self.epoch + 1 if has_trained else None

    def _report_comparisons(self, comparisons: dict[str, Comparison], directory: Path) -> Results:
        """Print each target's table, write the result files and log the TensorBoard scalars."""
        results = {target: comparison.as_dict() for target, comparison in comparisons.items()}
        write_results(self.results | results, directory)
        for target, comparison in comparisons.items():
            print(format_results_table(comparison, target))
            if (epoch_count := self._count_trained_epochs()) is not None:
                if not self._history or self._history.directory != directory:
                    self._history = ResultHistory(directory, getattr(self, "start_epoch", 0))
                self._history.add_result(int(epoch_count), target, results[target])
            for method, row in results[target]["rows"].items() if self.writer else ():
                for name in ("rank1", "mAP", "mINP"):
                    tag = f"Test/{target}/{method}/{name}"
                    self.writer.add_scalar(tag, row[name] / 100, self.epoch)
        return results

    def _get_file_stem(self, target: str) -> str:
        """Return the target's stem, prefixed by its 1-based index if two targets share a stem."""
        targets = list(self.datamanager.test_loader)
        are_unique = len({Path(name).stem.casefold() for name in targets}) == len(targets)
        return ("" if are_unique else f"{targets.index(target) + 1}_") + Path(target).stem
