"""The recipe that transports ship to workers, and the choice of where the boosting loop runs."""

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
    Sharing,
    StateLost,
    Store,
    expected,
)
from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.exact.shard import ExactShard
from spark_hist_boost.trees.hist.histogram import add_histograms
from spark_hist_boost.trees.parallel import column, data
from spark_hist_boost.trees.parallel.voting import VOTES, Voting, VotingShard
from spark_hist_boost.trees.train.booster import Booster, Shards, SplitFinder, Start
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import (
    OUTCOMES,
    Outcome,
    fault_report,
    merge_reports,
    raise_fault,
)
from spark_hist_boost.trees.train.shard import TreeShard

COUNT = "count"  # in a request to linked shards: how many outcomes

_PYTHON_SECONDS = 5e-4  # what a batch costs if it passes through Python, and for each hop by TCP
_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class TreeStrategy(ParallelStrategy):
    problem: Problem

    def lay_out(self, blocks: Iterable, store: Store) -> None:
        (column if self.problem.settings.by_column else data).lay_out(self.problem, blocks, store)

    def shard(self, store: Store) -> TreeShard:
        settings = self.problem.settings
        if settings.by_column:
            return (ExactShard if settings.exact else column.ColumnShard)(self.problem, store)
        return (VotingShard if settings.votes else data.DataShard)(self.problem, store)

    def sharing(self, workers: int) -> Sharing:
        return Sharing(linked=True)

    def linked(self, shard: Shard, communicator: Communicator) -> Shard:
        assert isinstance(shard, TreeShard)
        return _BoostingShard(self.problem, shard, communicator)

    @staticmethod
    def merge(total: Message, other: Message) -> Message:
        merged = merge_reports(total, other)
        if column.has_splits(total):
            return merged | column.elect(total, other)
        if VOTES in total:
            merged[VOTES] = np.concatenate([total.pop(VOTES), other.pop(VOTES)])
        return add_histograms(total, other) | merged


def booster_on_driver(problem: Problem, exchange: Exchange) -> Booster:
    """Only the driver has a pool then, since a shard may be built anew for any round."""
    settings = problem.settings
    is_summed_here = not (settings.by_column or settings.votes)
    grower = Grower(problem, exchange.costs, (settings.max_memory_in_mb << 20) * is_summed_here)
    shards = Shards(grower, lambda request: exchange.ask(request.packed()))
    finder = _by_questions(problem, grower, shards) or data.SumOnDriver(problem, grower, shards)
    return Booster(problem, grower, shards, finder)


def _by_questions(problem: Problem, grower: Grower, shards: Shards) -> SplitFinder | None:
    if problem.settings.by_column:
        return column.ColumnParallel(problem, grower, shards)
    return Voting(problem, grower, shards) if problem.settings.votes else None


def _booster_on_worker(problem: Problem, shard: TreeShard, communicator: Communicator) -> Booster:
    team = communicator.team
    hops = math.ceil(math.log2(team.hosts)) * 2 + (not shard.grows_without_python)
    costs = Costs(_PYTHON_SECONDS * hops, team.workers, _BATCH_BYTES)
    grower = Grower(problem, costs, (problem.settings.max_memory_in_mb << 20) // team.threads)
    merge = TreeStrategy.merge
    shards = Shards(grower, lambda request: communicator.allreduce(shard.respond(request), merge))
    finder = _by_questions(problem, grower, shards)
    finder = finder or data.DataParallel(problem, grower, shards, shard, communicator)
    return Booster(problem, grower, shards, finder)


class _BoostingShard(Shard):
    """It runs the boosting loop with its peers. The first of them tells the driver the outcomes."""

    def __init__(self, problem: Problem, shard: TreeShard, communicator: Communicator) -> None:
        self._problem, self._shard, self._communicator = problem, shard, communicator

    def restore(self, snapshot: Message) -> None:
        self._shard.restore(snapshot)
        booster = _booster_on_worker(self._problem, self._shard, self._communicator)
        self._outcomes = booster.outcomes(Start(**under_prefix("start", snapshot)))

    def answer(self, request: Message) -> Message:
        team, network = self._communicator.team, self._communicator.network
        earlier, answer = network.bytes_sent, Message()
        try:
            for place, outcome in enumerate(islice(self._outcomes, int(request[COUNT]))):
                if not (team.host or team.rank):
                    answer |= with_prefix(f"{OUTCOMES}.{place}", outcome.packed())
        except InputError as error:
            answer = fault_report(error)
        return answer | {SENT: np.array(network.bytes_sent - earlier)}


def outcomes_in(result: Message, count: int, problem: Problem) -> Iterator[Outcome]:
    raise_fault(result)
    for place in range(count):
        try:
            outcome = Outcome.unpacked(under_prefix(f"{OUTCOMES}.{place}", result))
        except (KeyError, TypeError, ValueError) as error:
            raise StateLost(f"a worker sent no whole trees: {error!r}") from error
        splits = int(np.count_nonzero(outcome.nodes["column"] >= 0))
        metrics = problem.validation.metrics if problem.validation else []
        expected(outcome.masks, np.uint8, (splits, problem.layout.mask_bytes))
        expected(outcome.figures, np.float64, (1 + len(metrics),))
        yield outcome
