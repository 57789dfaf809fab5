"""The driver's side of the parameter server: passes over the rows, each made of rounds.

In a round, every worker fetches the keys of one slice of its rows, runs the steps of that slice,
and pushes their changes. The servers apply the pushes once all have arrived. `PassLearner` asks for
the rounds, and `ServerStrategy` tells a transport how to make the shards and the servers, and how
to route messages between them.
"""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.collective.message import (
    Message,
    add_into,
    from_text,
    under_prefix,
    with_prefix,
)
from spark_hist_boost.collective.roles import FETCH, Exchange, ParallelStrategy, Sharing, Store
from spark_hist_boost.data.hashing import mix, number_repeats
from spark_hist_boost.errors import FitError
from spark_hist_boost.progress import Progress
from spark_hist_boost.ps.client import COST, ERROR, Algorithm, StepShard, make_slice_id
from spark_hist_boost.ps.tables import (
    KEYS,
    REPORT,
    VALUES,
    Server,
    Table,
    merge_rows,
    read_tables,
    write_tables,
)

_MAX_ROUNDS_PER_PASS = 8  # unless the local steps are given
_SNAPSHOT_SECONDS = 10.0  # the least time between snapshots
_SNAPSHOT_SHARE = 0.05  # the largest share of the time that snapshots may take


@dataclass(frozen=True)
class Schedule:
    """The params `maxIter`, `batchSize` and `localSteps`."""

    passes: int
    batch_size: int
    local_steps: int | None

    def rounds_per_pass(self, rows: int, workers: int) -> int:
        batches = math.ceil(rows / (workers * self.batch_size))
        if self.local_steps is None:
            return min(batches, _MAX_ROUNDS_PER_PASS)
        return math.ceil(batches / self.local_steps)


class PassLearner:
    """Runs the passes, and now and then takes a snapshot of the tables to recover from.

    `values` and `costs` hold the last snapshot, which is the result once `learn` has finished.
    """

    def __init__(
        self, values: dict[str, np.ndarray], schedule: Schedule, rows: int, total_weight: float
    ) -> None:
        self.values = values
        self.costs: list[float] = []  # each pass's cost, divided by `total_weight`
        self._schedule, self._rows, self._total_weight = schedule, rows, total_weight

    def learn(self, exchange: Exchange) -> Iterator[Progress]:
        """Go on from the last snapshot, and yield after each pass."""
        write_tables(exchange, self.values)
        costs = self._running_costs = list(self.costs)
        rounds = self._schedule.rounds_per_pass(self._rows, exchange.costs.workers)
        passes, due = self._schedule.passes, time.monotonic() + _SNAPSHOT_SECONDS
        while len(costs) < passes and not self._stops_early(costs):
            if (now := time.monotonic()) >= due:
                self._take_snapshot(exchange)
                due = now + max(_SNAPSHOT_SECONDS, (time.monotonic() - now) / _SNAPSHOT_SHARE)
            cost = sum(run_round(exchange, len(costs), index, rounds) for index in range(rounds))
            costs.append(cost / self._total_weight)
            yield Progress("training", len(costs), passes, costs[-1])
        self._take_snapshot(exchange)

    def snapshot(self) -> Message:
        return {}  # Shards have no state to restore.

    def state(self, exchange: Exchange) -> Message:
        self._take_snapshot(exchange)
        return with_prefix("table", self.values) | {"costs": np.array(self.costs)}

    def resume(self, state: Message) -> None:
        self.values, self.costs = under_prefix("table", state), state["costs"].tolist()

    def _stops_early(self, costs: Sequence[float]) -> bool:
        return False

    def _take_snapshot(self, exchange: Exchange) -> None:
        self.values, self.costs = read_tables(exchange, *self.values), list(self._running_costs)


def run_round(exchange: Exchange, iteration: int, index: int = 0, slices: int = 1) -> float:
    """Run the steps of one slice of every shard's rows, and return the sum of their costs."""
    this_and_next = np.array([make_slice_id(i % slices, slices) for i in (index, index + 1)])
    result = exchange.ask({FETCH: this_and_next, "iteration": np.array(iteration)})
    if ERROR in result:
        raise FitError(from_text(result[ERROR]))
    return float(result[COST][0])


def shuffled_order(hashes: np.ndarray) -> np.ndarray:
    """Return an order of the rows that looks random, and depends on the set of rows alone."""
    return np.argsort(mix(number_repeats(hashes)))


@dataclass(frozen=True)
class ServerStrategy(ParallelStrategy):
    """What a transport ships to the workers to run an algorithm that fetches and pushes."""

    algorithm: Algorithm
    tables: Mapping[str, Table]
    batch_size: int
    servers: int | None  # None for one in each worker, or one on the driver if they live there
    servers_on_driver: bool = False  # whether they live there even if the workers could host them

    def lay_out(self, blocks: Iterable, store: Store) -> None:
        self.algorithm.lay_out(blocks, store)

    def shard(self, store: Store) -> StepShard:
        return StepShard(self.algorithm, self.tables, self.batch_size, store)

    def sharing(self, workers: int) -> Sharing:
        in_workers = 0 if self.servers_on_driver else self.servers or workers
        return Sharing(in_workers, self.servers or 1)

    def reducer(self, share: int, shares: int) -> Server:
        return Server(self.tables, share, shares)

    @staticmethod
    def merge(total: Message, other: Message) -> Message:
        """Add up two messages' reports, and their rows by key. The first one's error wins."""
        errors = [part.pop(ERROR) for part in (total, other) if ERROR in part]
        merged = {ERROR: errors[0]} if errors else {}
        report = add_into(under_prefix(REPORT, total), under_prefix(REPORT, other))
        merged |= with_prefix(REPORT, report)
        for table in [name.removesuffix(f".{KEYS}") for name in total if name.endswith(f".{KEYS}")]:
            rows = merge_rows(under_prefix(table, total), under_prefix(table, other))
            merged |= with_prefix(table, rows)
        return merged

    def cut(self, request: Message, message: Message, shares: int) -> list[Message]:
        """Give each server its range of the keys, and a copy of what belongs to no table."""
        rest = {name: a for name, a in message.items() if name.split(".")[0] not in self.tables}
        parts = [{name: array.copy() for name, array in rest.items()} for _ in range(shares)]
        for name, table in self.tables.items():
            ranges = table.split(under_prefix(name, message), shares)
            for part, rows in zip(parts, ranges, strict=True):
                part |= with_prefix(name, rows)
        return parts

    def combine(self, results: list[Message]) -> Message:
        """Join the ranges of the tables that were read. All servers have the same report."""
        if len(results) == 1:
            return results[0]
        read = [name for name in results[0] if name.endswith(f".{VALUES}")]
        return results[0] | {name: np.concatenate([r[name] for r in results]) for name in read}
