"""Metrics of the agreement between identities and the true people."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import bmat, coo_array, csr_array, eye_array, hstack
from scipy.sparse.csgraph import connected_components, min_weight_full_bipartite_matching

from tfusion_plugin.tracklets.detections import Runs


def evaluate_identities(person: np.ndarray, identity: np.ndarray) -> dict[str, float]:
    """Compute `idf1`, `pairwise_f1` and the counts of labelled `people` and their `identities`."""
    is_labelled = person >= 0
    return {
        "idf1": compute_idf1(person, identity),
        "pairwise_f1": compute_pairwise_f1(person, identity),
        "people": len(np.unique(person[is_labelled])),
        "identities": len(np.unique(identity[is_labelled & (identity >= 0)])),
    }


def compute_idf1(person: np.ndarray, identity: np.ndarray) -> float:
    """Compute IDF1 (Ristani et al., 2016), from 0 to 1, over the rows whose `person` is labelled.

    Each person is matched to at most one identity, so that the most rows agree. A row without an
    identity is a miss.
    """
    table = _build_contingency_table(person, identity)
    correct_count = sum(_count_matched_rows(block) for block in _split_into_blocks(table))
    return float(2 * correct_count / ((person >= 0).sum() + table.sum()))


def compute_pairwise_f1(person: np.ndarray, identity: np.ndarray) -> float:
    """Compute the F1 score of the predicted matches, over all pairs of labelled rows."""
    table = _build_contingency_table(person, identity)
    size = np.unique(person[person >= 0], return_counts=True)[1]
    correct_count, predicted_count, true_count = (
        count @ (count - 1) for count in (table.data, table.sum(0), size)
    )
    total = predicted_count + true_count
    return float(2 * correct_count / total) if total else 1.0


def _build_contingency_table(person: np.ndarray, identity: np.ndarray) -> csr_array:
    """Count the rows [people, identities] that each person has under each identity."""
    people, person = np.unique(person[is_labelled := person >= 0], return_inverse=True)
    has_identity = (identity := identity[is_labelled]) >= 0
    shape = len(people), identity.max(initial=0) + 1
    return coo_array(
        (np.ones(has_identity.sum()), (person[has_identity], identity[has_identity])), shape
    ).tocsr()


def _split_into_blocks(table: csr_array) -> Iterator[csr_array]:
    """Split the table into blocks of people such that no identity is in two."""
    graph = bmat([[None, table], [table.T, None]])
    component = connected_components(graph, directed=False)[1][: table.shape[0]]
    order = component.argsort()
    for part in Runs(order, np.diff(component[order], prepend=-1) > 0).split_batches():
        block = table[order[part]]
        yield block[:, np.unique(block.indices)]


def _count_matched_rows(table: csr_array) -> float:
    """Count the rows of the best matching of people to identities, in quadratic time."""
    # Every person may stay unmatched, and a missing edge must differ from one of no cost.
    weights = hstack([table + (table > 0), eye_array(table.shape[0])], format="coo")
    indices = weights.row.astype(np.int32), weights.col.astype(np.int32)
    weights = csr_array((weights.data, indices), weights.shape)
    matched = min_weight_full_bipartite_matching(weights, maximize=True)
    return weights[matched].sum() - table.shape[0]
