"""Boosted trees that order the rows of a query. The loss is in `losses/ranking.py`."""

from pyspark.ml.base import PredictionModel, Predictor

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import LabelMean, refuse_labels
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.ml.trees.estimator import TreeEstimator
from spark_hist_boost.ml.trees.loss_params import RankingLossParams
from spark_hist_boost.ml.trees.model import ValueModel
from spark_hist_boost.serving.links import Link, Value
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.train.objective import Objective


class HistBoostRankingModel(ValueModel, RankingLossParams, PredictionModel):
    """The model that `HistBoostRanker` fits. Within a query, a higher prediction ranks first.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostRanker
    >>> rows = spark.range(120).selectExpr("id div 3 as group", "id % 3 as x", "id % 3 as label")
    >>> model = HistBoostRanker(featuresCols=["x"], maxIter=5).fit(rows)
    >>> ranked = model.transform(rows.where("group = 0")).orderBy("prediction", ascending=False)
    >>> [row.label for row in ranked.collect()]
    [2, 1, 0]
    """


class HistBoostRanker(TreeEstimator, RankingLossParams, Predictor):
    """Gradient-boosted trees for ranking (LambdaMART), which maximise NDCG within each query.

    Parameters
    ----------
    **params
        Any of the params that `explainParams()` lists. `groupCol` names the column of query ids,
        and `labelCol` that of relevance grades: whole numbers from 0 (the worst) to 31. The other
        params are mostly those of `HistBoostRegressor`.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostRanker
    >>> rows = spark.range(120).selectExpr("id div 3 as query", "id % 3 as x", "id % 3 as label")
    >>> model = HistBoostRanker(featuresCols=["x"], groupCol="query", maxIter=5).fit(rows)
    >>> model.predict([2]) > model.predict([0])
    True
    """

    _label_summary = LabelMean
    _model_class = HistBoostRankingModel

    def _build_objective(
        self, source: TrainingInput, rows: Dataset, stats: DatasetStats, prior: Ensemble | None
    ) -> Objective:
        if not self._value("groupCol"):
            raise InputError("groupCol must name the column of query ids.")
        loss, column = LambdaRank(self._value("maxPosition")), source.schema.label_column
        refuse_labels(stats.labels.unusual, loss.refused_labels, column, "ranking")
        return Objective.of_numbers(loss, rows, stats, prior)

    def _model_link(self, source: TrainingInput, stats: DatasetStats, loss: Loss) -> Link:
        return Value("ranking")
