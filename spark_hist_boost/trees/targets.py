"""What is to be predicted: the loss and the initial scores that follow from all the labels."""

from dataclasses import dataclass
from fractions import Fraction

from spark_hist_boost.data.labels import ClassWeights, Label, LabelMean
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.pointwise import LogisticLoss, Loss, SoftmaxLoss, SquaredLoss


@dataclass(frozen=True)
class Target:
    loss: Loss
    initial_scores: list[float]
    total_weight: Fraction
    labels: list[Label] | None = None  # the classes that have rows, in order

    @classmethod
    def of(cls, labels: LabelMean | ClassWeights) -> "Target":
        if isinstance(labels, LabelMean):
            if abs(labels.weighted_sum) >= 2**1000:
                raise InputError(
                    "The labels' sum overflows. Scale down the label or weight column."
                )
            return cls(SquaredLoss(), [float(labels.weighted_sum / labels.weight)], labels.weight)
        seen = sorted(labels.by_label)
        weights = [labels.by_label[label] for label in seen]
        loss = LogisticLoss() if len(seen) == 2 else SoftmaxLoss()
        return cls(loss, loss.initial_scores(weights), sum(weights, Fraction()), seen)
