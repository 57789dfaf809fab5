"""What keeps a Newton step from overshooting under a link, whatever the data's units.

A leaf's step is its gradient over its hessian. Under a link the hessian is about the number of
events that the leaf is expected to have, so a leaf that expects 0.01 and has one would step by 100,
where 4.6 is right. Two things prevent that. Steps are bounded, which is enough for the loss to
fall. And where events are rare, hessians are damped: most leaves then have no event or one, and
without damping the trees would chase single rows.

Both depend only on exact sums of the labels and weights, so the trees are the same on any cluster.
"""

from dataclasses import dataclass
from fractions import Fraction

from spark_hist_boost.data.labels import ClassWeights, GeometricMean, Label, LabelMean
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.regression import TweedieLoss

_LONGEST_STEP = 5.0
_LONGEST_SHRUNK_STEP = 1.0  # a longer one could land as far beyond the best score as it began
_RARE = 0.02  # the rate below which damping sets in
_MOST_DAMPING = 4.0  # in observations
_LEAST_DAMPING = 1e-6  # it slows the scores of rows that are already fitted perfectly


def longest_step(shrinkage: float) -> float:
    return min(_LONGEST_STEP, _LONGEST_SHRUNK_STEP / shrinkage)


@dataclass(frozen=True)
class Observations:
    """`unit` is the hessian that one typical observation gives a leaf that has been fitted.

    Every default that is compared with a hessian counts in it. It is 1 for rows without weights,
    except under a `TweedieLoss`. `rate` is the share of the rarest class, or of the labels above 0.
    """

    unit: float
    rate: float = 1.0

    @classmethod
    def of_numbers(cls, loss: Loss, labels: LabelMean) -> "Observations":
        amounts = labels.typical_amount
        if not (isinstance(loss, TweedieLoss) and amounts.count):
            return cls(labels.typical_weight.to_the(1))
        unit = labels.typical_amount_weight.to_the(1) * amounts.to_the(2 - loss.power)
        return cls(unit, float(labels.amount_weight / labels.weight))

    @classmethod
    def of_classes(cls, labels: ClassWeights, factors: dict[Label, float]) -> "Observations":
        """`factors` are the classes' own weights."""
        present = {label: own for label, own in factors.items() if own and label in labels.by_label}
        totals = [labels.by_label[label] * Fraction(own) for label, own in present.items()]
        # The lightest class decides: the others' rows may each stand for many that were left out.
        unit = min(
            labels.typical_weights.get(label, GeometricMean()).to_the(1) * own
            for label, own in present.items()
        )
        return cls(unit, float(min(totals) / sum(totals)))

    @property
    def damping(self) -> float:
        """The least L2 penalty."""
        return self.unit * max(_LEAST_DAMPING, _MOST_DAMPING * (1 - self.rate / _RARE))
