"""What the driver and the workers all know of a fit.

Monotone and interaction constraints, by column. A node's depend on its ancestors alone.
"""

import math
from collections.abc import Iterable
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
from spark_hist_boost.losses.loss import LinkLoss, Loss, PythonLoss
from spark_hist_boost.losses.regression import RobustLoss
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.layout import Layout
from spark_hist_boost.trees.train.objective import Objective, Observations, longest_step
from spark_hist_boost.trees.train.settings import (
    LOW_PRECISION_ROWS,
    USUAL_MIN_HESSIAN,
    TreeSettings,
)
from spark_hist_boost.trees.train.validation import Validation

Bounds = tuple[float, float]  # of a step


def divided(bounds: Bounds, direction: int, steps: tuple[float, float]) -> tuple[Bounds, Bounds]:
    """The children's bounds, given their steps: under a monotone split, they meet halfway."""
    low, high = bounds
    left, right = min(max(steps[0], low), high), min(max(steps[1], low), high)
    middle = min(max(left / 2 + right / 2, low), high)
    if direction > 0:
        return (low, middle), (middle, high)
    return ((middle, high), (low, middle)) if direction else (bounds, bounds)


divided_inline = helper(divided)


@dataclass(frozen=True)
class Constraints:
    directions: np.ndarray  # int8, by column; empty where none is monotone
    groups: list[frozenset[int]]  # the columns that may meet on a path; empty where all may

    @classmethod
    def of(cls, settings: TreeSettings, slots: np.ndarray) -> "Constraints":
        """`slots` are the columns'."""
        directions = np.zeros(len(slots) * bool(settings.monotone_constraints), np.int8)
        for direction in -1, 1:
            listed = (slot for slot, own in settings.monotone_constraints if own == direction)
            directions[_columns(listed, slots)] = direction
        groups = [frozenset(_columns(own, slots)) for own in settings.interaction_constraints]
        return cls(directions, groups)


def _columns(wanted: Iterable[int], slots: np.ndarray) -> list[int]:
    listed = np.fromiter(wanted, np.int32)
    places = SlotIndex(slots).find(listed) if len(listed) else listed
    return places[places != ABSENT].tolist()


@dataclass(frozen=True)
class Problem:
    settings: TreeSettings
    loss: Loss
    initial_scores: np.ndarray  # one for each output
    observations: Observations
    total_weight: Fraction
    class_weights: np.ndarray  # by the class's place; empty where all are 1
    earlier_iterations: int  # those of the model that is being continued
    validation: Validation | None
    constraints: Constraints
    layout: Layout
    empty_block: ArrayBlock
    rows: int  # for training
    all_rows: int
    entries_a_row: float  # in the columns that are not dense, at most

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
        return cls(
            settings=settings,
            loss=objective.loss,
            initial_scores=np.array(objective.initial_scores),
            observations=objective.observations,
            total_weight=objective.total_weight,
            class_weights=np.array(objective.class_weights),
            earlier_iterations=earlier_trees // len(objective.initial_scores),
            validation=validation,
            constraints=Constraints.of(settings, bins.slots),
            layout=Layout.of(bins),
            empty_block=bins.empty_block(objective.coder()),
            rows=int(stats.rows),
            all_rows=stats.all_rows,
            entries_a_row=stats.entries / stats.rows * (len(bins.dense) < len(bins.slots)),
        )

    @property
    def outputs(self) -> int:
        """As many trees are grown in an iteration."""
        return len(self.initial_scores)

    @property
    def most_leaves(self) -> int:
        """Of one tree."""
        settings = self.settings
        leaves = min(settings.max_leaves, max(self.rows // settings.min_instances_per_node, 1))
        return leaves if settings.max_depth < 0 else min(leaves, 1 << settings.max_depth)

    @property
    def most_nodes(self) -> int:
        """Of one iteration. As many leaves as a tree can have may be expanded in vain."""
        return self.outputs * (4 * self.most_leaves + 1)

    @property
    def score_bytes(self) -> int:
        return 8 * self.outputs * self.all_rows

    @property
    def refits_leaves(self) -> bool:
        """Whether leaves get their values from their rows, in place of Newton steps."""
        counted = self.settings.is_forest and isinstance(self.loss, LinkLoss)
        return counted or isinstance(self.loss, RobustLoss)

    @cached_property
    def allows_low_precision(self) -> bool:
        """A robust loss refits its leaves by the hessians, which must be the exact weights."""
        wish, is_large = self.settings.gradient_precision, self.rows >= LOW_PRECISION_ROWS
        pays = wish == "auto" and is_large and not self.settings.exact
        return (wish == "low" or pays) and not isinstance(self.loss, RobustLoss)

    def scale_for(
        self, magnitudes: list[Fraction], exponents: np.ndarray, peaks: np.ndarray
    ) -> np.ndarray:
        """From the absolute sums of the gradients and of the hessians, and what `quantise` adds."""
        count = self.rows * self.outputs
        # Under a link, values far below the mean are of rows that are already fitted well.
        harmless = self.observations.unit if self.loss.has_link else 0.0
        suits = self.settings.gradient_precision == "low" or all(
            own / count <= harmless or suits_low_precision(own / count, *sums)
            for own, sums in zip(magnitudes, exponents.tolist(), strict=True)
        )
        if self.allows_low_precision and suits:
            shifts = [low_scale_bits(own, count) for own in magnitudes]
            if all(map(fits_low_precision, peaks.tolist(), shifts)):
                return np.array([*shifts, 1])
        return np.array([*map(scale_bits, magnitudes), 0])

    def split_params(self, scale: np.ndarray) -> SplitParams:
        settings, unit, has_link = self.settings, self.observations.unit, self.loss.has_link
        min_hessian = settings.min_sum_hessian
        if min_hessian is None:  # other losses' steps stay within reach, however light the leaf
            is_unknown = isinstance(self.loss, PythonLoss) and not has_link
            min_hessian = USUAL_MIN_HESSIAN * unit * is_unknown
        damping = self.observations.most_damping if has_link and not self.refits_leaves else 0.0
        return SplitParams(
            gradient_unit=math.ldexp(1.0, -int(scale[0])),
            hessian_unit=math.ldexp(1.0, -int(scale[1])),
            min_rows=int(settings.min_instances_per_node),
            min_hessian=float(min_hessian),
            min_gain=float(settings.min_split_gain),
            l2=max(float(settings.reg_lambda), damping),
            l1=float(settings.reg_alpha),
            max_categories=int(settings.max_categories_per_split),
            min_category_rows=int(settings.min_instances_per_category),
            min_ranked_rows=float(settings.category_smoothing),
            smoothing=float(settings.category_smoothing * unit),
            category_l2=float(settings.category_reg_lambda * unit),
            directions=self.constraints.directions,
        )

    @property
    def step_bounds(self) -> Bounds:
        """The least and the greatest value of a leaf, before shrinking."""
        most = self.settings.max_leaf_step or math.inf
        if self.loss.has_link and not (self.settings.max_leaf_step or self.refits_leaves):
            most = longest_step(self.settings)
        return -most, most

    def shard_bytes(self) -> int:
        """Roughly what all shards take together, with each row's own state counted once."""
        bins, outputs = self.empty_block.by_row["bins"], self.outputs
        row = 2 * bins.shape[1] * bins.itemsize + 30 + 28 * outputs
        entry = 28 + 8 * outputs if self.settings.exact else 8
        rows = self.all_rows * (row + entry * self.entries_a_row)
        return int(rows) + 48 * self.layout.sparse_cells
