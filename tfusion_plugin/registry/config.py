"""The hyperparameters of a registry."""

from dataclasses import dataclass

DAY = 86_400.0


@dataclass(frozen=True)
class RegistryConfig:
    """The hyperparameters of a registry. They apply to one process, and are not stored."""

    # Refitting
    refit_window: int = 4000
    """A refit uses this many tracklets, and is due after at most this many new ones. A larger
    window adds little accuracy, and delays `add`."""
    refit_growth: float = 0.15
    """A refit is due when the tracklet count has grown by this fraction since the last fit."""
    max_fit_age: float = 0.75
    """Tracklets older than this fraction of the retention period are not fitted on, because the
    model is deleted with the first of its training tracklets."""
    max_model_age: float = 0.9
    """A live linker refits once a training tracklet is older than this fraction."""
    fit_batch_size: int = 12_000
    """New tracklets are fitted in batches of this size, so that time is linear in their count."""
    min_fit_track_count: int = 32
    """The tracks needed to estimate clock offsets from appearance, or to learn a new camera."""

    # Matching under a fitted model
    sketch_dimension: int = 128
    """The dimension of the random projection in which candidates are retrieved."""
    time_windows: tuple[int, int] = (32, 256)
    """All tracklets within the first number of ranks in time are candidates, and the
    `nearby_candidate_count` most similar ones within the second."""
    nearby_candidate_count: int = 8
    similar_candidate_count: int = 10
    """The most similar tracklets, at any time, that are candidates."""
    cluster_sample_size: int = 16
    """A candidate's cluster is represented by at most this many tracklets on each side of it."""
    rate_context_size: int = 20
    """The tracks of the same camera, on each side, that determine a track's arrival rate."""
    classification_context_size: int = 512
    """The latest tracklets that give the typical duration and speed, against which a cluster is
    classified as a person, a fragment or a static false positive."""

    # Tracks that continue in a later call
    recent_count: int = 256
    """The latest tracklets, which give the site's mean feature and median track duration."""
    min_recent_count: int = 16
    """With fewer stored tracklets, their mean feature is not used for centring."""
    continuation_quantile: float = 0.95
    """A track without boxes continues a stored one only if it is more similar to that one than to
    this fraction of the recent tracklets."""
    restart_gap: float = 1000
    """A restarted clock is placed this many recording durations after all others, until a refit."""

    # Tracks that are still in view
    tracklet_seconds: tuple[float, float] = (1.2, 30.0)
    """The bounds on the duration up to which keyframes with boxes are pooled into a tracklet."""
    tracklet_growth: float = 0.8
    """That duration is this factor times the square root of the track's age in seconds, which
    gives as many tracklets as `extract` does."""
    crossing_iou: float = 0.25
    """A new tracklet begins where a box starts or stops overlapping another by this much, because
    the tracker may swap their ids there."""
    young_seconds: float = 4.0
    """Up to this age, a track is linked again at every keyframe, and later at every tracklet."""
    min_static_seconds: float = 60.0
    """A cluster that is still in view counts as a static false positive only from this age on."""
    open_exposure: float = 0.35
    """A track in view counts as seen for at least this fraction of a whole appearance. A higher
    value gives more tracks a new identity at first, and a lower one more a wrong identity."""
    live_context_size: int = 128
    """The latest tracklets, which are all in the sample against which open tracks are linked."""
    live_candidate_count: int = 4
    """The most similar tracklets of other tracks, whose clusters are an open track's candidates."""
    live_member_budget: int = 256
    """The further tracklets in that sample, which are divided among the candidate clusters."""
    live_cohesion: float = 5.0
    """A live refit splits an identity only if the log-odds of the split exceed this, so that
    displayed identities do not alternate."""
    cached_count: int = 6000
    """A live linker caches this many of the latest tracklets. It must exceed `refit_window`."""
    representative_count: int = 4
    """Of each person's older tracklets, it caches this many."""
    placeholder_size: int = 256
    """Without a model, one is fitted at once on this many tracklets, and used until a refit."""

    # Identities
    founder_vote_count: int = 9
    """If a cluster of tracklets with boxes is split, its identity goes with the plurality of this
    many of its earliest tracklets, because a track's first crop is often its worst."""

    # Retention
    max_time_jump: float = 30 * DAY
    """Seconds. A longer jump of the timestamps may be a clock error, whatever the retention."""
    expiry_grace: float = 0.005
    """Tracklets expire in batches, up to this fraction of the retention period late, because each
    deletion is a pass over the whole table."""
    min_jump_count: int = 5
    """The site time advances by half a jump only once this many tracklets have done so."""

    # Locking
    lock_timeout: float = 30.0
    """Seconds to wait for another process's lock, which may be held during a refit."""
