"""Abbreviates camera names for tables and plots, and keeps them distinct."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise, starmap

MAX_NAME_LENGTH = 22
ELLIPSIS = "…"


def abbreviate_names(names: Iterable[object], max_length: int = MAX_NAME_LENGTH) -> dict[str, str]:
    """Map each of `names`, as text, to a distinct printable label of about `max_length`.

    Long names lose the words that they all share. One that is still too long keeps its beginning,
    and the word at which it first differs from the most similar other name.
    """
    unique_names = sorted({*map(str, names)})
    reduced = _drop_shared_words([name for name in unique_names if len(name) > max_length])
    texts = sorted(reduced.get(name, name) for name in unique_names)
    shared_lengths = [0, *starmap(_count_shared_prefix, pairwise(texts)), 0]
    shared_length_by_text = dict(zip(texts, map(max, pairwise(shared_lengths)), strict=False))
    labels, label_counts = {}, Counter[str]()
    for name in unique_names:
        text = reduced.get(name, name)
        label = _abbreviate_name(text, shared_length_by_text[text], max_length)
        label = "".join(character if character.isprintable() else " " for character in label)
        label_counts[label] += 1
        labels[name] = label + f" ({label_counts[label]})" * (label_counts[label] > 1)
    return labels


def _drop_shared_words(names: list[str]) -> dict[str, str]:
    """Map each of `names` that has a word which some other lacks to only such words."""
    words_by_name = {name: re.findall(r"([^\W_]+)([\W_]*)", name) for name in names}
    counts = Counter(word for words in words_by_name.values() for word in dict(words))
    reduced = {}
    for name, words in words_by_name.items():
        text = "".join(word + separator for word, separator in words if counts[word] < len(names))
        if text := re.sub(r"[\W_]+$", "", text):
            reduced[name] = text
    return reduced


def _count_shared_prefix(first: str, second: str) -> int:
    """Count the leading characters that two strings have in common."""
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)


def _abbreviate_name(name: str, shared_length: int, max_length: int) -> str:
    """Shorten `name` to `max_length` characters that include the one at `shared_length`."""
    if len(name) <= max_length:
        return name
    head_length = max_length // 3
    if shared_length < max_length // 2:
        return name[: max_length - 1].rstrip() + ELLIPSIS
    tail_length = max_length - head_length - 1
    word_start = len(re.sub(r"[^\W_]*$", "", name[:shared_length]))
    start = min(max(word_start, shared_length - tail_length + 4), len(name) - tail_length)
    if len(name) - start > tail_length:
        tail = name[start : start + tail_length - 1].rstrip() + ELLIPSIS
    else:  # begin at a word, unless that would drop the difference
        boundary = re.search(r"[\W_]+", name[start - 1 : shared_length])
        tail = name[start - 1 + boundary.end() if boundary else start :]
    return name[:head_length].rstrip() + ELLIPSIS + tail
