"""The data-parallel learner: a shard has all columns of some rows, and histograms are summed.

Linked workers each sum and search their own share of the columns, and then take the best of their
splits (`DataParallel`). Within a host that takes two barriers a batch, and no Python. If they are
not linked, the driver gets the sums and searches them by the same steps (`SumOnDriver`).
"""

from collections.abc import Iterable
from functools import cache, reduce

import numpy as np

from spark_hist_boost.arena import Arena
from spark_hist_boost.collective.communicator import Communicator
from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import helper
from spark_hist_boost.data.blocks import (
    ArrayBlock,
    concatenate,
    needs_ordering,
    reordered,
    row_order,
)
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist.batch import (
    BUILDS,
    SEARCHES,
    Batch,
    BestSplits,
    best_of,
    better_splits,
)
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.histogram import Histograms, add_histograms
from spark_hist_boost.trees.hist.layout import WHOLE, Share
from spark_hist_boost.trees.hist.pool import add_bins
from spark_hist_boost.trees.hist.splitting import Splitter
from spark_hist_boost.trees.train.booster import Shards, SplitFinder
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.shard import TreeShard, lay_out_columns, lay_out_state


def lay_out(problem: Problem, blocks: Iterable[ArrayBlock], store: Store) -> None:
    """Store a shard of rows."""
    block = joined_rows(problem, blocks, store.arena)
    lay_out_state(
        problem, block.by_row, store
    )  # Coming first, this gets the memory if it is short.
    lay_out_columns(problem.layout, block, store)


def joined_rows(problem: Problem, blocks: Iterable[ArrayBlock], arena: Arena) -> ArrayBlock:
    """Return a shard's blocks as one, in the order that queries and validation rows need."""
    block = concatenate(blocks, problem.empty_block, arena)
    return (
        reordered(block, row_order(block.by_row), arena) if needs_ordering(block.by_row) else block
    )


class DataParallel(SplitFinder):
    """One linked worker's part. The histograms and splits lie in memory that its host shares."""

    def __init__(
        self,
        problem: Problem,
        grower: Grower,
        shards: Shards,
        shard: TreeShard,
        communicator: Communicator,
    ) -> None:
        super().__init__(problem, grower, shards)
        self._shard, self._communicator = shard, communicator
        self._split_rows = shard.splitting_step(grower.splits)
        layout, batch, team = problem.layout, grower.batch, communicator.team
        capacity, shared = grower.cost_model.capacity, communicator.shared
        self._built = Histograms.stacked(capacity, layout.dense_bins, layout.sparse_cells, shared)
        self.best = BestSplits.stacked(capacity, layout.mask_bytes, shared)
        # Each worker of the network's core has one share of the columns, and the others have none.
        parts, first = communicator.network.core * team.size, team.host * team.size + team.rank
        share = Share(min(first, parts), min(first + 1, parts), parts)
        # With several hosts, all sums are in the leader's histograms before the pool reads them.
        built = self._built if team.hosts == 1 else self._built.of(slice(1))
        best = self.best.of(team.rank)
        self._splitter = Splitter(
            layout, shard.layouts, batch, built, best, grower.held, grower.pool_bytes, share
        )

    def begin(self, result: Message | None) -> None:
        if result is None:  # The steps send no request, so an empty one updates the gradients.
            self._shards.ask({})
        self._splitter.resample(self._grower.sampler.tree_samples)
        self._spans = cache(self._splitter.layouts.spans)  # They hold for this iteration's trees.

    def end(self) -> None:
        self._split_rows()  # No batch follows the last splits, whose children need no search.

    def steps(self, params: SplitParams, scale: np.ndarray) -> list[Step]:
        communicator, batch, splitter = self._communicator, self._grower.batch, self._splitter
        team, barrier = communicator.team, communicator.barrier
        building = self._shard.building_steps(batch, self._built.of(team.rank), scale)
        steps = [self._split_rows, *building, *barrier]
        if team.hosts > 1:
            steps += [bind(_add_to_leader, batch, self._built.dense, team.rank), *barrier]
            steps += communicator.on_leader(self._reduce_scatter_histograms)
        steps += [*splitter.summing_steps(), *splitter.searching_steps(params), *barrier]
        if team.hosts > 1:
            steps += communicator.on_leader(self._allreduce_splits)
        return steps

    def _reduce_scatter_histograms(self) -> None:
        """Leave all hosts' sums of this host's share in the leader's histograms."""
        network, layout = self._communicator.network, self._problem.layout
        batch = self._grower.batch
        trees, ours = batch.builds[: batch.sizes[BUILDS], 1], self._built.of(0)
        # The host's dense bins are summed already. This adds up its totals and its cells.
        if layout.has_sparse:
            no_bins, all_cells = np.zeros((len(trees), 2), int), layout.sparse_share(WHOLE)
            ranks = range(self._communicator.team.size)
            parts = (self._built.of(rank).packed(no_bins, all_cells) for rank in ranks)
            ours.load(reduce(add_histograms, parts), no_bins)
        else:
            ours.totals[: len(trees)] = self._built.totals[:, : len(trees)].sum(axis=0)

        def spans(first: int, stop: int) -> np.ndarray:
            return self._spans(Share(first, stop, network.core))[trees]

        def part(first: int, stop: int) -> Message:
            cells = layout.sparse_share(Share(first, stop, network.core))
            return ours.packed(spans(first, stop), cells)

        def add(first: int, stop: int, theirs: Message) -> None:
            ours.load(add_histograms(part(first, stop), theirs), spans(first, stop))

        network.reduce_scatter(part, add)

    def _allreduce_splits(self) -> None:
        """Leave the best of all hosts' splits in place of the leader's."""
        count, network = int(self._grower.batch.sizes[SEARCHES]), self._communicator.network
        ours = best_of(self.best.info[:, :count], self.best.masks[:, :count])
        self.best.of(0).load(network.allreduce(ours, better_splits), count)


