"""One set of tree settings, in each library's words. What is not named keeps its default."""

from dataclasses import dataclass
from typing import Any

LARGEST_LOG_LOSS_HESSIAN = 0.25


@dataclass(frozen=True)
class Settings:
    """The defaults are LightGBM's, and ours outside automatic mode."""

    trees: int = 100  # for logistic regression, the most iterations
    leaves: int = 31
    depth: int | None = None
    learning_rate: float = 0.1
    bins: int = 255
    l2: float = 0.0
    min_hessian: float = 1e-3
    min_rows: int = 20

    def for_mllib(self) -> dict[str, Any]:
        """MLlib grows level by level on gradients alone: no leaf limit, hessian or penalty."""
        return {
            "maxIter": self.trees,
            "maxDepth": self.depth or -1,
            "stepSize": self.learning_rate,
            "maxBins": self.bins,
            "minInstancesPerNode": self.min_rows,
        }

    def for_hist_boost(self) -> dict[str, Any]:
        return self.for_mllib() | {
            "maxLeaves": self.leaves,
            "regLambda": self.l2,
            "minSumHessian": self.min_hessian,
        }

    def for_lightgbm(self) -> dict[str, Any]:
        return {
            "n_estimators": self.trees,
            "num_leaves": self.leaves,
            "max_depth": self.depth or -1,
            "learning_rate": self.learning_rate,
            "max_bin": self.bins,
            "reg_lambda": self.l2,
            "min_child_weight": self.min_hessian,
            "min_child_samples": self.min_rows,
            "verbosity": -1,
        }

    def for_xgboost(self) -> dict[str, Any]:
        """XGBoost counts no rows, so it gets the hessian sum that takes `min_rows` to reach."""
        return {
            "n_estimators": self.trees,
            "max_leaves": self.leaves,
            "max_depth": self.depth or 0,
            "learning_rate": self.learning_rate,
            "max_bin": self.bins,
            "reg_lambda": self.l2,
            "min_child_weight": max(self.min_hessian, self.min_rows * LARGEST_LOG_LOSS_HESSIAN),
            "tree_method": "hist",
            "grow_policy": "lossguide",
        }


BEST_FIRST = Settings()
MANY_LEAVES = Settings(leaves=255)
DEPTH_SIX = Settings(trees=10, leaves=64, depth=6)
EXACT = Settings(trees=20, leaves=64, depth=6, l2=1.0, min_hessian=1.0, min_rows=1)
EVERY_COLUMN = Settings(trees=20, min_rows=1)
