"""Blocks: rows that are ready for training, as named arrays that Spark can persist and shuffle.

A shard's blocks are joined into one, which may be larger than memory. So joining and reordering go
piece by piece, into the arrays of an `Arena`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from spark_hist_boost.arena import Arena, Buffer, is_mapped, release, rows_of
from spark_hist_boost.data.arrays import SlotIndex, numbered, offsets_of, places_in_runs, union
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.hashing import key_of, mix, row_checksum_of
from spark_hist_boost.data.labels import Label, encode_labels
from spark_hist_boost.data.rows import Rows

Arrays = dict[str, np.ndarray]

HASHES = "hashes"  # uint64: a hash of each row's content as it was read
GROUPS = "groups"  # uint64: each row's query
HELD_OUT = "held_out"  # bool: whether it is a validation row
LENGTHS = "lengths"  # uint32: how many entries each row has


@dataclass(frozen=True)
class ArrayBlock:
    """Some rows. An array that does not apply, such as weights that are all 1, is empty."""

    by_row: Arrays  # includes HASHES and LENGTHS
    by_entry: Arrays  # the sparse features' entries, row after row

    @property
    def row_count(self) -> int:
        return len(self.by_row[HASHES])

    @property
    def row_checksum(self) -> np.ndarray:
        return row_checksum_of(self.by_row[HASHES])

    def hash_partition(self, partitions: int, salt: int) -> list["ArrayBlock"]:
        """Divide the rows by their hashes. Equal rows stay together, and so does each query."""
        keys = self.by_row[GROUPS if len(self.by_row.get(GROUPS, ())) else HASHES]
        return [self.take(rows) for rows in partition_rows(keys, partitions, salt)]

    def take(self, rows: np.ndarray, offsets: np.ndarray | None = None) -> "ArrayBlock":
        """Return these rows. A caller that has the `offsets` of the rows' entries can pass them."""
        entries = rows
        if len(lengths := self.by_row[LENGTHS]):
            starts = offsets_of(lengths) if offsets is None else offsets
            entries = places_in_runs(starts[rows], lengths[rows])
        return ArrayBlock(taken(self.by_row, rows), taken(self.by_entry, entries))

    def arrays(self) -> Arrays:
        return self.by_row | self.by_entry


@dataclass(frozen=True)
class RowCoder:
    """Makes the arrays that a block holds for each row besides its features."""

    classes: list[Label] | None = None  # the labels that have outputs; None for numbers
    outputs: int = 1
    # Under a warm start, this gives the earlier model's scores from the features and the offsets.
    prior: Callable[[Features, np.ndarray | None], np.ndarray] | None = None
    label_shape: tuple[int, ...] = ()  # (k,) where labels are vectors

    def empty(self) -> Arrays:
        return {
            "labels": np.empty((0, *self.label_shape)),  # the value, or the class's index
            "weights": np.empty(0),
            "starts": np.empty((0, self.outputs)),  # added to the initial scores
            GROUPS: np.empty(0, np.uint64),
            HELD_OUT: np.empty(0, np.bool_),
            HASHES: np.empty(0, np.uint64),
        }

    def parts(self, rows: Rows) -> Iterator[tuple[Rows, Arrays]]:
        """Yield the training rows and then any validation rows, each with their arrays."""
        for part, held_out in (rows, False), (rows.validation, True):
            if part is not None and part.row_count:
                given = {
                    "labels": encode_labels(part.labels, self.classes),
                    "weights": part.weights,
                    "starts": self._starts(part),
                    GROUPS: part.groups,
                    HELD_OUT: np.full(part.row_count, held_out) if rows.validation else None,
                    HASHES: part.hashes,
                }
                yield part, self.empty() | {n: a for n, a in given.items() if a is not None}

    def _starts(self, rows: Rows) -> np.ndarray | None:
        if self.prior is not None:
            return self.prior(rows.features, rows.offsets).T.copy()
        return None if rows.offsets is None else rows.offsets[:, None].repeat(self.outputs, axis=1)


def concatenate(blocks: Iterable[ArrayBlock], empty: ArrayBlock, arena: Arena) -> ArrayBlock:
    """Join blocks as they stream in. Growing buffers leave no scattered holes in the heap."""
    buffers = {name: Buffer(arena) for name in empty.arrays()}
    counts = dict.fromkeys(buffers, 0)
    for block in blocks:
        for name, array in block.arrays().items():
            buffers[name].write(np.ascontiguousarray(array))
            counts[name] += len(array)

    def filled(arrays: Arrays) -> Arrays:
        return {n: buffers[n].array((counts[n], *a.shape[1:]), a.dtype) for n, a in arrays.items()}

    return ArrayBlock(filled(empty.by_row), filled(empty.by_entry))


