"""How workers that run the same loop exchange their sums.

The workers of a host, threads and tasks alike, map one file that lies in memory, and meet at
barriers in it. The first of them is the *leader*, which alone talks to other hosts (`network.py`).
All workers must make the same calls in the same order.
"""

import math
import mmap
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numba import types

from spark_hist_boost.collective.message import Merge, Message, decode, encode
from spark_hist_boost.collective.network import Network
from spark_hist_boost.compiled import helper, load_acquire, store_release
from spark_hist_boost.steps import AGAIN, GO_ON, Step, bind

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
