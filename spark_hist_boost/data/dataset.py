"""The interface for a pass over all rows, wherever they lie.

A dataset is a collection of chunks of rows. A pass summarises each chunk and merges the summaries,
like Spark's `aggregate`. `LocalDataset` does so in this process, and `spark/` on a cluster.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, Generic, Protocol, TypeVar

Summary = TypeVar("Summary")


class Summariser(Protocol[Summary]):
    """What one pass computes from each chunk, and how the results combine."""

    def summarise(self, chunk: Any, /) -> Summary: ...

    def merge(self, first: Summary, second: Summary, /) -> Summary:
        """Combine two summaries. The order in which they meet must not matter."""


class SharedSummariser(Summariser[Summary], Protocol):
    """A pass whose summary is too large for one process, and so is cut into shares."""

    def cut(self, summary: Summary, shares: int, /) -> list[Summary]: ...

    @property
    def finish(self) -> Callable[[Summary], Any]:
        """The function that turns a fully merged share into what the driver gets."""


class Dataset(Protocol):
    """Chunks of rows that passes can run over."""

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        """Return the merged summary of all chunks, or None if there is no chunk."""

    def in_shares(self, summariser: SharedSummariser) -> list:
        """Merge each share apart, and return each one's `finish`. There must be a chunk."""


@dataclass(frozen=True)
class LocalDataset:
    """A `Dataset` in this process's memory."""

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


class Merger(Generic[Summary]):
    """Merges summaries in a balanced tree, so that a growing summary is rarely copied."""

    def __init__(self, merge: Callable[[Summary, Summary], Summary]) -> None:
        self._merge = merge
        self._held: list[
            tuple[int, Summary]
        ] = []  # each with how many summaries it was merged from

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
