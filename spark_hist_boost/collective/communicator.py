"""How workers that run the same loop exchange their sums.

The workers of a host, threads and tasks alike, map one file that lies in memory, and meet at
barriers in it. The first of them is the *leader*, which alone talks to other hosts (`network.py`).
All workers must make the same calls in the same order.

Collectives between hosts, in a number of steps that is logarithmic in the hosts.

The *core* is the first hosts, as many as the largest power of two allows. Each of the others hands
its message to a partner in the core. Within the core, hosts pair up by one bit of their numbers
after another: recursive doubling for `allreduce`, and recursive halving for `reduce_scatter`.
"""

import math
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import reduce
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numba import types

from spark_hist_boost.collective.message import Merge, Message, decode, encode, size_of
from spark_hist_boost.compiled import helper, load_acquire, store_release
from spark_hist_boost.steps import AGAIN, GO_ON, Step, bind

# Sends these messages, by receiver, while it waits for one from each of these senders.
Swap = Callable[[dict[int, Message], Iterable[int]], dict[int, Message]]

_NARROWED_FROM = 256  # rows
_LANE = "#"


def core_of(hosts: int) -> int:
    return 1 << hosts.bit_length() - 1


def partners(host: int, hosts: int) -> list[int]:
    """All that this host ever talks to."""
    core = core_of(hosts)
    within = [host ^ (1 << bit) for bit in range(core.bit_length() - 1)] * (host < core)
    return within + [host ^ core] * (host ^ core < hosts)


class Network:
    def __init__(self, host: int, hosts: int, swap: Swap) -> None:
        self._host, self._swap, self.core = host, swap, core_of(hosts)
        self._within = [other for other in partners(host, hosts) if other ^ host < self.core]
        self._across = host ^ self.core if host ^ self.core < hosts else None
        self.bytes_sent = 0

    def allreduce(self, message: Message, merge: Merge) -> Message:
        """`merge` must not depend on the order of the messages."""
        if self._across is not None:
            if self._host >= self.core:
                return self._exchange(self._across, message)
            message = merge(message, self._exchange(self._across, None))
        for partner in self._within:
            message = merge(message, self._exchange(partner, message))
        if self._across is not None:
            self._send(self._across, message)
        return message

    def reduce_scatter(
        self, part: Callable[[int, int], Message], add: Callable[[int, int, Message], None]
    ) -> None:
        """Leaves each host of the core with the sum of its own share.

        `part` gives this host's sums so far for a range of the core's shares, and `add` adds a
        partner's to them. A host sends each share once at most.
        """
        first, stop = 0, self.core
        if self._across is not None:
            if self._host >= self.core:
                return self._send(self._across, part(first, stop))
            add(first, stop, self._exchange(self._across, None))
        for partner in reversed(self._within):
            halves = (first, (first + stop) // 2), ((first + stop) // 2, stop)
            (first, stop), given = halves if self._host < partner else halves[::-1]
            add(first, stop, self._exchange(partner, part(*given)))

    def _send(self, partner: int, message: Message) -> None:
        self._swap(self._outgoing(partner, message), [])

    def _exchange(self, partner: int, message: Message | None) -> Message:
        outgoing = {} if message is None else self._outgoing(partner, message)
        return widened(self._swap(outgoing, [partner])[partner])

    def _outgoing(self, partner: int, message: Message) -> dict[int, Message]:
        message = narrowed(message)
        self.bytes_sent += size_of(message)
        return {partner: message}


def narrowed(message: Message) -> Message:
    """Each column of a long int64 table, such as a histogram, in the fewest bytes that hold it."""
    out = {}
    for name, array in message.items():
        is_table = array.dtype == np.int64 and array.ndim == 2 and array.size
        if not is_table or len(array) < _NARROWED_FROM:
            out[name] = array
            continue
        for lane, values in enumerate(array.T.copy()):
            furthest = min(int(values.min()), -int(values.max()) - 1)
            out[f"{name}{_LANE}{lane}"] = values.astype(np.min_scalar_type(furthest), copy=False)
    return out


def widened(message: Message) -> Message:
    lanes: dict[str, list[np.ndarray]] = {}
    for name, array in message.items():
        lanes.setdefault(name.partition(_LANE)[0], []).append(array)
    return {
        name: message[name] if name in message else np.stack(own, axis=1, dtype=np.int64)
        for name, own in lanes.items()
    }


# A worker's control words fill two cache lines, so that no other worker's share one with them.
_ARRIVALS, _IS_WAITING, _LENGTH, _RESULT_LENGTH, _CONTROL_WORDS = 0, 8, 9, 10, 16
# A waiting worker first offers its CPU to others, for longer than a sleeper takes to wake. It then
# sleeps, since a container may pay for every cycle, and about ten times a second it asks Python
# whether the peers are still alive.
_YIELDS, _SLEEPS, _SLEEP_MICROSECONDS = 1500, 1000, 50
_LEAST_BOX_BYTES = 1 << 16
_NO_RESERVE = 0x4000 * (sys.platform == "linux")  # MAP_NORESERVE, which Python 3.11 does not name

_yield_cpu = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))


