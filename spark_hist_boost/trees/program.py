"""The recipe that transports ship to workers."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.data.blocks import BinnedBlock
from spark_hist_boost.rounds.message import Message, add_into
from spark_hist_boost.rounds.roles import Store
from spark_hist_boost.trees.owner import TreeOwner
from spark_hist_boost.trees.shard import Problem, TreeShard, lay_out


@dataclass(frozen=True)
class TreeProgram:
    problem: Problem

    def shard_bytes(self, rows: int) -> int:
        """Roughly what the shards of this many rows take together."""
        bins = len(self.problem.slots) * np.dtype(self.problem.bin_type).itemsize
        return rows * (2 * bins + 28 + 28 * len(self.problem.initial_scores))

    def lay_out(self, blocks: Iterable[BinnedBlock], store: Store) -> None:
        lay_out(self.problem, blocks, store)

    def shard(self, store: Store) -> TreeShard:
        return TreeShard(self.problem, store)

    def owner(self) -> TreeOwner:
        return TreeOwner(self.problem)

    def merge(self, total: Message, answer: Message) -> Message:
        return add_into(total, answer)
