"""The settings of fusion, Σ-net and evaluation, with their defaults and ranges."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from tfusion_plugin.errors import InputError

DEFAULT_FRAME_RATE = 5.0
"""Frames per second to detect in. A walking person's box then still overlaps the last one."""


class MethodEntry(NamedTuple):
    """The registration of one value of `fusion.method`.

    Attributes:
        import_path: The `module:name` of its `Method`. It is imported on first use, so that a
            config can be validated without loading torch.
        keys: The `fusion.*` keys that affect it.
    """

    import_path: str
    keys: tuple[str, ...]


METHODS = {
    "calibrated": MethodEntry("tfusion_plugin.fusion.fitting:METHOD", ("rerank",)),
    "paper": MethodEntry("tfusion_plugin.fusion.paper:METHOD", ("alpha", "beta", "top", "window")),
}
"""The values of `fusion.method`. A new method needs a module and an entry here."""


def _require_setting(condition: bool, key: str, value: object, expected: str) -> None:
    if not condition:
        raise InputError(f"{key} is {value!r}, but must be {expected}.")


@dataclass(frozen=True)
class FusionSettings:
    """The settings of a `FusionModel`, which are the `fusion.*` config keys.

    `alpha`, `beta`, `top` and `window` apply only to the method `paper`.

    Attributes:
        method: `calibrated`, the plugin's method, which outputs probabilities; or `paper`, TFusion
            as published (Lv et al., CVPR 2018).
        rerank: Whether to re-rank over the graph of fused match probabilities. It requires
            `calibrated`.
        alpha: α of the paper's Eq. 11. It is at least 0, and `alpha + beta` is below 1.
        beta: β of the paper's Eq. 11, at least 0.
        top: How many of an image's nearest neighbours in other cameras count as matches when the
            transit times are estimated.
        window: The t of the paper's section 4.3, in the unit of `time`: a pair counts towards every
            time delta within this distance of its own.

    Raises:
        InputError: If a value is out of range, or is set but has no effect under `method`.

    Examples:
        >>> from tfusion_plugin import FusionSettings
        >>> FusionSettings(method="paper", alpha=0.25).window
        100.0
    """

    method: str = "calibrated"
    rerank: bool = False
    alpha: float = 0.0
    beta: float = 0.0
    top: int = 10
    window: float = 100.0

    def __post_init__(self) -> None:
        methods = [*METHODS]
        _require_setting(self.method in methods, "fusion.method", self.method, " or ".join(methods))
        _require_setting(self.alpha >= 0, "fusion.alpha", self.alpha, "at least 0")
        _require_setting(self.beta >= 0, "fusion.beta", self.beta, "at least 0")
        total = self.alpha + self.beta
        _require_setting(total < 1, "fusion.alpha + fusion.beta", total, "below 1")
        _require_setting(self.top >= 1, "fusion.top", self.top, "at least 1")
        _require_setting(
            0 < self.window < math.inf, "fusion.window", self.window, "a positive number"
        )
        _require_setting(
            not self.rerank or "rerank" in METHODS[self.method].keys,
            "fusion.method",
            self.method,
            "calibrated for fusion.rerank, which needs probabilities",
        )
        for field in fields(self):
            is_unused = field.name not in ("method", *METHODS[self.method].keys)
            if is_unused and getattr(self, field.name) != field.default:
                raise InputError(
                    f"fusion.{field.name} has no effect under the method {self.method}. "
                    "Leave it out, or choose another method."
                )

    @classmethod
    def from_config(cls, keys: Mapping[str, Any]) -> FusionSettings:
        """Build settings from a config, ignoring the keys of the methods that are not selected.

        A config file may still hold such keys after the command line has overridden its method.

        Args:
            keys: The config's `fusion` section, with an entry for every attribute.

        Returns:
            The settings of the selected method.

        Raises:
            InputError: If any value is out of range, even one of another method.
        """
        settings_by_method = {
            name: cls(name, **{key: keys[key] for key in entry.keys})
            for name, entry in METHODS.items()
        }
        return replace(
            settings_by_method.get(keys["method"], cls()),
            method=keys["method"],
            rerank=keys["rerank"],
        )


