"""Which shard and which `SplitFinder` a fit gets, and where its boosting loop runs.

Workers that can reach each other are *linked*: each runs the loop itself (`_BoostingShard`), and a
round brings the driver a number of outcomes. Otherwise the driver runs it (`booster_on_driver`).
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from spark_hist_boost.collective.communicator import Communicator
from spark_hist_boost.collective.message import Message, under_prefix, with_prefix
from spark_hist_boost.collective.roles import (
    SENT,
    Costs,
    Exchange,
    ParallelStrategy,
    Shard,
    StateLost,
    Store,
    expected,
)
from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.exact.shard import ExactShard
from spark_hist_boost.trees.hist.histogram import add_histograms
from spark_hist_boost.trees.parallel import column, data
from spark_hist_boost.trees.parallel.voting import VOTES, VotingParallel, VotingShard
from spark_hist_boost.trees.train import protocol
from spark_hist_boost.trees.train.booster import Booster, Shards, SplitFinder, Start
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.history import History
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import OUTCOMES, Outcome
from spark_hist_boost.trees.train.shard import CpuShard, TreeShard

COUNT = "count"  # in a request to linked shards: how many outcomes are wanted

_HOP_SECONDS = 5e-4  # what a batch costs for each hop by TCP
_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class TreeStrategy(ParallelStrategy):
    """The picklable recipe from which workers make their shards."""

    problem: Problem

    def lay_out(self, blocks: Iterable, store: Store) -> None:
        lay_out = column.lay_out if self.problem.settings.by_column else data.lay_out
        lay_out(self.problem, blocks, store)

    def shard(self, store: Store) -> TreeShard:
        problem = self.problem
        if problem.settings.exact:
            return ExactShard(problem, store)
        if problem.settings.by_column:
            return column.ColumnShard(problem, store)
        kind = VotingShard if problem.settings.votes else CpuShard
        return kind(problem, store, problem.layout)

    def linked(self, shard: Shard, communicator: Communicator) -> Shard:
        assert isinstance(shard, TreeShard)
        return _BoostingShard(self.problem, shard, communicator)

    @staticmethod
    def merge(total: Message, other: Message) -> Message:
        merged = protocol.merge_reports(total, other)
        if "info" in total:  # Only the column learner's shards answer with split info.
            return merged | column.merge_splits(total, other)
        if VOTES in total:
            merged[VOTES] = np.concatenate([total.pop(VOTES), other.pop(VOTES)])
        return add_histograms(total, other) | merged


def booster_on_driver(problem: Problem, exchange: Exchange) -> Booster:
    """Return a booster that sends each request as a round."""
    # Only the driver can keep histograms, since a shard may be built anew for any round.
    local_search = _local_search(problem)
    pool_bytes = 0 if local_search else problem.settings.max_memory_in_mb << 20
    grower = Grower(problem, exchange.costs, pool_bytes)
    shards = Shards(grower, lambda request: exchange.ask(request.packed()))
    finder = local_search or data.SumOnDriver
    return Booster(problem, grower, shards, finder(problem, grower, shards))


def _booster_on_worker(problem: Problem, shard: TreeShard, communicator: Communicator) -> Booster:
    """Return a booster whose requests go to its own shard, with an allreduce of the answers."""
    team, merge = communicator.team, TreeStrategy.merge
    hops = 2 * math.ceil(math.log2(team.hosts))
    budget = shard.budget(team.threads).agreed(communicator)
    seconds = shard.batch_seconds + budget.sweep_seconds + _HOP_SECONDS * hops
    costs = Costs(seconds, team.workers, max(_BATCH_BYTES, budget.sweep_bytes))
    grower = Grower(problem, costs, budget.pool_bytes)
    shards = Shards(grower, lambda request: communicator.allreduce(shard.respond(request), merge))
    if local_search := _local_search(problem):
        return Booster(problem, grower, shards, local_search(problem, grower, shards))
    finder = data.DataParallel(problem, grower, shards, shard, communicator)
    return Booster(problem, grower, shards, finder)


def _local_search(problem: Problem) -> type[SplitFinder] | None:
    """Return the finder of a fit whose shards search their own histograms, or else None."""
    if problem.settings.by_column:
        return column.ColumnParallel
    return VotingParallel if problem.settings.votes else None


class _BoostingShard(Shard):
    """Runs the boosting loop with its peers. The first of them tells the driver the outcomes."""

    def __init__(self, problem: Problem, shard: TreeShard, communicator: Communicator) -> None:
        self._problem, self._shard, self._communicator = problem, shard, communicator

    def restore(self, snapshot: Message) -> None:
        self._shard.restore(snapshot)
        booster = _booster_on_worker(self._problem, self._shard, self._communicator)
        start = Start(**under_prefix("start", snapshot))
        self._outcomes = booster.outcomes(start, History.unpacked(snapshot).updates)

    def answer(self, request: Message) -> Message:
        team, network = self._communicator.team, self._communicator.network
        sent_before, answer = network.bytes_sent, Message()
        try:
            for number, outcome in enumerate(islice(self._outcomes, int(request[COUNT]))):
                if team.host == team.rank == 0:
                    answer |= with_prefix(f"{OUTCOMES}.{number}", outcome.packed())
        except InputError as error:
            answer = protocol.error_report(error)
        return answer | {SENT: np.array(network.bytes_sent - sent_before)}


def outcomes_in(result: Message, count: int, problem: Problem) -> Iterator[Outcome]:
    """Unpack and check the outcomes that linked workers have sent."""
    protocol.raise_reported_error(result)
    for number in range(count):
        try:
            outcome = Outcome.unpacked(under_prefix(f"{OUTCOMES}.{number}", result))
        except (KeyError, TypeError, ValueError) as error:
            raise StateLost(f"a worker sent no whole trees: {error!r}") from error
        splits = int(np.count_nonzero(outcome.nodes["column"] >= 0))
        metrics = problem.validation.metrics if problem.validation else []
        expected(outcome.masks, np.uint8, (splits, problem.layout.mask_bytes))
        expected(outcome.figures, np.float64, (1 + len(metrics),))
        yield outcome
