"""The adaptation engine: each epoch of torchreid's loop is a round on new pseudo-labels."""

import math
import time
from copy import copy, deepcopy
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from tfusion_plugin.adaptation.pseudo_labels import (
    PseudoLabels,
    Round,
    check_adaptable,
    detect_regression,
    find_stop_reason,
)
from tfusion_plugin.data.spatiotemporal import SpatioTemporalSampler
from tfusion_plugin.errors import InputError
from tfusion_plugin.host import distributed
from tfusion_plugin.host.data.items import Item, get_unlabelled_items
from tfusion_plugin.host.data.loaders import copy_loader
from tfusion_plugin.host.engine.training import TrainingEngine
from tfusion_plugin.host.objectives.adaptation import AdaptationObjective, Contrast, Ranking
from tfusion_plugin.host.objectives.supervised import SMOOTHING
from tfusion_plugin.model import FusionModel
from tfusion_plugin.report.rounds import format_last_round, write_rounds
from tfusion_plugin.settings import FusionSettings
from tfusion_plugin.storage.outputs import PLOT, ROUNDS, check_output

MIN_STEPS = 50
"""The minimum steps per round. One pass over a small dataset would not justify a new fit."""
LR_BACKOFF_FACTOR = 0.5
"""Multiplies the learning rate after each round that is rolled back."""


class _EarlyStop(Exception):  # noqa: N818
    """Exits torchreid's epoch loop, which has no early stopping."""


