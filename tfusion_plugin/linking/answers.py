"""Tables of corrections, and their translation into names, must-links and cannot-links of rows."""

import logging
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from tfusion_plugin.errors import InputError
from tfusion_plugin.linking.known import NOT_A_PERSON, Known, expand_known_names
from tfusion_plugin.tracklets.constraints import NO_PAIRS

logger = logging.getLogger(__name__)

COLUMNS = "round", "answer", "row", "other_row", "identity", "other_identity", "name"
NUMBER_COLUMNS = "round", "row", "other_row", "identity", "other_identity"
ANSWERS = "same", "different", "remove", "person", NOT_A_PERSON
ANSWER_SPELLINGS = {"same person": "same", "different people": "different"}


class Answers(NamedTuple):
    """What a user has said about N rows. The pairs are in the order in which they were given."""

    name: np.ndarray
    """[N]: each row's name, `NOT_A_PERSON`, or an empty string."""
    same: np.ndarray = NO_PAIRS
    """[2, E]: rows of one person. The pair (i, i) says that row i shows a person."""
    different: np.ndarray = NO_PAIRS
    """[2, F]: rows of two people."""

    @classmethod
    def create_empty(cls, row_count: int) -> Self:
        """Create the answers of `row_count` rows about which nothing is known."""
        return cls(np.full(row_count, ""))


def convert_known(known: Known, row_count: int) -> pd.DataFrame:
    """Convert any form of `known`, for `row_count` rows, to the result of `parse_corrections`."""
    if not isinstance(known, pd.DataFrame):
        name = expand_known_names(known, row_count)
        known = pd.DataFrame({"row": np.flatnonzero(name != ""), "name": name[name != ""]})
    table = parse_corrections(known)
    if (row := table[["row", "other_row"]].to_numpy().max(initial=-1)) >= row_count:
        raise InputError(f"`known` names row {row}. The rows are 0 to {row_count - 1}.")
    return table


def parse_corrections(table: pd.DataFrame, source: str = "`known`") -> pd.DataFrame:
    """Validate a table of corrections, and give it exactly the `COLUMNS`.

    Args:
        table: Has any of the `COLUMNS`. Its index gives the line numbers for error messages.
        source: The table's name in error messages.

    Returns:
        The lines that have an answer or a name. An empty cell is -1 or an empty string, and the
        answer "not a person" has become that name.

    Raises:
        InputError: If a number or an answer is invalid, or a line lacks a subject.
    """
    if len(table) and not {"answer", "name"} & {*table.columns}:
        raise InputError(f"{source} has neither a column `name` nor a column `answer`. Add one.")
    table = table.reindex(columns=COLUMNS)
    answer = table["answer"].astype(object).fillna("").astype(str).str.lower()
    answer = answer.str.replace(r"\s+", " ", regex=True).str.strip().replace(ANSWER_SPELLINGS)
    name = expand_known_names(table["name"].to_numpy(object), len(table))
    table = table.assign(
        answer=answer.replace(NOT_A_PERSON, ""),
        name=np.where(answer == NOT_A_PERSON, NOT_A_PERSON, name),
    )
    table = table[(table["answer"] != "") | (table["name"] != "")]

    def check_lines(is_invalid: pd.Series, column: str, problem: str) -> None:
        if len(cells := table[column][is_invalid]):
            raise InputError(
                f"{source}, line {cells.index[0]}: {column} '{cells.iloc[0]}' {problem}."
            )

    check_lines(
        ~table["answer"].isin(["", *ANSWERS]),
        "answer",
        f"is unknown. Use one of: {', '.join(ANSWERS)}",
    )
    for column in NUMBER_COLUMNS:
        cells = table[column].astype(object).mask(table[column].isna() | table[column].eq(""), -1)
        number = pd.to_numeric(cells, errors="coerce").astype(float)
        check_lines(
            ~number.between(-1, 2**53) | (number % 1 != 0), column, "is not an integer from 0 up"
        )
        table = table.assign(**{column: number.astype(np.int64)})

    has_subject = (table["row"] >= 0) | (table["identity"] >= 0)
    has_other = (table["other_row"] >= 0) | (table["other_identity"] >= 0)
    is_pair, is_named = table["answer"].isin(["same", "different"]), table["name"] != ""
    check_lines(~has_subject & is_named, "name", "needs a `row`, or an `identity` from 0 up")
    check_lines(~has_subject, "answer", "needs a `row`, or an `identity` from 0 up")
    check_lines(
        is_pair & ~has_other, "answer", "needs an `other_row`, or an `other_identity` from 0 up"
    )
    check_lines((table["answer"] == "remove") & (table["row"] < 0), "answer", "needs a `row`")
    check_lines(
        (table["name"] == NOT_A_PERSON) & (table["answer"] != ""),
        "answer",
        f"contradicts the name '{NOT_A_PERSON}'",
    )
    return table.assign(
        identity=table["identity"].mask(table["row"] >= 0, -1),
        other_identity=table["other_identity"].mask(table["other_row"] >= 0, -1),
    )


