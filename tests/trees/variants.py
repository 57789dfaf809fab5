"""Every way to train besides the plain one, on data that suits it."""

import numpy as np

from spark_hist_boost.losses.metrics import CLASS_METRICS, loss_metric, ndcg_metric
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.losses.regression import AbsoluteLoss, HuberLoss, QuantileLoss, TweedieLoss
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.local import chunked, fit, prepare, sample, wide_sample

ROWS = 900


def variant(name, wide=False):
    """Return the arrays with a value for each row, and the other arguments of `fit`."""
    x, y = wide_sample(ROWS, 90) if wide else sample(ROWS)
    x[:40], y[:40] = x[40:80], y[40:80]  # repeated rows
    rng = np.random.default_rng(1)
    weights, offsets = rng.integers(1, 4, ROWS) / 3, rng.normal(0, 0.3, ROWS)
    held_out, groups = rng.random(ROWS) < 0.3, rng.integers(0, 40, ROWS)
    for values in (weights, held_out, groups) if name == "ranking" else ():
        values[:20] = values[40:60]  # Equal rows of one query get different gradients.
    grades, binary = np.clip(np.rint(y), 0, 3), (y > 0.5) * 1.0
    arrays, settings = {
        "absolute": ({}, {"loss": AbsoluteLoss(), "subsampling_rate": 0.7}),
        "huber": ({"weights": weights, "offsets": offsets}, {"loss": HuberLoss(0.5)}),
        "tweedie": (
            {"y": y.clip(0), "offsets": offsets},
            {"loss": TweedieLoss(), "max_leaf_step": 0.4},
        ),
        "goss": ({"y": grades}, {"classify": True, "boosting_type": "goss", "step_size": 0.5}),
        "forest": (
            {"held_out": held_out, "offsets": offsets},
            {
                "loss": QuantileLoss(0.8),
                "metrics": [loss_metric(QuantileLoss(0.8))],
                "boosting_type": "rf",
                "subsampling_rate": 0.6,
            },
        ),
        "counted forest": (
            {"y": grades, "weights": weights},
            {"classify": True, "boosting_type": "rf", "subsampling_rate": 0.6},
        ),
        "thresholds": ({}, {"max_thresholds": 3}),
        "encoded": ({"weights": weights}, {"target_encoding_threshold": 4}),
        "ties": ({"y": (grades - 1).clip(0)}, {"loss": QuantileLoss(0.6)}),
        "validation": (
            {"y": binary, "held_out": held_out, "weights": weights, "offsets": offsets},
            {
                "classify": True,
                "metrics": list(CLASS_METRICS.values()),
                "class_weights": [1.0, 2.5],
                "early_stopping_rounds": 2,
            },
        ),
        "ranking": (
            {"y": grades, "groups": groups, "held_out": held_out, "weights": weights},
            {"loss": LambdaRank(5), "metrics": [ndcg_metric("ndcg@3")], "subsampling_rate": 0.8},
        ),
        "constraints": (
            {},
            {
                "monotone_constraints": [(0, 1), (3, -1)],
                "interaction_constraints": [[0, 1], [1, 2, 4], [3, *range(5, x.shape[1])]],
                "feature_subset_strategy": "0.7",
            },
        ),
    }[name]
    usual = {"max_iter": 6, "max_leaves": 7, "categorical": [4], "min_instances_per_category": 10}
    return {"x": x, "y": y} | arrays, usual | settings


NAMES = [
    "absolute",
    "huber",
    "tweedie",
    "goss",
    "forest",
    "counted forest",
    "thresholds",
    "encoded",
    "ties",
    "validation",
    "ranking",
    "constraints",
]


def fit_variant(name, wide=False, shuffled=False, **further):
    """Fit a variant, with `further` arguments of `fit`."""
    arrays, settings = variant(name, wide)
    order = np.random.default_rng(2).permutation(ROWS) if shuffled else np.arange(ROWS)
    return fit(**{key: array[order] for key, array in arrays.items()}, **settings | further)


def wide_problem(**settings):
    """Return the `Problem` of some 3,000 sparse columns."""
    chosen = TreeSettings(min_instances_per_node=1, **settings)
    return prepare(chunked(*wide_sample(width=3000), sparse=True), chosen)[0].problem
