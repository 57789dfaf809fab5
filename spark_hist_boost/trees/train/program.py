"""The recipe that transports ship to workers, for the learners that share out rows."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.collective.message import Message, add_into
from spark_hist_boost.collective.roles import Owner, Program, Shard, Sharing, Store
from spark_hist_boost.data.blocks import ArrayBlock
from spark_hist_boost.trees.hist.histogram import CELLS, Histogram, as_message, merge_cells
from spark_hist_boost.trees.owner import TreeOwner
from spark_hist_boost.trees.parallel.data import DataShard, lay_out
from spark_hist_boost.trees.parallel.voting import VOTES, VotingOwner, VotingShard
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Request, best_of
from spark_hist_boost.trees.train.reports import merge_reports, passed_on

# The size of all workers' root histograms together, from which they are merged in the tasks. Below
# it, the driver merges and searches them in less time than a further exchange takes.
SHARED_FROM_BYTES = 1 << 17


@dataclass(frozen=True)
class TreeProgram(Program):
    problem: Problem

    def lay_out(self, blocks: Iterable[ArrayBlock], store: Store) -> None:
        lay_out(self.problem, blocks, store)

    def shard(self, store: Store) -> Shard:
        return (VotingShard if self.problem.settings.votes else DataShard)(self.problem, store)

    def sharing(self, workers: int) -> Sharing:
        merged_bytes = workers * self.problem.histogram_bytes(self.problem.rows / workers)
        shared = merged_bytes >= SHARED_FROM_BYTES and not self.problem.settings.votes
        return Sharing(in_tasks=workers if shared else 0)

    def owner(self, share: int, shares: int) -> Owner:
        if self.problem.settings.votes:
            return VotingOwner(self.problem)
        return TreeOwner(self.problem, share, shares)

    @staticmethod
    def merge(total: Message, other: Message) -> Message:
        lists = merge_reports(total, other)
        for name in [name for name in total if name.endswith(CELLS)]:
            lists[name] = merge_cells(total.pop(name), other.pop(name))
        if VOTES in total:
            lists[VOTES] = np.concatenate([total.pop(VOTES), other.pop(VOTES)])
        return add_into(total, other) | lists

    def cut(self, request: Message, message: Message, shares: int) -> list[Message]:
        if shares == 1:
            return [message]
        layout, asked = self.problem.layout, Request.unpacked(request)
        outputs = asked.builds[:, 1].tolist()
        histograms = [Histogram.received(message, place) for place in range(len(outputs))]
        by_node = [layout.of_tree(asked.draws[output]).shares(shares) for output in outputs]
        parts = [
            [own[share].of(each) for own, each in zip(by_node, histograms, strict=True)]
            for share in range(shares)
        ]
        first, *others = (as_message(part, sparse=layout.has_sparse) for part in parts)
        return [first | passed_on(message), *others]

    def combine(self, results: list[Message]) -> Message:
        return results[0] if len(results) == 1 else passed_on(results[0]) | best_of(results)