def resolve_corrections(
    table: pd.DataFrame,
    identity: np.ndarray,
    track: np.ndarray,
    tracklet: np.ndarray,
    earlier: Answers,
) -> tuple[Answers, np.ndarray]:
    """Add one round of corrections to the `earlier` answers.

    Args:
        table: The result of `parse_corrections`, whose rows index `identity`.
        identity: The identity that the user saw for each row, shape [N]; -1 for none.
        track: An index of each row's track, shape [N].
        tracklet: An index of each row's tracklet, shape [N]. A cannot-link can split a track
            between its tracklets.
        earlier: The answers of all earlier rounds.

    Returns:
        All answers, without those that a later one contradicts; and `identity` [N] after the merges
        and moves that need no linking. A removed track gets a label above `identity.max()`.

    Raises:
        InputError: If a line refers to an identity that does not exist.
    """
    resolver = _Resolver(identity, track, earlier)
    names_row = (table["row"] >= 0) & ~table["name"].isin(["", NOT_A_PERSON])
    resolver.name_rows(
        table["row"][names_row].to_numpy(), table["name"][names_row].to_numpy(object)
    )
    for line in table[~names_row | (table["answer"] != "")].itertuples():
        resolver.apply_line(line)
    return resolver.collect_answers(tracklet), resolver.label


def _log_ignored_pair(is_same: bool, row: int, other: int) -> None:
    logger.warning(
        "The answer `%s` for the rows %d and %d is ignored, because it contradicts a "
        "later answer, the names or the tracker.",
        "same" if is_same else "different", row, other,
    )  # fmt: skip