def memory_file(name: str) -> BinaryIO:
    """It has no path and lies on no disk, so it goes when the last process closes it."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create(name), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)  # macOS


def reserved(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Private zeros for a worst case. Unlike NumPy's, they may exceed the machine's memory."""
    size = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    if sys.platform == "linux":
        with suppress(OSError):  # the kernel may have no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)


class Team(NamedTuple):
    """A worker's place among all."""

    rank: int = 0  # within its host
    size: int = 1  # the workers of its host
    host: int = 0
    hosts: int = 1
    workers: int = 1  # of all hosts
    threads: int = 1  # the workers of each process


class Communicator:
    def __init__(
        self, team: Team, memory: BinaryIO, network: Network, check: Callable[[], None]
    ) -> None:
        """`check` raises an OSError once a wait is in vain, because some worker is lost."""
        self.team, self.network = team, network
        self._memory, self._used = memory, 0
        self._control = self.shared((_CONTROL_WORDS,), np.int64)
        self._boxes = {own: self.shared((0,), np.uint8) for own in (_LENGTH, _RESULT_LENGTH)}
        barrier = bind(_barrier, self._control, team.rank)
        barrier.meanwhile = check
        self.barrier: list[Step] = [barrier] * (team.size > 1)

    def shared(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Zeros that all workers of the host see, with a first axis that has a place for each."""
        shape = self.team.size, *shape
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self.team.size == 1 or not size:
            return reserved(shape, dtype)
        # A write past the array lengthens the file. Truncating could undo a faster worker's growth.
        start = self._used
        self._used += (size // mmap.ALLOCATIONGRANULARITY + 1) * mmap.ALLOCATIONGRANULARITY
        os.pwrite(self._memory.fileno(), b"\0", self._used - 1)
        return np.ndarray(shape, dtype, mmap.mmap(self._memory.fileno(), size, offset=start))

    def on_leader(self, step: Step) -> list[Step]:
        """The others wait for it."""
        return [step] * (self.team.rank == 0) + self.barrier

    def allreduce(self, message: Message, merge: Merge) -> Message:
        """Every worker gets the merge of all workers' messages."""
        if self.team.size == 1:
            return self.network.allreduce(message, merge)
        if self.team.rank:
            self._post(message, _LENGTH)
            self._post(None, _RESULT_LENGTH)
            return self._read(0, _RESULT_LENGTH)
        self._post(None, _LENGTH)
        others = (self._read(rank, _LENGTH) for rank in range(1, self.team.size))
        message = self.network.allreduce(reduce(merge, others, message), merge)
        self._post(message, _RESULT_LENGTH)
        return message

    def _post(self, message: Message | None, box: int) -> None:
        """The two boxes take turns, so each is read before it is written again."""
        content = np.frombuffer(b"" if message is None else b"".join(encode(message)), np.uint8)
        self._control[self.team.rank, box] = len(content)
        while True:
            if len(content) <= (room := self._boxes[box].shape[1]):
                self._boxes[box][self.team.rank, : len(content)] = content
            self.barrier[0]()
            if (longest := max(self._control[:, box].tolist())) <= room:
                return
            self._boxes[box] = self.shared((max(2 * longest, _LEAST_BOX_BYTES),), np.uint8)

    def _read(self, rank: int, box: int) -> Message:
        return decode(self._boxes[box][rank, : self._control[rank, box]].copy())


@helper
def _barrier(control: np.ndarray, rank: int) -> int:
    """Waits until every worker has arrived as often as this one."""
    own = control[rank]
    if not own[_IS_WAITING]:
        own[_IS_WAITING] = 1
        store_release(own, _ARRIVALS, own[_ARRIVALS] + 1)
    pauses = 0
    for peer in range(len(control)):
        while load_acquire(control[peer], _ARRIVALS) < own[_ARRIVALS]:
            pauses += 1
            if pauses > _YIELDS + _SLEEPS:
                return AGAIN
            if pauses > _YIELDS:
                _sleep(np.uint32(_SLEEP_MICROSECONDS))
            else:
                _yield_cpu()
    own[_IS_WAITING] = 0
    return GO_ON
