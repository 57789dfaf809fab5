"""What the learner, the shards and the owners all know of a fit."""

from dataclasses import dataclass

import numpy as np

from spark_hist_boost.data.blocks import ArrayBlock
from spark_hist_boost.losses.pointwise import Loss
from spark_hist_boost.trees.layout import Layout
from spark_hist_boost.trees.settings import TreeSettings


@dataclass(frozen=True)
class Problem:
    settings: TreeSettings
    loss: Loss
    initial_scores: np.ndarray  # one for each output
    layout: Layout
    empty_block: ArrayBlock
    rows: int
    entries_a_row: float  # in the sparse columns, at most

    def histogram_bytes(self, rows: float) -> int:
        """An estimate, for a node of this many rows."""
        cells = min(self.layout.sparse_cells, rows * self.entries_a_row)
        return int(self.settings.feature_fraction * (24 * self.layout.dense_bins + 32 * cells))
