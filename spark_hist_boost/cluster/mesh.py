"""Connections between resident tasks."""

import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace

from spark_hist_boost.cluster.channel import POLL_SECONDS, Channel, one_from_each
from spark_hist_boost.cluster.gate import Gate, Invitation
from spark_hist_boost.cluster.settings import ClusterSettings
from spark_hist_boost.collective.message import Message

# Called by all tasks together: takes a line of text from each, and gives them all, by rank.
Allgather = Callable[[str], list[str]]


class Mesh(ExitStack):
    """Every failure is an OSError. Leaving the `with` block closes all connections."""

    def __init__(
        self, settings: ClusterSettings, invitation: Invitation, rank: int, driver: Channel
    ) -> None:
        """It listens on the address from which this task reaches the driver."""
        super().__init__()
        self._settings = replace(settings, host=driver.local_host, bind_host=driver.local_host)
        self._invitation, self._rank, self._driver = invitation, rank, driver
        self._peers: dict[int, Channel] = {}

    def link(self, peers: Collection[int], allgather: Allgather) -> None:
        """Each task calls those of its peers that come before it, and admits the others."""
        self._senders = self.enter_context(ThreadPoolExecutor(len(peers) + 1))
        callers = [peer for peer in peers if peer > self._rank]
        with ExitStack() as listening:
            own = ""
            if callers:
                gate = Gate(self._settings, callers, self._invitation.token)
                listening.enter_context(closing(gate))
                own = f"{gate.invitation.host} {gate.invitation.port}"
            addresses = allgather(own)
            for peer in sorted(set(peers).difference(callers)):
                host, port = addresses[peer].split()
                invitation = replace(self._invitation, host=host, port=int(port))
                self._keep(peer, invitation.accept(self._rank))
            deadline = time.monotonic() + self._settings.timeout / 4
            while len(self._peers) < len(peers):
                if time.monotonic() > deadline:
                    raise TimeoutError("some tasks did not call")
                for peer, channel in gate.admit(POLL_SECONDS):
                    self._keep(peer, channel)

    def swap(self, messages: dict[int, Message], senders: Iterable[int]) -> dict[int, Message]:
        """Both ends send and receive at once, so no send may wait for its reader."""
        sends = [self._peers[peer].post(own, self._senders) for peer, own in messages.items()]
        channels = {peer: self._peers[peer] for peer in senders}
        arriving = one_from_each(list(channels.values()), self._settings.timeout)
        received = dict(zip(channels, arriving, strict=True))
        for send in filter(None, sends):
            while not wait([send], POLL_SECONDS).done:  # the reader may still be at work
                self._driver.check()
            send.result()
        return received

    def _keep(self, rank: int, channel: Channel) -> None:
        self._peers[rank] = channel
        self.callback(channel.close)
