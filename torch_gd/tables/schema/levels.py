"""Merge, sort and look up the levels of a categorical column."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from torch_gd.tables.cells import BOOLEAN_VALUES, parse_number

UNKNOWN = -2  # the code of a missing cell or an unseen level
MAX_TYPO_FRACTION = 0.05  # a variant this rare, relative to the most frequent spelling, is a typo
MAX_EXACT_DIGITS = 15  # longer codes would collide as floats
_ZERO_FRACTION = re.compile(r"(-?\d+)[.,]0")
_ZERO_PADDED = re.compile(r"(-?)0+(\d+(?:[.,]\d+)?)")


def fold_spelling(label: str) -> str:
    """Return `label` case-folded and without trailing periods."""
    return label.casefold().rstrip(".") or label


def find_spelling_variants(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each label that is a variant of a more frequent label to that label.

    North and north are one level. AA, Aa and aa are three, because letter case distinguishes codes.
    """
    groups = defaultdict(list)
    for label in sorted(counts, key=lambda label: counts[label], reverse=True):
        groups[fold_spelling(label)].append(label)

    def are_word_cases(group: list[str]) -> bool:
        is_standard = all(label in (label.lower(), label.upper(), label.title(), label.capitalize()) for label in group)
        return is_standard and len(set(filter(str.isalpha, group[0].lower()))) > 2

    def are_typos(group: list[str]) -> bool:
        variants = [label for label in group if label.rstrip(".") != group[0].rstrip(".")]
        return sum(counts[label] for label in variants) <= max(1, MAX_TYPO_FRACTION * counts[group[0]])

    varied = [group for group in groups.values() if len(group) > 1]
    if len(groups.keys() - {""}) < 2 or not (any(map(are_word_cases, varied)) or all(map(are_typos, varied))):
        return {}
    return {label: group[0] for group in varied for label in group[1:]}


def sort_levels(labels: Collection[str]) -> tuple[str, ...]:
    """Sort `labels`, by value if all are numbers. The missing level "" is last, so that it is not the baseline."""
    levels = sorted(label for label in labels if label)
    if all(label.isascii() and label.isdecimal() for label in levels):
        levels.sort(key=lambda label: (len(label.lstrip("0")), label.lstrip("0")))
    elif all(isinstance(_make_loose_key(label), float) for label in levels):
        levels.sort(key=_make_loose_key)
    return (*levels, "") if "" in labels else tuple(levels)


def _make_loose_key(label: str) -> str | float:
    """Return a key that is equal for North and north, for 2 and 2.00, and for True and 1."""
    if label.lower() in BOOLEAN_VALUES:
        return BOOLEAN_VALUES[label.lower()]
    number = parse_number(label, ".") or parse_number(label, ",")
    if number and not number[1] and abs(number[0]) < 10**MAX_EXACT_DIGITS:
        return number[0]
    return fold_spelling(label)


def _make_exact_key(label: str) -> str:
    """Return a key that is equal only for one value in different dtypes: 2 and 2.0, or True and 1."""
    if label.lower() in BOOLEAN_VALUES:
        return str(int(BOOLEAN_VALUES[label.lower()]))
    return match[1] if (match := _ZERO_FRACTION.fullmatch(label)) else label


def _make_unpadded_key(label: str) -> str:
    """Return the exact key without the zero padding that a numeric dtype drops: 02134 becomes 2134."""
    key = _make_exact_key(label)
    return match[1] + match[2] if (match := _ZERO_PADDED.fullmatch(key)) else key


class LevelLookup:
    """Finds labels among the levels of one column. If `is_exact`, other spellings do not match."""

    def __init__(self, levels: Sequence[str], is_exact: bool, ignore_zero_padding: bool) -> None:
        self.indices = {level: index for index, level in enumerate(levels)}
        self.key_functions: list[Callable[[str], str | float]] = [_make_exact_key if is_exact else _make_loose_key]
        if ignore_zero_padding:
            self.key_functions.append(_make_unpadded_key)

    def find_indices(self, labels: Sequence[str]) -> np.ndarray:
        """Return the level index of each label, or UNKNOWN. The first key function with a match decides."""
        indices = np.array([self.indices.get(label, UNKNOWN) for label in labels], np.int32)
        for position in np.flatnonzero(indices == UNKNOWN).tolist():
            if label := labels[position]:
                matches = (self._indices_by_key[key] for key in self._make_keys(label) if key in self._indices_by_key)
                indices[position] = next(matches, UNKNOWN)
        return indices

    @cached_property
    def _indices_by_key(self) -> dict[tuple[int, str | float], int]:
        """The level index for each key, or UNKNOWN if several levels have that key."""
        indices: dict[tuple[int, str | float], int] = {}
        for level, index in self.indices.items():
            for key in self._make_keys(level):
                indices[key] = UNKNOWN if key in indices else index
        return indices

    def _make_keys(self, label: str) -> Iterator[tuple[int, str | float]]:
        return enumerate(make_key(label) for make_key in self.key_functions)
