"""Who takes part in a round. No role knows of Spark or sockets.

learner --request--> shards --answers, merged--> owner --result--> learner
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from spark_hist_boost.rounds.message import Message


class StateLost(Exception):
    """A round cannot finish on this transport. The learner can go on over another one."""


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
    def tally(self) -> np.ndarray:
        """uint64 [rows, sum of the rows' hashes]: adds up to a fingerprint of the whole set."""

    def deal(self, hands: int, salt: int) -> list[Self]:
        """Divide the rows by content, so that equal rows end in the same hand."""


class Shard(Protocol):
    """Holds some of the rows."""

    def answer(self, request: Message) -> Message:
        """A request names the state that it wants, so answering it twice is harmless."""

    def restore(self, snapshot: Message) -> None:
        """Rebuild the state that the learner's snapshot describes, from any state."""


class Owner(Protocol):
    """Turns the merged answers into what the learner needs to know."""

    def settle(self, request: Message, merged: Message) -> Message: ...


class Program(Protocol):
    """The picklable recipe for an algorithm's shards and owner."""

    def lay_out(self, blocks: Iterable, store: Store) -> None:
        """Write one shard's rows and first state. There may be no block."""

    def shard(self, store: Store) -> Shard: ...

    def owner(self) -> Owner: ...

    def merge(self, total: Message, answer: Message) -> Message:
        """Associative and commutative. May consume `total`."""


@dataclass(frozen=True)
class Costs:
    """What a transport tells the learner, to size its rounds. It never changes the model."""

    round_seconds: float  # of a round that asks for nothing
    workers: int
    answer_bytes: int  # the most that one worker should send in a round


class Exchange(Protocol):
    costs: Costs

    def ask(self, request: Message) -> Message:
        """Run one round, and return the owner's result."""


class Learner(Protocol):
    """Runs on the driver and decides what to ask."""

    def learn(self, exchange: Exchange) -> None:
        """Train to the end. After `StateLost` it is called again, and goes on from its snapshot."""

    def snapshot(self) -> Message:
        """All that a new shard needs before it can answer the current request."""


Snapshot = Callable[[], Message]


class Transport(Protocol):
    """Carries requests to the shards, and brings back their merged answers."""

    name: str
    costs: Costs
    bytes_moved: int

    def start(self, program: Program, snapshot: Snapshot) -> None: ...

    def gather(self, request: Message) -> Message: ...

    def close(self) -> None:
        """Release everything, also after a `start` that failed."""
