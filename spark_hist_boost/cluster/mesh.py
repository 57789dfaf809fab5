"""Connections between all of an attempt's resident tasks, for owners that live in them."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from spark_hist_boost.cluster.channel import POLL_SECONDS, Channel, one_from_each
from spark_hist_boost.cluster.gate import Gate, Invitation
from spark_hist_boost.cluster.settings import ClusterSettings
from spark_hist_boost.collective.message import Message, as_text, from_text

_ADDRESS_BYTES = 128


class Mesh(ExitStack):
    """Every failure is an OSError. Leaving the `with` block closes all connections."""

    def __init__(
        self, settings: ClusterSettings, invitation: Invitation, rank: int, workers: int
    ) -> None:
        super().__init__()
        self._settings, self._invitation = settings, invitation
        self._rank, self._workers = rank, workers
        self._peers: dict[int, Channel] = {}
        self._senders = self.enter_context(ThreadPoolExecutor(workers))

    def listen(self, host: str) -> np.ndarray:
        """Returns our address, to be sent to all. `host` is the one that reaches the driver."""
        settings = replace(self._settings, host=host, bind_host=host)
        self._gate = Gate(settings, range(self._rank + 1, self._workers), self._invitation.token)
        self.callback(self._gate.close)
        address = f"{host} {self._gate.invitation.port}".ljust(_ADDRESS_BYTES)
        return as_text(address)

    def link(self, addresses: np.ndarray) -> None:
        """Each task calls those before it, and admits those after it."""
        for rank, address in enumerate(addresses[: self._rank]):
            host, port = from_text(address).split()
            self._keep(
                rank, replace(self._invitation, host=host, port=int(port)).accept(self._rank)
            )
        deadline = time.monotonic() + self._settings.timeout / 4
        with closing(self._gate):
            while len(self._peers) < self._workers - 1:
                if time.monotonic() > deadline:
                    raise TimeoutError("some tasks did not call")
                for rank, channel in self._gate.admit(POLL_SECONDS):
                    self._keep(rank, channel)

    def swap(self, messages: list[Message]) -> list[Message]:
        """All send and receive at once, so no send may wait for its reader."""
        peers, timeout = self._peers, self._settings.timeout
        sends = [peer.post(messages[rank], self._senders) for rank, peer in peers.items()]
        received = dict(zip(peers, one_from_each(list(peers.values()), timeout), strict=True))
        for send in filter(None, sends):  # by now, every peer is reading
            send.result(timeout)
        return [received.get(rank, own) for rank, own in enumerate(messages)]

    def _keep(self, rank: int, channel: Channel) -> None:
        self._peers[rank] = channel
        self.callback(channel.close)
