"""Who takes part in a round. No role knows of Spark or sockets.

learner --request--> shards --answers, cut and merged--> reducers --results, combined--> learner
                        ^---------------fetch--------------'

Shards that can reach each other may be *linked* by a communicator. They then settle most things
among themselves, and a round can be long.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from spark_hist_boost.collective.communicator import Communicator
from spark_hist_boost.collective.message import Message
from spark_hist_boost.progress import Progress

# In a request whose shards fetch before they answer: int64 [this round's ticket, the likely next].
# Equal tickets want equal keys. What was fetched reaches a shard in the request, under FETCHED.
FETCH = "fetch"
FETCHED = "fetched"
SENT = "sent"  # in an answer or a result: the bytes that workers sent to each other for it


class StateLost(Exception):
    """A round cannot finish on this transport. The learner can go on over another one."""

    after_progress = False  # whether the fit has got further since the loss before


def expected(array: np.ndarray, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
    """An array from a worker. Kernels check no bounds, so one of another form loses the round."""
    if array.dtype != dtype or array.shape != shape:
        raise StateLost(f"a worker sent {array.dtype} {array.shape} in place of {shape}")
    return array


class OutOfStep(Exception):
    """A shard cannot reach the state that a request names, until it is given a snapshot."""


class Store(Protocol):
    """Where a shard keeps its arrays: a dict, or files that outlive the process.

    An array that was read from a store can be changed in place.
    """

    def __getitem__(self, name: str, /) -> np.ndarray: ...

    def __setitem__(self, name: str, array: np.ndarray, /) -> None: ...


class Block(Protocol):
    """Some prepared rows."""

    @property
    def row_checksum(self) -> np.ndarray:
        """uint64 [rows, sum of the rows' hashes]: adds up to a fingerprint of the whole set."""

    def hash_partition(self, hands: int, salt: int) -> list[Self]:
        """Divide the rows, with equal ones or a query's in one hand; or else divide the columns."""


class Shard(Protocol):
    """Holds some of the data."""

    def wants(self, ticket: int) -> Message:
        """The keys to fetch."""
        return {}

    def answer(self, request: Message, /) -> Message:
        """A request names the state that it wants, so answering it twice is harmless."""

    def restore(self, snapshot: Message) -> None:
        """Rebuild the state that the learner's snapshot describes, from any state."""


class Reducer:
    """Holds a share of the keys: of the features, or of the parameters. It starts empty."""

    def serve(self, keys: Message) -> Message:
        """What a shard has asked to fetch."""
        return {}

    def reduce(self, request: Message, merged: Message, /) -> Message:
        """Turn its share of the merged answers into what the learner needs to know."""
        return merged

    def consult(self, part: Message) -> Message:
        """Reply to its share of a message from the learner, in which no shard takes part."""
        return {}


class Sharing(NamedTuple):
    """How many reducers a strategy wants, and whether it wants its shards linked."""

    in_tasks: int = 0  # where tasks can reach each other; 0 keeps the reducers on the driver
    on_driver: int = 1
    linked: bool = False


class ParallelStrategy(Protocol):
    """The picklable recipe for an algorithm's shards and reducers."""

    def lay_out(self, blocks: Iterable, store: Store) -> None:
        """Write one shard's rows and first state. There may be no block."""

    def shard(self, store: Store) -> Shard: ...

    def linked(self, shard: Shard, communicator: Communicator) -> Shard:
        """What answers in this shard's place, if `sharing` asks for links and they can be made."""
        return shard

    def for_short_tasks(self) -> "ParallelStrategy":
        """The recipe where a task answers one round, and nothing outlives it but the store."""
        return self

    def sharing(self, workers: int) -> Sharing: ...

    def reducer(self, share: int, shares: int) -> Reducer:
        return Reducer()

    @staticmethod
    def merge(total: Message, other: Message) -> Message:
        """Merge answers, keys or what was served. It may consume `total`.

        Workers are merged in a fixed order, so float sums repeat on the same shards and transport.
        """

    def cut(self, request: Message, message: Message, shares: int) -> list[Message]:
        """Each reducer's part of an answer; with no request, of keys or of a consultation."""
        return [message]

    def combine(self, results: list[Message]) -> Message:
        """One result from all reducers', which come in order."""
        return results[0]


@dataclass(frozen=True)
class Costs:
    """What a transport tells the learner, to size its rounds. It never changes the model."""

    round_seconds: float  # of a round that asks for nothing
    workers: int
    answer_bytes: int  # the most that one worker should send in a round
    can_link: bool = False  # whether the workers can reach each other


class Exchange(Protocol):
    costs: Costs

    def ask(self, request: Message) -> Message:
        """Run one round, and return the reducers' result."""

    def consult(self, message: Message) -> Message:
        """Talk to the reducers alone."""


class Learner(Protocol):
    """Runs on the driver and decides what to ask."""

    def learn(self, exchange: Exchange) -> Iterator[Progress]:
        """Train to the end, with a pause after each iteration.

        After `StateLost` it is called again, and goes on from its snapshot.
        """

    def state(self, exchange: Exchange) -> Message:
        """During a pause: all that a new learner needs to go on from here."""

    def resume(self, state: Message) -> None:
        """Before the first `learn`."""

    def snapshot(self) -> Message:
        """All that a new shard needs before it can answer the current request."""


Snapshot = Callable[[], Message]


class Transport(Exchange, Protocol):
    """Carries rounds. A result also has the tally of the rows that answered."""

    name: str
    bytes_moved: int  # between all parties
    bytes_to_driver: int

    def start(self, strategy: ParallelStrategy, snapshot: Snapshot) -> None: ...

    def close(self) -> None:
        """Release everything, also after a `start` that failed."""
