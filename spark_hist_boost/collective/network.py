"""Collectives between hosts, in a number of steps that is logarithmic in the hosts.

The *core* is the first hosts, as many as the largest power of two allows. Each of the others hands
its message to a partner in the core. Within the core, hosts pair up by one bit of their numbers
after another: recursive doubling for `allreduce`, and recursive halving for `reduce_scatter`.
"""

from collections.abc import Callable, Iterable

import numpy as np

from spark_hist_boost.collective.message import Merge, Message, size_of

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
