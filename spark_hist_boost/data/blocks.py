"""Blocks: rows that are ready for training, as named arrays that Spark can persist and shuffle."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.data.arrays import offsets_of, places_in_runs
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

    def take(self, rows: np.ndarray) -> "ArrayBlock":
        lengths = self.by_row[LENGTHS]
        entries = places_in_runs(offsets_of(lengths)[rows], lengths[rows]) if len(lengths) else rows
        return ArrayBlock(taken(self.by_row, rows), taken(self.by_entry, entries))


@dataclass(frozen=True)
class RowCoder:
    """Makes the arrays that a block holds for each row besides its features."""

    classes: list[Label] | None = None  # the labels that have outputs; None for numbers
    outputs: int = 1
    # Under a warm start, this gives the earlier model's scores from the features and the offsets.
    prior: Callable[[Features, np.ndarray | None], np.ndarray] | None = None

    def empty(self) -> Arrays:
        return {
            "labels": np.empty(0),  # the value, or the class's index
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
        return None if rows.offsets is None else rows.offsets[:, None]


def concatenate(blocks: Iterable[ArrayBlock], empty: ArrayBlock) -> ArrayBlock:
    """Join blocks as they stream in. Growing buffers leave no scattered holes in the heap."""
    buffers = {name: bytearray() for name in empty.by_row | empty.by_entry}
    counts = dict.fromkeys(buffers, 0)
    for block in blocks:
        for name, array in (block.by_row | block.by_entry).items():
            buffers[name] += np.ascontiguousarray(array).data
            counts[name] += len(array)

    def filled(arrays: Arrays) -> Arrays:
        # The copy puts the arrays on huge pages, which NumPy asks for and bytearray does not.
        flat = {
            name: np.frombuffer(buffers.pop(name), a.dtype).copy() for name, a in arrays.items()
        }
        return {name: flat[name].reshape(counts[name], *a.shape[1:]) for name, a in arrays.items()}

    return ArrayBlock(filled(empty.by_row), filled(empty.by_entry))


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
