"""A shard that searches its own histograms, as under voting and the column learner."""

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.steps import Step
from spark_hist_boost.trees.hist.batch import Batch, Splits, for_one_worker
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.splitting import Searcher
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.protocol import Request
from spark_hist_boost.trees.train.shard import CpuShard

SEARCHING = "room"  # in a question: the batch's capacity, and the bytes of the shard's pool


def search_question(grower: Grower) -> Message:
    room = np.array([grower.pace.capacity, grower.pool_bytes])
    nodes = len(grower.sampler.draws) + 2 * grower.splits.span[1]
    return grower.batch.packed() | {SEARCHING: room, "held": np.flatnonzero(grower.held[:nodes])}


class SearchingShard(CpuShard):
    _ranks = 1  # how many of each node's best columns are wanted
    _searcher: Searcher | None = None
    _bound: tuple[bytes, list[Step], list[Step]] = b"", [], []  # for the last scale

    def _split_params(self, scale: np.ndarray) -> SplitParams:
        return self._problem.split_params(scale)

    def _summed(self, request: Request) -> Searcher:
        """With the histograms of the request's searches in its pool."""
        searcher = self._searcher = self._searcher or self._new_searcher(request.asked)
        searcher.redraw(request.draws)
        searcher.batch.load(request.asked)
        searcher.pool.held[:] = 0
        searcher.pool.held[request.asked["held"]] = 1
        if self._bound[0] != (key := request.scale.tobytes()):
            building = self.building_steps(searcher.batch, self._built.of(0), request.scale)
            searching = searcher.searching_steps(self._split_params(request.scale))
            self._bound = key, building + searcher.summing_steps(), searching
        for step in self._bound[1]:
            step()
        return searcher

    def _searched(self, request: Request) -> Searcher:
        searcher = self._summed(request)
        for step in self._bound[2]:
            step()
        return searcher

    def _new_searcher(self, asked: Message) -> Searcher:
        (capacity, pool_bytes), layout = asked[SEARCHING].tolist(), self._layout
        self._built = self._room_for(capacity)
        batch = Batch.empty(capacity, asked["draws"].shape[1])
        best = Splits.stacked(for_one_worker, capacity, layout.mask_bytes).of(0)
        memory = np.zeros(self._problem.most_nodes, int), pool_bytes
        return Searcher(layout, self.layouts, batch, self._built, best, memory, ranks=self._ranks)
