"""Histograms that a shard keeps for a search of its own, as an owner would."""

from collections.abc import Callable

from spark_hist_boost.trees.hist.histogram import Histogram
from spark_hist_boost.trees.train.protocol import NO_NODE, Request

Build = Callable[[int, Request], Histogram]


class OwnHistograms:
    """One that it lacks, as a new process does, is built from the rows."""

    def __init__(self) -> None:
        self._kept: dict[int, Histogram] = {}

    def trim(self, request: Request) -> None:
        kept = set(request.keep.tolist())
        self._kept = {node: each for node, each in self._kept.items() if node in kept}

    def searched(self, request: Request, build: Build) -> list[Histogram]:
        def of(node: int) -> Histogram:
            if node not in self._kept:
                self._kept[node] = build(node, request)
            return self._kept[node]

        searches, built = request.searches, request.builds[:, 0]
        listed = searches.nodes.tolist(), built[searches.built].tolist(), searches.parents.tolist()
        for node, sibling, parent in zip(*listed, strict=True):
            if parent != NO_NODE and parent in self._kept:
                self._kept[node] = self._kept.pop(parent).less(of(sibling))
        return list(map(of, searches.nodes.tolist()))
