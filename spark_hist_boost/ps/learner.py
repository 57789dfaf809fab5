"""The learner that runs an algorithm over all rows, pass after pass.

The recipe that transports ship to workers, for any algorithm that fetches and pushes.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.collective.message import Message, add_into, under_prefix, with_prefix
from spark_hist_boost.collective.roles import Exchange, ParallelStrategy, Sharing, Store
from spark_hist_boost.data.hashing import mix, number_repeats
from spark_hist_boost.progress import Progress
from spark_hist_boost.ps.server import REPORT, Server, read_tables, write_tables
from spark_hist_boost.ps.shard import ERROR, Algorithm, Slice, StepShard, run_slice
from spark_hist_boost.ps.tables import KEYS, VALUES, Table, cut_rows, merge_rows

WHOLE_SHARD = 1 << 62  # as a batch size


@dataclass(frozen=True)
class ServerStrategy(ParallelStrategy):
    algorithm: Algorithm
    tables: Mapping[str, Table]
    batch_size: int
    servers: int | None  # by default one in each task, or one on the driver
    may_live_in_tasks: bool = True

    def lay_out(self, blocks: Iterable, store: Store) -> None:
        self.algorithm.lay_out(blocks, store)

    def shard(self, store: Store) -> StepShard:
        return StepShard(self.algorithm, self.tables, self.batch_size, store)

    def sharing(self, workers: int) -> Sharing:
        return Sharing((self.servers or workers) * self.may_live_in_tasks, self.servers or 1)

    def reducer(self, share: int, shares: int) -> Server:
        return Server(self.tables, share, shares)

    @staticmethod
    def merge(total: Message, other: Message) -> Message:
        merged = {}
        for each in (other, total):  # the first worker's error is the one to tell
            if ERROR in each:
                merged[ERROR] = each.pop(ERROR)
        reports = (under_prefix(REPORT, each) for each in (total, other))
        merged |= with_prefix(REPORT, add_into(*reports))
        for table in [name.removesuffix(f".{KEYS}") for name in total if name.endswith(f".{KEYS}")]:
            rows = merge_rows(under_prefix(table, total), under_prefix(table, other))
            merged |= with_prefix(table, rows)
        return merged

    def cut(self, request: Message, message: Message, shares: int) -> list[Message]:
        """What is of no table goes to all."""
        rest = {name: a for name, a in message.items() if name.split(".")[0] not in self.tables}
        parts = [{name: array.copy() for name, array in rest.items()} for _ in range(shares)]
        for name, table in self.tables.items():
            own = cut_rows(table, under_prefix(name, message), shares)
            for part, rows in zip(parts, own, strict=True):
                part |= with_prefix(name, rows)
        return parts

    def combine(self, results: list[Message]) -> Message:
        """Tables that were read are joined. All servers have the same report."""
        read = [name for name in results[0] if name.endswith(f".{VALUES}") and len(results) > 1]
        return results[0] | {
            name: np.concatenate([each[name] for each in results]) for name in read
        }


_ROUNDS_A_PASS = 8  # at most, unless the local steps are given
_SNAPSHOT_SECONDS = 10.0  # the least time between snapshots
_SNAPSHOT_SHARE = 0.05  # the most of the time that goes to them


@dataclass(frozen=True)
class Schedule:
    passes: int
    batch_size: int
    local_steps: int | None

    def rounds(self, rows: int, workers: int) -> int:
        """In one pass."""
        batches = math.ceil(rows / (workers * self.batch_size))
        if self.local_steps is None:
            return min(batches, _ROUNDS_A_PASS)
        return math.ceil(batches / self.local_steps)


def shuffled_order(hashes: np.ndarray) -> np.ndarray:
    """An order of the rows that looks random, and depends on the set of rows alone."""
    return np.argsort(mix(number_repeats(hashes)))


class PassLearner:
    """`values` and `costs` are the last snapshot, which is the result once it has finished."""

    def __init__(
        self,
        values: dict[str, np.ndarray],
        schedule: Schedule,
        rows: int,
        total_weight: float,
        is_finished: Callable[[Sequence[float]], bool] = lambda _costs: False,
    ) -> None:
        self.values = values
        self.costs: list[float] = []  # of each pass, divided by `total_weight`
        self._schedule, self._rows, self._total_weight = schedule, rows, total_weight
        self._is_finished = is_finished

    def snapshot(self) -> Message:
        return {}

    def state(self, exchange: Exchange) -> Message:
        self._keep(exchange)
        return with_prefix("table", self.values) | {"costs": np.array(self.costs)}

    def resume(self, state: Message) -> None:
        self.values, self.costs = under_prefix("table", state), state["costs"].tolist()

    def learn(self, exchange: Exchange) -> Iterator[Progress]:
        write_tables(exchange, self.values)
        costs = self._running_costs = list(self.costs)
        rounds = self._schedule.rounds(self._rows, exchange.costs.workers)
        passes, due = self._schedule.passes, time.monotonic() + _SNAPSHOT_SECONDS
        while len(costs) < passes and not self._is_finished(costs):
            if (now := time.monotonic()) >= due:
                self._keep(exchange)
                due = now + max(_SNAPSHOT_SECONDS, (time.monotonic() - now) / _SNAPSHOT_SHARE)
            cost = sum(run_slice(exchange, Slice(n, rounds), len(costs)) for n in range(rounds))
            costs.append(cost / self._total_weight)
            yield Progress("training", len(costs), passes, costs[-1])
        self._keep(exchange)

    def _keep(self, exchange: Exchange) -> None:
        self.values, self.costs = read_tables(exchange, *self.values), list(self._running_costs)
