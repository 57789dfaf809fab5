"""Runs an algorithm's step on the batches of one slice of a shard's rows."""

import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from spark_hist_boost.collective.message import (
    Message,
    as_text,
    from_text,
    under_prefix,
    with_prefix,
)
from spark_hist_boost.collective.roles import FETCH, FETCHED, Exchange, Shard, Store
from spark_hist_boost.errors import FitError, InputError
from spark_hist_boost.ps.client import Client, KeysNamed, Rehearsal
from spark_hist_boost.ps.server import REPORT
from spark_hist_boost.ps.tables import Table

ERROR = f"{REPORT}.error"  # UTF-8: why a step failed. Running it again would not help


class Batches(Protocol):
    def __len__(self) -> int:
        """The rows."""

    def batch(self, start: int, stop: int) -> Any: ...


class Algorithm(Protocol):
    def lay_out(self, blocks: Iterable, store: Store) -> None: ...

    def batches(self, store: Store) -> Batches: ...

    def step(self, batch: Any, servers: Client) -> float | None:
        """Fetch at most once, push, and return the batch's cost."""


class Slice(NamedTuple):
    """Every shard cuts its rows into `slices`, so that all take part in every round."""

    number: int
    slices: int

    @property
    def ticket(self) -> int:
        return self.number << 32 | self.slices

    @classmethod
    def of(cls, ticket: int) -> "Slice":
        return cls(*divmod(ticket, 1 << 32))


def run_slice(exchange: Exchange, part: Slice, iteration: int) -> float:
    """One round. Returns the sum of the steps' costs."""
    following = Slice((part.number + 1) % part.slices, part.slices)
    tickets = np.array([part.ticket, following.ticket])
    result = exchange.ask({FETCH: tickets, "iteration": np.array(iteration)})
    if ERROR in result:
        raise FitError(from_text(result[ERROR]))
    return float(result[f"{REPORT}.cost"][0])


class StepShard(Shard):
    """It has no state, so a push counts once however often it is computed."""

    def __init__(
        self, algorithm: Algorithm, tables: Mapping[str, Table], batch_size: int, store: Store
    ) -> None:
        self._algorithm, self._tables, self._batch_size = algorithm, tables, batch_size
        self._rows = algorithm.batches(store)
        self._wanted: dict[int, Message] = {}  # by ticket

    def restore(self, snapshot: Message) -> None:
        pass

    def wants(self, ticket: int) -> Message:
        if ticket not in self._wanted:
            rehearsal = Rehearsal(self._tables)
            for batch in self._batches(ticket):
                with suppress(KeysNamed, Exception):  # an error comes again in `answer`
                    self._algorithm.step(batch, rehearsal)
            self._wanted[ticket] = rehearsal.named()
        return dict(self._wanted[ticket])

    def answer(self, request: Message) -> Message:
        client = Client(self._tables, under_prefix(FETCHED, request), int(request["iteration"]))
        cost, failure = np.zeros(1), {}
        try:
            for batch in self._batches(int(request[FETCH][0])):
                cost += float(self._algorithm.step(batch, client) or 0.0)
        except Exception as error:
            failure[ERROR] = as_text(_described(error))
        return client.pushed() | with_prefix(REPORT, {"cost": cost}) | failure

    def _batches(self, ticket: int) -> Iterator[Any]:
        number, count = Slice.of(ticket)
        first, stop = (len(self._rows) * edge // count for edge in (number, number + 1))
        for start in range(first, stop, self._batch_size):
            yield self._rows.batch(start, min(start + self._batch_size, stop))


def _described(error: Exception) -> str:
    """Our frames are told by their module, since a user's folder may have the package's name."""
    frames = list(traceback.walk_tb(error.__traceback__))
    theirs = [
        (frame, line)
        for frame, line in frames
        if not frame.f_globals.get("__name__", "").startswith("spark_hist_boost.")
    ]
    frame, line = (theirs or frames)[0]
    cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return f"A step failed at {frame.f_code.co_filename}, line {line}. {cause}"
