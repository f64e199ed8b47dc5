"""The hyperparameters of the calibrated fusion, and of the clock synchronization that it shares."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FusionHyperparameters:
    """The constants that affect the fusion's results. The defaults serve every site.

    An anchor is a sampled row whose nearest neighbours are searched. A clock is one recording of
    one camera. A vote is a similar pair of rows from two clocks, which is evidence of their offset.
    """

    # Embedding
    max_axis_count: int = 64
    """Axes of whitening, and of hubness correction. More add search time and no accuracy."""
    repeat_threshold: float = 2.5
    """Standard deviations above 0 at which a similarity may be that of a repeated image."""

    # Candidate pairs
    min_anchor_count: int = 8000
    """Anchors of a fit with few clocks. More do not improve the transit patterns."""
    anchors_per_clock: int = 100
    """Anchors of a fit for each clock, so that the offsets of many clocks can be estimated."""
    max_anchor_count: int = 24_000
    """Anchors of any search. Each is compared with every row, so this bounds the time per row."""
    within_neighbour_count: int = 6
    """Neighbours of an anchor in its own camera: about the images of one tracklet."""
    across_neighbour_count: int = 16
    """Neighbours of an anchor in other cameras: about the images of one person."""
    tracklet_neighbour_count: int = 2
    """Neighbours that are taken to share the tracklet of a row without a track id."""
    tracklet_max_fraction: float = 0.05
    """Fraction of a clock's rows that may lie between two images of one such tracklet."""

    # Transit patterns and odds
    em_sample_sizes: tuple[int, ...] = (10_000, 10_000, 20_000, 60_000)
    """Pairs in each EM iteration. Further iterations blur the patterns of weak features."""
    fold_count: int = 5
    """Folds of the cross-validation over blocks of time."""
    max_route_count: int = 3000
    """Camera pairs with a pattern of their own. This bounds the size of a model."""
    resolution_quantile: float = 0.02
    """Quantile of the nearest neighbours' time deltas below which the bins get no narrower."""
    tail_fraction: float = 0.04
    """Fraction of matches, at the longest time deltas, that gets no pattern: it is mostly noise."""
    route_tail_fraction: float = 0.002
    """That fraction among deltas with a likelihood ratio above 1, to keep a rare long route."""
    background_prior_count: float = 20
    """Sampled pairs near a bin at which a route's own background outweighs that of all routes."""
    even_odds_rank: float = 4
    """Rank of the neighbour that has even odds of a match before time is considered."""
    prior_outlier_weight: float = 0.05
    """Fraction of matches whose time delta follows no pattern, before any fit."""
    prior_outlier_precision: float = 2.0
    """Precision of the Gaussian prior on that fraction's logit."""
    min_outlier_weight: float = 0.01
    """Lower bound of that fraction, so that an unusual time delta never vetoes a certain match."""
    significance_threshold: float = 3.0
    """Standard errors by which a held-out gain must exceed 0."""
    confounding_threshold: float = 1.5
    """Standard deviations by which matches within a camera may be less similar than those across.
    Below that, they are negative pairs that share the lighting of one hour."""

    # Clock offsets
    vote_neighbour_count: int = 12
    """Neighbours of an anchor that vote. Further ones are rarely matches."""
    max_vote_count: int = 400
    """Votes for one pair of timelines. More add time and no statistical power."""
    best_vote_fraction: float = 0.25
    """Fraction of the most similar votes that is also scanned alone, for weak features."""
    false_link_rate: float = 0.01
    """Expected number of false links between timelines in one search."""
    link_tolerance: float = 4
    """Widths of a link by which it may contradict stronger links and still count."""
    max_recording_overlap: float = 0.25
    """Fraction of the shorter by which one camera's recordings may overlap: offsets are rough."""
    min_offset_gain: float = 1.03
    """Factor by which offsets must raise the held-out log-likelihood. Moving a transit time to 0
    gains a little even with correct clocks, because the bins are narrowest there."""
    outlier_offset_factor: float = 10
    """Median absolute deviations beyond which a camera's offset is tested on its own. The offsets
    of correct clocks scatter by about one transit time."""
    min_shift_gain: float = 2.0
    """Log-likelihood that a refinement must gain before it moves a clock."""
    default_offset_margin: float = 1.1
    """Factor by which estimated offsets of new recordings must beat the default's likelihood."""
    shift_proposal_count: int = 100
    """Most similar pairs, each of which proposes the shift that gives it the modal transit time."""
    shift_pair_count: int = 1500
    """Most similar pairs, on which those proposals are compared."""

    # Clock validation
    clock_error_prior: float = 0.003
    """Probability of each type of clock error. One row alone never outweighs it."""
    single_clock_error_prior: float = 0.03
    """Probability of each type of error for one clock, at a site where single clocks fail."""
    outlier_row_fraction: float = 0.1
    """Fraction of rows, such as false detections, that follow no pattern under a correct clock."""
    weight_dead_zone: float = 0.1
    """Distance from 0 or 1 within which a clock's weight is rounded, for reproducible scores."""
    negative_odds_margin: float = 2
    """Factor by which the odds of negative pairs may be too high where nobody is seen twice."""
    min_retained_fraction: float = 0.5
    """Fraction of its part in the training matches that a correct camera retains in a gallery.
    Its inverse bounds how far a camera's fraction of matched rows exceeds the site's."""

    # Galleries and queries
    gallery_pair_budget: int = 25_000_000
    """Similarities that are computed for a gallery's anchors, unless its clocks need more."""
    anchors_per_camera: int = 40
    """Further anchors of a gallery for each camera: enough to detect one wrong clock."""
    anchors_per_new_clock: int = 150
    """Further anchors for each new recording: enough to estimate its offset."""
    min_validated_query_count: int = 256
    """Queries whose neighbours are searched: enough to detect a clock error that they share."""
    query_pair_budget: int = 2_000_000
    """Similarities up to which more queries are searched, as a small gallery says less of each."""
    hubness_prior_rows: float = 2000
    """Gallery rows that the training data counts as in the embedding's hubness correction."""
    hubness_ranks: tuple[int, int] = (10, 20)
    """Range of ranks whose mean similarity is a query's hubness. Nearer ones are often matches."""
    background_prior_pairs: float = 1000
    """Gallery pairs that the training data counts as in the background of time deltas."""
    odds_prior_precision: float = 1.0
    """Precision of the training's standardized log-odds parameters, as a prior for a gallery's."""
    atypical_threshold: float = 5
    """Median absolute deviations below the median likelihood at which an anchor counts half."""
    presence_prior_odds: float = 0.25
    """Odds that a query's person is in the gallery. They are low, which costs a true match little
    because its Bayes factor is mostly in the hundreds."""
    presence_match_count: int = 16
    """Best matches of a query that hold nearly all of its odds."""
    refit_max_rows: int = 2000
    """Training rows below which a model may know less than a gallery can teach."""
    refit_size_ratio: float = 5
    """Gallery rows per training row above which such a model is refitted on the gallery."""

    # Reliability of uncertain images
    reliability_bounds: tuple[float, float] = (0.5, 1.25)
    """Range of a reliability weight, so that an extreme variance never decides a score."""
    neutral_similarity_fraction: float = 0.25
    """Fraction of a match's mean similarity that is no evidence. Theory says 0.5, but uncertain
    images are often no people at all, and a higher value raises their scores."""

    # Re-ranking
    min_edge_probability: float = 0.08
    """Match probability of an edge, so that a neighbourhood is about one person's images."""
    max_mean_degree: int = 150
    """Edges per row above which edges are subsampled at random, which keeps all cameras in."""
    exact_graph_rows: int = 40_000
    """Rows up to which all pairs are scored, which takes seconds."""
    max_nearby_pairs: int = 2 * 10**10
    """Pairs that a larger graph scores among those within reach of a transit pattern."""
    distant_neighbour_count: int = 32
    """Similar rows beyond that reach with which each row is also compared."""
    edge_sharpening: float = 0.3
    """Fraction of the median match's log-odds that each edge loses: where most edges are certain,
    an uncertain one is probably false."""
    diffusion_weight: float = 24.0
    """Log-odds that are added between two rows with the same large neighbourhood."""
    min_rerank_repeat_count: float = 1.4
    """Similar images per tracklet that re-ranking needs without time. With fewer, a neighbour is
    as often another person, and re-ranking lowers the accuracy."""


DEFAULT_HYPERPARAMETERS = FusionHyperparameters()
