"""Boosted trees for a numeric label."""

import warnings
from functools import partial

from pyspark.ml.regression import RegressionModel, Regressor

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import LabelMean, refuse_labels
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import Loss, PythonLoss
from spark_hist_boost.ml.columns import TrainingInput
from spark_hist_boost.ml.loss_params import RegressionLossParams
from spark_hist_boost.ml.tree_estimator import Goal, TreeEstimator
from spark_hist_boost.ml.tree_model import ValueModel
from spark_hist_boost.trees.model.formats.portable import LOGARITHMIC, Task
from spark_hist_boost.trees.train.objective import Objective


class HistBoostRegressionModel(ValueModel, RegressionLossParams, RegressionModel):
    """The model that `HistBoostRegressor` fits."""


class HistBoostRegressor(TreeEstimator, RegressionLossParams, Regressor):
    """Gradient-boosted trees for regression. `explainParams()` lists the keyword arguments."""

    _label_summary = LabelMean
    _model_class = HistBoostRegressionModel

    def _goal(self, source: TrainingInput, dataset: Dataset, stats: DatasetStats) -> Goal:
        loss: Loss = self._loss()
        user = f"lossType='{loss.name}'"
        refuse_labels(stats.labels.unusual, loss.refused_labels, source.schema.label_column, user)
        task: Task = next((task for task in LOGARITHMIC if task == loss.name), "regression")
        self._check_link(task)
        self._warn_of_unused_alpha(loss)
        if function := self._loss_function():
            loss = PythonLoss(function, loss)
        objective = Objective.of_numbers(loss, dataset, stats, self._prior(source, stats.width))
        return Goal(objective, partial(HistBoostRegressionModel, task=task))

    def _warn_of_unused_alpha(self, loss: Loss) -> None:
        if self.isSet("alpha") and all(own.name != "quantile" for own in [loss, *self._metrics()]):
            message = "alpha is the quantile, and is not used here. The L1 penalty is regAlpha."
            warnings.warn(message, stacklevel=2)

    def _check_link(self, task: Task) -> None:
        if self._initial_model is not None:
            was_log = self._initial_model._task() in LOGARITHMIC
            if was_log != (task in LOGARITHMIC):
                raise InputError(
                    f"The initial model's scores are {'' if was_log else 'not '}logarithms, so "
                    f"lossType must {'' if was_log else 'not '}be {', '.join(LOGARITHMIC)}."
                )
