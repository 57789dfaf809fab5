"""The `driver` transport: a round is a function call, or one for each of a few threads."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from spark_hist_boost.collective.communicator import Communicator, Network, Team, memory_file
from spark_hist_boost.collective.message import Message, size_of
from spark_hist_boost.collective.reducers import DriverReducers, Host, combine_hosted, hosted_shares
from spark_hist_boost.collective.roles import Block, Costs, ParallelStrategy, Snapshot
from spark_hist_boost.collective.worker import Worker, side_by_side

_POLL_SECONDS = 0.1


class LocalTransport:
    """Its workers and reducers are placed as under `resident`, and bytes are counted likewise."""

    name = "driver"

    def __init__(
        self, blocks: Iterable[Block], threads: int = 1, hosts: int = 1, *, can_link: bool = True
    ) -> None:
        """The other arguments make the threads stand in for a cluster."""
        self._blocks, self._host_count, self.post = blocks, hosts, Post()
        self._held, self._threads = ExitStack(), ThreadPoolExecutor(threads)
        self.costs = Costs(1e-4, threads, answer_bytes=64 << 20, can_link=can_link)
        self.bytes_moved = self.bytes_to_driver = 0

    def start(self, strategy: ParallelStrategy, snapshot: Snapshot) -> None:
        count, self._strategy = self.costs.workers, strategy
        self._workers, self._hosts = self._deal(strategy, count), []
        if self.costs.can_link and strategy.sharing(count).linked:
            for worker, communicator in zip(self._workers, self._communicators(), strict=True):
                worker.link([communicator])
        state = snapshot()
        self._on_each(lambda worker: worker.restore(state), self._workers)
        if self.costs.can_link and count > 1 and hosted_shares(strategy, count):
            self._hosts = [
                Host(strategy, worker, rank, count, partial(self.post.swap, rank))
                for rank, worker in enumerate(self._workers)
            ]
        else:
            self._reducers = DriverReducers(strategy, count)

    def ask(self, request: Message) -> Message:
        self.bytes_moved += size_of(request) * len(self._workers)
        if not self._hosts:
            return self._reducers.reduce(request, self.gather(request))
        results = self._on_each(lambda host: host.take_part(request), self._hosts)
        return combine_hosted(self._strategy, self._received(results))

    def gather(self, request: Message) -> list[Message]:
        """Every worker's answer."""
        asked = [(worker, worker.fetch(request, self._serve)) for worker in self._workers]
        return self._received(self._on_each(lambda pair: Worker.answer(*pair), asked))

    def consult(self, message: Message) -> Message:
        if not self._hosts:
            return self._reducers.consult(message)
        self.bytes_moved += size_of(message)
        parts = self._strategy.cut({}, message, hosted_shares(self._strategy, len(self._hosts)))
        return self._strategy.combine(self._received(list(map(Host.consult, self._hosts, parts))))

    def close(self) -> None:
        with self._held:
            self.post.close()
            self._threads.shutdown()

    def _deal(self, strategy: ParallelStrategy, count: int) -> list[Worker]:
        dealt = [
            block.hash_partition(count, salt=0) if count > 1 else [block] for block in self._blocks
        ]
        return self._on_each(
            lambda rank: Worker.in_memory(strategy, (hands[rank] for hands in dealt), 1),
            range(count),
        )

    def _communicators(self) -> Iterator[Communicator]:
        workers, hosts = self.costs.workers, self._host_count
        for host, members in enumerate(np.array_split(range(workers), hosts)):
            memory = self._held.enter_context(memory_file("hist-boost"))
            for rank in range(len(members)):
                team = Team(rank, len(members), host, hosts, workers, threads=workers)
                network = Network(host, hosts, partial(self.post.swap, host))
                yield Communicator(team, memory, network, self.post.check)

    def _serve(self, keys: Message) -> Message:
        served = self._reducers.serve(*self._received([keys]))
        self.bytes_moved += size_of(served)
        return served

    def _received(self, messages: list[Message]) -> list[Message]:
        size = sum(map(size_of, messages))
        self.bytes_moved += size
        self.bytes_to_driver += size
        return messages

    def _on_each(self, work: Callable[[Any], Any], items: Sequence) -> list:
        return side_by_side(self._threads, work, items)


class Post:
    """Messages between threads. Once it is closed, no thread is left waiting."""

    def __init__(self) -> None:
        self._boxes: dict[tuple[int, int], queue.SimpleQueue[Message]] = {}
        self._closed = threading.Event()
        self.sent: dict[int, int] = defaultdict(int)  # how many messages, by sender

    def swap(
        self, rank: int, messages: dict[int, Message], senders: Iterable[int]
    ) -> dict[int, Message]:
        self.sent[rank] += len(messages)
        for receiver, message in messages.items():
            self._box(rank, receiver).put({name: array.copy() for name, array in message.items()})
        return {sender: self._wait(self._box(sender, rank)) for sender in senders}

    def check(self) -> None:
        if self._closed.is_set():
            raise ConnectionAbortedError("another worker failed")

    def close(self) -> None:
        self._closed.set()

    def _box(self, sender: int, receiver: int) -> queue.SimpleQueue[Message]:
        return self._boxes.setdefault((sender, receiver), queue.SimpleQueue())

    def _wait(self, box: queue.SimpleQueue[Message]) -> Message:
        while True:
            with suppress(queue.Empty):
                return box.get(timeout=_POLL_SECONDS)
            self.check()
