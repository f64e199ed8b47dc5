"""A partition of items into clusters."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tfusion_plugin.arrays import expand_ranges, renumber_labels


@dataclass(frozen=True, eq=False)
class Partition:
    """G clusters of T items, numbered in the order of their first items."""

    label: np.ndarray
    """[T]: each item's cluster."""

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> Self:
        """Make a cluster of each distinct value."""
        return cls(renumber_labels(labels))

    @classmethod
    def from_edges(cls, item_count: int, first: np.ndarray, second: np.ndarray) -> Self:
        """Make a cluster of each connected component."""
        graph = coo_array((np.ones(len(first), bool), (first, second)), (item_count, item_count))
        return cls.from_labels(connected_components(graph, directed=False)[1])

    def __len__(self) -> int:
        return len(self.size)

    @cached_property
    def size(self) -> np.ndarray:
        """[G]: the number of items in each cluster."""
        return np.bincount(self.label)

    @cached_property
    def order(self) -> np.ndarray:
        """[T]: the items of the first cluster, then those of the second, and so on."""
        return self.label.argsort(kind="stable")

    @cached_property
    def first_item(self) -> np.ndarray:
        """[G]: the lowest item index in each cluster."""
        return self.order[self.size.cumsum() - self.size]

    @cached_property
    def last_item(self) -> np.ndarray:
        """[G]: the highest item index in each cluster."""
        return self.order[self.size.cumsum() - 1]

    @cached_property
    def consecutive_pairs(self) -> np.ndarray:
        """[2, T - G]: each item that is not its cluster's last, and the cluster's next item."""
        is_within = np.diff(self.label[self.order]) == 0
        return np.stack([self.order[:-1][is_within], self.order[1:][is_within]])

    def list_members(self, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """List the items of some `clusters`, and each item's index into `clusters`."""
        start = self.size.cumsum() - self.size
        position, cluster_index = expand_ranges(start[clusters], self.size[clusters])
        return self.order[position], cluster_index

    def split_items(self) -> list[np.ndarray]:
        """Return one array of item indices per cluster."""
        return np.split(self.order, self.size.cumsum()[:-1])

    def merge_clusters(self, first: np.ndarray, second: np.ndarray) -> Self:
        """Merge cluster `first[i]` with cluster `second[i]`, for each i."""
        return type(self)(self.from_edges(len(self), first, second).label[self.label])

    def merge_by_key(self, key: np.ndarray) -> Self:
        """Merge the clusters whose items share a `key` [T]. A negative key joins nothing."""
        keyed = np.flatnonzero(key >= 0)
        return self.merge_clusters(
            *self.label[keyed[self.from_labels(key[keyed]).consecutive_pairs]]
        )

    def split_by_key(self, key: np.ndarray) -> Self:
        """Split each cluster into its items of equal `key` [T], an integer of at least -1."""
        return self.from_labels(self.label * (int(key.max(initial=0)) + 2) + key)
