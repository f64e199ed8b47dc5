"""The names of the arrays in a fusion model's file, which are independent of the fields' names."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from operator import attrgetter
from typing import Any, get_type_hints

import numpy as np

PREFIX = "fusion."

_ODDS_FIELDS = {
    "curve.slope": "curve.slope",
    "curve.bend": "curve.curvature",
    "curve.bias": "curve.bias",
    "axis.scale": "axis.scale",
    "axis.half": "axis.half_size",
    "row": "route_index",
    "table": "log_ratios",
    "matches": "match_counts",
    "any_gap": "outlier_weight",
    "gain": "gain",
}

CALIBRATED_FIELDS = {
    "cameras": "cameras",
    "embedding.centres": "embedding.centres",
    "embedding.nuisance": "embedding.nuisance_axes",
    "embedding.crowded": "embedding.hubness_axes",
    "embedding.elsewhere": "embedding.hubness_floor",
    "repeats": "repeat_count",
    "clocks.names": "clocks.names",
    "clocks.extent": "clocks.extent",
    "clocks.timeline": "clocks.timeline",
    "clocks.offset": "clocks.offset",
    "clocks.weight": "clocks.weight",
    "clocks.span": "clocks.span",
    **{
        f"{pair_type}.{name}": f"{pair_type}.{field}"
        for pair_type in ("within", "across")
        for name, field in _ODDS_FIELDS.items()
    },
    "trust.power": "reliability.exponent",
    "trust.usual": "reliability.reference_variance",
    "trust.pivot": "reliability.neutral_similarity",
    "seed": "seed",
}
"""Each array's name in the file, after `PREFIX`, and the field that holds it."""


def add_clock_weights(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Add the clock weights, all 1, that a file of version 1 lacks."""
    offset = arrays.get(f"{PREFIX}clocks.offset", np.empty(0))
    return {f"{PREFIX}clocks.weight": np.ones_like(offset), **arrays}


def to_arrays(record: Any, names: Mapping[str, str]) -> dict[str, Any]:
    """Flatten nested dataclasses. `names` maps each stored name to a dotted field path."""
    return {PREFIX + name: attrgetter(field)(record) for name, field in names.items()}


def from_arrays[Record](
    record_type: type[Record], names: Mapping[str, str], arrays: Mapping[str, np.ndarray]
) -> Record:
    """Invert `to_arrays`. A missing array raises KeyError, unless its field has a default."""
    stored_names = {field: PREFIX + name for name, field in names.items()}

    def build_record(record_type: Any, parent: str) -> Any:
        values = {}
        for field, hint in get_type_hints(record_type).items():
            if is_dataclass(hint):
                values[field] = build_record(hint, f"{parent}{field}.")
            elif stored_names.get(parent + field) in arrays or not hasattr(record_type, field):
                array = arrays[stored_names[parent + field]]
                values[field] = array if array.ndim else array.item()
        return record_type(**values)

    return build_record(record_type, "")
