"""Bound the memory of a live writer, by caching only a few old tracklets of each person.

An evicted tracklet stays in the file, and follows the cached old tracklets of its cluster.
"""

import numpy as np
import pandas as pd

from tfusion_plugin.registry.config import RegistryConfig
from tfusion_plugin.registry.file import RegistryFile
from tfusion_plugin.registry.table import TrackletTable


def load_bounded_table(file: RegistryFile, config: RegistryConfig) -> TrackletTable:
    """Load the file's tracklets in batches, and evict the old ones after each batch."""
    table = TrackletTable(file, config, "0")
    for _ in table.load_batches():
        evict_old_tracklets(table)
    return table


def evict_old_tracklets(table: TrackletTable) -> None:
    """Evict all but the latest tracklets and the representatives, in batches."""
    config, recent_count = table.config, (table["id"] > table.evicted_id).sum()
    if recent_count <= 1.25 * config.cached_count:
        return
    old = slice(len(table) - config.cached_count)
    rows = pd.DataFrame({name: table[name][old] for name in ("cluster", "name", "clock")})
    clusters, identity = rows.groupby("cluster"), table["identity"][old]
    size, count = clusters["cluster"].transform("size"), config.representative_count
    is_representative = clusters.cumcount(ascending=False) * count % size < count
    is_cached = np.ones(len(table), bool)
    is_cached[old] = (
        (identity >= 0) & (is_representative | (table["founded"][old] == identity))
        | (rows["name"] != "") & ~rows.duplicated(["cluster", "name"], keep="last")
        | ~rows.duplicated("clock", keep="last")  # has the clock's latest correction
    )
    is_cached |= table["is_open"] | np.isin(table["id"], table.answers[:, 1:])
    is_cached[table["track"].argmax()] = True  # the next track's number follows from it
    table.evicted_id = int(table["id"][old][-1])
    table.evicted_count += int((~is_cached).sum())
    table.uncache_rows(~is_cached)


def relabel_evicted(
    table: TrackletTable, indices: np.ndarray, cluster: np.ndarray, identity: np.ndarray
) -> pd.DataFrame:
    """Move evicted tracklets with the old ones at `indices`, to their new `cluster` and `identity`.

    Returns:
        The `id` of each moved tracklet, with its `old` and its `new` identity.
    """
    columns = {name: table[name][indices] for name in ("cluster", "identity")}
    moves = pd.DataFrame(columns | {"new_cluster": cluster, "new": identity})
    moves = moves[table["id"][indices] <= table.evicted_id].value_counts().reset_index()
    moves = moves.drop_duplicates("cluster")
    moves = moves[(moves["cluster"] != moves["new_cluster"]) | (moves["identity"] != moves["new"])]
    query, rows = "SELECT id, identity FROM tracks WHERE cluster = ? AND id <= ?", []
    for move in moves.itertuples():
        members = table.file.connection.execute(query, [move.cluster, table.evicted_id])
        rows += [(move.new_cluster, move.new, *member) for member in members]
    moved = pd.DataFrame(rows, columns=["cluster", "new", "id", "old"], dtype=int)
    moved = moved[table.find_indices(moved["id"]) < 0]
    table.file.connection.executemany(
        "UPDATE tracks SET cluster = ?, identity = ? WHERE id = ?",
        moved[["cluster", "new", "id"]].to_numpy().tolist(),
    )
    return moved
