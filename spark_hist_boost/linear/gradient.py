"""The workers' part in L-BFGS: the log loss of a whole shard, and its gradient.

The rows are visited in *tiles*, whose margins stay in the CPU's cache. A tile's sparse entries are
grouped by *band*, a run of keys whose weights stay there too. So neither of the two products with
the entries waits for memory, however many keys there are.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.arena import release
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import kernel, prefetch, use_widest_vectors
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.blocks import ArrayBlock, concatenate_by_checksum
from spark_hist_boost.linear.problem import Problem, store_rows
from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.ps.client import Client

_CACHED_CELLS = 1 << 16  # This many float64 values stay in the cache, and a uint16 counts them.
_BAND_BITS = 11
_AHEAD = 128  # entries to prefetch


class Tiles(NamedTuple):
    """A shard's rows. The first five fields are as `store_rows` describes them."""

    keys: np.ndarray
    dense: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    order: np.ndarray  # the rows, tile after tile
    tile_starts: np.ndarray  # where each tile's entries start, and where the last one's stop
    places: np.ndarray  # uint16: each entry's row, counted within its tile
    indices: np.ndarray  # each entry's index in `keys`
    values: np.ndarray

    @property
    def num_rows(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class GradientStep:
    """A parameter-server `Algorithm`: fetch a shard's weights, and push its loss's gradient."""

    problem: Problem

    def lay_out(self, blocks: Iterable[ArrayBlock], store: Store) -> None:
        arena = store.arena
        # Float sums in this order do not depend on which block came first.
        block, order = concatenate_by_checksum(blocks, self.problem.empty_block, arena)
        indptr, indices, values = by_row = store_rows(block, store)
        tiles = [order[rows] for rows in _pieces(len(order), self._tile_rows)]
        starts = offsets_of(np.array([(indptr[1:][rows] - indptr[rows]).sum() for rows in tiles]))
        kinds = np.uint16, indices.dtype, values.dtype
        by_band = [arena.zeros(values.shape, kind) for kind in kinds]
        for rows, start in zip(tiles, starts, strict=False):
            _group_by_band(rows, *by_row, len(store["keys"]), start, *by_band)
            release(*by_row, *by_band)
        store["order"], store["tile_starts"] = order, starts
        store["places"], store["indices"], store["values"] = by_band

    def load(self, store: Store) -> Tiles:
        return Tiles(*(store[name] for name in Tiles._fields))

    def batch(self, rows: Tiles, start: int, stop: int) -> Tiles:
        assert stop - start == rows.num_rows
        return rows

    def step(self, batch: Tiles, servers: Client) -> float:
        weights = servers.fetch(weights=batch.keys)
        gradient, loss = np.zeros(weights.shape), 0.0
        chunk_rows = max(_CACHED_CELLS // (batch.dense.shape[1] + self.problem.outputs + 8), 64)
        for tile, piece in enumerate(_pieces(batch.num_rows, self._tile_rows)):
            rows, entries = batch.order[piece], slice(*batch.tile_starts[tile : tile + 2])
            places, indices = batch.places[entries], batch.indices[entries]
            by_row = np.zeros((len(rows), self.problem.outputs))
            _add_products(batch.values[entries], weights, indices, by_row, places)
            for chunk in _pieces(len(rows), chunk_rows):
                loss += self._differentiate(batch, rows[chunk], by_row[chunk], weights, gradient)
            _add_products(batch.values[entries], by_row, places, gradient, indices)
        servers.push("weights", batch.keys, gradient)
        return loss

    @property
    def _tile_rows(self) -> int:
        return _CACHED_CELLS // self.problem.outputs

    def _differentiate(
        self,
        shard: Tiles,
        rows: np.ndarray,
        margins: np.ndarray,
        weights: np.ndarray,
        gradient: np.ndarray,
    ) -> float:
        """Return some rows' weighted loss, and add to the `gradient` of all but the sparse keys.

        `margins` (rows, outputs) come with the sparse terms, and leave as the loss's derivatives.
        """
        problem, dense = self.problem, slice(1, 1 + shard.dense.shape[1])
        centred = _centred(shard.dense, rows, problem.centres)
        margins += centred @ weights[dense] + problem.bias * weights[0]
        if len(shard.offsets):
            margins += shard.offsets.take(rows)[:, None]
        loss = LogisticLoss() if problem.outputs == 1 else SoftmaxLoss()
        derivatives, _, losses = loss.derivatives(margins.T, shard.labels.take(rows))
        if len(shard.weights):
            by_row = shard.weights.take(rows)
            derivatives, losses = derivatives * by_row, losses * by_row
        gradient[0] += problem.bias * derivatives.sum(axis=1)
        gradient[dense] += (derivatives @ centred).T
        margins[:] = derivatives.T
        return float(losses.sum())


def _pieces(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


@kernel
def _group_by_band(
    rows: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    keys: int,
    start: int,
    out_places: np.ndarray,
    out_indices: np.ndarray,
    out_values: np.ndarray,
) -> None:
    """Write these CSR rows' entries from `start` on, band after band, by a counting sort."""
    ends = np.zeros((keys >> _BAND_BITS) + 1, np.int64)
    for row in rows:
        for entry in range(uint64(indptr[row]), uint64(indptr[row + 1])):
            ends[uint64(indices[entry] >> _BAND_BITS)] += 1
    for band in range(len(ends)):
        ends[band], start = start, start + ends[band]
    for place, row in enumerate(rows):
        for entry in range(uint64(indptr[row]), uint64(indptr[row + 1])):
            band = uint64(indices[entry] >> _BAND_BITS)
            end = uint64(ends[band])
            out_places[end], out_indices[end] = place, indices[entry]
            out_values[end] = values[entry]
            ends[band] += 1


@kernel
def _add_products(
    values: np.ndarray,
    factors: np.ndarray,
    sources: np.ndarray,
    sums: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Do `sums[targets] += values * factors[sources]`. The tables have a column per output."""
    outputs, last = uint64(sums.shape[1]), uint64(len(values) - 1)
    flat_factors, flat_sums = factors.reshape(-1), sums.reshape(-1)
    for entry in range(uint64(len(values))):
        ahead = min(entry + uint64(_AHEAD), last)
        prefetch(factors, uint64(sources[ahead]) * outputs)
        prefetch(sums, uint64(targets[ahead]) * outputs)
        source, target = uint64(sources[entry]) * outputs, uint64(targets[entry]) * outputs
        flat_sums[target] += values[entry] * flat_factors[source]
        for output in range(uint64(1), outputs):  # A loop from 0 would slow a single output down.
            flat_sums[target + output] += values[entry] * flat_factors[source + output]


@kernel
def _centred(dense: np.ndarray, rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return `dense[rows] - centres`, in one pass."""
    use_widest_vectors()
    centred = np.empty((len(rows), len(centres)))
    for place in range(uint64(len(rows))):
        for column in range(uint64(len(centres))):
            centred[place, column] = dense[uint64(rows[place]), column] - centres[column]
    return centred
