"""The recipe that transports ship to workers, for the learner that shares out columns."""

from collections.abc import Iterable
from dataclasses import dataclass

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Owner, Program, Sharing, Store
from spark_hist_boost.data.column_blocks import ColumnBlock
from spark_hist_boost.trees.exact.shard import ExactShard
from spark_hist_boost.trees.parallel.column import ColumnShard, lay_out
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import SIDES, best_of
from spark_hist_boost.trees.train.reports import merge_reports


@dataclass(frozen=True)
class ColumnProgram(Program):
    problem: Problem

    def lay_out(self, blocks: Iterable[ColumnBlock], store: Store) -> None:
        lay_out(self.problem, blocks, store)

    def shard(self, store: Store) -> ColumnShard:
        return (ExactShard if self.problem.settings.exact else ColumnShard)(self.problem, store)

    def sharing(self, workers: int) -> Sharing:
        return Sharing()

    def owner(self, share: int, shares: int) -> Owner:
        return _Teller()

    @staticmethod
    def merge(total: Message, other: Message) -> Message:
        """Elects each node's better split."""
        merged = merge_reports(total, other) | best_of([total, other])
        for place, column in enumerate(merged["columns"].tolist()):
            if column >= 0:
                holder = total if total["columns"][place] == column else other
                merged[f"{SIDES}.{place}"] = holder[f"{SIDES}.{place}"]
        return merged

    def cut(self, request: Message, message: Message, shares: int) -> list[Message]:
        return [message]

    def combine(self, results: list[Message]) -> Message:
        return results[0]


class _Teller(Owner):
    """Merging the answers has settled them."""

    def settle(self, request: Message, merged: Message) -> Message:
        return merged
