"""The `driver` transport: all workers are threads of this process, and a round is a function call.

Workers are linked as under `resident`, and bytes are counted in the same way. So tests and
benchmarks also use it to stand in for a cluster.
"""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from spark_hist_boost.collective.channel import POLL_SECONDS
from spark_hist_boost.collective.communicator import Communicator, Network, Team, memory_file
from spark_hist_boost.collective.message import Message, size_of
from spark_hist_boost.collective.roles import Block, Costs, ParallelStrategy, Snapshot, Transport
from spark_hist_boost.collective.worker import DriverReducer, Worker, divide, map_in_threads


class LocalTransport(Transport):
    """Runs a worker in each thread. `hosts` and `can_link` make the threads imitate a cluster."""

    name = "driver"

    def __init__(
        self, blocks: Iterable[Block], threads: int = 1, hosts: int = 1, *, can_link: bool = True
    ) -> None:
        self._blocks, self._hosts = blocks, hosts
        self._files, self._threads = ExitStack(), ThreadPoolExecutor(threads)
        self.post = Mailboxes()
        self.costs = Costs(1e-4, threads, answer_bytes=64 << 20, can_link=can_link)
        self.bytes_moved = self.bytes_to_driver = 0

    def start(self, strategy: ParallelStrategy, snapshot: Snapshot) -> None:
        self._strategy, self._reducer = strategy, DriverReducer(strategy, self.costs)
        self._workers = self._build_workers(strategy, self.costs.workers)
        if self.costs.can_link:
            for worker, communicator in zip(self._workers, self._communicators(), strict=True):
                worker.link([communicator])
        state = snapshot()
        self._map(lambda worker: worker.restore(state), self._workers)

    def ask(self, request: Message) -> Message:
        return self._reducer.reduce(request, self.gather(request))

    def gather(self, request: Message) -> list[Message]:
        """Return every worker's answer."""
        parts = divide(request, len(self._workers))
        self.bytes_moved += sum(map(size_of, parts))
        asked = [
            (worker, worker.fetch(part, self._serve))
            for worker, part in zip(self._workers, parts, strict=True)
        ]
        return self._counted(self._map(lambda pair: Worker.answer(*pair), asked))

    def consult(self, message: Message) -> Message:
        return self._reducer.consult(message)

    def close(self) -> None:
        with self._files:
            self.post.close()
            self._threads.shutdown()

    def _build_workers(self, strategy: ParallelStrategy, count: int) -> list[Worker]:
        """Hash-partition the blocks among `count` new workers."""
        split = [
            block.hash_partition(count, salt=0) if count > 1 else [block] for block in self._blocks
        ]
        return self._map(
            lambda rank: Worker.in_memory(strategy, (parts[rank] for parts in split), 1),
            range(count),
        )

    def _communicators(self) -> Iterator[Communicator]:
        workers, hosts = self.costs.workers, self._hosts
        for host, members in enumerate(np.array_split(range(workers), hosts)):
            memory = self._files.enter_context(memory_file("hist-boost"))
            for rank in range(len(members)):
                team = Team(rank, len(members), host, hosts, workers, threads=workers)
                network = Network(host, hosts, partial(self.post.send_receive, host))
                yield Communicator(team, memory, network, self.post.check)

    def _serve(self, keys: Message) -> Message:
        served = self._reducer.serve(*self._counted([keys]))
        self.bytes_moved += size_of(served)
        return served

    def _counted(self, to_driver: list[Message]) -> list[Message]:
        size = sum(map(size_of, to_driver))
        self.bytes_moved += size
        self.bytes_to_driver += size
        return to_driver

    def _map(self, work: Callable[[Any], Any], items: Sequence) -> list:
        return map_in_threads(self._threads, work, items)


class Mailboxes:
    """Queues that carry messages between threads, in place of sockets. `close` ends every wait."""

    def __init__(self) -> None:
        self._queues: dict[tuple[int, int], queue.SimpleQueue[Message]] = {}
        self._closed = threading.Event()
        self.sent: dict[int, int] = defaultdict(int)  # the number of messages, by sender

    def send_receive(
        self, rank: int, outgoing: dict[int, Message], senders: Iterable[int]
    ) -> dict[int, Message]:
        self.sent[rank] += len(outgoing)
        for receiver, message in outgoing.items():
            self._queue(rank, receiver).put({name: array.copy() for name, array in message.items()})
        return {sender: self._receive(sender, rank) for sender in senders}

    def check(self) -> None:
        if self._closed.is_set():
            raise ConnectionAbortedError("another worker failed")

    def close(self) -> None:
        self._closed.set()

    def _queue(self, sender: int, receiver: int) -> queue.SimpleQueue[Message]:
        return self._queues.setdefault((sender, receiver), queue.SimpleQueue())

    def _receive(self, sender: int, receiver: int) -> Message:
        while True:
            with suppress(queue.Empty):
                return self._queue(sender, receiver).get(timeout=POLL_SECONDS)
            self.check()
