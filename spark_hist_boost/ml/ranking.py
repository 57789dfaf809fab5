"""Boosted trees that order the rows of a query."""

from functools import partial

from pyspark.ml.base import PredictionModel, Predictor

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import LabelMean, refuse_labels
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.ml.columns import TrainingInput
from spark_hist_boost.ml.loss_params import RankingLossParams
from spark_hist_boost.ml.tree_estimator import Goal, TreeEstimator
from spark_hist_boost.ml.tree_model import ValueModel
from spark_hist_boost.trees.train.objective import Objective


class HistBoostRankingModel(ValueModel, RankingLossParams, PredictionModel):
    """The model that `HistBoostRanker` fits. Within a query, a higher prediction ranks first."""


class HistBoostRanker(TreeEstimator, RankingLossParams, Predictor):
    """LambdaMART. `explainParams()` lists the keyword arguments."""

    _label_summary = LabelMean
    _model_class = HistBoostRankingModel

    def _goal(self, source: TrainingInput, dataset: Dataset, stats: DatasetStats) -> Goal:
        if not self._value("groupCol"):
            raise InputError("groupCol must name the column of query ids.")
        loss = LambdaRank(self._value("maxPosition"))
        refuse_labels(
            stats.labels.unusual, loss.refused_labels, source.schema.label_column, "ranking"
        )
        objective = Objective.of_numbers(loss, dataset, stats, self._prior(source, stats.width))
        return Goal(objective, partial(HistBoostRankingModel, task="ranking"))
