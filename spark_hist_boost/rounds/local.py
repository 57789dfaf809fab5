"""The `driver` transport: a round is a function call."""

from collections.abc import Iterable

from spark_hist_boost.rounds.message import Message, size_of
from spark_hist_boost.rounds.roles import Block, Costs, Program, Snapshot
from spark_hist_boost.rounds.worker import Worker


class LocalTransport:
    name = "driver"

    def __init__(self, blocks: Iterable[Block], threads: int = 1) -> None:
        self._blocks = blocks
        self.costs = Costs(round_seconds=1e-4, workers=threads, answer_bytes=64 << 20)
        self.bytes_moved = 0

    def start(self, program: Program, snapshot: Snapshot) -> None:
        self._worker = Worker.in_memory(program, self._blocks, self.costs.workers)
        self._worker.restore(snapshot())

    def gather(self, request: Message) -> Message:
        answer = self._worker.answer(request)
        self.bytes_moved += (size_of(request) + size_of(answer)) * self.costs.workers
        return answer

    def close(self) -> None:
        """Nothing is held but memory."""
