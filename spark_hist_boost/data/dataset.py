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
    """Merges equally many with each other, so that a growing summary is rarely copied."""

    def __init__(self, merge: Callable[[Summary, Summary], Summary]) -> None:
        self._merge = merge
        self._held: list[tuple[int, Summary]] = []  # with how many each stands for

    def add(self, summary: Summary) -> None:
        count = 1
        while self._held and self._held[-1][0] == count:
            count, summary = 2 * count, self._merge(self._held.pop()[1], summary)
        self._held.append((count, summary))

    def total(self) -> Summary | None:
        summaries = [summary for _, summary in reversed(self._held)]
        return reduce(self._merge, summaries) if summaries else None


def merged(summaries: Iterable[Summary], merge: Callable[[Summary, Summary], Summary]) -> Any:
    merger = Merger(merge)
    for summary in summaries:
        merger.add(summary)
    return merger.total()


def summary_of(chunks: Iterable, summariser: Summariser[Summary]) -> Summary | None:
    return merged(map(summariser.summarise, chunks), summariser.merge)


class SharedSummariser(Summariser[Summary], Protocol):
    """For a summary that is too large for one process."""

    def cut(self, summary: Summary, shares: int, /) -> list[Summary]: ...

    def finish(self, share: Summary, /) -> Any:
        """What the driver is to get of a share that covers all rows."""


class Dataset(Protocol):
    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        """None if there is no chunk."""

    def in_shares(self, summariser: SharedSummariser) -> list:
        """Every share's outcome. There must be a chunk."""


@dataclass(frozen=True)
class LocalDataset:
    chunks: list

    def __iter__(self) -> Iterator:
        return iter(self.chunks)

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        return summary_of(self, summariser)

    def in_shares(self, summariser: SharedSummariser) -> list:
        parts = [summariser.cut(summariser.summarise(chunk), len(self.chunks)) for chunk in self]
        shares = zip(*parts, strict=True)
        return [summariser.finish(merged(share, summariser.merge)) for share in shares]

    def flat_map(self, convert: Callable[[Any], Iterable]) -> "LocalDataset":
        return LocalDataset([converted for chunk in self for converted in convert(chunk)])
