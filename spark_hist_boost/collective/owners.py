"""Where the owners live: all on the driver, or one in each of the first workers."""

from collections.abc import Iterable
from functools import partial, reduce

import numpy as np

from spark_hist_boost.collective.message import Message, add_into, size_of
from spark_hist_boost.collective.network import Swap
from spark_hist_boost.collective.roles import SENT, Program
from spark_hist_boost.collective.worker import TALLY, Worker, merge_answers


class DriverOwners:
    def __init__(self, program: Program, workers: int) -> None:
        shares = program.sharing(workers).on_driver
        self._program = program
        self._owners = [program.owner(share, shares) for share in range(shares)]

    def serve(self, keys: Message) -> Message:
        served = (owner.serve(part) for owner, part in self._cut({}, keys))
        return reduce(self._program.merge, served)

    def settle(self, request: Message, answers: Iterable[Message]) -> Message:
        """`answers` come in the workers' order."""
        merged = reduce(partial(merge_answers, self._program.merge), answers)
        tally = merged.pop(TALLY)
        results = [owner.settle(request, part) for owner, part in self._cut(request, merged)]
        return self._program.combine(results) | {TALLY: tally}

    def consult(self, message: Message) -> Message:
        replies = [owner.consult(part) for owner, part in self._cut({}, message)]
        return self._program.combine(replies)

    def _cut(self, request: Message, message: Message) -> Iterable:
        parts = self._program.cut(request, message, len(self._owners))
        return zip(self._owners, parts, strict=True)


def hosted_shares(program: Program, workers: int) -> int:
    """How many of these workers would host an owner. 0 if the owners stay on the driver."""
    return min(program.sharing(workers).in_tasks, workers)


class Host:
    """A worker that exchanges fetches and answers with its peers, and may host an owner."""

    def __init__(self, program: Program, worker: Worker, rank: int, workers: int, swap: Swap):
        self._program, self._worker, self._swap_all = program, worker, swap
        self._rank, self._workers, self._shares = rank, workers, hosted_shares(program, workers)
        self._owner = program.owner(rank, self._shares) if rank < self._shares else None
        self._sent = 0

    def take_part(self, request: Message) -> Message:
        """One round. The result is for `combine_hosted`."""
        self._sent = 0
        answer = self._worker.answer(self._worker.fetch(request, self._serve))
        tally = answer.pop(TALLY)
        parts = self._swap(self._program.cut(request, answer, self._shares))
        del answer
        result = {}
        if self._owner is not None:
            result = self._owner.settle(request, reduce(self._program.merge, parts))
        return result | {TALLY: tally, SENT: np.array(self._sent)}

    def consult(self, part: Message) -> Message:
        assert self._owner is not None
        return self._owner.consult(part)

    def _serve(self, keys: Message) -> Message:
        asked = self._swap(self._program.cut({}, keys, self._shares))
        served = self._swap([] if self._owner is None else list(map(self._owner.serve, asked)))
        return reduce(self._program.merge, served[: self._shares])

    def _swap(self, parts: list[Message]) -> list[Message]:
        """Gives part i to worker i, and returns each worker's part for this one."""
        self._sent += sum(size_of(part) for rank, part in enumerate(parts) if rank != self._rank)
        outgoing = dict(enumerate(parts + [{}] * (self._workers - len(parts))))
        own = outgoing.pop(self._rank)
        received = self._swap_all(outgoing, outgoing.keys())
        return [received.get(rank, own) for rank in range(self._workers)]


def combine_hosted(program: Program, results: list[Message]) -> Message:
    """A round's result from every host's."""
    sums = reduce(add_into, [{name: own.pop(name) for name in (TALLY, SENT)} for own in results])
    return program.combine(results[: hosted_shares(program, len(results))]) | sums
