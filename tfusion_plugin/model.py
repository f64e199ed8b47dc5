"""FusionModel, the facade over two estimators: `fusion` ranks, and `linking` finds identities."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np
import torch

from tfusion_plugin.device import Device, choose_device
from tfusion_plugin.errors import InputError
from tfusion_plugin.fusion import stored
from tfusion_plugin.fusion.fitting import refit_on_gallery
from tfusion_plugin.fusion.index import CalibratedFusion, CalibratedIndex, log_warnings
from tfusion_plugin.fusion.method import Fusion, Index, Method
from tfusion_plugin.labels import encode_labels
from tfusion_plugin.linking.identities import Identities
from tfusion_plugin.linking.known import Known
from tfusion_plugin.linking.linker import STORED_FIELDS, Linker, migrate_arrays
from tfusion_plugin.linking.pipeline import learn_from_sightings, link_sightings
from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.retrieval.topk import Matches, find_top_k
from tfusion_plugin.settings import METHODS, FusionSettings
from tfusion_plugin.sightings import (
    Sightings,
    check_cameras,
    check_features,
    check_network,
    check_same_times,
    check_sightings,
)
from tfusion_plugin.storage.npz import read_arrays, write_arrays
from tfusion_plugin.synchronization.offsets import estimate_offsets

FORMAT = "fusion model", 3
MAX_LINKER_REUSE_FRACTION = 0.25
"""Up to this fraction of the training rows, the model's linker beats one fitted on the input."""