@helper
def _add_to_leader(batch: Batch, dense: np.ndarray, rank: int) -> None:
    """Sum `dense` (workers, builds, bins, 3) into worker 0's. Each rank adds a slice of bins."""
    workers, bins = dense.shape[0], dense.shape[2]
    first, stop = bins * rank // workers, bins * (rank + 1) // workers
    for build in range(batch.sizes[BUILDS]):
        for worker in range(1, workers):
            add_bins(dense[0, build, first:], -1, dense[worker, build, first:stop], 1)


class SumOnDriver(SplitFinder):
    """The driver's part where workers are not linked: it asks for a batch's summed histograms."""

    def __init__(self, problem: Problem, grower: Grower, shards: Shards) -> None:
        super().__init__(problem, grower, shards)
        layout, layouts = problem.layout, problem.layout.of_trees(problem.outputs)
        built = Histograms.stacked(len(grower.batch.builds), layout.dense_bins, layout.sparse_cells)
        best, held, pool_bytes = self.best.of(0), grower.held, grower.pool_bytes
        self._splitter = Splitter(layout, layouts, grower.batch, built, best, held, pool_bytes)
        self._built = built.of(0)
        self._roots: Message | None = None  # their histograms, if those came with the gradients

    def root_request(self) -> Message:
        costs, trees = self._grower.cost_model, self._problem.outputs
        size = trees * (costs.dense_bytes + costs.sparse_bytes)
        is_one_batch = trees == 1 or (trees < costs.capacity and size < costs.batch_bytes)
        return {"builds": np.array([[root, root] for root in range(trees)])} if is_one_batch else {}

    def begin(self, result: Message | None) -> None:
        self._roots = result if result and "totals" in result else None
        self._splitter.resample(self._grower.sampler.tree_samples)

    def steps(self, params: SplitParams, scale: np.ndarray) -> list[Step]:
        summing, searching = self._splitter.summing_steps(), self._splitter.searching_steps(params)
        return [self._fetch_histograms, *summing, *searching]

    def _fetch_histograms(self) -> None:
        builds = self._grower.batch.packed()["builds"]
        sums = self._roots or self._shards.ask({"builds": builds})
        self._roots = None
        self._built.load(sums, self._splitter.layouts.spans(WHOLE, builds[:, 1]))
