"""A collection of chunks that passes run over, wherever the chunks lie."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, TypeVar

Summary = TypeVar("Summary")


class Dataset(Protocol):
    def aggregate(
        self, summarise: Callable[[Any], Summary], merge: Callable[[Summary, Summary], Summary]
    ) -> Summary | None:
        """Summarise each chunk and merge in any order. None if there is no chunk."""

    def flat_map(self, convert: Callable[[Any], Iterable]) -> "Dataset": ...


@dataclass(frozen=True)
class LocalDataset:
    chunks: list

    def __iter__(self) -> Iterator:
        return iter(self.chunks)

    def aggregate(
        self, summarise: Callable[[Any], Summary], merge: Callable[[Summary, Summary], Summary]
    ) -> Summary | None:
        return reduce(merge, map(summarise, self.chunks)) if self.chunks else None

    def flat_map(self, convert: Callable[[Any], Iterable]) -> "LocalDataset":
        return LocalDataset([converted for chunk in self.chunks for converted in convert(chunk)])
