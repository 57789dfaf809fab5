"""Folds of rows by their content, for target statistics and for the trials of automatic mode.

A row's fold follows from a hash of its features, or of its query, so it does not depend on where
the row lies, and the copies of a row share a fold. A model could learn those by heart.

Equal rows need not be copies, though. With one feature of three values, they are separate
observations that coincide, and each fold must have its share of them. Such rows are *numbered*:
equal ones are brought together and counted off, and the number joins the hash. Which of two equal
rows gets which number makes no difference. `RepeatSurvey` tells the two kinds of data apart.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.data.blocks import partition_rows
from spark_hist_boost.data.hashing import key_of, mix, occurrences
from spark_hist_boost.data.rows import Rows, label_words
from spark_hist_boost.data.stats import DatasetStats

_SAMPLE = 4096  # This many distinct rows estimate the number of all to about 2%.
_FEW_REPEATS = 0.05  # Up to this share of the rows, repeats cannot mislead a fit.
_FEW_DISAGREE = 0.01  # the share of the repeated features that may differ in their labels
MOST_COPIES = 10  # With more on average, the features describe something, such as a shop.
BY_CHANCE = 0.25  # Equal rows are copies if chance would give a row fewer equals than this.
MANY_VALUES = 100  # A number with more values is a measurement, not a list to choose from.
_MANY_ENTRIES = 8  # Chance seldom repeats a wide row that has this many entries.
_JOINED_ROWS = 1 << 15


@dataclass(frozen=True)
class Folds:
    """A division of the training rows into `count` folds of about equal size."""

    count: int
    salt: np.uint64
    numbered: bool  # whether the rows have `occurrences`, and these count

    @classmethod
    def of(cls, count: int, purpose: str, seed: int, *, numbered: bool) -> "Folds":
        """Return folds that are independent of those for another purpose or seed."""
        return cls(count, key_of("folds", purpose, seed), numbered)

    def assign(self, rows: Rows) -> np.ndarray:
        """Return each row's fold. Taking turns would make the folds agree more than by chance."""
        if self.numbered:
            keys = self.told_apart(rows).hashes
        else:
            keys = rows.features.hashes() if rows.groups is None else rows.groups
        return (mix(keys + self.salt) % np.uint64(self.count)).astype(np.intp)

    def told_apart(self, rows: Rows) -> Rows:
        """Give numbered rows hashes of their own, since their folds make them differ."""
        if not self.numbered:
            return rows
        assert rows.occurrences is not None
        hashes = rows.hashes + mix(rows.occurrences)  # 0 mixes to 0, so twice is the same as once.
        return replace(rows, hashes=hashes, occurrences=np.zeros_like(hashes))

    def hold_out(self, fold: int, rows: Rows) -> Rows:
        """Return the rows with those of one fold as their validation rows."""
        rows = self.told_apart(rows)
        is_held = self.assign(rows) == fold
        held_out = rows.take(np.flatnonzero(is_held))
        return replace(rows.take(np.flatnonzero(~is_held)), validation=held_out)


@dataclass(frozen=True)
class FirstFold:
    """The summariser that collects the training rows of one fold, as a sample."""

    folds: Folds

    def summarise(self, rows: Rows) -> list[Rows]:
        kept = np.flatnonzero(self.folds.assign(rows) == 0)
        return [self.folds.told_apart(rows).take(kept)] if len(kept) else []

    def merge(self, first: list[Rows], second: list[Rows]) -> list[Rows]:
        return first + second


class Repeats(NamedTuple):
    """A sample of the distinct feature vectors: those with the least hashes."""

    keys: np.ndarray  # ascending
    counts: np.ndarray
    least: np.ndarray  # the least and the greatest `label_words` of the rows that have them
    greatest: np.ndarray

    def need_numbering(self, stats: DatasetStats, categorical: Sequence[int]) -> bool:
        """Return whether many rows have equal features without being copies of each other."""
        distinct = float(len(self.keys))
        if distinct == _SAMPLE:
            distinct = (_SAMPLE - 1) * 2.0**64 / float(self.keys[-1])
        if distinct >= (1 - _FEW_REPEATS) * stats.rows:
            return False
        repeated = np.count_nonzero(self.counts > 1)
        agree = np.count_nonzero(self.least != self.greatest) < _FEW_DISAGREE * repeated
        # The sample misses a few very common rows, and no copying would explain those.
        is_typical = distinct * int(self.counts.sum()) / len(self.keys) > stats.rows / 2
        are_few = stats.rows <= MOST_COPIES * distinct
        return not (agree and is_typical and are_few and _is_beyond_chance(stats, categorical))


