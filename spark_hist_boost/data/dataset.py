"""A collection of chunks that passes run over, wherever the chunks lie."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, Generic, Protocol, TypeVar

Summary = TypeVar("Summary")


class Summariser(Protocol[Summary]):
    def summarise(self, chunk: Any, /) -> Summary: ...

    def merge(self, first: Summary, second: Summary, /) -> Summary:
        """Summaries meet in any order."""


class Merger(Generic[Summary]):
    """Merges summaries of equally many chunks, so that one that keeps growing is rarely copied."""

    def __init__(self, summariser: Summariser[Summary]) -> None:
        self._summariser = summariser
        self._held: list[tuple[int, Summary]] = []  # with how many chunks each covers

    def add(self, chunk: Any) -> None:
        count, summary = 1, self._summariser.summarise(chunk)
        while self._held and self._held[-1][0] == count:
            count, summary = 2 * count, self._summariser.merge(self._held.pop()[1], summary)
        self._held.append((count, summary))

    def total(self) -> Summary | None:
        summaries = [summary for _, summary in reversed(self._held)]
        return reduce(self._summariser.merge, summaries) if summaries else None


def summary_of(chunks: Iterable, summariser: Summariser[Summary]) -> Summary | None:
    merger = Merger(summariser)
    for chunk in chunks:
        merger.add(chunk)
    return merger.total()


class Dataset(Protocol):
    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        """None if there is no chunk."""


@dataclass(frozen=True)
class LocalDataset:
    chunks: list

    def __iter__(self) -> Iterator:
        return iter(self.chunks)

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        return summary_of(self, summariser)

    def flat_map(self, convert: Callable[[Any], Iterable]) -> "LocalDataset":
        return LocalDataset([converted for chunk in self for converted in convert(chunk)])
