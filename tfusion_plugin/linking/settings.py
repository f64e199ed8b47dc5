"""The linker's hyperparameters. Sizes are in observations: a typical track counts as one."""

from dataclasses import dataclass, field

from tfusion_plugin.appearance.calibration import CalibrationSettings
from tfusion_plugin.appearance.hubness import HubnessSettings
from tfusion_plugin.appearance.separation import SeparationSettings
from tfusion_plugin.appearance.whitening import WhiteningSettings
from tfusion_plugin.geometry.homography import OverlapSettings
from tfusion_plugin.geometry.motion import MotionSettings
from tfusion_plugin.synchronization.steps import StepSettings
from tfusion_plugin.tracklets.settings import ExposureSettings, FormationSettings
from tfusion_plugin.transit.settings import TransitSettings


@dataclass(frozen=True)
class CandidateSettings:
    """Which pairs are scored. Larger values cost time and find little more."""

    windows: tuple[int, ...] = (32, 256, 2048)
    """In tracks. Successors are sought in each of these ranges, and a later match is a return."""
    successor_count: int = 8
    """The number of most similar tracks in each window that are candidate successors."""
    neighbour_count: int = 5
    """The number of most similar clusters, at any time, that are candidates for a return."""
    reassignment_count: int = 4
    """The number of most similar people to whom a tracklet can be reassigned."""
    simultaneous_count: int = 64
    """The maximum number of simultaneous tracklets whose position is compared with one."""
    max_exact_pair_count: int = 60_000**2
    """With more pairs, a vector is compared only with those in its cells of an inverted index."""
    cell_size: int = 400
    """The number of vectors per centroid of that index."""
    cells_per_vector: int = 4
    """The number of nearest centroids in whose cells a vector is listed."""


@dataclass(frozen=True)
class PriorSettings:
    """The prior odds of a merge, from cameras, times and boxes."""

    min_size: float = 0.7
    """The minimum size of a cluster, however low its quality is."""
    max_new_fraction: float = 0.95
    """The maximum fraction of visits by new people, since anybody may return."""
    max_untimed_new_fraction: float = 0.2
    """That maximum without timestamps, where every further track of a person is a return."""
    background_odds: float = 0.1
    """The typical odds of an edge between the tracks of two different people."""
    edge_saturation: float = 15.0
    """The cluster size at which edges count half, since companions share all transit times."""
    concurrent_log_odds: float = -3.0
    """Of a concurrent pair between two clusters. It is finite, since clusters can be impure."""
    missed_link_odds: float = 0.02
    """The odds of a link within a visit that follows no learned transit pattern."""
    missed_overlap_odds: float = 2.0
    """Their increase with the fraction of links that overlap in time, which are less regular."""
    nearby_track_count: float = 20.0
    """The typical number of the site's tracks between the two ends of such a link."""
    visit_track_count: float = 200.0
    """The typical number of the site's tracks during one visit."""
    colocated_odds: float = 0.1
    """The odds of two tracks that overlapping cameras see at once, before their positions count."""
    brief_log_odds: float = -1.5
    """The minimum log-odds that a new person has as little exposure as a cluster."""
    popularity_weight: float = 0.5
    """The fraction of its person's size in the previous pass that a subcluster's prior uses."""
    site_length_prior: float = 20.0
    """The weight, in people, of the prior that half of all tracks have a next one."""
    class_length_prior: float = 5.0
    """The weight, in people, with which a length class's rate shrinks to the site's."""


@dataclass(frozen=True)
class SimultaneitySettings:
    """The estimate of which cameras can see one person at once."""

    site_log_odds_limit: float = 3.0
    """The maximum prior log-odds of a camera pair, which the entire site's evidence sets."""
    shared_fraction: float = 0.3
    """Where views overlap, the minimum fraction of one camera's people that the other sees."""
    max_log_ratio: float = 3.0
    """The maximum evidence of one pair of tracklets, which may show two similar people."""
    min_log_odds: float = -10.0
    """Of one person in two distant cameras at once. It is finite, because clocks can be wrong."""
    overlap_fraction: float = 0.2
    """If this fraction of all links overlap in time, any two cameras may see one person at once."""
    touching_fraction: float = 1 / 8
    """A shorter overlap in time, as a fraction of the transit axis's scale, is ignored."""


@dataclass(frozen=True)
class LabelSettings:
    """Self-supervised labels: the pairs that tracking, position or time marks as matches."""

    run_odds: float = 50.0
    """Continuations with higher odds form runs, which are presumed to show one person."""
    track_lag: int = 3
    """In tracklets. Parts of a run that are this far apart differ about as two tracks do."""
    min_displacement: float = 0.3
    """In box sizes. Parts of a run with less are near-duplicates, and are not used."""
    colocated_log_odds: float = 1.0
    """Simultaneous tracklets whose positions have higher log-odds are presumed matches."""
    label_log_odds: float = 2.0
    """The prior log-odds that a presumed match is one."""
    adjacent_wait: float = 0.05
    """In expected arrivals. A track that begins sooner after another is adjacent to it."""
    companion_fraction: float = 0.4
    """The maximum fraction of companions among the adjacent tracks above the background rate."""
    pair_count: int = 4000
    """The maximum number of pairs of each type from which the separation is estimated."""


