"""The interface between `FusionModel` and a fusion method. `settings.METHODS` lists the methods."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch

from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.settings import FusionSettings
from tfusion_plugin.sightings import Sightings


class Index(Protocol):
    """A gallery that is prepared for queries."""

    def scores(self, query: Sightings, use_time: bool = True) -> Scores:
        """Score each query against the gallery, by appearance alone unless `use_time`."""

    def reranked(self, query: Sightings) -> Scores:
        """Score each query against the gallery, refined on their neighbour graph."""


class Fusion(Protocol):
    """A site's fitted parameters, as nested dataclasses of arrays and numbers."""

    @property
    def cameras(self) -> np.ndarray:
        """The names of the training cameras."""

    def index(self, gallery: Sightings, device: torch.device) -> Index:
        """Prepare a `gallery` for queries."""


class Method(NamedTuple):
    """How to fit and store one type of `Fusion`."""

    fusion_type: type[Fusion]
    fit: Callable[[Sightings, FusionSettings, torch.device, int], Fusion]
    """Takes the training rows, the settings, a device and a seed."""
    stored_fields: Mapping[str, str]
    """Each array's name in a model file, and the field of `fusion_type` that holds it."""
