"""Hyperparameters of tracklet formation, and of the detection of false positives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StretchSettings:
    """Hyperparameters of cutting a track with boxes into stretches of about a second."""

    crossing_iou: float = 0.25
    """The intersection over union from which two boxes cross, and a tracker may swap their ids."""
    min_segment_seconds: float = 0.3
    """A shorter crossing, pause between crossings or missed detection causes no cut."""
    crossing_rate: float = 1.5
    """The factor by which a crossing has more stretches per second, to locate an id switch."""


@dataclass(frozen=True)
class StaticSettings:
    """Hyperparameters of the detection of static false positives."""

    duplicate_cosine: float = 0.8
    """The minimum centred cosine between two tracks of one static object."""
    min_track_durations: int = 15
    """Without evidence of motion, a static object is present for this many median tracks."""
    min_occupancy: float = 0.3
    """It is also detected during this fraction of its time span, unlike a person who returns."""
    max_variation: float = 0.2
    """A constant appearance varies by this fraction of the distance between the site's
    tracklets."""
    low_quality: float = 0.6
    """A fraction of the median quality of moving objects. Most false positives are below it."""
    min_recurrence_count: int = 3
    """The minimum number of tracks of an object at the detector's threshold, which is often
    lost."""
    moved_distance: float = 1.0
    """The distance from its median position, in box sizes, at which a box is displaced."""
    moved_factor: float = 0.3
    """An object with n knots moves if `moved_factor` * √n are displaced. Fewer are box errors."""


@dataclass(frozen=True)
class ExposureSettings:
    """Hyperparameters of the minimum time for which a person is seen clearly."""

    track_fraction: float = 0.5
    """That time, as a fraction of the duration of a typical track."""
    max_time_units: float = 4.0
    """Its upper bound, in box sizes of motion, for sites where most people stay long."""
    max_quartile_factor: float = 3.0
    """A typical track lasts at most this many upper quartiles, so that a few long ones do not set
    it."""


@dataclass(frozen=True)
class FormationSettings:
    """Hyperparameters of grouping rows into tracklets. Cosines are those of centred features."""

    duplicate_cosine: float = 0.8
    """The minimum cosine of two near-duplicates. Two tracks of one person are far less similar."""
    min_duplicate_cosine: float = 0.5
    """The lower bound of a near-duplicate threshold that is estimated from the site."""
    coarse_fraction: float = 0.05
    """If this fraction of a track's time steps is zero, the timestamps cannot separate frames."""
    absence_steps: int = 20
    """An id is absent after this many median time steps, or a median track's duration if longer."""
    min_switch_fraction: float = 0.02
    """The prior fraction of the tracks that contain an id switch."""
    max_split_depth: int = 4
    """The rounds of binary segmentation. Four separate up to 16 people under one id."""
    false_link_cost: float = 20.0
    """In missed links. Linking can join a broken track, but cannot split a mixed tracklet."""
    cosine_tolerance: float = 0.2
    """A row's successor is the earliest within this cosine of the best, so that none is skipped."""
    min_boundary_cosine: float = 0.7
    """The minimum cosine between a track's last row and the first of its continuation."""
    successor_count: int = 32
    """The maximum number of continuations that are compared with a track, to bound the cost."""
    false_attachment_rate: float = 0.01
    """The fraction of other tracks' rows that exceed the cosine at which a row joins a track."""
    track_exponent: float = 0.5
    """The k tracklets of a track are correlated, and count as k ** `track_exponent`
    observations."""
    stretches: StretchSettings = StretchSettings()
    static: StaticSettings = StaticSettings()


DEFAULT_STATIC, DEFAULT_STRETCHES = StaticSettings(), StretchSettings()
DEFAULT_FORMATION, DEFAULT_EXPOSURE = FormationSettings(), ExposureSettings()
