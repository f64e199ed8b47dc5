"""The engines of Σ-net's and TFusion's supervised losses, with torchreid's signatures."""

from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, RandomSampler

from tfusion_plugin.data.samplers import PairSampler
from tfusion_plugin.host import distributed
from tfusion_plugin.host.config.siamese import SiameseSettings
from tfusion_plugin.host.data.loaders import build_pair_loader, check_batches, replace_sampler
from tfusion_plugin.host.engine.training import TrainingEngine
from tfusion_plugin.host.objectives.gaussian import Distribution
from tfusion_plugin.host.objectives.supervised import SMOOTHING, Siamese
from tfusion_plugin.losses.distribution import DistributionLoss


class ImageDistributionEngine(TrainingEngine):
    """Trains a `sigma_<backbone>` with Σ-net's distribution loss, on images or tracklets.

    Args:
        datamanager: torchreid's image or video data manager.
        model: A `sigma_<backbone>` with class priors.
        optimizer: An optimizer of the model's parameters.
        scheduler: The learning rate schedule, which is stepped after every epoch.
        use_gpu: False forces the CPU.
        label_smooth: Smooth the labels of the default loss.
        loss: Replaces the default `DistributionLoss`.
        weight_t: The weight of an additional triplet loss on the means. 0 disables it.
        margin: The margin of that triplet loss.
        soft_labels_after: Use soft labels after this many epochs. 0 disables them.
        temperature: The soft labels' τ (Eq. 9). 0 chooses τ for a peak probability of 0.9.
        **options: The keyword arguments of `TrainingEngine`.

    Raises:
        InputError: `model` is not a `sigma_<backbone>` with class priors.
    """

    def __init__(
        self,
        datamanager: Any,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler | None = None,
        use_gpu: bool = True,
        label_smooth: bool = True,
        *,
        loss: DistributionLoss | None = None,
        weight_t: float = 0.0,
        margin: float = 0.3,
        soft_labels_after: int = 0,
        temperature: float = 0.0,
        **options: Any,
    ) -> None:
        loss = loss or DistributionLoss(smoothing=SMOOTHING * label_smooth)
        objective = Distribution(model, loss, weight_t, margin, soft_labels_after, temperature)
        super().__init__(datamanager, objective, optimizer, scheduler, use_gpu, **options)
        self._class_count = len(objective.priors.mean)


class ImageSiameseEngine(TrainingEngine):
    """Trains a `siamese_<backbone>` with TFusion's identification and verification loss (Eq. 16).

    It samples pairs from the training loader's dataset, whatever that loader's sampler is.

    Args:
        datamanager: torchreid's image or video data manager.
        model: A `siamese_<backbone>`.
        optimizer: An optimizer of the model's parameters.
        scheduler: The learning rate schedule, which is stepped after every epoch.
        use_gpu: False forces the CPU.
        label_smooth: Smooth the labels of the identification loss.
        settings: The dropout, the sampling of pairs, and any initial epochs without pairs.
        **options: The keyword arguments of `TrainingEngine`.

    Raises:
        InputError: `model` is not a `siamese_<backbone>`.
    """

    def __init__(
        self,
        datamanager: Any,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler | None = None,
        use_gpu: bool = True,
        label_smooth: bool = True,
        *,
        settings: SiameseSettings | None = None,
        **options: Any,
    ) -> None:
        self._siamese = objective = Siamese(model, SMOOTHING * label_smooth, settings)
        super().__init__(datamanager, objective, optimizer, scheduler, use_gpu, **options)
        self._class_count = self.model.classifier.out_features

    @property
    def train_loader(self) -> DataLoader[Any]:
        """The loader of pairs, or of shuffled images during `settings.softmax_epochs`.

        An assigned loader gets a `PairSampler`, unless it has one and `settings` need no other.
        """
        return (
            self._build_shuffled_loader() if self._siamese.is_softmax_epoch else self._pair_loader
        )

    @train_loader.setter
    def train_loader(self, loader: DataLoader[Any]) -> None:
        settings = self._siamese.settings
        if settings.has_custom_sampling or not isinstance(loader.sampler, PairSampler):
            loader = build_pair_loader(loader, settings.pairs_per_epoch, settings.positive_fraction)
        self._pair_loader = loader

    def _build_shuffled_loader(self) -> DataLoader[Any]:
        dataset: Any = self._pair_loader.dataset
        return replace_sampler(self._pair_loader, RandomSampler(dataset))

    def _validate_training(self, run_options: dict[str, Any]) -> None:
        if self._siamese.settings.softmax_epochs:
            check_batches(
                self._build_shuffled_loader(), self.model, distributed.get_process_count()
            )
        super()._validate_training(run_options)
