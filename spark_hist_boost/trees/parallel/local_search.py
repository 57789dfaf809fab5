"""A shard that searches its own histograms, as under voting and the column learner.

It has a histogram pool of its own, but the grower plans the batches and decides what the pool
holds. `batch_request` carries both to the shard.
"""

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.steps import Step
from spark_hist_boost.trees.hist.batch import Batch, BestSplits
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.splitting import Splitter
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.protocol import Request
from spark_hist_boost.trees.train.shard import CpuShard


def batch_request(grower: Grower) -> Message:
    """Return what to ask a `SearchingShard` so that it searches the grower's batch."""
    room = np.array([grower.cost_model.capacity, grower.pool_bytes])
    held = np.flatnonzero(grower.held[: len(grower.nodes)])
    return grower.batch.packed() | {"room": room, "held": held}


class SearchingShard(CpuShard):
    """Builds and searches a requested batch. Its subclasses decide what to answer."""

    batch_seconds = 5e-4  # Its batches pass through Python.
    _splitter: Splitter | None = None
    _bound_scale = b""  # the scale that `_summing` and `_searching` are bound to
    _summing: list[Step]
    _searching: list[Step]

    def _top_k(self) -> int:
        """Return how many of each node's best columns the search is to rank."""
        return 1

    def _split_params(self, scale: np.ndarray) -> SplitParams:
        return self._problem.split_params(scale)

    def _build(self, request: Request) -> Splitter:
        """Bring the histograms of the request's searches into the pool, and return its splitter."""
        splitter = self._splitter = self._splitter or self._new_splitter(request.asked)
        splitter.resample(request.samples)
        splitter.batch.load(request.asked)
        splitter.pool.held[:] = 0
        splitter.pool.held[request.asked["held"]] = 1
        if self._bound_scale != request.scale.tobytes():
            building = self.building_steps(splitter.batch, self._built.of(0), request.scale)
            self._summing = building + splitter.summing_steps()
            self._searching = splitter.searching_steps(self._split_params(request.scale))
            self._bound_scale = request.scale.tobytes()
        for step in self._summing:
            step()
        return splitter

    def _search(self, request: Request) -> Splitter:
        """Build and search the request's batch, and return the splitter that has the results."""
        splitter = self._build(request)
        for step in self._searching:
            step()
        return splitter

    def _new_splitter(self, asked: Message) -> Splitter:
        capacity, pool_bytes = asked["room"].tolist()
        layout, layouts, top_k = self._layout, self.layouts, self._top_k()
        self._built = built = self._histograms(capacity)
        batch = Batch.empty(capacity, asked["samples"].shape[1])
        best = BestSplits.stacked(capacity, layout.mask_bytes).of(0)
        held = np.zeros(self._problem.most_nodes, int)
        return Splitter(layout, layouts, batch, built, best, held, pool_bytes, top_k=top_k)
