"""All that the driver and the workers know of a fit before its first tree.

A `Problem` joins the settings, the objective and the bins' layout, and derives from them what
training needs: the trees' sizes, the gradients' scale, the split params and the constraints.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from spark_hist_boost.compiled import helper
from spark_hist_boost.data.arrays import ABSENT, SlotIndex
from spark_hist_boost.data.binning import Bins
from spark_hist_boost.data.blocks import ArrayBlock
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.losses.fixed_point import (
    fits_low_precision,
    low_scale_bits,
    scale_bits,
    suits_low_precision,
)
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.stacked import PerTarget
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.layout import Layout
from spark_hist_boost.trees.train.objective import Objective, Observations, longest_step
from spark_hist_boost.trees.train.settings import (
    LOW_PRECISION_ROWS,
    USUAL_MIN_HESSIAN,
    TreeSettings,
)
from spark_hist_boost.trees.train.validation import Validation

Bounds = tuple[float, float]  # the least and the greatest value of a leaf, before shrinkage


@dataclass(frozen=True)
class Problem:
    """The facts of a fit. They are pickled for every worker."""

    settings: TreeSettings
    loss: Loss
    initial_scores: np.ndarray  # one for each output
    observations: Observations
    total_weight: Fraction
    class_weights: np.ndarray  # by class; empty where all are 1
    units: np.ndarray  # (outputs, 2), as in `Objective`; empty where all are 1
    earlier_iterations: int  # those of the model that is being continued
    validation: Validation | None
    constraints: "Constraints"
    layout: Layout
    empty_block: ArrayBlock
    rows: int  # the training rows
    all_rows: int  # with the validation rows
    entries_per_row: float  # an upper bound on the mean, in the columns that are not dense

    @classmethod
    def of(
        cls,
        settings: TreeSettings,
        stats: DatasetStats,
        bins: Bins,
        objective: Objective,
        validation: Validation | None,
    ) -> "Problem":
        earlier_trees = len(objective.prior.roots) if objective.prior else 0
        all_dense = len(bins.dense) == len(bins.slots)
        # These three are in the labels' own units, so the gradients must then stay in them too.
        counts_in_units = settings.reg_alpha or settings.min_split_gain or settings.max_leaf_step
        return cls(
            settings=settings,
            loss=objective.loss,
            initial_scores=np.array(objective.initial_scores),
            observations=objective.observations,
            total_weight=objective.total_weight,
            class_weights=np.array(objective.class_weights),
            units=np.array(() if counts_in_units else objective.units),
            earlier_iterations=earlier_trees // len(objective.initial_scores),
            validation=validation,
            constraints=Constraints.of(settings, bins.slots),
            layout=Layout.of(bins),
            empty_block=bins.empty_block(objective.coder),
            rows=int(stats.rows),
            all_rows=stats.all_rows,
            entries_per_row=0.0 if all_dense else stats.entries / stats.rows,
        )

    @property
    def outputs(self) -> int:
        """The number of scores that a row has, and so of trees in an iteration."""
        return len(self.initial_scores)

    @property
    def most_leaves(self) -> int:
        """The most leaves that a tree can have."""
        settings = self.settings
        leaves = min(settings.max_leaves, max(self.rows // settings.min_instances_per_node, 1))
        return leaves if settings.max_depth < 0 else min(leaves, 1 << settings.max_depth)

    @property
    def most_nodes(self) -> int:
        """The most nodes in an iteration. A tree's worth of leaves may be expanded in vain."""
        return self.outputs * (4 * self.most_leaves + 1)

    @property
    def score_bytes(self) -> int:
        return 8 * self.outputs * self.all_rows

    @property
    def refits_leaves(self) -> bool:
        """Whether leaves get their values from their rows, in place of Newton steps."""
        return self.loss.is_robust or (self.settings.is_forest and self.loss.has_counts)

    @cached_property
    def allows_low_precision(self) -> bool:
        """Whether gradients may be coarse. A robust loss's hessians must be the exact weights."""
        precision, is_large = self.settings.gradient_precision, self.rows >= LOW_PRECISION_ROWS
        pays = precision == "auto" and is_large and not self.settings.exact
        # All outputs share a scale, and one target's gradients may be far smaller than another's.
        pays = pays and not isinstance(self.loss.rowwise, PerTarget)
        return (precision == "low" or pays) and not self.loss.is_robust

    def scale_for(
        self, magnitudes: list[Fraction], exponents: np.ndarray, peaks: np.ndarray
    ) -> np.ndarray:
        """Return the scale for gradients and hessians with these absolute sums and exponents."""
        count = self.rows * self.outputs
        # Under a link, values far below the mean are of rows that are already fitted well.
        harmless = self.observations.unit if self.loss.has_link else 0.0
        suits = self.settings.gradient_precision == "low" or all(
            total / count <= harmless or suits_low_precision(total / count, *sums)
            for total, sums in zip(magnitudes, exponents.tolist(), strict=True)
        )
        if self.allows_low_precision and suits:
            shifts = [low_scale_bits(total, count) for total in magnitudes]
            if all(map(fits_low_precision, peaks.tolist(), shifts)):
                return np.array([*shifts, 1])
        return np.array([*map(scale_bits, magnitudes), 0])

    def split_params(self, scale: np.ndarray) -> SplitParams:
        """Return the split params for gradient pairs at this scale."""
        settings, unit, has_link = self.settings, self.observations.unit, self.loss.has_link
        min_hessian = settings.min_sum_hessian
        if min_hessian is None:
            min_hessian = 0.0 if self.loss.is_bounded else USUAL_MIN_HESSIAN * unit
        damping = self.observations.most_damping if has_link and not self.refits_leaves else 0.0
        return SplitParams(
            gradient_unit=math.ldexp(1.0, -int(scale[0])),
            hessian_unit=math.ldexp(1.0, -int(scale[1])),
            min_rows=int(settings.min_instances_per_node),
            min_hessian=float(min_hessian),
            min_gain=float(settings.min_split_gain),
            l2=max(float(settings.reg_lambda), damping),
            l1=float(settings.reg_alpha),
            max_thresholds=int(settings.max_thresholds),
            max_categories=int(settings.max_categories_per_split),
            min_category_rows=int(settings.min_instances_per_category),
            min_ranked_rows=float(settings.category_smoothing),
            smoothing=float(settings.category_smoothing * unit),
            category_l2=float(settings.category_reg_lambda * unit),
            directions=self.constraints.directions,
        )

    @property
    def step_bounds(self) -> Bounds:
        """The least and the greatest value of any leaf, before shrinkage."""
        most = self.settings.max_leaf_step or math.inf
        if self.loss.has_link and not (self.settings.max_leaf_step or self.refits_leaves):
            most = longest_step(self.settings)
        return -most, most

    def shard_bytes(self) -> int:
        """Estimate the memory of all shards together, with each row's own state counted once."""
        bins, outputs = self.empty_block.by_row["bins"], self.outputs
        more = 8 * (math.prod(self.empty_block.by_row["labels"].shape[1:]) - 1)
        more += 8 * outputs * bool(self.settings.dropout.rate)
        row = 2 * bins.shape[1] * bins.itemsize + 30 + 28 * outputs + more
        entry = 28 + 8 * outputs if self.settings.exact else 8
        rows = self.all_rows * (row + entry * self.entries_per_row)
        return int(rows) + 48 * self.layout.sparse_cells


