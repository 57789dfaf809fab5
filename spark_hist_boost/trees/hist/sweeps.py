"""Building histograms from bins that lie in a file: one sweep for all of a batch's builds.

Even a small node has rows on nearly every page, so building node after node would read the whole
file for each. Here each piece of the file is read once, and the usual kernels add those rows of
every node that lie in it. The sums are integers, so their order does not matter.

Sweeps alternate in direction: each begins with the pieces that the last left in the system's cache.
"""

from collections.abc import Iterator

import numpy as np

from spark_hist_boost.arena import Arena, Parts
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist import dense, sparse
from spark_hist_boost.trees.hist.batch import BUILDS, Batch
from spark_hist_boost.trees.hist.histogram import Histograms
from spark_hist_boost.trees.hist.layout import Packing
from spark_hist_boost.trees.hist.partition import START, STOP, NodeRows, ranges_of


class _Sweeps:
    """Sweeps over one file, whose `parts` hold a shard's rows."""

    def __init__(self, arena: Arena, parts: Parts) -> None:
        self._arena, self._parts, self._backwards = arena, parts, True

    def _narrowing(
        self, nodes: NodeRows, builds: np.ndarray, records: np.ndarray
    ) -> Iterator[None]:
        """For each piece, give the builds `records` of only their rows in it, and then yield.

        A build is a leaf, so its rows ascend.
        """
        self._backwards = not self._backwards
        rows = nodes.order.shape[1]
        for piece in self._arena.sweep(rows, self._parts, backwards=self._backwards):
            ends = np.array([piece.start, piece.stop], nodes.order.dtype)
            for node in builds[:, 0].tolist():
                record = records[node] = nodes.records[node]
                bagged, _ = ranges_of(nodes.order, record)
                records[node, START : STOP + 1] = record[START] + bagged.searchsorted(ends)
            yield


class DenseSweeps(_Sweeps):
    """Builds from mapped slabs."""

    def __init__(self, arena: Arena, slabs: np.ndarray, packing: Packing) -> None:
        super().__init__(arena, lambda rows: list(slabs[:, rows]))
        self._slabs, self._packing = slabs, packing

    def step(self, work: dense.Work, *, in_words: bool) -> Step:
        """Return a step that does what `dense.building_step` does."""
        nodes, batch, starts, out = work
        narrowed = nodes._replace(records=nodes.records.copy())
        piece = narrowed, batch, starts, out
        add = dense.building_step(
            self._slabs, self._packing, 0, piece, in_words=in_words, adds=True
        )

        def build() -> None:
            builds = batch.builds[: batch.sizes[BUILDS]]
            out[: len(builds)] = 0
            for _ in self._narrowing(nodes, builds, narrowed.records):
                add()

        return build


class SparseSweeps(_Sweeps):
    """Builds from mapped entries. Each build of a sweep needs sums of its own, for all cells."""

    def __init__(self, arena: Arena, entries: sparse.SparseRows) -> None:
        super().__init__(arena, sparse.entries_of(entries.offsets, entries.cells))
        self._at_once = max(arena.work_bytes // 2 // max(entries.sums.nbytes, 1), 1)
        self._entries, self._scratch = entries, [entries]

    def step(self, nodes: NodeRows, batch: Batch, samples: np.ndarray, out: Histograms) -> Step:
        """Return a step that does what `sparse.build_cells` does."""
        records, entries, scratch = nodes.records.copy(), self._entries, self._scratch

        def build() -> None:
            planned = batch.builds[: batch.sizes[BUILDS]]
            for first in range(0, len(planned), self._at_once):
                builds = planned[first : first + self._at_once]
                while len(scratch) < len(builds):
                    scratch.append(entries.over(entries.keys, entries.offsets, entries.cells))
                for _ in self._narrowing(nodes, builds, records):
                    for sums, (node, tree) in zip(scratch, builds.tolist(), strict=False):
                        rows = ranges_of(nodes.order, records[node])[0]
                        bind(sparse.add_rows, sums, rows, nodes.gradient_pairs[tree])()
                for i, tree in enumerate(builds[:, 1].tolist()):
                    bind(sparse.finish_build, scratch[i], samples[tree], out, first + i)()

        return build