def concatenate_by_checksum(
    blocks: Iterable[ArrayBlock], empty: ArrayBlock, arena: Arena
) -> tuple[ArrayBlock, np.ndarray]:
    """Join blocks, and return an order of the rows that does not depend on which came first."""
    runs: list[tuple[list[int], range]] = []

    def noted(block: ArrayBlock) -> ArrayBlock:
        start = runs[-1][1].stop if runs else 0
        runs.append((block.row_checksum.tolist(), range(start, start + block.row_count)))
        return block

    whole, order = concatenate(map(noted, blocks), empty, arena), Buffer(arena)
    for _, rows in sorted(runs, key=itemgetter(0)):
        order.write(np.arange(rows.start, rows.stop, dtype=np.uint32))
    return whole, order.array((whole.row_count,), np.uint32)


def reordered(block: ArrayBlock, order: np.ndarray, arena: Arena) -> ArrayBlock:
    """Return a block's rows in this order, and leave that block without its arrays.

    Taking rows from all over a file would read a page for each. So each piece of a mapped block is
    first sorted by itself. A piece of the result then takes one run of rows from each of those.
    """
    size = sum(array.nbytes for array in block.arrays().values())
    step = max(len(order) * arena.piece_bytes // max(size, 1), 1)
    starts, empty = range(0, len(order), step), block.take(order[:0], order[:0])

    def pieces(source: ArrayBlock, rows: np.ndarray) -> Iterator[ArrayBlock]:
        offsets = entry_offsets(source.by_row[LENGTHS], arena)
        for start in starts:
            yield source.take(rows[start : start + step], offsets)
            release(*source.arrays().values())
        source.by_row.clear()
        source.by_entry.clear()

    if any(map(is_mapped, block.arrays().values())):
        # Sorting the places by their rows' pieces keeps each piece's rows in the wanted order.
        places = (order // step).astype(np.min_scalar_type(len(starts))).argsort(kind="stable")
        block = concatenate(pieces(block, order[places]), empty, arena)
        order = np.empty_like(places)
        order[places] = np.arange(len(places))
    return concatenate(pieces(block, order), empty, arena)


def entry_offsets(lengths: np.ndarray, arena: Arena) -> np.ndarray:
    """Return `offsets_of(lengths)` in an array of the arena."""
    offsets = arena.zeros((len(lengths) + 1,), np.int64)
    for rows in arena.sweep(len(lengths), rows_of(lengths, offsets)):
        offsets[rows.start : rows.stop + 1] = offsets[rows.start] + offsets_of(lengths[rows])
    return offsets


def numbered_entries(keys: np.ndarray, first: int, arena: Arena) -> tuple[np.ndarray, np.ndarray]:
    """Return what `numbered` does, but count from `first`, in an array of the arena."""
    found = keys[:0].copy()
    for entries in arena.sweep(len(keys), rows_of(keys)):
        found = union(found, numbered(keys[entries])[0])[0]
    index = SlotIndex(found)
    return found, arena.computed(lambda some: index.find(some) + np.int32(first), keys)


def partition_rows(hashes: np.ndarray, partitions: int, salt: int) -> list[np.ndarray]:
    """Return the indices of the hashes that go to each partition."""
    partition = mix(hashes + key_of("deal", salt)) % np.uint64(partitions)
    order = np.argsort(partition.astype(np.min_scalar_type(partitions)), kind="stable")
    sizes = np.bincount(partition.astype(np.intp), minlength=partitions)
    return np.split(order, sizes.cumsum()[:-1])


def taken(arrays: Arrays, places: np.ndarray) -> Arrays:
    """Return these rows of each array. Empty arrays stay empty."""
    return {name: a.take(places, axis=0) if len(a) else a for name, a in arrays.items()}


def needs_ordering(by_row: Arrays) -> bool:
    """Return whether there are queries or validation rows, which need `row_order`."""
    return bool(len(by_row[GROUPS]) or len(by_row[HELD_OUT]))


def row_order(by_row: Arrays) -> np.ndarray:
    """Return an order by content, with validation rows last and each query's rows together."""
    hashes, groups = by_row[HASHES], by_row[GROUPS]
    content = hashes ^ groups if len(groups) else hashes
    return np.lexsort([content, *(key for key in (groups, by_row[HELD_OUT]) if len(key))])
