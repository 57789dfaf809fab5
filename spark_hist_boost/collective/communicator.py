"""The communicator, through which workers that run the same loop exchange their sums.

Within a host, all workers (threads and tasks alike) map one in-memory file and meet at barriers in
it. The first of them is the *leader*, which alone talks to other hosts. All workers must make the
same calls in the same order.

Between hosts, a collective takes a number of steps that is logarithmic in the hosts. The *core* is
the first hosts, as many as the largest power of two allows. Each other host sends its message to a
partner in the core. Within the core, hosts pair up by one bit of their numbers after another:
recursive doubling for `allreduce` and `gather_back`, and recursive halving for `reduce_scatter`.
"""

import math
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import reduce
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numba import types

from spark_hist_boost.collective.message import Merge, Message, decode, encode, size_of
from spark_hist_boost.compiled import bit_length, helper, kernel, load_acquire, store_release
from spark_hist_boost.steps import AGAIN, GO_ON, Step, bind

# It sends messages, given by receiver, while it waits for one message from each of the senders.
SendReceive = Callable[[dict[int, Message], Iterable[int]], dict[int, Message]]

_NARROWED_FROM = 256  # the fewest rows of a table that is sent in narrow integers
# The narrowest type for a value that fills so many whole bytes besides its sign.
_NARROWEST = [np.dtype(f"i{size}") for size in (1, 2, 4, 4, 8, 8, 8, 8)]
_LANE = "#"  # It separates a table's name from the number of one of its columns.
# A worker's control words fill two cache lines, so that no other worker's share one with them.
_ARRIVALS, _IS_WAITING, _LENGTHS, _CONTROL_WORDS = 0, 8, 9, 16  # There is a length for each box.
# A waiting worker first offers its CPU to others, for longer than a sleeper takes to wake. It then
# sleeps, since a container may pay for every cycle, and about ten times a second it asks Python
# whether the peers are still alive.
_YIELDS, _SLEEPS, _SLEEP_MICROSECONDS = 1500, 1000, 50
_LEAST_BOX_BYTES = 1 << 16
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # Python 3.11 does not name it.

_yield_cpu = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))


class Team(NamedTuple):
    """A worker's position among all workers."""

    rank: int = 0  # within its host
    size: int = 1  # the workers of its host
    host: int = 0
    hosts: int = 1
    workers: int = 1  # of all hosts
    threads: int = 1  # the workers of each process


