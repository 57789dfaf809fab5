"""Binned rows: what Spark persists for the length of a fit."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.hashing import key_of, mix, tally_of


class BinnedBlock(NamedTuple):
    bins: np.ndarray  # (rows, columns), uint8 or uint16
    labels: np.ndarray  # float64: the value, or the class's place among those that occur
    weights: np.ndarray  # float64; empty where all are 1
    hashes: np.ndarray  # uint64, of each row's content before binning

    @property
    def row_count(self) -> int:
        return len(self.hashes)

    @property
    def tally(self) -> np.ndarray:
        return tally_of(self.hashes)

    def deal(self, hands: int, salt: int) -> list["BinnedBlock"]:
        hand = mix(self.hashes + key_of("deal", salt)) % np.uint64(hands)
        order = np.argsort(hand.astype(np.min_scalar_type(hands)), kind="stable")
        stops = np.cumsum(np.bincount(hand.astype(np.intp), minlength=hands))
        return [
            BinnedBlock(*(array.take(rows, axis=0) if len(array) else array for array in self))
            for rows in np.split(order, stops[:-1])
        ]


def concatenate(blocks: Iterable[BinnedBlock], columns: int, dtype: type) -> BinnedBlock:
    """Join blocks as they stream in. Growing buffers leave no scattered holes in the heap."""
    buffers = [bytearray() for _ in BinnedBlock._fields]
    for block in blocks:
        for buffer, array in zip(buffers, block, strict=True):
            buffer += array.tobytes()
    # The copy puts the arrays on huge pages, which NumPy asks for and bytearray does not.
    kinds = dtype, float, float, np.uint64
    flat = BinnedBlock(*(np.frombuffer(buffers.pop(0), kind).copy() for kind in kinds))
    return flat._replace(bins=flat.bins.reshape(-1, columns))