class ImageAdaptationEngine(TrainingEngine):
    """Trains on the target's training split without its labels, one round per epoch.

    Each round fits a fusion model on the current features, derives pseudo-labels from it and trains
    on them. A round that makes the fit worse is rolled back, and the learning rate is halved.

    Args:
        datamanager: A data manager with exactly one target. Its training loader supplies the
            transforms and the batch size, which is rounded up to whole groups of images.
        model: Any network with a single embedding.
        optimizer: An optimizer of the model's parameters. `Muon` suits `contrast`.
        scheduler: The learning rate schedule, which is stepped after every round.
        use_gpu: False forces the CPU.
        method: `contrast` for cluster contrast, or `rank` for TFusion's learning to rank.
        num_instances: The images per cluster in a batch (`contrast` only).
        label_smooth: Smooth the cluster labels (`contrast` only).
        memory_update: Move a centroid towards the `mean` of its images in the batch, or towards the
            least similar one with `hard` (`contrast` only).
        momentum: The fraction of a centroid that an update retains (`contrast` only).
        top: A triplet has one of the `top` best matches and one of the next `top` (`rank` only).
        tolerance: Stop when a round changes the mean loss by less than this (`rank` only).
        triplets: The minimum number of triplets in a round (`rank` only).
        frozen_fraction: Freeze this fraction of the backbone's layers, counted from the input
            (`rank` only).
        **options: The keyword arguments of `TrainingEngine`.

    Attributes:
        rounds: The statistics of the starting weights and of each round, as in `rounds.json`.
        labels: The pseudo-labels of the current weights during a run, and otherwise None.

    Raises:
        InputError: An argument is out of range, or `contrast` is combined with the fusion method
            `paper`.
    """

    objective: AdaptationObjective
    fusion: FusionSettings = FusionSettings()
    rounds: tuple[Round, ...] = ()
    labels: PseudoLabels | None = None

    def __init__(
        self,
        datamanager: Any,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler | None = None,
        use_gpu: bool = True,
        *,
        method: str = "contrast",
        num_instances: int = 1,
        label_smooth: bool = False,
        memory_update: str = "mean",
        momentum: float = 0.5,
        top: int = 25,
        tolerance: float = 0.0001,
        triplets: int = 0,
        frozen_fraction: float = 0.0,
        **options: Any,
    ) -> None:
        if method not in ("contrast", "rank"):
            raise InputError(f"method is {method!r}, but must be one of: contrast, rank.")
        for name, value in (("num_instances", num_instances), ("top", top)):
            if value < 1:
                raise InputError(f"{name} is {value}, but must be above 0.")
        if memory_update not in ("mean", "hard"):
            raise InputError(f"memory_update is {memory_update!r}, but must be one of: mean, hard.")
        for name, fraction in (("momentum", momentum), ("frozen_fraction", frozen_fraction)):
            if not 0 <= fraction < 1:
                raise InputError(f"{name} is {fraction}, but must be at least 0 and below 1.")
        if len(datamanager.targets) != 1:
            raise InputError(
                f"targets is {datamanager.targets}, but a network adapts to one site. Name one "
                "dataset."
            )
        objective = (
            Ranking(model, top, frozen_fraction)
            if method == "rank"
            else Contrast(
                model, num_instances, SMOOTHING * label_smooth, momentum, memory_update == "hard"
            )
        )
        super().__init__(datamanager, objective, optimizer, scheduler, use_gpu, **options)
        if method == "contrast" and self.fusion.method == "paper":
            raise InputError(
                "method 'contrast' needs probabilities, but fusion.method is 'paper'. Use "
                "'calibrated'."
            )
        (self.target,) = datamanager.targets
        self.tolerance = tolerance if method == "rank" else 0.0
        self._min_image_count = 3 * triplets if method == "rank" else 0

    def train(self, print_freq: int = 10, fixbase_epoch: int = 0, open_layers: Any = None) -> None:
        """Train one round and save its checkpoint. `run` calls this.

        Args:
            print_freq: The number of steps between two log lines.
            fixbase_epoch: Unused, because adaptation has no classifier.
            open_layers: Unused.

        Raises:
            _EarlyStop: The loss has converged, or rounds keep being rolled back. `run` handles it.
        """
        if reason := find_stop_reason(self.rounds, self.tolerance):
            raise _EarlyStop(reason)
        snapshot = deepcopy((self.objective.state_dict(), self.optimizer.state_dict()))
        loader = self._build_round_loader(self.labels or self._compute_pseudo_labels())
        self.objective.train()
        loss, *_ = self._train_epoch(loader, print_freq).values()

        try:
            labels = self._compute_pseudo_labels()
            statistics, regression = (
                labels.statistics,
                detect_regression(self.rounds, labels.statistics),
            )
        except InputError as error:  # the fit succeeded on the same images before this round
            statistics, regression = Round(0, 0.0, 0.0), f"the features have collapsed ({error})"
        if regression:
            self._roll_back(*snapshot)
        else:
            self.labels = labels
        self._record_round(replace(statistics, loss=loss, undone=regression))
        self.update_lr()
        self.save_model(self.epoch)

    def test(self, *args: Any, **kwargs: Any) -> float | None:
        """Test the target, and add the result to the latest round in `rounds.json`.

        Args:
            *args: The arguments of torchreid's `Engine.test`.
            **kwargs: Its keyword arguments.

        Returns:
            Rank-1 as a fraction, or None if the target has no labelled queries.
        """
        rank1 = super().test(*args, **kwargs)
        if rank1 is not None and self.labels:
            tested_round = replace(self.rounds[-1], rows=self.results[self.target]["rows"])
            self.rounds = (*self.rounds[:-1], tested_round)
            self._write_rounds()
        return rank1

    @cached_property
    def _unlabelled_items(self) -> list[Item]:
        return distributed.run_on_main(lambda: get_unlabelled_items(self.datamanager, self.target))

    def _build_round_loader(self, labels: PseudoLabels) -> DataLoader[Any]:
        """Give `labels` to the objective, and return a loader of the image groups that it forms."""
        groups = self.objective.set_pseudo_labels(labels, self.device)
        process_count = distributed.get_process_count()
        batch_multiple = groups.size * process_count
        # Batch norm needs at least two images in each process.
        requested_size = max(self.train_loader.batch_size, 2 * process_count)
        batch_size = batch_multiple * math.ceil(requested_size / batch_multiple)
        template = self.train_loader.dataset
        dataset = copy(self.test_loader[self.target]["query"].dataset)
        dataset.data = self._unlabelled_items
        dataset.transform, dataset.k_tfm = template.transform, template.k_tfm
        min_batches = max(MIN_STEPS, math.ceil(self._min_image_count / batch_size))
        sampler = SpatioTemporalSampler(groups, batch_size, min_batches=min_batches, processes=1)
        return copy_loader(
            self.train_loader, dataset=dataset, sampler=sampler, batch_size=batch_size
        )

    def _roll_back(self, objective_state: dict[str, Any], optimizer_state: dict[str, Any]) -> None:
        """Restore the state from before the round, with a reduced learning rate."""
        self.objective.load_state_dict(objective_state)
        self.optimizer.load_state_dict(optimizer_state)
        for group in self.optimizer.param_groups:
            group["lr"] *= LR_BACKOFF_FACTOR

    def _count_trained_epochs(self) -> int | None:
        return len(self.rounds) - 1 if self.labels else super()._count_trained_epochs()

    def _get_fitted_fusion(self) -> FusionModel | None:
        return self.labels.model if self.labels else None

    def _get_state(self) -> dict[str, Any]:
        return super()._get_state() | {"rounds": [*map(asdict, self.rounds)]}

    def _restore_plugin_state(self, state: dict[str, Any], path: str | Path) -> None:
        if "rounds" not in state:
            raise InputError(f"{path} is not from an adaptation. Pass it as model.load_weights.")
        super()._restore_plugin_state(state, path)
        self.rounds = tuple(Round(**fields) for fields in state["rounds"])

    def _get_lr_factor(self) -> float:
        return LR_BACKOFF_FACTOR ** sum(bool(entry.undone) for entry in self.rounds)

    def _validate_training(self, run_options: dict[str, Any]) -> None:
        if epoch_count := run_options["fixbase_epoch"]:
            raise InputError(
                f"fixbase_epoch is {epoch_count}, but adaptation has no classifier to train. "
                "Set it to 0."
            )
        for name, output_type in (("rounds.json", ROUNDS), ("rounds.png", PLOT)):
            check_output(Path(run_options["save_dir"], name), output_type)
        self._check_files(run_options, is_training=False)

    def _execute_run(self, run_options: dict[str, Any]) -> None:
        """Test the starting weights, adapt them, and test the last accepted weights."""
        if run_options["test_only"]:
            return super()._execute_run(run_options)
        try:
            self.labels = self._compute_pseudo_labels()
            if not self.rounds:
                check_adaptable(self.labels.statistics)
                self._record_round(self.labels.statistics)
                super()._execute_run(run_options | {"test_only": True})
            return super()._execute_run(run_options)
        except _EarlyStop as reason:
            print(f"Adaptation ends here: {reason}.")
            final_test_only = {"start_epoch": self.epoch, "max_epoch": self.epoch}
            return super()._execute_run(run_options | final_test_only)
        finally:
            self.labels = None

    def _compute_pseudo_labels(self) -> PseudoLabels:
        start_time = time.monotonic()
        sightings = self.extract_items(self.target, {"train": self._unlabelled_items}, True)
        labels = distributed.run_on_main(
            lambda: PseudoLabels.from_sightings(
                sightings, self.fusion, self.device, self.fusion_seed
            )
        )
        self._seconds_between_epochs = time.monotonic() - start_time
        return labels

    def _record_round(self, new_round: Round) -> None:
        self.rounds = (*self.rounds, new_round)
        print(format_last_round(self.rounds))
        self._write_rounds()

    def _write_rounds(self) -> None:
        if checkpoints := self.checkpoints:
            distributed.run_on_main(lambda: write_rounds(self.rounds, checkpoints.save_dir))
