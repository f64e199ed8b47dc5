"""Diagnostics of a calibrated model: the agreement of time with appearance, and clock offsets."""

import numpy as np

from tfusion_plugin.appearance.candidates import sample_anchors
from tfusion_plugin.appearance.pairs import find_pairs_across
from tfusion_plugin.fusion.index import CalibratedFusion, CalibratedIndex
from tfusion_plugin.labels import encode_labels

AGREEMENT_SAMPLE_SIZE = 4000
"""Enough rows to measure a fraction to within 0.01."""

ClockRow = tuple[str, str, int | None, float | None]


def measure_time_agreement(index: CalibratedIndex) -> float:
    """Measure the fraction of cross-camera nearest neighbours whose time delta favours a match.

    Appearance alone selects the pairs, so the fraction tracks the precision of the features.
    """
    gallery, across, seed = index.gallery, index.fusion.across, index.fusion.seed
    if not across.gain:
        return 0.0
    anchors = sample_anchors(gallery.camera, AGREEMENT_SAMPLE_SIZE, seed)
    pairs = find_pairs_across(gallery.embedded, gallery.camera, anchors, 1, seed)
    pairs = pairs.take((pairs.rank == 0) & pairs.has_time(gallery.time))
    camera, time, i, j = gallery.camera, gallery.time, pairs.first, pairs.second
    log_ratios = across.get_log_ratios(camera[i], camera[j], time[j] - time[i])
    return float((log_ratios > 0).sum() / max(len(pairs), 1))


def tabulate_clock_offsets(fusion: CalibratedFusion) -> list[ClockRow]:
    """List each clock's camera, recording, timeline number and offset.

    Adding the offset to a timestamp converts it to the first clock of its timeline. The timeline
    and the offset are None for a disabled clock.
    """
    clocks = fusion.clocks
    camera = encode_labels(np.sort(fusion.cameras), clocks.names[:, 0])
    recording = clocks.names[:, 1]
    origins: dict[int, tuple[int, float]] = {}
    rows: list[ClockRow] = []
    for k in np.lexsort((recording, np.char.str_len(recording), camera)):
        number = offset = None
        if (timeline := clocks.timeline[k]) >= 0:
            number, origin = origins.setdefault(timeline, (len(origins) + 1, clocks.offset[k]))
            offset = float(clocks.offset[k] - origin)
        rows.append((str(clocks.names[k, 0]), str(recording[k]), number, offset))
    return rows
