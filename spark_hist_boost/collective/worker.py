"""Workers and reducers as every transport runs them.

A `Worker` is one task's shards, one for each of its CPUs, which answer as one. The reducers are
either all on the driver (`DriverReducers`), or *colocated*: one in each of the first workers, which
then exchange fetches and answers directly (`PeerWorker`).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, ThreadPoolExecutor, wait
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from spark_hist_boost.collective.communicator import Communicator, SendReceive
from spark_hist_boost.collective.message import Merge, Message, add_into, size_of, with_prefix
from spark_hist_boost.collective.roles import (
    FETCH,
    FETCHED,
    ROW_CHECKSUM,
    SENT,
    Block,
    ParallelStrategy,
    Shard,
    Store,
)


class Worker:
    """Runs a shard for each store, each in a thread, and merges their answers."""

    def __init__(self, strategy: ParallelStrategy, stores: Sequence[Store]) -> None:
        self._strategy = strategy
        self._row_checksum = stores[0][ROW_CHECKSUM]
        self._shards = [strategy.shard(store) for store in stores]

    @classmethod
    def build(cls, strategy: ParallelStrategy, blocks: Iterable, stores: Sequence[Store]) -> Self:
        """Divide the blocks among the stores, and return the worker that runs on them."""
        row_checksum = np.zeros(2, np.uint64)

        def counted() -> Iterator[Block]:
            for block in blocks:
                np.add(row_checksum, block.row_checksum, out=row_checksum)
                yield block

        if len(stores) == 1:
            strategy.lay_out(counted(), stores[0])
        else:
            split = [block.hash_partition(len(stores), salt=1) for block in counted()]
            for thread, store in enumerate(stores):
                strategy.lay_out((parts[thread] for parts in split), store)
        stores[0][ROW_CHECKSUM] = row_checksum  # Written last, it marks the stores as complete.
        return cls(strategy, stores)

    @classmethod
    def in_memory(cls, strategy: ParallelStrategy, blocks: Iterable[Block], threads: int) -> Self:
        return cls.build(strategy, blocks, [{} for _ in range(threads)])

    def link(self, communicators: Sequence[Communicator]) -> None:
        """Give each shard its communicator."""
        self._shards = list(map(self._strategy.linked, self._shards, communicators))

    def restore(self, snapshot: Message) -> None:
        self._map(lambda shard: shard.restore(snapshot))

    def wants(self, fetch_id: int) -> Message:
        return reduce(self._strategy.merge, self._map(lambda shard: shard.wants(fetch_id)))

    def fetch(self, request: Message, serve: Callable[[Message], Message]) -> Message:
        """Return the request, together with whatever it has the shards fetch from `serve`."""
        if FETCH not in request:
            return request
        return request | with_prefix(FETCHED, serve(self.wants(int(request[FETCH][0]))))

    def answer(self, request: Message) -> Message:
        answers = self._map(lambda shard: shard.answer(request))
        return reduce(self._strategy.merge, answers) | {ROW_CHECKSUM: self._row_checksum.copy()}

    def _map(self, work: Callable[[Shard], Any]) -> list:
        threads = ThreadPoolExecutor(len(self._shards))
        try:
            return map_in_threads(threads, work, self._shards)
        finally:
            threads.shutdown(wait=False)


class DriverReducers:
    """All reducers, on the driver, behind the interface of one."""

    def __init__(self, strategy: ParallelStrategy, workers: int) -> None:
        shares = strategy.sharing(workers).on_driver
        self._strategy = strategy
        self._reducers = [strategy.reducer(share, shares) for share in range(shares)]

    def serve(self, keys: Message) -> Message:
        served = (reducer.serve(part) for reducer, part in self._cut({}, keys))
        return reduce(self._strategy.merge, served)

    def reduce(self, request: Message, answers: Iterable[Message]) -> Message:
        """Return a round's result from the answers, which come in the workers' order."""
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


class PeerWorker:
    """A worker that sends its fetches and answers to its peers, and may hold a reducer."""

    def __init__(
        self, strategy: ParallelStrategy, worker: Worker, rank: int, count: int, link: SendReceive
    ) -> None:
        self._strategy, self._worker, self._send_receive = strategy, worker, link
        self._rank, self._count = rank, count
        self._shares = colocated_reducers(strategy, count)
        self._reducer = strategy.reducer(rank, self._shares) if rank < self._shares else None

    def run_round(self, request: Message) -> Message:
        """Take part in one round, and return this worker's input to `combine_peer_results`."""
        self._sent = 0
        answer = self._worker.answer(self._worker.fetch(request, self._serve))
        row_checksum = answer.pop(ROW_CHECKSUM)
        parts = self._all_to_all(self._strategy.cut(request, answer, self._shares))
        del answer
        result = {}
        if self._reducer is not None:
            result = self._reducer.reduce(request, reduce(self._strategy.merge, parts))
        return result | {ROW_CHECKSUM: row_checksum, SENT: np.array(self._sent)}

    def consult(self, part: Message) -> Message:
        assert self._reducer is not None
        return self._reducer.consult(part)

    def _serve(self, keys: Message) -> Message:
        asked = self._all_to_all(self._strategy.cut({}, keys, self._shares))
        replies = [] if self._reducer is None else list(map(self._reducer.serve, asked))
        return reduce(self._strategy.merge, self._all_to_all(replies)[: self._shares])

    def _all_to_all(self, parts: list[Message]) -> list[Message]:
        """Send part i to worker i, and return each worker's part for this one."""
        outgoing = {rank: parts[rank] if rank < len(parts) else {} for rank in range(self._count)}
        kept = outgoing.pop(self._rank)
        self._sent += sum(map(size_of, outgoing.values()))
        received = self._send_receive(outgoing, outgoing.keys())
        return [received.get(rank, kept) for rank in range(self._count)]


def colocated_reducers(strategy: ParallelStrategy, workers: int) -> int:
    """Return how many of the workers would hold a reducer, or 0 if those stay on the driver."""
    return min(strategy.sharing(workers).in_tasks, workers)


def combine_peer_results(strategy: ParallelStrategy, results: list[Message]) -> Message:
    """Return a round's result from the results of all `PeerWorker`s."""
    counts = [{name: result.pop(name) for name in (ROW_CHECKSUM, SENT)} for result in results]
    totals = reduce(add_into, counts)
    return strategy.combine(results[: colocated_reducers(strategy, len(results))]) | totals


def merge_answers(merge: Merge, total: Message, answer: Message) -> Message:
    """Merge two workers' answers by their strategy's `merge`. Both are consumed."""
    checksums = [{ROW_CHECKSUM: message.pop(ROW_CHECKSUM)} for message in (total, answer)]
    return merge(total, answer) | add_into(*checksums)


def map_in_threads(threads: Executor, work: Callable[[Any], Any], items: Sequence) -> list:
    """Map in parallel. The first failure is raised at once, since other threads may wait for it."""
    if len(items) == 1:
        return [work(items[0])]
    futures = [threads.submit(work, item) for item in items]
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]
