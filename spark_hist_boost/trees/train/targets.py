"""What is to be predicted: the loss, and the scores that boosting starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import Label
from spark_hist_boost.data.row_coder import RowCoder
from spark_hist_boost.data.survey import Survey
from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.losses.custom import Function, PythonLoss
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.train.damping import Observations
from spark_hist_boost.trees.train.intercepts import intercept, log_odds_beside_offsets


@dataclass(frozen=True)
class Target:
    loss: Loss
    initial_scores: list[float]  # with a prior, 0: each row starts from its own scores
    total_weight: Fraction
    observations: Observations
    prior: Ensemble | None = None
    labels: list[Label] | None = None  # the classes that have outputs, in order
    class_weights: Sequence[float] = ()  # of those; empty where all are 1

    @classmethod
    def of_numbers(
        cls, loss: Loss, dataset: Dataset, survey: Survey, prior: Ensemble | None = None
    ) -> "Target":
        """May read `dataset` again, as may `of_classes`."""
        start = 0.0 if prior else intercept(loss, dataset, survey)
        observations = Observations.of_numbers(loss, survey.labels)
        return cls(loss, [start], survey.labels.weight, observations, prior)

    @classmethod
    def of_classes(
        cls,
        labels: list[Label],
        class_weights: Sequence[float],
        dataset: Dataset,
        survey: Survey,
        prior: Ensemble | None = None,
    ) -> "Target":
        factors = list(class_weights) or [1.0] * len(labels)
        listed = zip(labels, factors, strict=True)
        weights = [survey.labels.by_label.get(label, 0) * Fraction(own) for label, own in listed]
        outputs = len(prior.initial_scores) if prior else 1 if len(labels) == 2 else len(labels)
        loss = LogisticLoss() if outputs < len(labels) else SoftmaxLoss()
        if prior:
            starts = [0.0] * outputs
        elif survey.has_offsets and len(labels) == 2:
            starts = [log_odds_beside_offsets(dataset, labels, factors, weights)]
        else:
            starts = loss.initial_scores(weights)
        observations = Observations.of_classes(
            survey.labels, dict(zip(labels, factors, strict=True)), survey.rows
        )
        total = sum(weights, Fraction())
        return cls(loss, starts, total, observations, prior, labels, class_weights)

    def by_function(self, function: Function) -> "Target":
        return replace(self, loss=PythonLoss(function, self.loss))

    def coder(self) -> RowCoder:
        prior = Predictor.of(self.prior).scores if self.prior else None
        return RowCoder(self.labels, len(self.initial_scores), prior)