@dataclass(frozen=True)
class FitSettings:
    """The schedule of stochastic EM, and its samples of random pairs."""

    pass_count: int = 6
    """The number of passes. The result is the consensus of the third and all later ones."""
    first_step_count: int = 8
    """The EM steps in each of the first two passes, which start from runs."""
    later_step_count: int = 3
    """The EM steps in a later pass, which starts near convergence."""
    sample_size: int = 500
    """The subclusters whose pairs are sampled. They resolve the negatives' tail to 1 in 10,000."""
    negatives_per_subcluster: float = 20.0
    """The maximum weight of the random pairs per subcluster, since they are dependent."""
    frequent_match_fraction: float = 0.05
    """From this fraction of matches among random pairs, those within a person are no negatives."""
    pruning_log_odds: float = -9.0
    """Links with lower log-odds are left out of the further steps of a pass, to save time."""
    fragment_pass_count: int = 2
    """The number of passes that join the fragments of untracked rows within a camera."""
    min_fragment_fraction: float = 0.1
    """Those passes run if this fraction of rows follows a near-duplicate, and of tracks another."""


@dataclass(frozen=True)
class ClusteringSettings:
    """The local search over partitions."""

    search_count: int = 3
    """The maximum number of neighbour searches per assembly, since a merge changes neighbours."""
    max_searched_count: int = 2000
    """More subclusters are first merged along their edges, which makes the search far cheaper."""
    concurrent_tolerance: float = 0.25
    """The concurrent pairs per tracklet that a merge may have. Reassignment then removes them."""
    seeding_log_odds: float = 2.5
    """The bonus for merging two visits in the first pass, before any frequent visitor is known."""
    cut_odds: float = 20.0
    """The odds at which a continuation is cut with probability 0.5, as every transit is."""
    min_coherence: float = 0.95
    """A mean below this fraction of one person's norm is not normalized, so that a mixed cluster
    does not attract further people."""
    iteration_count: int = 15
    """The number of iterations of belief propagation in a reassignment."""
    damping: float = 0.3
    """The fraction of its previous value that a message keeps, which prevents oscillation."""
    exclusion_log_odds: float = -12.0
    """Of assigning two concurrent tracklets to one person."""
    position_weight: float = 0.5
    """The weight of a position in reassignment. A tracklet overlaps about two of another camera."""
    fragment_exposure: float = 0.4
    """A cluster with less exposure is a fragment, and not a person."""
    absorption_log_odds: float = -8.0
    """Replaces `brief_log_odds` once all other clusters are decided, so that fragments merge."""


@dataclass(frozen=True)
class BlockSettings:
    """The linking of a large site in blocks, with bounded memory. Sizes are in tracklets."""

    max_fitted_count: int = 12_000
    """The maximum size of a fit, since more data hardly improves the parameters."""
    period_count: int = 4
    """The number of evenly spaced periods from which a larger site is fitted."""
    block_size: int = 8000
    """The size of a block that is linked at once."""
    context_size: int = 400
    """The size of the previous block's end, whose people a block may continue."""


@dataclass(frozen=True)
class CorrectionSettings:
    """The application of a user's answers, and the ranking of questions."""

    min_merge_log_odds: float = -4.0
    """The floor on merging two clusters that a must-link joins, since one person can have two
    outfits."""
    cohesion_log_odds: float = 4.0
    """The bonus for tracks that were one cluster, when a cannot-link splits it."""
    margin_log_odds: float = 2.0
    """The evidence that any further merge needs, so that other identities rarely change."""
    refit_fraction: float = 0.1
    """A round that names this fraction of the tracks decides all identities again."""
    min_refit_count: int = 50
    """The minimum number of named tracks for that, since fewer hardly change the parameters."""
    merge_calibration: tuple[float, float] = (0.7, 1.0)
    """The slope and bias that calibrate the log-odds of merging two identities. The posterior is
    overconfident, so these three maps were fitted on simulated sites and Market-1501's training
    set."""
    split_calibration: tuple[float, float] = (0.25, 1.5)
    """The slope and bias for the log-odds that two halves of an identity are one person."""
    move_calibration: tuple[float, float] = (0.2, 2.7)
    """The slope and bias for the log-odds that a track belongs to its identity."""
    static_error_probability: float = 0.2
    """The assumed probability that a stationary cluster is misclassified."""
    min_gain: float = 0.001
    """In tracks. A question with a lower expected gain is not asked."""


@dataclass(frozen=True)
class LinkerSettings:
    """All hyperparameters of linking, by stage. The defaults serve every site."""

    formation: FormationSettings = field(default_factory=FormationSettings)
    exposure: ExposureSettings = field(default_factory=ExposureSettings)
    motion: MotionSettings = field(default_factory=MotionSettings)
    overlap: OverlapSettings = field(default_factory=OverlapSettings)
    clock_steps: StepSettings = field(default_factory=StepSettings)
    separation: SeparationSettings = field(default_factory=SeparationSettings)
    whitening: WhiteningSettings = field(default_factory=WhiteningSettings)
    hubness: HubnessSettings = field(default_factory=HubnessSettings)
    calibration: CalibrationSettings = field(default_factory=CalibrationSettings)
    transit: TransitSettings = field(default_factory=TransitSettings)
    labels: LabelSettings = field(default_factory=LabelSettings)
    candidates: CandidateSettings = field(default_factory=CandidateSettings)
    prior: PriorSettings = field(default_factory=PriorSettings)
    simultaneity: SimultaneitySettings = field(default_factory=SimultaneitySettings)
    fit: FitSettings = field(default_factory=FitSettings)
    clustering: ClusteringSettings = field(default_factory=ClusteringSettings)
    blocks: BlockSettings = field(default_factory=BlockSettings)
    correction: CorrectionSettings = field(default_factory=CorrectionSettings)


DEFAULT_SETTINGS = LinkerSettings()
