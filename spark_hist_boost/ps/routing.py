"""Servers in linked workers, and how fetches and pushes reach them through the communicator.

The keys are cut into a range for each host of the network's core, and that into one for each of the
host's servers. Pushes are added up on their way: within a host through shared memory, where each
worker sums some of the keys, and between hosts by recursive halving. So a key leaves a host once at
most, and the order of a sum does not depend on which server gets it.

A fetch's keys take the same way, but only the first time. That leaves a `_Route`, along which the
values alone come back whenever that fetch is made.
"""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import reduce
from itertools import islice
from typing import NamedTuple

import numpy as np

from spark_hist_boost.collective.communicator import Communicator, joined
from spark_hist_boost.collective.message import Message, size_of, under_prefix, with_prefix
from spark_hist_boost.collective.roles import DIVIDED, FETCHED, SENT, Shard
from spark_hist_boost.ps.client import SLICE
from spark_hist_boost.ps.tables import (
    ALL_KEYS,
    KEYS,
    REPORT,
    VALUES,
    Server,
    Span,
    Table,
    merge_tables,
    tables_in,
)

# By default there is a server for this many values. Fewer are not worth reading all pushes for.
_VALUES_PER_SERVER = 10_000

_Picks = dict[str, np.ndarray]  # the indices of some rows, by the name of their array
_Hop = tuple[_Picks, _Picks]  # which of the rows that a leader holds it needs, and its partner


class _Route(NamedTuple):
    served: Message  # the keys that anyone fetches from this worker's server
    hops: list[_Hop]  # between hosts, from the fetchers towards the servers
    picks: list[_Picks]  # this worker's rows in the first messages that its host shares at the end


class ServingShard(Shard):
    """A linked shard, with the server that its worker holds. The server may have no keys."""

    def __init__(self, shard: Shard, server: Server, router: "Router") -> None:
        self._shard, self._server, self._router = shard, server, router

    def restore(self, snapshot: Message) -> None:
        self._shard.restore(snapshot)

    def answer(self, request: Message) -> Message:
        """Consult the server, and then run the steps of a slice if the request names one."""
        router, server, sent_before = self._router, self._server, self._router.bytes_sent
        if written := under_prefix(DIVIDED, request):
            request = request | with_prefix(DIVIDED, router.push(written))
        reply = server.consult(request)
        if SLICE in request:
            slice_id = int(request[SLICE])
            fetched = router.fetch(slice_id, self._shard.wants(slice_id), server)
            pushes = self._shard.answer(request | with_prefix(FETCHED, fetched))
            report = {name: pushes.pop(name) for name in list(pushes) if name.startswith(REPORT)}
            reply |= server.reduce(request, router.push(pushes) | report)
        return reply | {SENT: np.array(router.bytes_sent - sent_before)}


