"""The driver's side of the parameter server: passes over the rows, each made of rounds.

In a round, every worker fetches the keys of one slice of its rows, runs the steps of that slice,
and pushes their changes. The servers apply the pushes once all have arrived. `PassLearner` asks for
the rounds, and `ServerStrategy` tells a transport how to make the shards and the servers. Linked
workers hold the servers (`routing.py`). For other workers there is one server, on the driver.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.collective.communicator import Communicator
from spark_hist_boost.collective.message import (
    Message,
    add_into,
    from_text,
    size_of,
    under_prefix,
    with_prefix,
)
from spark_hist_boost.collective.roles import (
    DIVIDED,
    FETCH,
    SENT,
    Exchange,
    ParallelStrategy,
    Shard,
    Store,
)
from spark_hist_boost.data.hashing import mix, number_repeats
from spark_hist_boost.errors import FitError
from spark_hist_boost.progress import Progress
from spark_hist_boost.ps.client import COST, ERROR, SLICE, Algorithm, StepShard, make_slice_id
from spark_hist_boost.ps.routing import Router, ServingShard
from spark_hist_boost.ps.tables import (
    ALL_KEYS,
    KEYS,
    READ,
    REPORT,
    VALUES,
    Server,
    Span,
    Table,
    merge_tables,
)

_WRITE_BYTES = 8 << 20  # how much of the tables the driver sends in one message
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


class SnapshotTimer:
    """Spaces out a learner's snapshots, so that they take a small share of the time."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _SNAPSHOT_SECONDS

    def take_if_due(self, take: Callable[[], object]) -> None:
        if (now := time.monotonic()) >= self._due:
            take()
            self._due = now + max(_SNAPSHOT_SECONDS, (time.monotonic() - now) / _SNAPSHOT_SHARE)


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
        passes, timer = self._schedule.passes, SnapshotTimer()
        while len(costs) < passes and not self._stops_early(costs):
            timer.take_if_due(lambda: self._take_snapshot(exchange))
            results = (run_round(exchange, len(costs), index, rounds) for index in range(rounds))
            cost = sum(float(result[COST][0]) for result in results)
            costs.append(cost / self._total_weight)
            yield Progress("training", len(costs), passes, costs[-1])
        self.finish(exchange)

    def finish(self, exchange: Exchange) -> None:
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


def run_round(
    exchange: Exchange,
    iteration: int,
    index: int = 0,
    slices: int = 1,
    command: Message | None = None,
) -> Message:
    """Run the steps of one slice of every shard's rows, and return the summed reports.

    The servers are consulted with the `command` first. For linked workers that is no extra trip.
    """
    this_and_next = np.array([make_slice_id(i % slices, slices) for i in (index, index + 1)])
    request = {SLICE: np.array(this_and_next[0]), "iteration": np.array(iteration)}
    if exchange.costs.can_link:
        result = exchange.ask(request | (command or {}))
    else:
        result = exchange.consult(command or {}) | exchange.ask(request | {FETCH: this_and_next})
    if ERROR in result:
        raise FitError(from_text(result[ERROR]))
    return result


def write_tables(exchange: Exchange, values: Mapping[str, np.ndarray]) -> None:
    """Fill the tables of new servers. Those hold zeros, so only other rows travel."""
    parts = size_of(dict(values)) // _WRITE_BYTES + 1
    for part in range(parts):
        rows: Message = {}
        for name, array in values.items():
            start, stop = (len(array) * edge // parts for edge in (part, part + 1))
            keys = start + np.flatnonzero(array[start:stop].any(axis=tuple(range(1, array.ndim))))
            rows |= {f"{name}.{KEYS}": keys.astype(Table(array.shape).key_type)}
            rows |= {f"{name}.{VALUES}": array[keys]}
        exchange.consult(with_prefix(DIVIDED, rows))


def read_tables(exchange: Exchange, *names: str) -> dict[str, np.ndarray]:
    """Copy whole tables from the servers to the driver."""
    reply = exchange.consult(with_prefix(READ, dict.fromkeys(names, np.empty(0))))
    ranges = {name: under_prefix(f"{READ}.{name}", reply) for name in names}
    return {
        name: np.concatenate([rows[first_key] for first_key in sorted(rows, key=int)])
        for name, rows in ranges.items()
    }


def shuffled_order(hashes: np.ndarray) -> np.ndarray:
    """Return an order of the rows that looks random, and depends on the set of rows alone."""
    return np.argsort(mix(number_repeats(hashes)))


@dataclass(frozen=True)
class ServerStrategy(ParallelStrategy):
    """What a transport ships to the workers to run an algorithm that fetches and pushes."""

    algorithm: Algorithm
    tables: Mapping[str, Table]
    batch_size: int
    servers: int | None  # the most that linked workers hold; None lets `Router` choose

    def lay_out(self, blocks: Iterable, store: Store) -> None:
        self.algorithm.lay_out(blocks, store)

    def shard(self, store: Store) -> StepShard:
        return StepShard(self.algorithm, self.tables, self.batch_size, store)

    def linked(self, shard: Shard, communicator: Communicator) -> Shard:
        router = Router(communicator, self.tables, self.servers)
        return ServingShard(shard, self.server(router.span), router)

    def reducer(self) -> Server:
        return self.server(ALL_KEYS)

    def server(self, span: Span) -> Server:
        return Server(self.tables, span)

    @staticmethod
    def merge(total: Message, other: Message) -> Message:
        """Add up two messages' reports, and their rows by key. The first one's error wins."""
        errors = [part.pop(ERROR) for part in (total, other) if ERROR in part]
        sums = [
            {name: part[name] for name in part if name == SENT or name.startswith(REPORT)}
            for part in (total, other)
        ]
        merged = total | other | add_into(*sums) | merge_tables(total, other)
        return merged | ({ERROR: errors[0]} if errors else {})
