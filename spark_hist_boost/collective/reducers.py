"""Where the reducers live: all on the driver, or one in each of the first workers."""

from collections.abc import Iterable
from functools import partial, reduce

import numpy as np

from spark_hist_boost.collective.communicator import Swap
from spark_hist_boost.collective.message import Message, add_into, size_of
from spark_hist_boost.collective.roles import SENT, ParallelStrategy
from spark_hist_boost.collective.worker import ROW_CHECKSUM, Worker, merge_answers


class DriverReducers:
    def __init__(self, strategy: ParallelStrategy, workers: int) -> None:
        shares = strategy.sharing(workers).on_driver
        self._strategy = strategy
        self._reducers = [strategy.reducer(share, shares) for share in range(shares)]

    def serve(self, keys: Message) -> Message:
        served = (reducer.serve(part) for reducer, part in self._cut({}, keys))
        return reduce(self._strategy.merge, served)

    def reduce(self, request: Message, answers: Iterable[Message]) -> Message:
        """`answers` come in the workers' order."""
        merged = reduce(partial(merge_answers, self._strategy.merge), answers)
        row_checksum = merged.pop(ROW_CHECKSUM)
        results = [reducer.reduce(request, part) for reducer, part in self._cut(request, merged)]
        return self._strategy.combine(results) | {ROW_CHECKSUM: row_checksum}

    def consult(self, message: Message) -> Message:
        replies = [reducer.consult(part) for reducer, part in self._cut({}, message)]
        return self._strategy.combine(replies)

    def _cut(self, request: Message, message: Message) -> Iterable:
        parts = self._strategy.cut(request, message, len(self._reducers))
        return zip(self._reducers, parts, strict=True)


def hosted_shares(strategy: ParallelStrategy, workers: int) -> int:
    """How many of these workers would host a reducer. 0 if the reducers stay on the driver."""
    return min(strategy.sharing(workers).in_tasks, workers)


class Host:
    """A worker that exchanges fetches and answers with its peers, and may host a reducer."""

    def __init__(
        self, strategy: ParallelStrategy, worker: Worker, rank: int, workers: int, swap: Swap
    ):
        self._strategy, self._worker, self._swap_all = strategy, worker, swap
        self._rank, self._workers, self._shares = rank, workers, hosted_shares(strategy, workers)
        self._reducer = strategy.reducer(rank, self._shares) if rank < self._shares else None
        self._sent = 0

    def take_part(self, request: Message) -> Message:
        """One round. The result is for `combine_hosted`."""
        self._sent = 0
        answer = self._worker.answer(self._worker.fetch(request, self._serve))
        row_checksum = answer.pop(ROW_CHECKSUM)
        parts = self._swap(self._strategy.cut(request, answer, self._shares))
        del answer
        result = {}
        if self._reducer is not None:
            result = self._reducer.reduce(request, reduce(self._strategy.merge, parts))
        return result | {ROW_CHECKSUM: row_checksum, SENT: np.array(self._sent)}

    def consult(self, part: Message) -> Message:
        assert self._reducer is not None
        return self._reducer.consult(part)

    def _serve(self, keys: Message) -> Message:
        asked = self._swap(self._strategy.cut({}, keys, self._shares))
        served = self._swap([] if self._reducer is None else list(map(self._reducer.serve, asked)))
        return reduce(self._strategy.merge, served[: self._shares])

    def _swap(self, parts: list[Message]) -> list[Message]:
        """Gives part i to worker i, and returns each worker's part for this one."""
        self._sent += sum(size_of(part) for rank, part in enumerate(parts) if rank != self._rank)
        outgoing = dict(enumerate(parts + [{}] * (self._workers - len(parts))))
        own = outgoing.pop(self._rank)
        received = self._swap_all(outgoing, outgoing.keys())
        return [received.get(rank, own) for rank in range(self._workers)]


def combine_hosted(strategy: ParallelStrategy, results: list[Message]) -> Message:
    """A round's result from every host's."""
    sums = reduce(
        add_into, [{name: own.pop(name) for name in (ROW_CHECKSUM, SENT)} for own in results]
    )
    return strategy.combine(results[: hosted_shares(strategy, len(results))]) | sums
