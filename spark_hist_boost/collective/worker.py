"""Workers, and the driver's end of their rounds, as every transport runs them.

A `Worker` is one task's shards, one for each of its CPUs, which answer as one. `DriverReducer`
serves the workers' fetches and turns their answers into a round's result.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, ThreadPoolExecutor, wait
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from spark_hist_boost.arena import Spool
from spark_hist_boost.collective.communicator import Communicator
from spark_hist_boost.collective.message import Merge, Message, add_into, with_prefix
from spark_hist_boost.collective.roles import (
    DIVIDED,
    FETCH,
    FETCHED,
    ROW_CHECKSUM,
    Block,
    Costs,
    DictStore,
    ParallelStrategy,
    Reducer,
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
            spools = [Spool(store.arena) for store in stores]
            for block in counted():
                for spool, part in zip(spools, block.hash_partition(len(stores), 1), strict=True):
                    spool.append(part)
            for spool, store in zip(spools, stores, strict=True):
                strategy.lay_out(spool.drain(), store)
        stores[0][ROW_CHECKSUM] = row_checksum  # Written last, it marks the stores as complete.
        return cls(strategy, stores)

    @classmethod
    def in_memory(cls, strategy: ParallelStrategy, blocks: Iterable[Block], threads: int) -> Self:
        return cls.build(strategy, blocks, [DictStore() for _ in range(threads)])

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
        parts = dict(zip(self._shards, divide(request, len(self._shards)), strict=True))
        answers = self._map(lambda shard: shard.answer(parts[shard]))
        return reduce(self._strategy.merge, answers) | {ROW_CHECKSUM: self._row_checksum.copy()}

    def _map(self, work: Callable[[Shard], Any]) -> list:
        threads = ThreadPoolExecutor(len(self._shards))
        try:
            return map_in_threads(threads, work, self._shards)
        finally:
            threads.shutdown(wait=False)


class DriverReducer:
    """The strategy's reducer, or for linked workers one that passes their merged answers on."""

    def __init__(self, strategy: ParallelStrategy, costs: Costs) -> None:
        self._merge = partial(merge_answers, strategy.merge)
        self._reducer = Reducer() if costs.can_link else strategy.reducer()
        self.serve, self.consult = self._reducer.serve, self._reducer.consult

    def reduce(self, request: Message, answers: Iterable[Message]) -> Message:
        """Return a round's result from the answers, which come in the workers' order."""
        merged = reduce(self._merge, answers)
        row_checksum = merged.pop(ROW_CHECKSUM)
        return self._reducer.reduce(request, merged) | {ROW_CHECKSUM: row_checksum}


def divide(request: Message, count: int) -> list[Message]:
    """Return the request for each of `count` receivers, with its own rows of what is `DIVIDED`."""
    names = [name for name in request if name.startswith(DIVIDED)]
    pieces = {name: np.array_split(request[name], count) for name in names}
    return [request | {name: pieces[name][part] for name in names} for part in range(count)]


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
