"""The training engine: torchreid's epoch loop with one training step for all objectives."""

from collections.abc import Iterable
from contextlib import closing
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from torchreid import utils

from tfusion_plugin.data.augmentation import Augmentation
from tfusion_plugin.data.images import report_unreadable_images
from tfusion_plugin.data.samplers import shard_batches
from tfusion_plugin.data.spatiotemporal import SpatioTemporalSampler
from tfusion_plugin.device import retain_freed_memory
from tfusion_plugin.errors import InputError
from tfusion_plugin.host import distributed
from tfusion_plugin.host.data.batches import BatchReader, is_plain_image_loader
from tfusion_plugin.host.data.image_cache import ImageCache, PixelFormat, resolve_budget_bytes
from tfusion_plugin.host.data.items import (
    check_testable,
    check_training_labels,
    get_first_paths,
    get_target_splits,
    has_labelled_queries,
)
from tfusion_plugin.host.data.loaders import check_batches
from tfusion_plugin.host.data.transforms import translate_transform
from tfusion_plugin.host.engine.checkpoints import Checkpoints, read_training_state
from tfusion_plugin.host.engine.optimization import (
    check_optimizer,
    prepare_optimizer,
    restore_optimization,
)
from tfusion_plugin.host.engine.progress import EpochProgress, check_finite_terms
from tfusion_plugin.host.engine.testing import TestEngine
from tfusion_plugin.host.models.weights import infer_model_keys
from tfusion_plugin.host.objectives.supervised import Objective
from tfusion_plugin.models.global_average import use_channels_last_pooling