@dataclass(frozen=True)
class KReciprocalSettings:
    """The `k_reciprocal.*` config keys, with the names and defaults of torchreid's `re_ranking`.

    Attributes:
        k1: The size of the neighbourhood in which reciprocal neighbours are found.
        k2: The number of neighbours averaged in local query expansion. 1 disables it.
        lambda_value: The weight of the original distance, from 0 to 1. The Jaccard distance has the
            remaining weight.

    Raises:
        InputError: If a value is out of range.
    """

    k1: int = 20
    k2: int = 6
    lambda_value: float = 0.3

    def __post_init__(self) -> None:
        _require_setting(self.k1 >= 1, "k_reciprocal.k1", self.k1, "at least 1")
        _require_setting(self.k2 >= 1, "k_reciprocal.k2", self.k2, "at least 1")
        weight = self.lambda_value
        _require_setting(0 <= weight <= 1, "k_reciprocal.lambda_value", weight, "between 0 and 1")


@dataclass(frozen=True)
class SigmaSettings:
    """The architecture of a `sigma_<backbone>` network, set by the `sigma.*` config keys.

    Attributes:
        head: The module that predicts the variance: `sigma`, `bilinear`, `mlp`, `distnet`,
            `temporal` (the variance over a tracklet's frames) or `none`.
        priors: Whether the classifier is a Gaussian prior per class. Otherwise it is a linear layer
            on the mean.
        published: Whether to use the paper's model, whose variance is trained by the KL term alone.
            The page on Σ-net lists the other differences.

    Raises:
        InputError: If `head` is not one of those names.
    """

    head: str = "sigma"
    priors: bool = True
    published: bool = False

    def __post_init__(self) -> None:
        heads = ("sigma", "bilinear", "mlp", "distnet", "temporal", "none")
        _require_setting(self.head in heads, "sigma.head", self.head, f"one of: {', '.join(heads)}")


@dataclass(frozen=True)
class EvaluationSettings:
    """The evaluation protocol, and the methods that are compared with the visual ranking.

    Attributes:
        metric: The visual distance, `cosine` or `euclidean`.
        normalize: Whether features are L2-normalized before the distance is computed.
        ranks: The ranks of the CMC curve.
        single_shot: Whether to use CUHK03's CMC protocol of one gallery image per person.
        fusion: The settings of fusion, or None to disable it.
        k_reciprocal: The settings of k-reciprocal re-ranking, or None to disable it.

    Raises:
        InputError: If `metric` is another name, or a rank is not a positive integer.
    """

    metric: str = "cosine"
    normalize: bool = False
    ranks: tuple[int, ...] = (1, 5, 10)
    single_shot: bool = False
    fusion: FusionSettings | None = None
    k_reciprocal: KReciprocalSettings | None = None

    def __post_init__(self) -> None:
        metrics = ("cosine", "euclidean")
        _require_setting(
            self.metric in metrics, "test.dist_metric", self.metric, " or ".join(metrics)
        )
        are_positive_integers = all(isinstance(rank, int) and rank >= 1 for rank in self.ranks)
        _require_setting(
            are_positive_integers, "test.ranks", self.ranks, "a list of whole numbers from 1 up"
        )

    def check_keys(self, explicit_keys: Sequence[str], command: str) -> None:
        """Reject config keys that a command would ignore under these settings.

        Args:
            explicit_keys: The dotted keys that the user has set.
            command: `evaluate`, `fit` or `sweep`.

        Raises:
            InputError: If one of `explicit_keys` has no effect on `command`.
        """
        effective_keys = self._list_effective_keys(command)
        if ignored := [key for key in explicit_keys if key not in effective_keys]:
            raise InputError(
                f"{ignored[0]} has no effect on `tfusion {command}` with these settings. "
                f"Leave it out. The keys that do are: {', '.join(effective_keys)}."
            )

    def _list_effective_keys(self, command: str) -> list[str]:
        if command == "sweep":  # it sets α and β itself
            return ["fusion.method", "fusion.top", "fusion.window"]
        method_keys = ("method", *METHODS[(self.fusion or FusionSettings()).method].keys)
        if command == "fit":
            return [f"fusion.{key}" for key in method_keys if key != "rerank"]
        keys = [
            "fusion.enabled",
            *(f"fusion.{key}" for key in method_keys if self.fusion),
            "test.rerank",
        ]
        if self.k_reciprocal:
            keys += [f"k_reciprocal.{field.name}" for field in fields(self.k_reciprocal)]
        test_keys = ("dist_metric", "normalize_feature", "ranks")
        return [*keys, *(f"test.{key}" for key in test_keys), "cuhk03.use_metric_cuhk03"]
