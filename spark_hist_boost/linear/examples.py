"""A shard's rows for a linear model: a dense matrix, and sparse entries."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.blocks import HASHES, LENGTHS, ArrayBlock, concatenate
from spark_hist_boost.data.keys import numbered
from spark_hist_boost.data.runs import offsets_of
from spark_hist_boost.servers.passes import shuffled_order


class Examples(NamedTuple):
    keys: np.ndarray  # all that these rows use: the intercept's, the dense ones, then sparse ones
    dense: np.ndarray  # (rows, dense features), not yet centred
    bounds: np.ndarray  # of each row's entries
    places: np.ndarray  # by entry: of its key in `keys`
    values: np.ndarray  # by entry
    labels: np.ndarray
    weights: np.ndarray  # these two may be empty
    offsets: np.ndarray

    @classmethod
    def in_store(cls, store: Store) -> "Examples":
        return cls(*(store[name] for name in cls._fields))

    def rows(self, start: int, stop: int) -> "Examples":
        """With the same keys."""
        by_row = ("dense", "labels", "weights", "offsets")
        sliced = {name: getattr(self, name)[start:stop] for name in by_row}
        return self._replace(bounds=self.bounds[start : stop + 1], **sliced)


class ExampleBatches:
    def __init__(self, store: Store) -> None:
        self._all = Examples.in_store(store)

    def __len__(self) -> int:
        return len(self._all.labels)

    def batch(self, start: int, stop: int) -> Examples:
        """With only the keys that it uses."""
        if stop - start == len(self):
            return self._all
        part = self._all.rows(start, stop)
        own = slice(part.bounds[0], part.bounds[-1])
        used, places = _with_dense_keys(part.places[own], part.dense)
        bounds = part.bounds - own.start
        return part._replace(
            keys=part.keys[used], bounds=bounds, places=places, values=part.values[own]
        )


def _with_dense_keys(entries: np.ndarray, dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    always = np.arange(1 + dense.shape[1], dtype=np.int32)
    keys, places = numbered(entries)
    places += len(always)
    return np.concatenate([always, keys]), places


def lay_out_examples(
    blocks: Iterable[ArrayBlock], empty: ArrayBlock, store: Store, *, shuffled: bool
) -> None:
    """The order never depends on which block came first, since float sums would."""
    held = sorted(blocks, key=lambda block: block.tally.tolist())
    block = concatenate((held.pop() for _ in range(len(held))), empty)
    if shuffled:
        block = block.take(shuffled_order(block.by_row[HASHES]))
    by_row, lengths = block.by_row, block.by_row[LENGTHS]
    store["keys"], store["places"] = _with_dense_keys(block.by_entry["keys"], by_row["dense"])
    store["bounds"] = offsets_of(lengths if len(lengths) else np.zeros(block.row_count, np.uint32))
    store["values"] = block.by_entry["values"]
    for name in ("dense", "labels", "weights", "offsets"):
        store[name] = by_row[name]