class TrainingEngine(TestEngine):
    """Trains an `Objective`, and saves a checkpoint after every epoch.

    An epoch depends only on the preceding checkpoint, so a resumed run reproduces an uninterrupted
    one. Start it with `run`, which takes the arguments of torchreid's `Engine.run`.

    Args:
        datamanager: torchreid's image or video data manager.
        objective: The network and its losses.
        optimizer: An optimizer of the network's parameters. The losses' parameters are added.
        scheduler: The learning rate schedule, which is stepped after every epoch.
        use_gpu: False forces the CPU.
        seed: The random seed of batches and augmentations. The default is torch's initial seed.
        config: A nested config to store in each checkpoint. The default describes the network.
        cache_gib: The memory limit of the decoded image cache in GiB, or `auto`.
        **options: `device`, `pooling_method` and the settings of `FusionEvaluator`.

    Attributes:
        checkpoints: The checkpoint directory of the latest `run`, or None before the first.
    """

    test_loader: dict[str, Any]
    checkpoints: Checkpoints | None = None
    _class_count: int | None = None
    """The classifier's size, if the objective uses every label as a class index."""
    _seconds_between_epochs = 0.0
    """For the estimate of the remaining time."""
    _is_running = False

    def __init__(
        self,
        datamanager: Any,
        objective: Objective,
        optimizer: Optimizer,
        scheduler: LRScheduler | None = None,
        use_gpu: bool = True,
        *,
        seed: int | None = None,
        config: dict[str, Any] | None = None,
        cache_gib: float | str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(datamanager, objective.network, use_gpu, **options)
        self.register_model("model", self.model, optimizer, scheduler)
        self.objective, self.optimizer, self.scheduler = objective, optimizer, scheduler
        self._replica: nn.Module = objective.to(self.device)
        if optimizer:  # torchreid's engines accept None for a test
            prepare_optimizer(optimizer, objective, self.model)
        self.seed = torch.initial_seed() if seed is None else seed
        self.config = config or {
            "data": self._get_preprocessing_keys(),
            "model": infer_model_keys(self.model),
        }
        self.scaler = torch.GradScaler(self.device.type, enabled=self.fast.dtype == torch.half)
        self.image_cache = ImageCache(resolve_budget_bytes(cache_gib, self.device))

    def resume(self, path: str | Path) -> int:
        """Restore the weights, optimizer, schedule and random seed from a checkpoint.

        Args:
            path: A checkpoint of the plugin or of torchreid.

        Returns:
            The `start_epoch` to pass to `run`.

        Raises:
            InputError: The checkpoint is from another model, dataset, optimizer or schedule.
        """
        state = read_training_state(path)
        try:
            self._restore_plugin_state(state, path)
            self.model.load_state_dict(state["state_dict"])
            restore_optimization(self.optimizer, self.scheduler, state, self._get_lr_factor())
        except InputError:
            raise
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{path} is from a run with another model, source, optimiser or schedule. Resume "
                "with that run's config, or start a new run from it with model.load_weights."
            ) from error
        return int(state["epoch"])

    def train(self, print_freq: int = 10, fixbase_epoch: int = 0, open_layers: Any = None) -> None:
        """Train one epoch and save its checkpoint. `run` calls this.

        Args:
            print_freq: The number of steps between two log lines.
            fixbase_epoch: The number of initial epochs that train only `open_layers`.
            open_layers: The name or names of the layers that those epochs train.
        """
        self.objective.train().begin(self.epoch)
        if open_layers is not None:
            layer_names = [open_layers] if isinstance(open_layers, str) else open_layers
            open_layers = [*layer_names, *self.backbone.new_layers]
        self.two_stepped_transfer_learning(self.epoch, fixbase_epoch, open_layers)
        self._train_epoch(self.train_loader, print_freq)
        self.update_lr()
        self.save_model(self.epoch)

    def test(self, *args: Any, **kwargs: Any) -> float | None:
        """Test the targets that have labelled queries.

        Args:
            *args: The arguments of torchreid's `Engine.test`.
            **kwargs: Its keyword arguments.

        Returns:
            The last target's rank-1 as a fraction, or None if no target can be tested.
        """
        all_loaders = self.test_loader
        self.test_loader = {name: all_loaders[name] for name in self._find_labelled_targets()}
        for name in all_loaders.keys() - self.test_loader.keys():
            print(f"{name} has no labelled queries, so it is not tested.")
        try:
            return super().test(*args, **kwargs) if self.test_loader else None
        finally:
            self.test_loader = all_loaders

    def forward_backward(self, batch: dict[str, Any]) -> dict[str, float]:
        """Take one training step, and wait for its loss values.

        An epoch calls this only if it is overridden. Otherwise it uses a step that does not wait.

        Args:
            batch: One batch of torchreid's training loader.

        Returns:
            The value of each loss term.

        Raises:
            InputError: A loss term is NaN or infinite.
        """
        terms = self._compute_gradients(batch)
        summary = {name: value.item() for name, value in terms.items()}
        check_finite_terms(summary, self.epoch)
        self._step_optimizer()
        return summary

    def parse_data_for_train(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Return the inputs and labels of one batch.

        Each of the `data.k_tfm` augmentations of an image becomes a separate sample. So does each
        frame of a tracklet, except for a Σ-net, which takes whole tracklets.

        Args:
            batch: One batch of torchreid's training loader.

        Returns:
            The images [N, C, H, W] or tracklets [N, S, C, H, W], and their labels [N].
        """
        images, labels = batch["img"], batch["pid"]
        if isinstance(images, list):
            images = torch.cat(images)
        elif images.ndim == 5 and not self.backbone.is_gaussian:
            images = torch.cat(images.unbind(1))  # frame-major order keeps siamese pairs adjacent
        return images, labels.repeat(len(images) // len(labels))

    def save_model(self, epoch: int, rank1: float | None = None, save_dir: str | Path = "") -> None:
        """Save a checkpoint. This is called after every epoch, and again after every test.

        Args:
            epoch: The 0-based index of the epoch that has just finished.
            rank1: The test result as a fraction. A checkpoint that has one is never deleted.
            save_dir: The run's directory. The default is that of the latest `run`.
        """
        if checkpoints := self._open_checkpoints(save_dir) if save_dir else self.checkpoints:
            state = self._get_state() | {"epoch": epoch + 1, "config": self.config}
            state |= {} if rank1 is None else {"rank1": float(rank1)}
            fusion = self._get_fitted_fusion()
            if fusion and save_dir:  # only a checkpoint that is kept needs the linker
                fusion = fusion.fit_linker()
            # User code may read the file as soon as this returns.
            has_custom_caller = any(map(self._is_overridden, ("train", "save_model")))
            blocking = bool(save_dir) or has_custom_caller or not self._is_running
            distributed.run_on_main(lambda: checkpoints.save(state, fusion, blocking))

    def _get_state(self) -> dict[str, Any]:
        """Return all state that the next epoch depends on."""
        tensors = self.objective.state_dict()
        return {
            "state_dict": self.model.state_dict(),
            "loss": {name: tensors[name] for name in tensors if not name.startswith("network.")},
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict() if self.scheduler else {},
            "scaler": self.scaler.state_dict(),
            "seed": self.seed,
        }

    def _restore_plugin_state(self, state: dict[str, Any], path: str | Path) -> None:
        """Restore the checkpoint entries that torchreid's `resume_from_checkpoint` ignores."""
        self.objective.load_state_dict(self.objective.state_dict() | state.get("loss", {}))
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])
        self.seed = state.get("seed", self.seed)

    def _get_lr_factor(self) -> float:
        """Return the factor by which the run has scaled its learning rate beyond the schedule."""
        return 1.0

    def _validate_run(self, run_options: dict[str, Any]) -> None:
        if run_options["test_only"]:
            return super()._validate_run(run_options)
        check_optimizer(self.optimizer, self.model)
        checkpoints = self._open_checkpoints(run_options["save_dir"] or ".")
        start_epoch, weights = run_options["start_epoch"], self.model.state_dict()
        if path := distributed.run_on_main(lambda: checkpoints.claim_after(start_epoch, weights)):
            self._restore_plugin_state(read_training_state(path), path)
        for target in self._find_labelled_targets():
            check_testable(self.datamanager, target)
        return self._validate_training(run_options)

    def _validate_training(self, run_options: dict[str, Any]) -> None:
        check_training_labels(
            self.train_loader.dataset.data, self.datamanager.sources, self._class_count
        )
        check_batches(self.train_loader, self.model, distributed.get_process_count())
        self._check_outputs(run_options["save_dir"])
        self._fill_image_cache()
        self._check_files(run_options, is_training=True)

    def _fill_image_cache(self) -> None:
        """Decode images into the cache, training images first. Decoding also validates them."""
        jobs = []
        if pipeline := self._build_batched_pipeline(self.train_loader):
            jobs.append((pipeline[0], self.train_loader.dataset.data))
        for target in self._find_labelled_targets():
            if reader := self._build_test_reader(target, self.device):
                splits = get_target_splits(self.datamanager, target, self.fusion is not None)
                jobs.append((reader, [item for items in splits.values() for item in items]))
        with report_unreadable_images(path for _, items in jobs for path in get_first_paths(items)):
            for reader, items in jobs:
                reader.store_items(items)

    def _execute_run(self, run_options: dict[str, Any]) -> None:
        if not run_options["test_only"]:
            # If no epoch is left to train, the final test belongs to the last finished one.
            self.epoch = max(run_options["start_epoch"] - 1, 0)
            self.seed = distributed.broadcast_from_main(self.seed)
            self._replica = distributed.replicate_module(self.objective)
        self._is_running = True
        try:
            super()._execute_run(run_options)
        finally:
            self._is_running = False
            if self.checkpoints:
                self.checkpoints.wait_for_write()

    def _open_checkpoints(self, save_dir: str | Path) -> Checkpoints:
        if not self.checkpoints or self.checkpoints.save_dir != Path(save_dir):
            self.checkpoints = Checkpoints(Path(save_dir))
        return self.checkpoints

    def _find_labelled_targets(self) -> list[str]:
        return [name for name in self.test_loader if has_labelled_queries(self.datamanager, name)]

    def _train_epoch(self, loader: DataLoader[Any], print_freq: int) -> dict[str, float]:
        """Train on the batches that `loader` samples for this epoch. Return each term's mean."""
        batches, step_count = self._draw_batches(loader)
        idle_seconds = self._seconds_between_epochs
        progress = EpochProgress(
            self.epoch, self.max_epoch, step_count, print_freq, self.writer, idle_seconds
        )
        with (
            closing(progress),
            retain_freed_memory(),
            self.fast.restrict_tf32(),
            use_channels_last_pooling(self.model),
        ):
            for batch in batches:
                progress.record_step(self._take_step(batch), self.get_current_lr())
        distributed.broadcast_buffers(self.objective)
        return progress.compute_means()

    def _take_step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Train on `batch`, and return its loss terms without waiting for the device."""
        if self._is_overridden("forward_backward"):
            summary = self.forward_backward(batch)
            return {name: torch.tensor(float(value)) for name, value in summary.items()}
        terms = self._compute_gradients(batch)
        self._step_optimizer()
        return terms

    def _compute_gradients(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        terms = self._replica(*self.parse_data_for_train(batch), self.fast)
        loss = torch.stack([weight * value for value, weight in terms.values()]).sum()
        self.scaler.scale(loss).backward()
        return {name: term.value.detach() for name, term in terms.items()}

    def _step_optimizer(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def _build_batched_pipeline(self, loader: Any) -> tuple[BatchReader, Augmentation] | None:
        """Return the batched reader and augmentation, or None if user code handles the images."""
        has_custom_step = any(
            map(self._is_overridden, ("forward_backward", "parse_data_for_train"))
        )
        if has_custom_step or not is_plain_image_loader(loader):
            return None
        if not (augmentation := translate_transform(loader.dataset.transform)):
            return None
        pixel_format = PixelFormat(augmentation.preprocessing.size, self.device)
        return BatchReader(self.image_cache, pixel_format, loader.num_workers), augmentation

    def _draw_batches(self, loader: Any) -> tuple[Iterable[dict[str, Any]], int]:
        """Seed this epoch's random state, and return this process's batches with their count."""
        if isinstance(loader.sampler, SpatioTemporalSampler):
            loader.sampler.seed, loader.sampler.epoch = self.seed, self.epoch
        rank, process_count = distributed.get_rank(), distributed.get_process_count()
        seed_sequence = np.random.SeedSequence([self.seed, self.epoch])
        sampler_seed, *rank_seeds = seed_sequence.generate_state(1 + process_count).tolist()
        utils.set_random_seed(sampler_seed)
        dataset = copy(loader.dataset)
        # Machines list a directory in different orders, so all use rank 0's items and indices.
        batches, dataset.data = distributed.broadcast_from_main(
            (list(loader.batch_sampler), dataset.data)
        )
        utils.set_random_seed(rank_seeds[rank])
        batches = shard_batches(batches, rank, process_count)
        if pipeline := self._build_batched_pipeline(loader):
            reader, augmentation = pipeline
            tensors = reader.read_training_batches(dataset, batches, augmentation, rank_seeds[rank])
            return tensors, len(batches)
        dataset.transform = deepcopy(dataset.transform)  # `random_patch` keeps a pool of patches
        return self.fast.build_loader(loader, dataset, batches), len(batches)
