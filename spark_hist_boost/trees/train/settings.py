"""The params that shape the trees, under Python names, and the limits on a model's size.

`ml/trees/params.py` documents the params.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.model.dropout import Dropout

LOW_PRECISION_ROWS = 100_000  # With fewer rows, building histograms is a small part of a fit.
USUAL_MIN_HESSIAN = 1e-3  # as a share of one observation's hessian

# These lie far above real use, and below what would exhaust a driver.
MOST_LEAVES = 1 << 17
MOST_DEPTH = MOST_LEAVES - 1
MOST_NODES = 100_000_000


@dataclass(frozen=True)
class TreeSettings:
    """A fit's tree params, already validated."""

    max_iter: int = 100
    step_size: float = 0.1
    max_leaves: int = 31
    max_depth: int = -1
    max_bins: int = 255
    min_instances_per_node: int = 20
    min_sum_hessian: float | None = None  # None leaves it to `Problem.split_params`.
    min_split_gain: float = 0.0
    reg_lambda: float = 0.0
    reg_alpha: float = 0.0
    subsampling_rate: float = 1.0
    feature_fraction: float = 1.0
    feature_subset_strategy: str = "all"
    max_thresholds: int = 0
    seed: int = 0
    calendar_features: bool = True
    target_encoding_threshold: int = 32
    max_categories_per_split: int = 32
    min_instances_per_category: int = 100
    category_smoothing: float = 10.0
    category_reg_lambda: float = 10.0
    max_leaf_step: float = 0.0
    boosting_type: str = "gbdt"
    top_rate: float = 0.2
    other_rate: float = 0.1
    drop_rate: float = 0.1
    early_stopping_rounds: int = 0
    validation_tol: float = 0.0
    monotone_constraints: Sequence[tuple[int, int]] = ()  # slots, with their directions
    interaction_constraints: Sequence[Sequence[int]] = ()  # groups of slots
    tree_learner: str = "data"
    split_method: str = "hist"
    gradient_precision: str = "auto"
    top_k: int = 20
    max_memory_in_mb: int = 512

    @property
    def is_forest(self) -> bool:
        return self.boosting_type == "rf"

    @property
    def dropout(self) -> Dropout:
        return Dropout(self.drop_rate if self.boosting_type == "dart" else 0.0, self.seed)

    def shrinkage(self, iteration: int) -> float:
        return 1.0 if self.is_forest else self.step_size * self.dropout.share(iteration)

    @property
    def samples_rows(self) -> bool:
        return self.subsampling_rate < 1 or self.boosting_type == "goss"

    @property
    def votes(self) -> bool:
        return self.tree_learner == "voting"

    @property
    def exact(self) -> bool:
        return self.split_method == "exact"

    @property
    def needs_shuffle(self) -> bool:
        """Whether the blocks must be hash partitioned, so that a shard cannot keep its own."""
        return self.samples_rows or self.votes or self.by_column

    @property
    def by_column(self) -> bool:
        return self.exact or self.tree_learner == "column"


def check_size(settings: TreeSettings, leaves: int, outputs: int) -> None:
    """Refuse a fit that could get too large. With early stopping, `maxIter` tells little."""
    iterations = min(settings.max_iter, settings.early_stopping_rounds or settings.max_iter)
    check_nodes(iterations * outputs * (2 * leaves - 1))


def check_nodes(nodes: int) -> None:
    if nodes > MOST_NODES:
        raise InputError(
            f"The model could have {nodes:,} nodes, and the most is {MOST_NODES:,}. Lower maxIter "
            "or maxLeaves."
        )
