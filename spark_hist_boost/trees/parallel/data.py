"""Data-parallel training: a shard has all columns of some rows, and their histograms are summed.

Among linked workers, each sums and searches its own share of the columns, and they then take the
best of their splits. Within a host that is two barriers a batch, and no Python. Otherwise the
driver gets the sums, and searches them by the same steps.
"""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from spark_hist_boost.collective.communicator import Communicator
from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import helper
from spark_hist_boost.data.blocks import ArrayBlock, concatenate, needs_ordering, row_order
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist.batch import (
    BUILDS,
    SEARCHES,
    Batch,
    Splits,
    better_splits,
    for_one_worker,
)
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.histogram import Histograms, add_histograms
from spark_hist_boost.trees.hist.layout import Share
from spark_hist_boost.trees.hist.pool import add_bins
from spark_hist_boost.trees.hist.splitting import Searcher
from spark_hist_boost.trees.train.booster import Shards, SplitFinder
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.shard import CpuShard, TreeShard, lay_out_columns, lay_out_state


def joined_rows(problem: Problem, blocks: Iterable[ArrayBlock]) -> ArrayBlock:
    block = concatenate(blocks, problem.empty_block)
    return block.take(row_order(block.by_row)) if needs_ordering(block.by_row) else block


def lay_out(problem: Problem, blocks: Iterable[ArrayBlock], store: Store) -> None:
    block = joined_rows(problem, blocks)
    lay_out_columns(problem.layout, block, store)
    lay_out_state(problem, block.by_row, store)  # last, to reuse the memory that the bins had


class DataShard(CpuShard):
    grows_without_python = True

    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store, problem.layout)


class DataParallel(SplitFinder):
    def __init__(
        self,
        problem: Problem,
        grower: Grower,
        shards: Shards,
        shard: TreeShard,
        communicator: Communicator,
    ) -> None:
        layout, team, capacity = problem.layout, communicator.team, grower.pace.capacity
        self._layout, self._grower, self._communicator = layout, grower, communicator
        self._shards, self._shard = shards, shard
        self._split_rows = shard.splitting_step(grower.splits)
        sizes = capacity, layout.dense_bins, layout.sparse_cells
        self._built = Histograms.stacked(communicator.shared, *sizes)
        self.best = Splits.stacked(communicator.shared, capacity, layout.mask_bytes)
        # A host outside the core has no share. With several, the leader has each host's sums.
        parts = communicator.network.core * team.size
        first = team.host * team.size + team.rank
        share = Share(min(first, parts), min(first + 1, parts), parts)
        summed = self._built.of(slice(None if team.hosts == 1 else 1))
        own = shard.layouts, grower.batch, summed, self.best.of(team.rank)
        self._searcher = Searcher(layout, *own, (grower.held, grower.pool_bytes), share)

    def begin(self, opening: Message | None) -> None:
        if opening is None:  # the steps ask no questions, so the gradients must be right by now
            self._shards.ask({})
        self._searcher.redraw(self._grower.sampler.draws)

    def end(self) -> None:
        self._split_rows()  # for the last splits, whose children need no search

    def steps(self, params: SplitParams, scale: np.ndarray) -> list[Step]:
        communicator, batch, searcher = self._communicator, self._grower.batch, self._searcher
        team, barrier = communicator.team, communicator.barrier
        building = [
            self._split_rows,
            *self._shard.building_steps(batch, self._built.of(team.rank), scale),
            *barrier,
        ]
        searching = [*searcher.summing_steps(), *searcher.searching_steps(params), *barrier]
        if team.hosts > 1:
            building += [bind(_add_to_leader, batch, self._built.dense, team.rank), *barrier]
            building += communicator.on_leader(self._sum_between_hosts)
            searching += communicator.on_leader(self._choose_between_hosts)
        return building + searching

    def _sum_between_hosts(self) -> None:
        """Leaves the sums of this host's share in the leader's histograms."""
        network, layout, batch = self._communicator.network, self._layout, self._grower.batch
        trees, own = batch.builds[: batch.sizes[BUILDS], 1], self._built.of(0)
        no_bins, cells = np.zeros((len(trees), 2), int), (0, len(layout)) * layout.has_sparse
        workers = map(self._built.of, range(self._communicator.team.size))
        own.load(reduce(add_histograms, (each.packed(no_bins, cells) for each in workers)), no_bins)

        def place(first: int, stop: int) -> tuple[np.ndarray, tuple[int, ...]]:
            share = Share(first, stop, network.core)
            columns = layout.sparse_share(share) * layout.has_sparse
            return self._searcher.layouts.spans(share, trees), columns

        def add(first: int, stop: int, theirs: Message) -> None:
            spans, columns = place(first, stop)
            own.load(add_histograms(own.packed(spans, columns), theirs), spans)

        network.reduce_scatter(lambda *shares: own.packed(*place(*shares)), add)

    def _choose_between_hosts(self) -> None:
        count, network = int(self._grower.batch.sizes[SEARCHES]), self._communicator.network
        workers = map(self.best.of, range(self._communicator.team.size))
        ours = reduce(better_splits, (each.packed(count) for each in workers))
        self.best.of(0).load(network.allreduce(ours, better_splits), count)


@helper
def _add_to_leader(batch: Batch, dense: np.ndarray, rank: int) -> None:
    """Each of a host's workers adds up its own slice of the bins."""
    workers, bins = dense.shape[0], dense.shape[2]
    first, stop = bins * rank // workers, bins * (rank + 1) // workers
    for build in range(batch.sizes[BUILDS]):
        for worker in range(1, workers):
            add_bins(dense[0, build, first:], -1, dense[worker, build, first:stop], 1)


class SumOnDriver(SplitFinder):
    """The roots' histograms come with the opening, which saves a round."""

    def __init__(self, problem: Problem, grower: Grower, shards: Shards) -> None:
        layout, capacity = problem.layout, grower.pace.capacity
        self._grower, self._shards, self._trees = grower, shards, np.arange(problem.outputs)
        built = Histograms.stacked(for_one_worker, capacity, layout.dense_bins, layout.sparse_cells)
        self.best = Splits.stacked(for_one_worker, capacity, layout.mask_bytes)
        own = layout.of_trees(problem.outputs), grower.batch, built, self.best.of(0)
        self._searcher = Searcher(layout, *own, (grower.held, grower.pool_bytes))
        self._built = built.of(0)
        self._roots: Message | None = None

    def opening_questions(self) -> Message:
        pace = self._grower.pace
        size = len(self._trees) * (pace.dense_bytes + pace.sparse_bytes)
        fits = len(self._trees) == 1 or (
            len(self._trees) < pace.capacity and size < pace.batch_bytes
        )
        return {"builds": np.column_stack([self._trees] * 2)} if fits else {}

    def begin(self, opening: Message | None) -> None:
        self._roots = opening if opening and "totals" in opening else None
        self._searcher.redraw(self._grower.sampler.draws)

    def steps(self, params: SplitParams, scale: np.ndarray) -> list[Step]:
        return [
            self._fetch,
            *self._searcher.summing_steps(),
            *self._searcher.searching_steps(params),
        ]

    def _fetch(self) -> None:
        builds = self._grower.batch.packed()["builds"]
        sums, self._roots = self._roots or self._shards.ask({"builds": builds}), None
        self._built.load(sums, self._searcher.layouts.spans(Share(), builds[:, 1]))
