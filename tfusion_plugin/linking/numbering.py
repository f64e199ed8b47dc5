"""Identity numbers that stay the same from one round of corrections to the next."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from tfusion_plugin.arrays import argmax_by_group, renumber_labels
from tfusion_plugin.linking.known import NOT_A_PERSON


class Numbering:
    """The present identity of each of N rows, and a row of each number that has ceased."""

    def __init__(self, cluster: np.ndarray) -> None:
        """Number the rows' clusters [N] in order of first appearance. A negative one gets -1."""
        self.identity = np.full(len(cluster), -1)
        self.identity[cluster >= 0] = renumber_labels(cluster[cluster >= 0])
        self._issued_count = int(self.identity.max(initial=-1)) + 1
        self._row_of_ceased: dict[int, int] = {}

    def update_identities(self, cluster: np.ndarray, label: np.ndarray) -> None:
        """Give each number to the cluster that has most of its rows. No number is issued twice.

        Args:
            cluster: Each row's new cluster, shape [N]; negative for a row without a person.
            label: The present identities after the user's merges and moves, shape [N].
        """
        is_shared = (cluster >= 0) & (label >= 0) & (label <= self.identity.max(initial=-1))
        pairs, counts = np.unique(
            np.stack([label, cluster])[:, is_shared], axis=1, return_counts=True
        )
        best = argmax_by_group(pairs[0], counts)
        best = best[argmax_by_group(pairs[1, best], counts[best])]
        number = np.full(cluster.max(initial=-1) + 2, -1)
        number[pairs[1, best]] = pairs[0, best]
        identity = number[cluster.clip(-1)]
        is_new = (cluster >= 0) & (identity < 0)
        identity[is_new] = self._issued_count + renumber_labels(cluster[is_new])
        self._issued_count = max(self._issued_count, int(identity.max(initial=-1)) + 1)
        old_numbers, rows = np.unique(self.identity, return_index=True)
        has_ceased = (old_numbers >= 0) & ~np.isin(old_numbers, identity)
        self._row_of_ceased.update(
            zip(old_numbers[has_ceased].tolist(), rows[has_ceased].tolist(), strict=True)
        )
        self.identity = identity

    def iterate_rounds(self, table: pd.DataFrame) -> Iterator[pd.DataFrame]:
        """Yield the rounds of a table of corrections. Call `update_identities` after each.

        Lines without a `round` follow the highest round above them. Among such lines, a new round
        begins at one whose identity does not exist yet, or may be changed by an earlier line's
        rows. A number that has ceased in a merge is replaced by the merged identity's.
        """
        is_unnumbered = table["round"].to_numpy() < 0
        position = np.where(is_unnumbered, table["round"].cummax() + 0.5, table["round"])
        for _, lines in table.groupby(position):
            is_sequential = lines["round"].iloc[0] < 0
            while len(lines):
                successors = {
                    old: self.identity[row]
                    for old, row in self._row_of_ceased.items()
                    if self.identity[row] >= 0
                }
                lines = lines.assign(
                    **{
                        c: lines[c].map(successors).fillna(lines[c]).astype(int)
                        for c in ("identity", "other_identity")
                    }
                )
                count = self._count_independent_lines(lines) if is_sequential else len(lines)
                yield lines.iloc[:count]
                lines = lines.iloc[count:]

    def _count_independent_lines(self, lines: pd.DataFrame) -> int:
        """Count the leading lines whose identity numbers do not depend on an earlier line."""
        numbers = lines[["identity", "other_identity"]].to_numpy()
        affected = np.append(self.identity, -1)[lines[["row", "other_row"]].to_numpy()]
        affected[(lines["name"] == NOT_A_PERSON).to_numpy()] = -1
        first_change = np.zeros(self._issued_count + 1, int)
        first_change[self.identity] = len(lines)
        np.minimum.at(first_change, affected, np.arange(len(lines))[:, None])
        is_dependent = (
            first_change[numbers.clip(max=self._issued_count - 1)] < np.arange(len(lines))[:, None]
        )
        is_dependent = (is_dependent | (numbers >= self._issued_count)) & (numbers >= 0)
        later = np.flatnonzero(is_dependent[1:].any(1))
        return int(later[0]) + 1 if len(later) else len(lines)