class Communicator:
    """One worker's end of the collectives. `check` raises an OSError once some worker is lost."""

    def __init__(
        self, team: Team, memory: BinaryIO, network: "Network", check: Callable[[], None]
    ) -> None:
        self.team, self.network = team, network
        self._memory, self._used = memory, 0
        self._control = self.shared((_CONTROL_WORDS,), np.int64)
        self._boxes, self._turn = [self.shared((0,), np.uint8) for _ in range(2)], 0
        barrier = bind(_barrier, self._control, team.rank)
        barrier.meanwhile = check
        self.barrier: list[Step] = [barrier] if team.size > 1 else []

    def shared(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Return zeros of shape (team.size, *shape), which all workers of the host see."""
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
        """Return the steps by which the leader runs `step` while the others wait."""
        return [step, *self.barrier] if self.team.rank == 0 else list(self.barrier)

    def allreduce(self, message: Message, merge: Merge) -> Message:
        """Return the merge of all workers' messages."""
        if self.team.size == 1:
            return self.network.allreduce(message, merge)
        if self.team.rank:
            self._publish(message)
            return decode(self._publish(None)[0].copy())
        others = (decode(content.copy()) for content in self._publish(None)[1:])
        message = self.network.allreduce(reduce(merge, others, message), merge)
        self._publish(message)
        return message

    def share(self, message: Message) -> Iterator[Message]:
        """Return the messages of this host's workers, by rank.

        They are views of shared memory, which must not be changed, and last until the next call.
        """
        return iter([message]) if self.team.size == 1 else map(decode, self._publish(message))

    def _publish(self, message: Message | None) -> list[np.ndarray]:
        """Write a message to shared memory, and return all workers' bytes once they are there.

        Two boxes are used in turn, so each is read before it is written again.
        """
        self._turn = turn = 1 - self._turn
        parts = [] if message is None else [np.asarray(part) for part in encode(message)]
        self._control[self.team.rank, _LENGTHS + turn] = length = sum(map(len, parts))
        while True:
            box = self._boxes[turn]
            if 0 < length <= box.shape[1]:
                np.concatenate(parts, out=box[self.team.rank, :length])
            self.barrier[0]()
            lengths = self._control[:, _LENGTHS + turn].tolist()
            if max(lengths) <= box.shape[1]:
                return [row[:used] for row, used in zip(box, lengths, strict=True)]
            self._boxes[turn] = self.shared((max(2 * max(lengths), _LEAST_BOX_BYTES),), np.uint8)


class Network:
    """The collectives between hosts, as one host's leader runs them."""

    def __init__(self, host: int, hosts: int, send_receive: SendReceive) -> None:
        self._host, self._send_receive = host, send_receive
        self.core = _core_size(hosts)
        self._within = [other for other in partners(host, hosts) if other ^ host < self.core]
        self._across = host ^ self.core if host ^ self.core < hosts else None
        self.bytes_sent = 0

    def allreduce(self, message: Message, merge: Merge) -> Message:
        """Return the merge of all hosts' messages. `merge` must not depend on their order."""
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
        """Leave each host of the core with the sum of its own share.

        `part` gives this host's sums so far for a range of the core's shares, and `add` adds a
        partner's to them. A host sends each share once at most.
        """
        first, stop = 0, self.core
        if self._across is not None:
            if self._host >= self.core:
                return self._send(self._across, part(first, stop))
            add(first, stop, self._exchange(self._across, None))
        for partner in reversed(self._within):
            lower, upper = (first, (first + stop) // 2), ((first + stop) // 2, stop)
            (first, stop), given = (lower, upper) if self._host < partner else (upper, lower)
            add(first, stop, self._exchange(partner, part(*given)))

    def gather_back(
        self, message: Message, split: Callable[[Message], tuple[Message, Message]]
    ) -> Message:
        """Retrace `reduce_scatter`, to bring each host what it needs of all shares.

        `message` is about this host's share. `split` is called once for each call of `add`, the
        last first, and returns the parts for this host and for the partner. Arrays are joined in
        the order of the shares.
        """
        if self._across is not None and self._host >= self.core:
            return self._exchange(self._across, None)
        for partner in self._within:
            ours, theirs = split(message)
            both = [ours, self._exchange(partner, theirs)]
            message = joined(both if self._host < partner else both[::-1])
        if self._across is not None:
            message, theirs = split(message)
            self._send(self._across, theirs)
        return message

    def _send(self, partner: int, message: Message) -> None:
        self._send_receive(self._outgoing(partner, message), [])

    def _exchange(self, partner: int, message: Message | None) -> Message:
        outgoing = {} if message is None else self._outgoing(partner, message)
        return _widened(self._send_receive(outgoing, [partner])[partner])

    def _outgoing(self, partner: int, message: Message) -> dict[int, Message]:
        message = _narrowed(message)
        self.bytes_sent += size_of(message)
        return {partner: message}


def partners(host: int, hosts: int) -> list[int]:
    """Return all hosts that this one ever talks to."""
    core = _core_size(hosts)
    within = [host ^ (1 << bit) for bit in range(core.bit_length() - 1)] if host < core else []
    return [*within, host ^ core] if host ^ core < hosts else within


def joined(messages: list[Message]) -> Message:
    """Concatenate the arrays of each name."""
    return {name: np.concatenate([part[name] for part in messages]) for name in messages[0]}


def memory_file(name: str) -> BinaryIO:
    """Open a file that has no path and lies in memory. It goes when its last user closes it."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create(name), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)  # macOS


def reserved(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return zeros sized for a worst case. Unlike NumPy's, they may exceed the machine's RAM."""
    size = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    if sys.platform == "linux":
        with suppress(OSError):  # The kernel may have no huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)


def _core_size(hosts: int) -> int:
    return 1 << (hosts.bit_length() - 1)


def _narrowed(message: Message) -> Message:
    """Cast each column of a long int64 table, such as a histogram, to the narrowest integers."""
    out = {}
    for name, array in message.items():
        is_long = array.ndim == 2 and len(array) >= _NARROWED_FROM and array.size
        if not (is_long and array.dtype == np.int64):
            out[name] = array
            continue
        lanes = array.T.copy()
        for lane, bits in enumerate(_bits_needed(lanes).tolist()):
            out[f"{name}{_LANE}{lane}"] = lanes[lane].astype(_NARROWEST[bits // 8], copy=False)
    return out


def _widened(message: Message) -> Message:
    out: Message = {}
    tables: dict[str, list[np.ndarray]] = {}
    for name, array in message.items():
        if _LANE in name:
            name = name.partition(_LANE)[0]
            tables.setdefault(name, []).append(array)
        out[name] = array
    for name, lanes in tables.items():
        out[name] = table = np.empty((len(lanes[0]), len(lanes)), np.int64)
        for lane, values in enumerate(lanes):
            table[:, lane] = values
    return out


@kernel
def _bits_needed(lanes: np.ndarray) -> np.ndarray:
    """Return the most bits that a value of each row has besides its sign."""
    bits = np.empty(len(lanes), np.int64)
    for lane in range(len(lanes)):
        values, used = lanes[lane], 0
        for i in range(len(values)):
            used |= values[i] ^ (values[i] >> 63)
        bits[lane] = bit_length(used)
    return bits


@helper
def _barrier(control: np.ndarray, rank: int) -> int:
    """Wait until every worker has arrived as often as this one. `control` has a row a worker."""
    words = control[rank]
    if not words[_IS_WAITING]:
        words[_IS_WAITING] = 1
        store_release(words, _ARRIVALS, words[_ARRIVALS] + 1)
    pauses = 0
    for peer in range(len(control)):
        while load_acquire(control[peer], _ARRIVALS) < words[_ARRIVALS]:
            pauses += 1
            if pauses > _YIELDS + _SLEEPS:
                return AGAIN
            if pauses > _YIELDS:
                _sleep(np.uint32(_SLEEP_MICROSECONDS))
            else:
                _yield_cpu()
    words[_IS_WAITING] = 0
    return GO_ON
