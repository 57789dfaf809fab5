"""What the learner, the shards and the owners all know of a fit."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from spark_hist_boost.data.blocks import ArrayBlock
from spark_hist_boost.losses.fixed_point import low_scale_bits, scale_bits
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.regression import RobustLoss
from spark_hist_boost.trees.constraints import Constraints
from spark_hist_boost.trees.gain import Rules
from spark_hist_boost.trees.layout import Layout
from spark_hist_boost.trees.protocol import Request
from spark_hist_boost.trees.settings import LOW_PRECISION_ROWS, TreeSettings
from spark_hist_boost.trees.validation import Validation


@dataclass(frozen=True)
class Problem:
    settings: TreeSettings
    loss: Loss
    initial_scores: np.ndarray  # one for each output
    class_weights: np.ndarray  # by the class's place; empty where all are 1
    earlier_iterations: int  # those of the model that is being continued
    validation: Validation | None
    constraints: Constraints
    layout: Layout
    empty_block: ArrayBlock
    rows: int  # for training
    all_rows: int
    entries_a_row: float  # in the columns that are not dense, at most

    @cached_property
    def low_precision(self) -> bool:
        """A robust loss refits its leaves by the hessians, which must be the exact weights."""
        wish, is_large = self.settings.gradient_precision, self.rows >= LOW_PRECISION_ROWS
        pays = wish == "auto" and is_large and not self.settings.exact
        return (wish == "low" or pays) and not isinstance(self.loss, RobustLoss)

    def scale_for(self, magnitude: Fraction) -> int:
        """The shift for gradients or hessians whose absolute sum is `magnitude`."""
        if self.low_precision:
            return low_scale_bits(magnitude, self.rows * len(self.initial_scores))
        return scale_bits(magnitude)

    def rules(self, scale: np.ndarray) -> Rules:
        return Rules.of(self.settings, scale, self.constraints.directions)

    def rules_by_search(self, request: Request) -> list[Rules]:
        rules = self.rules(request.scale)
        return [rules.within(*bounds) for bounds in request.searches.bounds.tolist()]

    def shard_bytes(self) -> int:
        """Roughly what all shards take together, with each row's own state counted once."""
        bins, outputs = self.empty_block.by_row["bins"], len(self.initial_scores)
        row = 2 * bins.shape[1] * bins.itemsize + 30 + 28 * outputs
        entry = 28 + 8 * outputs if self.settings.exact else 8
        rows = self.all_rows * (row + entry * self.entries_a_row)
        return int(rows) + 48 * self.layout.sparse_cells

    def histogram_bytes(self, rows: float) -> int:
        """An estimate, for a node of this many rows."""
        cells = min(self.layout.sparse_cells, rows * self.entries_a_row)
        return int(self.settings.feature_fraction * (24 * self.layout.dense_bins + 32 * cells))
