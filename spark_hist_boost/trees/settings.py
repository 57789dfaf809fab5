"""The params that shape the trees, under Python names. `ml/params.py` documents them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TreeSettings:
    max_iter: int = 100
    step_size: float = 0.1
    max_leaves: int = 31
    max_depth: int = -1
    max_bins: int = 255
    min_instances_per_node: int = 20
    min_sum_hessian: float = 1e-3
    min_split_gain: float = 0.0
    reg_lambda: float = 0.0
    reg_alpha: float = 0.0
    subsampling_rate: float = 1.0
    feature_fraction: float = 1.0
    feature_subset_strategy: str = "all"
    seed: int = 0
    max_categories_per_split: int = 32
    min_instances_per_category: int = 100
    category_smoothing: float = 10.0
    category_reg_lambda: float = 10.0
    tree_learner: str = "data"
    top_k: int = 20
    max_memory_in_mb: int = 512

    @property
    def votes(self) -> bool:
        return self.tree_learner == "voting"
