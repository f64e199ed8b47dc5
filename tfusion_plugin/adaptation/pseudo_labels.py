"""Pseudo-labels for a site's sightings, and the criteria for accepting a training round."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit

from tfusion_plugin.adaptation.clusters import cluster_sightings
from tfusion_plugin.device import Device
from tfusion_plugin.errors import InputError
from tfusion_plugin.fusion.diagnosis import measure_time_agreement
from tfusion_plugin.model import FusionModel
from tfusion_plugin.retrieval.topk import Matches, exclude_self_neighbours
from tfusion_plugin.settings import FusionSettings
from tfusion_plugin.sightings import Sightings

MIN_CROSS_CAMERA_PEOPLE = 8
"""The minimum number of cross-camera clusters. With fewer, a network overfits to those people."""
MIN_AGREEMENT_RATIO = 0.9
"""A round is rolled back if its `agreement` is below this fraction of the best so far."""
MIN_PEOPLE_RATIO = 0.5
"""A round is rolled back if its `people` is below this fraction of a comparable round's."""
MAX_CONSECUTIVE_ROLLBACKS = 2
"""Adaptation ends when this many consecutive rounds have been rolled back."""


class NoPseudoLabelsError(InputError):
    """The timestamps link too few people, so training would only reinforce errors."""


@dataclass(frozen=True)
class Round:
    """Statistics of the training split after an adaptation round. Round 0 precedes training.

    Attributes:
        people: The number of clusters that span at least two cameras.
        linked: The fraction of sightings in those clusters.
        agreement: The fraction of cross-camera nearest neighbours whose time delta fits the
            learned transit times.
        loss: The round's mean training loss.
        undone: Why the round was rolled back, or "" if it was accepted.
        rows: Test metrics by method. They are only reported, and affect no decision.
    """

    people: int
    linked: float
    agreement: float
    loss: float | None = None
    undone: str = ""
    rows: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """The clusters and sample weights that fusion derives from a network's features of a site.

    Attributes:
        sightings: The N rows, without `person` and `path`.
        model: The fusion model that was fitted on them.
        cluster: Each row's cluster from 0, or -1 if it matches no other row, shape [N].
        weight: Each row's loss weight, which is below 1 for a high variance, shape [N].
        state: The statistics by which a round is accepted or rolled back.
    """

    sightings: Sightings
    model: FusionModel
    cluster: np.ndarray
    weight: np.ndarray
    statistics: Round

    @classmethod
    def from_sightings(
        cls, sightings: Sightings, settings: FusionSettings, device: Device = "auto", seed: int = 0
    ) -> Self:
        """Fit a fusion model on `sightings`, and cluster them without reading `person`.

        Args:
            sightings: The training split's features, cameras and timestamps.
            settings: Selects the method of `model`. Clustering needs probabilities, so it always
                uses the calibrated method.
            device: The device for dense computation.
            seed: The seed for fitting.
        """
        sightings = replace(sightings, person=None, path=None)
        calibrated_model = FusionModel.fit(sightings, device=device, seed=seed)
        index = calibrated_model.index(sightings).calibrated
        identity = cluster_sightings(index, sightings)
        identity = np.where(identity < 0, len(identity) + np.arange(len(identity)), identity)
        has_match = np.bincount(identity) > 1
        cluster = np.where(has_match, has_match.cumsum() - 1, -1)[identity]

        camera = np.unique(sightings.camera, return_inverse=True)[1]
        is_cross_camera = np.bincount(np.unique([identity, camera], axis=1)[0]) > 1
        agreement = measure_time_agreement(index)
        state = Round(
            int(is_cross_camera.sum()), float(is_cross_camera[identity].mean()), agreement
        )
        model = calibrated_model
        if settings.method != calibrated_model.method:
            model = FusionModel.fit(sightings, settings, device=device, seed=seed)
        return cls(
            sightings, model, cluster, index.fusion.compute_reliability(sightings) ** 2, state
        )

    def rank_neighbours(self, n: int) -> Matches:
        """Return each row's `2 * n` best matches among the other rows, with probabilities φ."""
        n = min(n, (len(self.sightings) - 1) // 2)
        scores, rows = self.model.search(self.sightings, self.sightings, 2 * n + 1)
        neighbour_ranks = exclude_self_neighbours(rows)
        scores, rows = (np.take_along_axis(table, neighbour_ranks, 1) for table in (scores, rows))
        return Matches(scores if self.model.method == "paper" else expit(scores), rows)


def check_adaptable(initial_round: Round) -> None:
    """Raise NoPseudoLabelsError if time is uninformative or too few people cross cameras."""
    if not initial_round.agreement or initial_round.people < MIN_CROSS_CAMERA_PEOPLE:
        cause = (
            f"only {initial_round.people} people are linked across cameras "
            f"(minimum {MIN_CROSS_CAMERA_PEOPLE})"
            if initial_round.agreement
            else "similar images have no regular transit times between cameras"
        )
        raise NoPseudoLabelsError(
            f"There is nothing to learn from at this site: {cause}. The weights are unchanged. "
            "Check the timestamps, add images of people who pass two cameras or more, or start "
            "from better model.load_weights."
        )


def detect_regression(rounds: Sequence[Round], new_round: Round) -> str:
    """Describe how `new_round` is worse than the accepted `rounds`, or return "" if it is not."""
    accepted_rounds = [past for past in rounds if not past.undone]
    if new_round.agreement < MIN_AGREEMENT_RATIO * (
        max_agreement := max(past.agreement for past in accepted_rounds)
    ):
        return (
            f"time agrees with {new_round.agreement:.0%} of the matches, "
            f"down from {max_agreement:.0%}"
        )
    # Merging fragments can also halve the count over several rounds, but it raises the agreement.
    reference_rounds = [
        accepted_rounds[-1],
        *(past for past in accepted_rounds if past.agreement >= new_round.agreement),
    ]
    if new_round.people < MIN_PEOPLE_RATIO * (
        max_people := max(past.people for past in reference_rounds)
    ):
        return f"{max_people} people have collapsed into {new_round.people}"
    return ""


def find_stop_reason(rounds: Sequence[Round], tolerance: float) -> str:
    """Return why adaptation should stop, or "". `tolerance` is the minimum change in loss."""
    recent_rounds = rounds[-MAX_CONSECUTIVE_ROLLBACKS:]
    if len(rounds) > MAX_CONSECUTIVE_ROLLBACKS and all(past.undone for past in recent_rounds):
        return f"{MAX_CONSECUTIVE_ROLLBACKS} rounds in a row made things worse"
    losses = [past.loss for past in rounds if past.loss is not None and not past.undone]
    if len(losses) > 1 and abs(losses[-1] - losses[-2]) < tolerance:
        return f"the loss changed by less than {tolerance:g}"
    return ""
