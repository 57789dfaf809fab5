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
from typing import Any

import numpy as np

from spark_hist_boost.data.labels import ClassWeights, GeometricMean, Label, LabelMean
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.regression import TweedieLoss
from spark_hist_boost.trees.train.settings import TreeSettings

_LONGEST_STEP = 5.0
_LONGEST_SHRUNK_STEP = 1.0  # a longer one could land as far beyond the best score as it began
_RARE_CLASS, _RARE_AMOUNT = 0.02, 0.1  # the shares of events below which damping sets in
_MOST_DAMPING = 8.0  # in events
_MANY_EVENTS = 40.0  # a leaf that has or expects this many needs none of it
_MANY_LEAVES = 16  # a tree with fewer has had few chances to fit noise, and needs less
_FALL = 256  # how far below the start a leaf without events would take its mean
_LEAST_DAMPING = 1e-6  # it slows the scores of rows that are already fitted perfectly


def longest_step(settings: TreeSettings) -> float:
    if settings.is_forest:  # whose steps are averaged, and do not add up
        return _LONGEST_STEP
    return min(_LONGEST_STEP, _LONGEST_SHRUNK_STEP / settings.step_size)


@dataclass(frozen=True)
class Observations:
    """`unit` is the hessian that one typical observation gives a leaf that has been fitted.

    Every default that is compared with a hessian counts in it. It is 1 for rows without weights,
    except under a `TweedieLoss`. An *event* is a row of the rarest class, or a label above 0.
    """

    unit: float
    rarity: float = 0.0  # from 0 where events are common, to 1 where they vanish
    events: tuple[float, float] = (1.0, 1.0)  # one's hessian, to a leaf that rises and that falls

    @classmethod
    def of_numbers(cls, loss: Loss, labels: LabelMean) -> "Observations":
        amounts = labels.typical_amount
        if not (isinstance(loss, TweedieLoss) and amounts.count):
            return cls(labels.typical_weight.to_the(1))
        unit = labels.typical_amount_weight.to_the(1) * amounts.to_the(2 - loss.power)
        rate = float(labels.amount_weight / labels.weight)
        # The lower a Tweedie mean, the more an event weighs, and the more it costs to miss one.
        fallen = unit * GeometricMean.of(np.array([rate / _FALL])).to_the(1 - loss.power)
        return cls(unit, max(1 - rate / _RARE_AMOUNT, 0.0), (unit, fallen))

    @classmethod
    def of_classes(
        cls, labels: ClassWeights, factors: dict[Label, float], rows: int
    ) -> "Observations":
        """`factors` are the classes' own weights."""
        weights, shares, counts = [], [], []
        for label, factor in factors.items():
            if factor and (total := labels.by_label.get(label)):
                typical = labels.typical_weights.get(label, GeometricMean())
                weights.append(typical.to_the(1) * factor)
                shares.append(total * Fraction(factor))
                counts.append(typical.count or int(total))
        # The lightest class decides: the others' rows may each stand for many that were left out.
        unit = event = min(weights)
        rate = float(min(shares) / sum(shares))
        # Weights that balance two classes leave the rare one's rows as few as they were.
        if len(counts) == 2 and min(counts) / rows < rate:
            event, rate = weights[counts.index(min(counts))], min(counts) / rows
        return cls(unit, max(1 - rate / _RARE_CLASS, 0.0), (event, event))

    @property
    def most_damping(self) -> float:
        """The least L2 penalty while splits are searched."""
        return float(self.damping(0.0, 0.0, _MANY_LEAVES))

    def damping(self, gradient: Any, hessian: Any, leaves: Any) -> Any:
        """The least L2 penalty of leaves with these sums, in trees of so many leaves."""
        if not self.rarity:
            return _LEAST_DAMPING * self.unit
        event = np.where(gradient > 0, self.events[1], self.events[0])
        size = np.minimum(leaves / _MANY_LEAVES, 1.0)
        doubt = 1 - (hessian + abs(gradient)) / event / _MANY_EVENTS
        strength = _MOST_DAMPING * self.rarity * doubt * size * size
        return np.maximum(_LEAST_DAMPING * self.unit, strength * event)
