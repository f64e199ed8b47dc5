"""The settings of a siamese network's training. This module imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SiameseSettings:
    """The training recipe of a `siamese_` network. These are the config keys `loss.siamese.*`.

    Attributes:
        softmax_epochs: Initial epochs that train the identification loss alone, on shuffled images.
        softmax_dropout: Dropout probability before the classifier in those epochs.
        dropout: Dropout probability before both heads in the epochs on pairs.
        weight_id: Weight of the identification loss in the epochs on pairs.
        positive_fraction: Fraction of the pairs that show one identity.
        pairs_per_epoch: Length of an epoch on pairs. 0 means half the number of images.
    """

    softmax_epochs: int = 0
    softmax_dropout: float = 0.0
    dropout: float = 0.0
    weight_id: float = 1.0
    positive_fraction: float = 0.5
    pairs_per_epoch: int = 0

    @property
    def has_custom_sampling(self) -> bool:
        """Whether the pairs differ from those of a plain `PairSampler`."""
        return bool(self.pairs_per_epoch) or self.positive_fraction != 0.5
