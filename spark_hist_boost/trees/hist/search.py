"""From a batch's built histograms to the best splits among one worker's share of the columns.

Sums stay integers until a score is computed, so equal row sets have equal scores. Ties go to the
lowest column, then the lowest bin.
"""

import numpy as np

from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist import pool
from spark_hist_boost.trees.hist.batch import NO_COLUMN, Batch, Splits
from spark_hist_boost.trees.hist.category_splits import search_categories
from spark_hist_boost.trees.hist.gain import Rules
from spark_hist_boost.trees.hist.histogram import Histograms
from spark_hist_boost.trees.hist.layout import Layout, Share, TreeLayouts
from spark_hist_boost.trees.hist.numeric_splits import SPARE_WORDS, search_dense, search_sparse

_WHOLE = Share()


class Searcher:
    """It lists steps only for the kinds of column that the layouts have."""

    def __init__(
        self,
        layout: Layout,
        layouts: TreeLayouts,
        batch: Batch,
        built: Histograms,
        best: Splits,
        memory: tuple[np.ndarray, int],
        share: Share = _WHOLE,
        ranks: int = 1,
    ) -> None:
        """`built` is stacked. `memory` is the pool's `held`, and the bytes that it may take."""
        self._layout, self.layouts, self.batch, self.best = layout, layouts, batch, best
        self._built, self._share, self._sparse_share = built, share, layout.sparse_share(share)
        self._has_cells, capacity = bool(built.cells.size), len(batch.builds)
        cells = self._sparse_share[2] * self._has_cells
        self.pool = pool.Pool.empty(memory[0], capacity, built.dense.shape[2], cells, memory[1])
        self._spans = layouts.spans(share)
        self.scores = np.zeros((3, capacity, ranks))  # by kind: dense, categorical and sparse
        self.columns = np.full(self.scores.shape, NO_COLUMN)

    def redraw(self, draws: np.ndarray) -> None:
        """At the start of an iteration."""
        self.layouts.redraw(draws)
        self._spans[:] = self.layouts.spans(self._share)

    def summing_steps(self) -> list[Step]:
        """They bring the searched nodes' histograms into the pool."""
        own, built = (self.pool, self.batch), self._built
        added = bind(pool.add_built, *own, built, self._spans)
        subtracted = bind(pool.subtract_siblings, *own, self.best)
        if not self._has_cells:
            return [added, subtracted]
        merged = bind(pool.add_built_cells, *own, built, self._sparse_share)
        return [added, merged, subtracted, bind(pool.subtract_siblings_cells, *own)]

    def searching_steps(self, rules: Rules) -> list[Step]:
        layout, spare, steps = self._layout, np.empty(SPARE_WORDS, np.int64), list[Step]()
        numeric, categorical, sparse = (
            pool.Search(self.batch, self.pool, rules, self.best, *ranking)
            for ranking in zip(self.scores, self.columns, strict=True)
        )
        dense, columns = (self.layouts, self._spans, layout.is_categorical), self.layouts.columns
        kinds = layout.is_categorical[columns[columns != NO_COLUMN]]
        if not kinds.all():
            steps.append(bind(search_dense, numeric, *dense, spare))
        if kinds.any():
            ranked = np.empty(min(rules.max_categories, layout.widest) + 1, np.int64)
            keys = np.empty(len(ranked))
            steps.append(bind(search_categories, categorical, *dense, ranked, keys))
        if self._has_cells:
            steps.append(bind(search_sparse, sparse, layout.edge_counts, layout.defaults, spare))
        return steps
