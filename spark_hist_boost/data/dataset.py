"""The interface for a pass over all rows, wherever they lie.

A dataset is a collection of chunks of rows. A pass summarises each chunk and merges the summaries,
like Spark's `aggregate`. `LocalDataset` does so in this process, and `spark/` on a cluster.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, Generic, Protocol, TypeVar

Summary = TypeVar("Summary")
Split = Callable[[Any, int], list]  # from a chunk to a piece for each of so many partitions
Finish = Callable[[Iterable], Iterable]  # from all pieces of a partition to its chunks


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


class StoredDataset(Dataset, Protocol):
    """A `Dataset` whose chunks are kept somewhere."""

    def regroup(self, split: Split, finish: Finish) -> None:
        """Replace the chunks: send each one's pieces to their partitions, and `finish` those."""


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

    def regroup(self, split: Split, finish: Finish) -> None:
        self.chunks[:] = list(finish(self))

    def flat_map(self, convert: Callable[[Any], Iterable]) -> "LocalDataset":
        return LocalDataset([converted for chunk in self for converted in convert(chunk)])


@dataclass(frozen=True)
class MappedDataset:
    """A `Dataset` whose chunks are converted anew in each pass, and never stored."""

    chunks: Dataset
    convert: Callable[[Any], Any]

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        return self.chunks.aggregate(_Converting(self.convert, summariser))

    def in_shares(self, summariser: SharedSummariser) -> list:
        return self.chunks.in_shares(_Converting(self.convert, summariser))


@dataclass(frozen=True)
class _Converting:
    convert: Callable[[Any], Any]
    summariser: Any

    def summarise(self, chunk: Any) -> Any:
        return self.summariser.summarise(self.convert(chunk))

    def merge(self, first: Any, second: Any) -> Any:
        return self.summariser.merge(first, second)

    def cut(self, summary: Any, shares: int) -> list:
        return self.summariser.cut(summary, shares)

    @property
    def finish(self) -> Callable[[Any], Any]:
        return self.summariser.finish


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