@dataclass(frozen=True, eq=False, repr=False)
class FusionModel:
    """A site's appearance model, clock offsets and transit times, fitted without labels.

    Create one with `fit` or `load`.

    Attributes:
        method: `calibrated` or `paper`.
        fusion: The fitted estimator for ranking.
        dimension: The length D of a feature vector.
        network: The fingerprint of the weights that computed the training features, or "".
        time_format: `numbers` or `date-times`. It is "" for a file of version 1.
        device: Where galleries are embedded and scored. It is not stored.
        row_count: The number of training rows, or 0 if it is not recorded.
        linker_source: The estimator for linking, or the training rows until it is fitted. It is
            None in a model for ranking.

    Examples:
        >>> from tfusion_plugin.data.simulator import Site, simulate
        >>> site = simulate(Site(people=60))
        >>> model = FusionModel.fit(site)
        >>> model.search(site.take([0, 1]), site.part("gallery"), k=5).indices.shape
        (2, 5)
    """

    method: str
    fusion: Fusion
    dimension: int
    network: str
    time_format: str
    device: torch.device
    row_count: int = 0
    linker_source: Linker | Sightings | None = None

    @classmethod
    def fit(
        cls,
        sightings: Sightings,
        settings: FusionSettings | None = None,
        *,
        device: Device = "auto",
        seed: int = 0,
        **keys: Any,
    ) -> Self:
        """Fit the estimator for ranking. That for linking is deferred until `fit_linker`.

        Args:
            sightings: Their training split is used, or all rows if there is none. `person` is
                never read.
            settings: The method and its options.
            device: Where features are embedded and searched.
            seed: The seed of every sample of the fit, and of the galleries that the model indexes.
            **keys: Fields of `FusionSettings` that override `settings`, such as `method="paper"`.

        Returns:
            The fitted model.

        Raises:
            InputError: If there are fewer than 2 rows, no times or only equal features, or if a
                key is unknown or has no effect on the method.
        """
        check_sightings(sightings)
        settings, device = _apply_keys(settings or FusionSettings(), keys), choose_device(device)
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
            raise InputError(f"seed must be an integer from 0 to 2**63 - 1, got {seed!r}.")
        train = replace(sightings, person=None, path=None).select_training_rows()
        if len(train) < 2:
            raise InputError(f"Fusion needs at least 2 training sightings, got {len(train)}.")
        if np.isnan(train.get_timestamps()).all():
            raise InputError("Fusion needs times, and these sightings have none. Add `time`.")
        check_cameras(train.camera)
        check_features(train, must_vary=True)
        fusion = _import_method(settings.method).fit(train, settings, device, seed)
        dimension, network = train.features.shape[1], train.network or ""
        model = cls(settings.method, fusion, dimension, network, _get_time_format(train), device)
        can_link = isinstance(fusion, CalibratedFusion)
        return replace(model, row_count=len(train), linker_source=train) if can_link else model

    def fit_linker(self) -> Self:
        """Fit the estimator for linking now, which takes longer than `fit`.

        Returns:
            A model that holds the linker instead of the training rows, and whose `save`
            includes it.
        """
        return replace(self, linker_source=self.linker)

    def for_ranking(self) -> Self:
        """Drop the estimator for linking, so that it is never fitted.

        Returns:
            A model that ranks as this one does, and links from its input's own statistics.
        """
        return replace(self, linker_source=None)

    @cached_property
    def linker(self) -> Linker | None:
        """The estimator for linking, fitted on first access. It is None in a model for ranking."""
        if not isinstance(train := self.linker_source, Sightings):
            return train
        cameras, seed = self.fusion.cameras, self._get_calibrated("linker").seed
        return learn_from_sightings(train, self._estimate_offsets, cameras, self.device, seed)

    def index(self, gallery: Sightings) -> GalleryIndex:
        """Prepare a gallery once, for any number of searches.

        Args:
            gallery: G sightings.

        Returns:
            The embedded gallery, with its clocks validated and the odds refitted to it.

        Raises:
            InputError: If the network or the time format of `gallery` is not the model's.
        """
        self._check_compatible(gallery)
        fusion = self.fusion
        if isinstance(fusion, CalibratedFusion):
            fusion, warnings = refit_on_gallery(fusion, self.row_count, gallery, self.device)
            log_warnings(warnings)
        time_sample = gallery.take(np.flatnonzero(np.isfinite(gallery.get_timestamps()))[:1])
        return GalleryIndex(self, fusion.index(gallery, self.device), time_sample)

    def score(self, query: Sightings, gallery: Sightings, use_time: bool = True) -> np.ndarray:
        """Score every query against every gallery sighting.

        Args:
            query: Q sightings.
            gallery: G sightings.
            use_time: If False, the scores use appearance alone.

        Returns:
            The log-odds [Q, G] that two sightings show one person, or Eq. 11's values for `paper`.

        Raises:
            InputError: If the network or the time format of either side is not the model's.
        """
        return self.index(gallery).scores(query, use_time).dense().numpy()

    def search(self, query: Sightings, gallery: Sightings, k: int = 10) -> Matches:
        """Find each query's best matches under `score`, exactly, without holding [Q, G] scores.

        Args:
            query: Q sightings.
            gallery: G sightings.
            k: The number of matches per query.

        Returns:
            The scores and gallery indices, both [Q, min(k, G)], best first.

        Raises:
            InputError: If `k` is not a positive integer, or as for `score`.
        """
        return self.index(gallery).search(query, k)

    def link(self, sightings: Sightings, known: Known = None) -> np.ndarray:
        """Assign an identity to each sighting.

        Args:
            sightings: N sightings.
            known: The names of some rows, by row index; a name for every row; or a DataFrame of
                corrections, with the columns of a `--known` file.

        Returns:
            The identities [N], numbered by first appearance. A static false positive gets -1.

        Raises:
            InputError: As for `identify`.
        """
        return self.identify(sightings, known).identity

    def identify(self, sightings: Sightings, known: Known = None) -> Identities:
        """Assign an identity to each sighting, with the tracks and a confidence for each person.

        The model aligns the clocks. Its linker is used if it knows all the cameras and had at
        least four times as many training rows. Otherwise one is fitted on `sightings`.

        Args:
            sightings: N sightings.
            known: The names of some rows, by row index; a name for every row; or a DataFrame of
                corrections, with the columns of a `--known` file.

        Returns:
            The identities.

        Raises:
            InputError: If the method is `paper`, if the network or the time format is not the
                model's, or if `known` does not fit the rows.
        """
        self._check_compatible(sightings)
        fusion = self._get_calibrated("identify()")
        is_small = len(sightings) <= MAX_LINKER_REUSE_FRACTION * self.row_count
        reuses_linker = is_small and (encode_labels(fusion.cameras, sightings.camera) >= 0).all()
        linker = self.linker if reuses_linker else None
        return link_sightings(
            sightings,
            self._estimate_offsets,
            known,
            self.device,
            fusion.seed,
            linker,
            fusion.cameras,
        )

    def save(self, path: str | Path) -> None:
        """Write the model to an `.npz` file, atomically. It fits nothing, and stores no sighting.

        The linker is included only in the result of `fit_linker` or `load`. Without it, a loaded
        model links from its input's own statistics, which is less accurate for few rows.

        Args:
            path: The file to write.
        """
        arrays = {"method": self.method, "width": self.dimension, "network": self.network}
        arrays |= {"time_form": self.time_format, "rows": self.row_count}
        if isinstance(self.linker_source, Linker):
            arrays |= stored.to_arrays(self.linker_source, STORED_FIELDS)
        arrays |= stored.to_arrays(self.fusion, _import_method(self.method).stored_fields)
        write_arrays(path, *FORMAT, arrays)

    @classmethod
    def load(cls, path: str | Path, device: Device = "auto") -> Self:
        """Read a file that `save` wrote, in this or an earlier format version.

        Args:
            path: The file to read.
            device: Where galleries are embedded and scored.

        Returns:
            The model.

        Raises:
            InputError: If the file is not a fusion model.
        """
        device = choose_device(device)
        name_pattern = f"method|width|network|time_form|rows|{stored.PREFIX}.*"
        arrays = stored.add_clock_weights(read_arrays(path, *FORMAT, name_pattern))
        arrays = migrate_arrays(arrays, stored.PREFIX)
        try:
            name = str(arrays["method"])
            method = _import_method(name)
            fusion = stored.from_arrays(method.fusion_type, method.stored_fields, arrays)
            network, time_format = str(arrays["network"]), str(arrays.get("time_form", ""))
            has_linker = any(stored.PREFIX + field in arrays for field in STORED_FIELDS)
            linker = stored.from_arrays(Linker, STORED_FIELDS, arrays) if has_linker else None
            dimension, row_count = int(arrays["width"]), int(arrays.get("rows", 0))
            return cls(name, fusion, dimension, network, time_format, device, row_count, linker)
        except KeyError as error:
            raise InputError(
                f"{path} is not a fusion model: it lacks {error}. Create one with `tfusion fit`."
            ) from error

    def _check_compatible(self, sightings: Sightings) -> None:
        """Raise InputError for features of another network, or times of another format."""
        check_network(sightings, self.dimension, self.network)
        time_format = _get_time_format(sightings)
        if len({self.time_format, time_format} - {""}) > 1:
            raise InputError(
                f"The model was fitted on {self.time_format}, but `time` holds {time_format}. "
                "Give all times in one format, or fit again."
            )

    def _get_calibrated(self, caller: str) -> CalibratedFusion:
        if not isinstance(self.fusion, CalibratedFusion):
            raise _build_method_error(caller, self.method)
        return self.fusion

    def _estimate_offsets(
        self, tracks: Sightings, features: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Implement the linker's `OffsetEstimator` with the model's clocks."""

        def estimate_times(rows: Sightings) -> np.ndarray:
            # The warnings say that ranking ignores a clock, which linking never does.
            fusion = self._get_calibrated("identify()")
            fusion, _ = refit_on_gallery(fusion, self.row_count, rows, self.device)
            return fusion.build_index(rows, self.device).get_aligned_times()

        return estimate_offsets(tracks, features, estimate_times)


@dataclass(frozen=True, eq=False, repr=False)
class GalleryIndex:
    """A gallery of G sightings that is embedded and whose clocks are validated.

    Create one with `FusionModel.index`.

    Attributes:
        model: The model that built the index.
        method_index: The data structures of the model's method.
        time_sample: One gallery row with a time, if any. The queries must have its time format.
    """

    model: FusionModel
    method_index: Index
    time_sample: Sightings

    @property
    def calibrated(self) -> CalibratedIndex:
        """The index of the method `calibrated`. For another method, it raises InputError."""
        if not isinstance(self.method_index, CalibratedIndex):
            raise _build_method_error("This operation", self.model.method)
        return self.method_index

    def scores(self, query: Sightings, use_time: bool = True) -> Scores:
        """Score the queries against the gallery, lazily.

        Args:
            query: Q sightings.
            use_time: If False, the scores use appearance alone.

        Returns:
            The scores [Q, G] of `FusionModel.score`. `evaluate` reads them tile by tile.

        Raises:
            InputError: If the network or the time format of `query` is not the gallery's.
        """
        self._check_compatible(query)
        return self.method_index.scores(query, use_time)

    def search(self, query: Sightings, k: int = 10) -> Matches:
        """Find each query's best matches.

        Args:
            query: Q sightings.
            k: The number of matches per query.

        Returns:
            The scores and gallery indices, both [Q, min(k, G)], best first.

        Raises:
            InputError: If `k` is not a positive integer, or as for `scores`.
        """
        return find_top_k(self.scores(query), k)

    def reranked(self, query: Sightings) -> Scores:
        """Refine the scores on the graph of probable matches among the queries and the gallery.

        Args:
            query: Q sightings. They influence one another's scores.

        Returns:
            Lazy scores [Q, G]. They give a ranking, and are not calibrated.

        Raises:
            InputError: If the method is `paper`, or as for `scores`.
        """
        self._check_compatible(query)
        return self.method_index.reranked(query)

    def _check_compatible(self, query: Sightings) -> None:
        self.model._check_compatible(query)
        check_same_times(query, self.time_sample)


def _get_time_format(sightings: Sightings) -> str:
    if sightings.time is None or np.isnan(sightings.time).all():
        return ""
    return "date-times" if sightings.time.dtype.kind == "M" else "numbers"


def _import_method(name: str) -> Method:
    return resolve_name(METHODS[name].import_path)


def _build_method_error(caller: str, method: str) -> InputError:
    return InputError(
        f"{caller} needs probabilities, which method={method!r} does not give. "
        "Refit the model with fusion.method calibrated."
    )


def _apply_keys(settings: FusionSettings, keys: dict[str, Any]) -> FusionSettings:
    """Override `settings` with `keys`, and reject a key that has no effect on the fit."""
    valid_keys = [field.name for field in fields(FusionSettings)]
    if unknown_keys := [key for key in keys if key not in valid_keys]:
        raise InputError(f"fit() has no key {unknown_keys[0]!r}. Use {', '.join(valid_keys)}.")
    if keys.get("rerank"):
        raise InputError(
            "rerank=True has no effect on fit(). Call model.index(gallery).reranked(query)."
        )
    return replace(settings, **keys)
