"""The learner that runs an algorithm over all rows, pass after pass."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.collective.message import Message, under_prefix, with_prefix
from spark_hist_boost.collective.roles import Exchange
from spark_hist_boost.data.hashing import mix, number_repeats
from spark_hist_boost.progress import Progress
from spark_hist_boost.servers.server import read_tables, write_tables
from spark_hist_boost.servers.shard import Slice, run_slice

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
