"""One task's shards, one for each of its CPUs, answering as one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, ThreadPoolExecutor, wait
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from spark_hist_boost.collective.communicator import Communicator
from spark_hist_boost.collective.message import Merge, Message, add_into, with_prefix
from spark_hist_boost.collective.roles import FETCH, FETCHED, Block, ParallelStrategy, Shard, Store

ROW_CHECKSUM = "row_checksum"  # in every answer: which rows it covers

Serve = Callable[[Message], Message]
Result = TypeVar("Result")


def lay_out(strategy: ParallelStrategy, blocks: Iterable[Block], stores: Sequence[Store]) -> None:
    """Fill one store for each thread. The first store's tally is written last, as the seal."""
    row_checksum = np.zeros(2, np.uint64)

    def counted() -> Iterator[Block]:
        for block in blocks:
            np.add(row_checksum, block.row_checksum, out=row_checksum)
            yield block

    if len(stores) == 1:
        strategy.lay_out(counted(), stores[0])
    else:
        dealt = [block.hash_partition(len(stores), salt=1) for block in counted()]
        for hand, store in enumerate(stores):
            strategy.lay_out((hands[hand] for hands in dealt), store)
    stores[0][ROW_CHECKSUM] = row_checksum


def merge_answers(merge: Merge, total: Message, answer: Message) -> Message:
    """Merge two workers' answers by their strategy's `merge`. Both are consumed."""
    row_checksum = add_into(
        {ROW_CHECKSUM: total.pop(ROW_CHECKSUM)}, {ROW_CHECKSUM: answer.pop(ROW_CHECKSUM)}
    )
    return merge(total, answer) | row_checksum


def side_by_side(threads: Executor, work: Callable[[Any], Result], items: Sequence) -> list[Result]:
    """The first failure is raised at once, since the other threads may be waiting for that one."""
    if len(items) == 1:
        return [work(items[0])]
    futures = [threads.submit(work, item) for item in items]
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]


class Worker:
    def __init__(self, strategy: ParallelStrategy, stores: Sequence[Store]) -> None:
        self._strategy = strategy
        self._row_checksum = stores[0][ROW_CHECKSUM]
        self._shards = [strategy.shard(store) for store in stores]

    @classmethod
    def in_memory(
        cls, strategy: ParallelStrategy, blocks: Iterable[Block], threads: int
    ) -> "Worker":
        stores: list[Message] = [{} for _ in range(threads)]
        lay_out(strategy, blocks, stores)
        return cls(strategy, stores)

    def link(self, communicators: Sequence[Communicator]) -> None:
        """One for each shard."""
        self._shards = list(map(self._strategy.linked, self._shards, communicators))

    def restore(self, snapshot: Message) -> None:
        self._on_each(lambda shard: shard.restore(snapshot))

    def wants(self, ticket: int) -> Message:
        return reduce(self._strategy.merge, self._on_each(lambda shard: shard.wants(ticket)))

    def fetch(self, request: Message, serve: Serve) -> Message:
        """The request, with whatever it has the shards fetch."""
        if FETCH not in request:
            return request
        return request | with_prefix(FETCHED, serve(self.wants(int(request[FETCH][0]))))

    def answer(self, request: Message) -> Message:
        answers = self._on_each(lambda shard: shard.answer(request))
        return reduce(self._strategy.merge, answers) | {ROW_CHECKSUM: self._row_checksum.copy()}

    def _on_each(self, work: Callable[[Shard], Result]) -> list[Result]:
        threads = ThreadPoolExecutor(len(self._shards))
        try:
            return side_by_side(threads, work, self._shards)
        finally:
            threads.shutdown(wait=False)