class _Resolver:
    """Applies the lines of one round in order. A line without a row uses a representative row."""

    def __init__(self, identity: np.ndarray, track: np.ndarray, earlier: Answers) -> None:
        self.identity, self.track, self.label = identity, track, identity.copy()
        self.name, self.is_named_by_row = earlier.name.astype(object), np.zeros(len(track), bool)
        self.is_detached = np.zeros(len(track), bool)
        self.pairs = [(False, *pair) for pair in earlier.different.T.tolist()]
        self.pairs += [(True, *pair) for pair in earlier.same.T.tolist()]

    def name_rows(self, rows: np.ndarray, names: np.ndarray) -> None:
        self._accept_tracks(rows)
        self.name[rows], self.is_named_by_row[rows] = names, True

    def apply_line(self, line: Any) -> None:
        if line.name == NOT_A_PERSON:
            if line.row >= 0 and self.name[line.row] == NOT_A_PERSON:
                return
            is_selected = (
                self._select_track(line.row)
                if line.row >= 0
                else self._select_identity(line.identity, line.Index)
            )
            self.name[is_selected & ~self.is_named_by_row] = NOT_A_PERSON
            self.is_detached |= is_selected
        elif line.name and line.row < 0:
            self._name_identity(self._select_identity(line.identity, line.Index), line.name)
        if line.answer:
            self._apply_answer(line)

    def collect_answers(self, tracklet: np.ndarray) -> Answers:
        """Keep each pair that contradicts neither the names nor a later pair."""
        from scipy.cluster.hierarchy import DisjointSet  # on first use: it imports scipy.spatial

        name = self.name.astype(str)
        is_named = (name != "") & (name != NOT_A_PERSON)
        pairs = [pair for pair in self.pairs if NOT_A_PERSON not in name[[*pair[1:]]]]
        # A track counts as one person, unless a cannot-link separates two of its tracklets.
        split_tracks = [
            self.track[row]
            for is_same, row, other in pairs
            if not is_same and self.track[row] == self.track[other]
        ]
        part = np.where(np.isin(self.track, split_tracks), -1 - tracklet, self.track)
        part_names = dict(zip(part[is_named].tolist(), name[is_named].tolist(), strict=True))
        # A node is a name, which is a string, or else the index of a part.
        nodes = {
            row: str(name[row]) or part_names.get(part[row], int(part[row]))
            for pair in pairs
            for row in pair[1:]
        }
        people, cannot_links = DisjointSet(nodes.values()), list[list[Any]]()
        accepted: dict[bool, list[list[int]]] = {True: [], False: []}
        for is_same, *rows in dict.fromkeys(reversed(pairs)):
            ends = [nodes[row] for row in rows]
            if is_same:
                members = people.subset(ends[0]) | people.subset(ends[1])
                is_valid = sum(isinstance(node, str) for node in members) < 2
                is_valid &= not any(members.issuperset(link) for link in cannot_links)
            else:
                is_valid = not people.connected(*ends)
            if not is_valid:
                _log_ignored_pair(is_same, *rows)
                continue
            accepted[is_same].append(rows)
            if is_same:
                people.merge(*ends)
            else:
                cannot_links.append(ends)
        same, different = (
            np.array(accepted[key][::-1], int).reshape(-1, 2).T for key in (True, False)
        )
        return Answers(name, same, different)

    def _apply_answer(self, line: Any) -> None:
        row = line.row
        if row < 0:
            row = self._choose_row(self._select_identity(line.identity, line.Index))
        if line.answer == "person":
            self._add_pair(True, row, row)
        elif line.answer == "remove" or (
            line.answer == "different"
            and line.row >= 0
            and line.other_identity == self.identity[row] >= 0
        ):
            self._remove_track(row, line.other_row)
        else:
            other = line.other_row
            if other < 0:
                other = self._choose_row(
                    self._select_identity(line.other_identity, line.Index), row
                )
            self._add_pair(line.answer == "same", row, other)
            if line.answer == "same" and max(line.row, line.other_row) < 0:
                self._merge_labels(row, other)
            elif line.answer == "same" and min(line.row, line.other_row) < 0:
                moved, target = (row, other) if line.row >= 0 else (other, row)
                if self.label[moved] != self.label[target]:
                    self._remove_track(moved, -1)
                self._move_rows(self._select_track(moved), self.label[target])

    def _remove_track(self, row: int, other: int) -> None:
        in_track = self._select_track(row)
        is_rest = (self.identity == self.identity[row]) & (self.identity >= 0) & ~in_track
        if other < 0 and not is_rest.any():
            return
        self.is_detached |= in_track
        other = other if other >= 0 else self._choose_row(is_rest)
        if is_rest[other]:
            self.label[in_track] = max(self.label.max(), self.identity.max()) + 1
            is_shared = in_track & np.isin(self.name, self.name[is_rest & (self.name != "")])
            self.name[is_shared & ~self.is_named_by_row] = ""
        self._add_pair(False, row, other)

    def _name_identity(self, mask: np.ndarray, name: str) -> None:
        if not (mask := mask & ~self.is_named_by_row).any():
            return
        row, namesakes = self._choose_row(mask), np.flatnonzero(self.name == name)
        self._accept_tracks(np.array([row]))
        self.name[mask & ~self.is_detached & (self.name != "") & (self.name != NOT_A_PERSON)] = name
        self.name[row] = name
        if len(namesakes):
            self._merge_labels(row, namesakes[0])

    def _add_pair(self, is_same: bool, row: int, other: int) -> None:
        self._accept_tracks(np.array([row, other]))
        self.pairs.append((is_same, int(row), int(other)))

    def _accept_tracks(self, rows: np.ndarray) -> None:
        """Withdraw an earlier `NOT_A_PERSON` from the tracks of these `rows`."""
        self.name[np.isin(self.track, self.track[rows]) & (self.name == NOT_A_PERSON)] = ""

    def _merge_labels(self, row: int, other: int) -> None:
        low, high = sorted(self.label[[row, other]])
        names = {*self.name[np.isin(self.label, [low, high])]} - {"", NOT_A_PERSON}
        if low >= 0 and len(names) < 2:
            self._move_rows(self.label == high, low)

    def _move_rows(self, mask: np.ndarray, label: int) -> None:
        """Give `label` to the rows of `mask` [N], and drop their cannot-links with its rows."""
        side = np.where(self.label == label, -1, mask)
        pairs, self.pairs = self.pairs, []
        for is_same, row, other in pairs:
            if is_same or side[row] * side[other] >= 0:
                self.pairs.append((is_same, row, other))
            else:
                _log_ignored_pair(is_same, row, other)
        self.label[mask] = label

    def _choose_row(self, mask: np.ndarray, avoided_row: int = -1) -> int:
        """Choose the middle row of the longest track of the `mask` [N] that was not removed."""
        is_preferred = mask & ~self.is_detached & (self.name != NOT_A_PERSON)
        if avoided_row >= 0:
            is_preferred &= ~self._select_track(avoided_row)
        rows = np.flatnonzero(is_preferred if is_preferred.any() else mask)
        tracks, counts = np.unique(self.track[rows], return_counts=True)
        rows = rows[self.track[rows] == tracks[counts.argmax()]]
        return int(rows[len(rows) // 2])

    def _select_track(self, row: int) -> np.ndarray:
        return self.track == self.track[row]

    def _select_identity(self, identity: int, line: Any) -> np.ndarray:
        if not (mask := self.identity == identity).any():
            raise InputError(
                f"Line {line} of the corrections: there is no identity {identity}. Give a number "
                "from the latest result, and keep the lines that led to it."
            )
        return mask