@dataclass(frozen=True)
class Constraints:
    """The monotone and interaction constraints, by column."""

    directions: np.ndarray  # int8, by column; empty where none is monotone
    groups: list[frozenset[int]]  # the columns that may meet on a path; empty where all may

    @classmethod
    def of(cls, settings: TreeSettings, slots: np.ndarray) -> "Constraints":
        """Translate the settings, which name feature slots, given each column's slot."""
        monotone = settings.monotone_constraints
        directions = np.zeros(len(slots) if monotone else 0, np.int8)
        for sign in -1, 1:
            wanted = [slot for slot, direction in monotone if direction == sign]
            directions[_columns(wanted, slots)] = sign
        groups = [frozenset(_columns(group, slots)) for group in settings.interaction_constraints]
        return cls(directions, groups)


def _columns(wanted: Sequence[int], slots: np.ndarray) -> list[int]:
    """Return the columns of those of the wanted slots that have one."""
    listed = np.fromiter(wanted, np.int32)
    columns = SlotIndex(slots).find(listed) if len(listed) else listed
    return columns[columns != ABSENT].tolist()


def child_bounds(bounds: Bounds, direction: int, values: Bounds) -> tuple[Bounds, Bounds]:
    """Return two children's bounds. Under a monotone split, they meet between their values."""
    low, high = bounds
    left, right = min(max(values[0], low), high), min(max(values[1], low), high)
    middle = min(max(left / 2 + right / 2, low), high)
    if direction > 0:
        return (low, middle), (middle, high)
    return ((middle, high), (low, middle)) if direction else (bounds, bounds)


child_bounds_inline = helper(child_bounds)  # the same, for the grower's compiled steps