class RepeatSurvey:
    """The summariser that collects `Repeats`."""

    def summarise(self, rows: Rows) -> Repeats:
        keys = mix(rows.features.hashes() + key_of("repeats"))
        labels = label_words(rows.labels)
        return _sampled(Repeats(keys, np.ones(len(keys), np.int64), labels, labels))

    def merge(self, first: Repeats, second: Repeats) -> Repeats:
        return _sampled(Repeats(*map(np.concatenate, zip(first, second, strict=True))))


def split_by_content(rows: Rows, partitions: int) -> list[Rows]:
    """Divide a chunk, so that equal rows of all chunks go to the same partition."""
    parts = [rows.take(some) for some in partition_rows(rows.hashes, partitions, salt=0)]
    if rows.validation is None:
        return parts
    held_out = split_by_content(rows.validation, partitions)
    return [replace(part, validation=held) for part, held in zip(parts, held_out, strict=True)]


def numbered(chunks: Iterable[Rows]) -> Iterator[Rows]:
    """Yield the rows with their `occurrences`. No row elsewhere may equal one of these."""
    seen, counts = np.empty(0, np.uint64), np.empty(0, np.uint64)
    for rows in _joined(chunks):
        hashes, places, added = np.unique(rows.hashes, return_inverse=True, return_counts=True)
        at = seen.searchsorted(hashes)
        is_new = at == seen.searchsorted(hashes, "right")
        seen, counts = np.insert(seen, at[is_new], hashes[is_new]), np.insert(counts, at[is_new], 0)
        at = seen.searchsorted(hashes)
        yield replace(rows, occurrences=occurrences(rows.hashes) + counts[at][places])
        counts[at] += added.astype(np.uint64)


def _joined(chunks: Iterable[Rows]) -> Iterator[Rows]:
    """Join the small pieces that a shuffle delivers."""
    held, size = [], 0
    for rows in chunks:
        held.append(rows)
        size += max(rows.row_count, rows.features.numbers.values.size // 32)
        size += rows.validation.row_count if rows.validation else 0
        if size >= _JOINED_ROWS:
            yield Rows.joined(held)
            held, size = [], 0
    if held:
        yield Rows.joined(held)


def _sampled(rows: Repeats) -> Repeats:
    """Join the entries that have equal keys, and keep those with the least."""
    if not len(rows.keys):
        return rows
    order = np.argsort(rows.keys)
    bounds = run_bounds(rows.keys[order])[: _SAMPLE + 1]
    order, starts = order[: bounds[-1]], bounds[:-1]
    merges = np.minimum, np.add, np.minimum, np.maximum
    return Repeats(*(f.reduceat(a[order], starts) for f, a in zip(merges, rows, strict=True)))


def _is_beyond_chance(stats: DatasetStats, categorical: Sequence[int]) -> bool:
    """Return whether chance would seldom give two rows equal features, were those independent."""
    if (sketch := stats.features.sketch) is None:
        return stats.nonzeros >= _MANY_ENTRIES * stats.rows
    runs = zip(*(part.tolist() for part in sketch.runs()), strict=True)
    numbers = [sketch.rows[start:stop] for slot, start, stop in runs if slot not in categorical]
    if any(len(counts) > MANY_VALUES for counts in numbers):
        return True
    categories = [table["counts"].to_numpy() for table in stats.features.categories.values()]
    equals = Fraction(stats.rows)
    for counts in map(np.ndarray.tolist, numbers + categories):
        counts.append(stats.rows - sum(counts))  # the zeros, or the missing categories
        equals *= Fraction(sum(count * count for count in counts), stats.rows**2)
    return equals < BY_CHANCE
