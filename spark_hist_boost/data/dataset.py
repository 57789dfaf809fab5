"""A collection of chunks that passes run over, wherever the chunks lie."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, TypeVar

Summary = TypeVar("Summary")


class Summariser(Protocol[Summary]):
    def summarise(self, chunk: Any, /) -> Summary: ...

    def merge(self, first: Summary, second: Summary, /) -> Summary:
        """Summaries meet in any order."""


class Dataset(Protocol):
    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        """None if there is no chunk."""


@dataclass(frozen=True)
class LocalDataset:
    chunks: list

    def __iter__(self) -> Iterator:
        return iter(self.chunks)

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        return reduce(summariser.merge, map(summariser.summarise, self)) if self.chunks else None

    def flat_map(self, convert: Callable[[Any], Iterable]) -> "LocalDataset":
        return LocalDataset([converted for chunk in self for converted in convert(chunk)])
