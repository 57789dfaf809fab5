"""Gradient-boosted trees and logistic regression as Spark ML estimators.

The names below are imported on first use, so that the lower layers load without PySpark.
`spark_hist_boost.serving` scores saved models where there is no Spark at all.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spark_hist_boost.spark_home import use_spark_home

if TYPE_CHECKING:
    from spark_hist_boost.display import showProgress as showProgress
    from spark_hist_boost.errors import FitError as FitError
    from spark_hist_boost.errors import InputError as InputError
    from spark_hist_boost.ml.evaluation import HistBoostEvaluator as HistBoostEvaluator
    from spark_hist_boost.ml.logistic.estimator import (
        FetchPushLogisticRegression as FetchPushLogisticRegression,
    )
    from spark_hist_boost.ml.logistic.model import (
        FetchPushLogisticRegressionModel as FetchPushLogisticRegressionModel,
    )
    from spark_hist_boost.ml.trees.classification import (
        HistBoostClassificationModel as HistBoostClassificationModel,
    )
    from spark_hist_boost.ml.trees.classification import HistBoostClassifier as HistBoostClassifier
    from spark_hist_boost.ml.trees.ranking import HistBoostRanker as HistBoostRanker
    from spark_hist_boost.ml.trees.ranking import HistBoostRankingModel as HistBoostRankingModel
    from spark_hist_boost.ml.trees.regression import (
        HistBoostRegressionModel as HistBoostRegressionModel,
    )
    from spark_hist_boost.ml.trees.regression import HistBoostRegressor as HistBoostRegressor
    from spark_hist_boost.ml.trees.survival import HistBoostSurvivalModel as HistBoostSurvivalModel
    from spark_hist_boost.ml.trees.survival import (
        HistBoostSurvivalRegressor as HistBoostSurvivalRegressor,
    )

__version__ = "0.2.0"

_HOMES = {
    "FetchPushLogisticRegression": "ml.logistic.estimator",
    "FetchPushLogisticRegressionModel": "ml.logistic.model",
    "FitError": "errors",
    "HistBoostClassificationModel": "ml.trees.classification",
    "HistBoostClassifier": "ml.trees.classification",
    "HistBoostEvaluator": "ml.evaluation",
    "HistBoostRanker": "ml.trees.ranking",
    "HistBoostRankingModel": "ml.trees.ranking",
    "HistBoostRegressionModel": "ml.trees.regression",
    "HistBoostRegressor": "ml.trees.regression",
    "HistBoostSurvivalModel": "ml.trees.survival",
    "HistBoostSurvivalRegressor": "ml.trees.survival",
    "InputError": "errors",
    "showProgress": "display",
}
__all__ = list(_HOMES)

use_spark_home()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
