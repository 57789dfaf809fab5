"""Prepared rows: what Spark persists for the length of a fit."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.data.hashing import key_of, mix, tally_of
from spark_hist_boost.data.runs import offsets_of, places_in_runs

Arrays = dict[str, np.ndarray]

HASHES = "hashes"  # uint64, of each row's content as it was read
GROUPS = "groups"  # uint64: each row's query
HELD_OUT = "held_out"  # bool: whether it is a validation row
LENGTHS = "lengths"  # uint32: how many entries each row has


@dataclass(frozen=True)
class ArrayBlock:
    """An array that does not apply, such as the weights where all are 1, is empty."""

    by_row: Arrays  # HASHES and LENGTHS among them
    by_entry: Arrays  # of the sparse features, row after row

    @property
    def row_count(self) -> int:
        return len(self.by_row[HASHES])

    @property
    def tally(self) -> np.ndarray:
        return tally_of(self.by_row[HASHES])

    def deal(self, hands: int, salt: int) -> list["ArrayBlock"]:
        keys = self.by_row[GROUPS if len(self.by_row.get(GROUPS, ())) else HASHES]
        return [self.take(rows) for rows in dealt_rows(keys, hands, salt)]

    def take(self, rows: np.ndarray) -> "ArrayBlock":
        lengths = self.by_row[LENGTHS]
        entries = places_in_runs(offsets_of(lengths)[rows], lengths[rows]) if len(lengths) else rows
        return ArrayBlock(taken(self.by_row, rows), taken(self.by_entry, entries))


def taken(arrays: Arrays, places: np.ndarray) -> Arrays:
    return {name: a.take(places, axis=0) if len(a) else a for name, a in arrays.items()}


def dealt_rows(hashes: np.ndarray, hands: int, salt: int) -> list[np.ndarray]:
    hand = mix(hashes + key_of("deal", salt)) % np.uint64(hands)
    order = np.argsort(hand.astype(np.min_scalar_type(hands)), kind="stable")
    return np.split(order, np.cumsum(np.bincount(hand.astype(np.intp), minlength=hands))[:-1])


def concatenate(blocks: Iterable[ArrayBlock], empty: ArrayBlock) -> ArrayBlock:
    """Join blocks as they stream in. Growing buffers leave no scattered holes in the heap."""
    buffers = {name: bytearray() for name in empty.by_row | empty.by_entry}
    counts = dict.fromkeys(buffers, 0)
    for block in blocks:
        for name, array in (block.by_row | block.by_entry).items():
            buffers[name] += array.tobytes()
            counts[name] += len(array)

    def filled(arrays: Arrays) -> Arrays:
        # The copy puts the arrays on huge pages, which NumPy asks for and bytearray does not.
        flat = {
            name: np.frombuffer(buffers.pop(name), a.dtype).copy() for name, a in arrays.items()
        }
        return {name: flat[name].reshape(counts[name], *a.shape[1:]) for name, a in arrays.items()}

    return ArrayBlock(filled(empty.by_row), filled(empty.by_entry))
