"""The roles in a round of training, which trees and the parameter server each implement.

learner --request--> shards --answers, merged--> reducer --result--> learner
                        ^----------fetch------------'

A `ParallelStrategy` makes the shards and the reducer, and a `Transport` carries their messages. No
other role knows of Spark or sockets. Shards that can reach each other are *linked* by a
communicator. They then sum histograms or hold the parameters among themselves, so the driver needs
no reducer, and a round can cover many trees.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from spark_hist_boost.arena import Arena
from spark_hist_boost.collective.communicator import Communicator
from spark_hist_boost.collective.message import Message
from spark_hist_boost.progress import Progress

# A request whose shards fetch before they answer holds FETCH: int64 [this round's fetch id, the
# likely next one]. Equal ids stand for equal keys. The fetched values reach a shard under FETCHED.
FETCH = "fetch"
FETCHED = "fetched"
DIVIDED = "divided"  # in a request: the prefix of arrays of which each shard gets only some rows
SENT = "sent"  # in an answer or a result: the bytes that workers sent to each other for it
ROW_CHECKSUM = "row_checksum"  # in every answer and result: which rows it covers


class StateLost(Exception):
    """A round cannot finish on this transport. The learner can go on over another one."""

    after_progress = False  # whether the fit has got further since the loss before


class TooFewTasks(StateLost):
    """Only some of the workers' tasks started."""

    def __init__(self, joined: int, wanted: int) -> None:
        super().__init__(joined, wanted)
        self.joined = joined

    def __str__(self) -> str:
        return "{} of {} tasks joined, and the rest found no free slot".format(*self.args)


class Paused(StateLost):
    """A transport has ended between two iterations on purpose, so no work is lost."""


def expected(array: np.ndarray, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
    """Return a worker's array if it has this type and shape, since kernels check no bounds."""
    if array.dtype != dtype or array.shape != shape:
        raise StateLost(f"a worker sent {array.dtype} {array.shape} in place of {shape}")
    return array


class OutOfStep(Exception):
    """A shard cannot reach the state that a request names, until it is given a snapshot."""


class Store(Protocol):
    """Where a shard keeps its arrays: a dict, or files that outlive the process.

    An array that was read from a store can be changed in place.
    """

    arena: Arena  # It allocates the large arrays.

    def __getitem__(self, name: str, /) -> np.ndarray: ...

    def __setitem__(self, name: str, array: np.ndarray, /) -> None: ...


class DictStore(dict[str, np.ndarray]):
    """A `Store` that lasts as long as its process. By default, all its arrays are in memory."""

    def __init__(self, arena: Arena | None = None) -> None:
        self.arena = arena or Arena()


class Block(Protocol):
    """Some rows, in the form that training needs."""

    @property
    def row_checksum(self) -> np.ndarray:
        """Return uint64 [rows, sum of their hashes]. Summed over blocks, it identifies the data."""

    def hash_partition(self, count: int, /, salt: int) -> list[Self]:
        """Split by rows, keeping equal rows and queries together, or else by columns."""


class Shard(Protocol):
    """Holds some of the rows or columns, and answers requests about them."""

    def wants(self, fetch_id: int, /) -> Message:
        """Return the keys to fetch for the round with this id."""
        return {}

    def answer(self, request: Message, /) -> Message:
        """Answer a request. It names the state that it needs, so answering twice is harmless."""

    def restore(self, snapshot: Message) -> None:
        """Rebuild the state that the learner's snapshot describes, from any state."""


class Reducer:
    """Holds the parameters on the driver, for shards that are not linked. It starts empty."""

    def serve(self, keys: Message) -> Message:
        """Return the values that a shard has asked to fetch."""
        return {}

    def reduce(self, request: Message, merged: Message, /) -> Message:
        """Turn the merged answers into what the learner needs to know."""
        return merged

    def consult(self, message: Message) -> Message:
        """Reply to a direct message from the learner, such as a read of weights."""
        return {}


class ParallelStrategy(Protocol):
    """The picklable recipe for an algorithm's shards and reducer."""

    def lay_out(self, blocks: Iterable, store: Store) -> None:
        """Write one shard's rows and first state. There may be no block."""

    def shard(self, store: Store) -> Shard: ...

    def linked(self, shard: Shard, communicator: Communicator) -> Shard:
        """Return the shard that replaces this one once the workers are linked."""
        return shard

    def for_short_tasks(self) -> "ParallelStrategy":
        """Return the strategy for tasks that answer one round, and keep only their store."""
        return self

    def reducer(self) -> Reducer:
        return Reducer()

    @staticmethod
    def merge(total: Message, other: Message) -> Message:
        """Merge answers or keys. It may consume `total`.

        Workers are merged in a fixed order, so float sums repeat on the same shards and transport.
        """


@dataclass(frozen=True)
class Costs:
    """What a transport tells the learner, to size its rounds. It never changes the model."""

    round_seconds: float  # the latency of an empty round
    workers: int
    answer_bytes: int  # the most that one worker should send in a round
    can_link: bool = False  # whether the workers can reach each other


class Exchange(Protocol):
    """The learner's view of a transport."""

    costs: Costs

    def ask(self, request: Message) -> Message:
        """Run one round, and return its result."""

    def consult(self, message: Message) -> Message:
        """Send a message to whatever holds the parameters, and return the reply."""


class Learner(Protocol):
    """Runs on the driver and decides what to ask."""

    def learn(self, exchange: Exchange) -> Iterator[Progress]:
        """Train to the end, and yield after each iteration.

        After `StateLost` it is called again, and goes on from its snapshot.
        """

    def finish(self, exchange: Exchange) -> None:
        """Keep the model of the last iteration as the result. `learn` then goes no further."""

    def state(self, exchange: Exchange) -> Message:
        """Return, between two iterations, all that a new learner needs to go on from here."""

    def resume(self, state: Message) -> None:
        """Take over a checkpoint's state, before the first call of `learn`."""

    def snapshot(self) -> Message:
        """Return all that a new shard needs before it can answer the current request."""


Snapshot = Callable[[], Message]


class Transport(Exchange, Protocol):
    """Carries rounds. Each result also holds the checksum of the rows that answered."""

    name: str
    bytes_moved: int  # between all parties
    bytes_to_driver: int

    def start(self, strategy: ParallelStrategy, snapshot: Snapshot) -> None: ...

    def wants_pause(self, progress: Progress) -> bool:
        """Return whether the fit should now go on over another transport, such as a larger one."""
        return False

    def close(self) -> None:
        """Release everything, also after a `start` that failed."""
