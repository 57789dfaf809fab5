"""The loss that each kind of model is judged by on held-out rows, as a value for each row or query.

It is the loss that the model was fitted to, in the units of its metric: the squared error and the
deviances are not halved.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow.compute as pc

from spark_hist_boost.data.features import is_text, to_floats, widths_of
from spark_hist_boost.data.labels import Label, count_unusual, encode_labels
from spark_hist_boost.data.rows import CENSOR, LABEL
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.losses.elementary import exp_of, log_of
from spark_hist_boost.losses.loss import NEGATIVE, NO_CLASS, UNGRADED, ZERO, Loss, Truth
from spark_hist_boost.losses.metrics import ndcg_positions
from spark_hist_boost.losses.ranking import ndcg
from spark_hist_boost.losses.regression import regression_losses
from spark_hist_boost.losses.stacked import SeveralQuantiles
from spark_hist_boost.losses.survival import AftLoss
from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.explaining.blocks import Block
from spark_hist_boost.serving.links import Hazard, Params, Quantiles, Times, Values
from spark_hist_boost.serving.models import Model

_HOPELESS = -float(np.log(np.finfo(float).eps))  # the metric's log loss at probability 0
_IN_WORDS = {
    "squared": "squared error",
    "absolute": "absolute error",
    "huber": "Huber loss",
    "quantile": "pinball loss",
    "poisson": "Poisson deviance",
    "gamma": "gamma deviance",
    "tweedie": "Tweedie deviance",
}


@dataclass(frozen=True)
class HeldOutLoss(ABC):
    """A loss, with the reading of its labels."""

    name: str
    columns: Mapping[str, str]  # by role, for error messages
    is_rowwise: ClassVar[bool] = True  # whether a row's loss depends on that row alone

    @abstractmethod
    def labels(self, block: Block) -> np.ndarray:
        """Return the labels as `values` takes them, or raise an error that names their column."""

    @abstractmethod
    def values(self, scores: np.ndarray, truth: Truth) -> np.ndarray:
        """Return the loss of each row, or of each query. A rowwise loss reads only the labels."""

    def _refuse(self, labels: np.ndarray, kinds: tuple[str, ...]) -> np.ndarray:
        counts = count_unusual(labels)
        if kind := next(filter(counts.get, kinds), None):
            raise self._fault(LABEL, f"is {kind} in some rows, which {self.name} does not allow")
        return labels

    def _flags(self, role: str, values: np.ndarray) -> np.ndarray:
        if not np.isin(values, (0, 1)).all():
            raise self._fault(role, "has values other than 0 and 1")
        return values

    def _fault(self, role: str, fault: str) -> InputError:
        return InputError(f"{role.title()} column '{self.columns[role]}' {fault}.")


def held_out_loss(model: Model, params: Params) -> HeldOutLoss:
    """Return the loss of a model with these params."""
    link, columns = model.link, {role: params.get(f"{role}Col", role) for role in (LABEL, CENSOR)}
    if isinstance(link, Classes):
        trained = [link.labels[index] for index in link.trained]
        loss = LogisticLoss() if link.share(model.outputs) else SoftmaxLoss()
        return _OfClasses("log loss", columns, loss, trained)
    if isinstance(link, Labels):
        return _OfLabels("log loss", columns, LogisticLoss(), 1.0, link.count)
    if isinstance(link, Quantiles):
        return _OfQuantiles("pinball loss", columns, link.probabilities)
    if isinstance(link, Times):
        return _OfTimes("negative log-likelihood", columns, link.scale)
    if isinstance(link, Hazard):
        return _OfHazards("Cox loss", columns)
    task = getattr(link, "task", "")
    if task == "ranking":
        metrics = params.get("metricName")
        named = metrics if isinstance(metrics, list) else [metrics]
        positions = next(filter(None, (ndcg_positions(str(name)) for name in named)), 10)
        return _OfQueries(f"1 - NDCG@{positions}", columns, positions)
    shapes = {"level": "alpha", "delta": "huberDelta", "power": "variancePower"}
    known = regression_losses(**{field: params[p] for field, p in shapes.items() if p in params})
    # An imported model and a Python loss have no such `lossType`, and the task then decides.
    own = known.get(str(params.get("lossType")))
    own = own if own and own.task == task else known.get(task, known["squared"])
    count = link.count if isinstance(link, Values) else 0
    return _OfNumbers(_IN_WORDS.get(own.name, own.name), columns, own, own.metric_factor, count)


@dataclass(frozen=True)
class _OfClasses(HeldOutLoss):
    loss: Loss
    trained: list[Label]

    def labels(self, block: Block) -> np.ndarray:
        labels, are_text = block.roles[LABEL], isinstance(self.trained[0], str)
        if is_text(labels) != are_text:
            given = "strings" if is_text(labels) else "numbers"
            raise self._fault(LABEL, f"has {given}, and the classes are {self.trained[:20]}")
        if are_text:
            return encode_labels(labels, self.trained)
        return encode_labels(pc.add(labels, 0.0), list(map(float, self.trained)))

    def values(self, scores: np.ndarray, truth: Truth) -> np.ndarray:
        losses = self.loss.derivatives(scores, truth.labels).losses
        return np.where(truth.labels == NO_CLASS, _HOPELESS, losses)


@dataclass(frozen=True)
class _OfNumbers(HeldOutLoss):
    """The loss of one target, or its mean over `count` of them."""

    loss: Loss
    factor: float
    count: int  # 0 if a label is a plain number

    def labels(self, block: Block) -> np.ndarray:
        labels = block.roles[LABEL]
        if self.count and widths_of(labels) != [self.count]:
            raise self._fault(LABEL, f"must have the model's {self.count} values in every row")
        numbers = to_floats(labels.flatten() if self.count else labels)
        return self._refuse(numbers, self.loss.refused_labels).reshape(len(block), -1)

    def values(self, scores: np.ndarray, truth: Truth) -> np.ndarray:
        losses = self.loss.derivatives(scores.reshape(1, -1), truth.labels.T.flatten()).losses
        return self.factor * losses.reshape(scores.shape).mean(axis=0)


class _OfLabels(_OfNumbers):
    def labels(self, block: Block) -> np.ndarray:
        return self._flags(LABEL, super().labels(block))


@dataclass(frozen=True)
class _OfQuantiles(HeldOutLoss):
    probabilities: list[float]

    def labels(self, block: Block) -> np.ndarray:
        return to_floats(block.roles[LABEL])

    def values(self, scores: np.ndarray, truth: Truth) -> np.ndarray:
        loss = SeveralQuantiles.of(self.probabilities)
        return loss.derivatives(np.sort(scores, axis=0), truth.labels).losses


@dataclass(frozen=True)
class _OfQueries(HeldOutLoss):
    is_rowwise = False
    positions: int

    def labels(self, block: Block) -> np.ndarray:
        return self._refuse(to_floats(block.roles[LABEL]), (UNGRADED,))

    def values(self, scores: np.ndarray, truth: Truth) -> np.ndarray:
        return 1.0 - ndcg(scores[0], truth, self.positions)


@dataclass(frozen=True)
class _OfTimes(HeldOutLoss):
    scale: float

    def labels(self, block: Block) -> np.ndarray:
        times = self._refuse(to_floats(block.roles[LABEL]), (NEGATIVE, ZERO))
        return np.column_stack([times, self._flags(CENSOR, to_floats(block.roles[CENSOR]))])

    def values(self, scores: np.ndarray, truth: Truth) -> np.ndarray:
        return AftLoss(self.scale).derivatives(scores, truth.labels).losses / self.scale**2


class _OfHazards(HeldOutLoss):
    """Breslow's partial likelihood, less that of a constant. The risk sets are those of a block.

    Each row also gets its expected events less its observed ones. Those add up to 0, and give the
    row its part in the others' risk sets, which the standard error needs.
    """

    is_rowwise = False

    def labels(self, block: Block) -> np.ndarray:
        times = self._refuse(to_floats(block.roles[LABEL]), (NEGATIVE,))
        ranks = np.unique(times, return_inverse=True)[1]
        return np.column_stack([ranks, self._flags(CENSOR, to_floats(block.roles[CENSOR]))])

    def values(self, scores: np.ndarray, truth: Truth) -> np.ndarray:
        ranks, events, weights = truth.labels[:, 0].astype(int), truth.labels[:, 1], truth.weights
        logs = np.maximum(scores[0] - scores.max(), -500.0)  # No risk set may underflow to 0.
        ratios = exp_of(logs)
        at_risk, risk = (
            np.bincount(ranks, w)[::-1].cumsum()[::-1] for w in (weights, weights * ratios)
        )
        expected = ratios * (np.bincount(ranks, weights * events) / risk).cumsum()[ranks]
        return events * (log_of(risk / at_risk)[ranks] - logs) + expected - events
