"""The `driver` transport: a round is a function call, or one for each of a few threads."""

import queue
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from spark_hist_boost.collective.message import Message, size_of
from spark_hist_boost.collective.owners import DriverOwners, Host, combine_hosted, hosted_shares
from spark_hist_boost.collective.roles import Block, Costs, Program, Snapshot
from spark_hist_boost.collective.worker import Worker


class LocalTransport:
    """Its workers and owners are placed as under `resident`, and bytes are counted likewise."""

    name = "driver"

    def __init__(self, blocks: Iterable[Block], threads: int = 1) -> None:
        self._blocks = blocks
        self._threads = ThreadPoolExecutor(threads)
        self.costs = Costs(round_seconds=1e-4, workers=threads, answer_bytes=64 << 20)
        self.bytes_moved = self.bytes_to_driver = 0

    def start(self, program: Program, snapshot: Snapshot) -> None:
        count, self._program = self.costs.workers, program
        self._workers = self._deal(program, count)
        state = snapshot()
        self._on_each(lambda worker: worker.restore(state), self._workers)
        self._hosts, self._post = [], _Post(count)
        if count > 1 and hosted_shares(program, count):
            self._hosts = [
                Host(program, worker, rank, count, partial(self._post.swap, rank))
                for rank, worker in enumerate(self._workers)
            ]
        else:
            self._owners = DriverOwners(program, count)

    def ask(self, request: Message) -> Message:
        self.bytes_moved += size_of(request) * len(self._workers)
        if not self._hosts:
            return self._owners.settle(request, self.gather(request))
        results = self._on_each(lambda host: self._post.guard(host, request), self._hosts)
        if self._post.error is not None:
            raise self._post.error
        result, between_hosts = combine_hosted(self._program, self._received(results))
        self.bytes_moved += between_hosts
        return result

    def gather(self, request: Message) -> list[Message]:
        """Every worker's answer."""
        asked = [(worker, worker.fetch(request, self._serve)) for worker in self._workers]
        return self._received(self._on_each(lambda pair: Worker.answer(*pair), asked))

    def consult(self, message: Message) -> Message:
        if not self._hosts:
            return self._owners.consult(message)
        self.bytes_moved += size_of(message)
        parts = self._program.cut({}, message, hosted_shares(self._program, len(self._hosts)))
        return self._program.combine(self._received(list(map(Host.consult, self._hosts, parts))))

    def close(self) -> None:
        self._threads.shutdown()

    def _deal(self, program: Program, count: int) -> list[Worker]:
        dealt = [block.deal(count, salt=0) if count > 1 else [block] for block in self._blocks]
        return self._on_each(
            lambda rank: Worker.in_memory(program, (hands[rank] for hands in dealt), 1),
            range(count),
        )

    def _serve(self, keys: Message) -> Message:
        served = self._owners.serve(*self._received([keys]))
        self.bytes_moved += size_of(served)
        return served

    def _received(self, messages: list[Message]) -> list[Message]:
        size = sum(map(size_of, messages))
        self.bytes_moved += size
        self.bytes_to_driver += size
        return messages

    def _on_each(self, work: Callable[[Any], Any], items: Sequence) -> list:
        return [work(items[0])] if len(items) == 1 else list(self._threads.map(work, items))


class _Post:
    """Messages between threads. After one of them fails, no other is left waiting."""

    def __init__(self, workers: int) -> None:
        self._boxes: list[list[queue.SimpleQueue[Message | None]]] = [
            [queue.SimpleQueue() for _sender in range(workers)] for _receiver in range(workers)
        ]
        self.error: BaseException | None = None

    def swap(self, rank: int, messages: list[Message]) -> list[Message]:
        for boxes, message in zip(self._boxes, messages, strict=True):
            boxes[rank].put(message)
        return [_or_abandon(box.get()) for box in self._boxes[rank]]

    def guard(self, host: Host, request: Message) -> Message:
        try:
            return host.take_part(request)
        except BaseException as error:
            self.error = self.error or error
            for box in (box for boxes in self._boxes for box in boxes):
                box.put(None)
            return {}


def _or_abandon(message: Message | None) -> Message:
    if message is None:
        raise ConnectionAbortedError("another worker failed")
    return message