class Router:
    """One worker's end of all fetches and pushes. All workers make the same calls in turn."""

    def __init__(
        self, communicator: Communicator, tables: Mapping[str, Table], servers: int | None
    ) -> None:
        self._communicator, self._tables = communicator, tables
        self._team, self._network = team, network = communicator.team, communicator.network
        self._routes: dict[int, _Route] = {}
        self._bytes_shared = 0
        largest = max(math.prod(table.shape) for table in tables.values())
        servers = servers or math.ceil(largest / _VALUES_PER_SERVER)
        firsts = [servers * host // network.core for host in range(network.core + 1)]
        self._edges = [Fraction(first, servers) for first in firsts]  # of the hosts' spans
        first, stop = (min(host, network.core) for host in (team.host, team.host + 1))
        in_host = min(max(firsts[stop] - firsts[first], 1), team.size)
        self.span = _part((self._edges[first], self._edges[stop]), team.rank, in_host)
        # The host's first workers each sum a span of its pushes. On a single host, that is all.
        self._summers = min(servers, team.size)
        self._summed = _part(ALL_KEYS, team.rank, self._summers)

    @property
    def bytes_sent(self) -> int:
        return self._bytes_shared + self._network.bytes_sent

    def push(self, rows: Message) -> Message:
        """Return the sum of all workers' rows in this worker's span, valid until the next call."""
        sums = self._sum_host(rows)
        return sums if self._team.hosts == 1 else self._sum_hosts(self._share(sums))

    def fetch(self, fetch_id: int, keys: Message, server: Server) -> Message:
        """Return the keys with their rows. Equal ids stand for equal keys."""
        if fetch_id not in self._routes:
            self._routes[fetch_id] = self._find_route(keys)
        route = self._routes[fetch_id]
        served = server.serve(route.served)
        parts = self._share({name: served[name] for name in route.picks[0]})
        if self._team.hosts > 1:
            hops, rows = reversed(route.hops), {}

            def split(rows: Message) -> tuple[Message, Message]:
                ours, theirs = next(hops)
                return _picked(rows, ours), _picked(rows, theirs)

            if self._team.rank == 0:
                rows = self._network.gather_back(joined(list(parts)), split)
            parts = self._share(rows)
        return keys | joined([_picked(next(parts), picks) for picks in route.picks])

    def _find_route(self, keys: Message) -> _Route:
        served, hops = _copied(self._sum_host(keys)), list[_Hop]()
        parts = list(islice(self._share(served), self._summers))
        if self._team.hosts == 1:
            return _Route(served, hops, [_places(part, keys) for part in parts])
        picks = _places(joined(parts), keys)
        return _Route(_copied(self._sum_hosts(iter(parts), hops)), hops, [picks])

    def _sum_host(self, rows: Message) -> Message:
        """Return this worker's part of the sum of its host's rows."""
        everyones = self._share(rows)
        read = everyones if self._team.rank < self._summers else [rows]  # Its part has no keys.
        return reduce(merge_tables, (self._within(theirs, self._summed) for theirs in read))

    def _sum_hosts(self, parts: Iterator[Message], hops: list[_Hop] | None = None) -> Message:
        """Return this worker's span of all hosts' sums, given the parts of this host's."""
        held: Message = {}

        def part(first: int, stop: int) -> Message:
            return self._within(held, (self._edges[first], self._edges[stop]))

        def add(first: int, stop: int, theirs: Message) -> None:
            ours = part(first, stop)
            held.update(merge_tables(ours, theirs))
            if hops is not None:
                hops.append((_places(held, ours), _places(held, theirs)))

        if self._team.rank == 0:
            held.update(joined(list(islice(parts, self._summers))))
            self._network.reduce_scatter(part, add)
        return self._within(next(self._share(held)), self.span)

    def _share(self, message: Message) -> Iterator[Message]:
        self._bytes_shared += size_of(message) if self._team.size > 1 else 0
        return self._communicator.share(message)

    def _within(self, rows: Message, span: Span) -> Message:
        """Return views of the rows whose keys lie in a span."""
        kept: Message = {}
        for name in tables_in(rows):
            arrays, wanted = under_prefix(name, rows), self._tables[name].keys_in(span)
            keys = arrays[KEYS]
            start, stop = keys.searchsorted(np.array([wanted.start, wanted.stop], keys.dtype))
            kept |= with_prefix(name, {role: array[start:stop] for role, array in arrays.items()})
        return kept


def _part(span: Span, index: int, parts: int) -> Span:
    """Return one of the equal parts of a span. Those past the last are empty."""
    start, stop = (min(Fraction(edge, parts), Fraction(1)) for edge in (index, index + 1))
    return span[0] + (span[1] - span[0]) * start, span[0] + (span[1] - span[0]) * stop


def _places(held: Message, wanted: Message) -> _Picks:
    """Return the indices among the held keys of those wanted keys that lie in their range."""
    picks = {}
    for name in tables_in(held):
        have, keys = held[f"{name}.{KEYS}"], wanted[f"{name}.{KEYS}"]
        inside = keys[(have[0] <= keys) & (keys <= have[-1])] if len(have) else have
        picks[f"{name}.{VALUES}"] = have.searchsorted(inside).astype(keys.dtype)
    return picks


def _copied(rows: Message) -> Message:
    return {name: array.copy() for name, array in rows.items()}


def _picked(rows: Message, picks: _Picks) -> Message:
    return {name: rows[name].take(indices, axis=0) for name, indices in picks.items()}
