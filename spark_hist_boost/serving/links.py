"""From raw scores to named outputs. Each kind of model has a *link*, and differs in nothing else.

A link says which outputs there are and how wide. It computes them, restates that as terms for SQL
and ONNX, and is saved with the model. The links of numbers are here, and those of classifiers in
`classes.py`. All use training's `exp`, so the bits are the same on every machine and in a batch of
any size.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from spark_hist_boost.compiled import PromptKernel
from spark_hist_boost.data.features import PLAIN
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.elementary import any_exp
from spark_hist_boost.losses.normal import normal_quantile
from spark_hist_boost.records import Uncached
from spark_hist_boost.serving.formats import terms
from spark_hist_boost.serving.formats.terms import Term
from spark_hist_boost.trees.model.band import Band
from spark_hist_boost.trees.model.formats.portable import LOGARITHMIC, Task

State = dict[str, Any]
Params = Mapping[str, Any]  # the values of the params that have one, by name
# An output is named as its param is, so "prediction" goes to `predictionCol`.
Outputs = dict[str, np.ndarray]  # (rows,), or (rows, k) for a vector
Terms = dict[str, Term]

EXP_STEPS = 4
_OF_AMOUNTS = "regression", *LOGARITHMIC
ONLY_HAZARDS = "lossType='cox' predicts hazard ratios and no times, so it has no {}. Use 'aft'."


class Link(Uncached, ABC):
    """What turns a model's raw scores into its outputs. A subclass is a frozen dataclass."""

    kind: ClassVar[str]

    @property
    @abstractmethod
    def widths(self) -> dict[str, int]:
        """The outputs in the order of their columns, each with its length or PLAIN."""

    @property
    def is_logarithmic(self) -> bool:
        """Whether a score is the logarithm of the prediction."""
        return False

    @property
    def metadata(self) -> dict[str, State]:
        """By output, what its column tells MLlib's stages and `HistBoostEvaluator`."""
        return {}

    @property
    def limitations(self) -> dict[str, str]:
        """What LightGBM and XGBoost cannot do with the scores, by its name in `accept`."""
        return {}

    @abstractmethod
    def suits(self, scores: int) -> bool:
        """Return whether the link is sound, and takes so many scores."""

    def given(self, params: Params) -> Self:
        """Return the link for these values of the params. Raise if they do not suit it."""
        return self

    def outputs(self, scores: np.ndarray, offsets: np.ndarray | None = None) -> Outputs:
        """Return the outputs for float64 (scores, rows), and each row's offset."""
        return self._outputs(scores if offsets is None else scores + offsets)

    def formula(self, scores: Term, count: int, offset: Term | None = None) -> Terms:
        """Restate the outputs that SQL and ONNX give, for a vector of `count` scores."""
        if offset is not None:
            scores = terms.each(lambda score: score + offset, scores)
        return self._formula(scores, count)

    def _outputs(self, scores: np.ndarray) -> Outputs:
        """Most links implement this and `_formula`, for scores that include the offset."""
        raise NotImplementedError

    def _formula(self, scores: Term, count: int) -> Terms:
        raise NotImplementedError

    def labels_of(self, predicted: np.ndarray) -> np.ndarray:
        """Return what a classifier's output "predictedLabel" stands for."""
        raise NotImplementedError

    def blocks(self, scores: int) -> int:
        """Return the number of blocks in a vector of contributions."""
        return scores

    def in_blocks(self, contributions: np.ndarray) -> np.ndarray:
        """Arrange (rows, scores, values) as (rows, blocks, values). The bias is the last value."""
        return contributions

    def to_state(self) -> Any:
        """Return plain JSON values. They are those of the fit, before any `given`."""
        return asdict(self)  # type: ignore[call-overload]

    @classmethod
    def from_state(cls, state: Any) -> Self:
        return cls(**state)


@dataclass(frozen=True)
class Value(Link):
    """One number: a regressor's or a ranker's."""

    kind = "value"

    task: Task = "regression"

    @property
    def widths(self) -> dict[str, int]:
        return {"prediction": PLAIN}

    @property
    def is_logarithmic(self) -> bool:
        return self.task in LOGARITHMIC

    def suits(self, scores: int) -> bool:
        return scores == 1 and self.task in (*_OF_AMOUNTS, "ranking")

    def _outputs(self, scores: np.ndarray) -> Outputs:
        return {"prediction": exponentials(scores[0]) if self.is_logarithmic else scores[0]}

    def _formula(self, scores: Term, count: int) -> Terms:
        score = terms.first(scores)
        return {"prediction": terms.any_exp(score) if self.is_logarithmic else score}

    def to_state(self) -> str:
        return self.task

    @classmethod
    def from_state(cls, state: Any) -> Self:
        return cls(state)


@dataclass(frozen=True)
class Values(Link):
    """A vector of numbers, one for each target."""

    kind = "targets"

    count: int
    task: Task = "regression"
    names: list[str] = field(default_factory=list)  # those of the label's slots, if it had any

    @property
    def widths(self) -> dict[str, int]:
        return {"prediction": self.count}

    @property
    def is_logarithmic(self) -> bool:
        return self.task in LOGARITHMIC

    @property
    def metadata(self) -> dict[str, State]:
        return {"prediction": vector_metadata(self.count, self.names)}

    def suits(self, scores: int) -> bool:
        return scores == self.count and len(self.names) in (0, scores) and self.task in _OF_AMOUNTS

    def _outputs(self, scores: np.ndarray) -> Outputs:
        return {"prediction": exponentials(scores.T) if self.is_logarithmic else scores.T.copy()}

    def _formula(self, scores: Term, count: int) -> Terms:
        return {"prediction": terms.each(terms.any_exp, scores) if self.is_logarithmic else scores}


@dataclass(frozen=True)
class Quantiles(Link):
    """Several quantiles of one label. Each row's are sorted, so they never cross."""

    kind = "quantiles"
    task: ClassVar[Task] = "regression"

    probabilities: list[float]  # ascending
    predicted: int  # the index of the quantile that is the prediction

    @property
    def widths(self) -> dict[str, int]:
        return {"prediction": PLAIN, "quantiles": len(self.probabilities)}

    @property
    def metadata(self) -> dict[str, State]:
        return {"quantiles": _quantiles_metadata(self.probabilities)}

    @property
    def limitations(self) -> dict[str, str]:
        fault = "An export cannot sort each row's quantiles, so they may cross."
        return {"order": fault} if len(self.probabilities) > 1 else {}

    def suits(self, scores: int) -> bool:
        ascend = all(a < b for a, b in pairwise([0, *self.probabilities, 1]))
        return ascend and scores == len(self.probabilities) and self.predicted in range(scores)

    def given(self, params: Params) -> Self:
        wanted = params.get("quantileProbabilities")
        if wanted is not None and list(wanted) != list(self.probabilities):
            raise InputError(
                f"The model has trees for the quantiles {self.probabilities}, and "
                f"quantileProbabilities is {wanted}. Fit again to get those."
            )
        return self

    def _outputs(self, scores: np.ndarray) -> Outputs:
        quantiles = scores.T.copy()
        quantiles.sort(axis=1)
        return {"prediction": quantiles[:, self.predicted].copy(), "quantiles": quantiles}

    def _formula(self, scores: Term, count: int) -> Terms:
        quantiles = terms.sort(scores)
        return {"prediction": terms.at(quantiles, self.predicted), "quantiles": quantiles}

    def in_blocks(self, contributions: np.ndarray) -> np.ndarray:
        order = contributions.sum(axis=2).argsort(axis=1, kind="stable")
        return np.take_along_axis(contributions, order[:, :, None], axis=1)


@dataclass(frozen=True)
class Hazard(Link):
    """Cox's model, whose score is the logarithm of the hazard ratio."""

    kind = "cox"
    task: ClassVar[Task] = "cox"

    @property
    def widths(self) -> dict[str, int]:
        return {"prediction": PLAIN}

    @property
    def is_logarithmic(self) -> bool:
        return True

    @property
    def metadata(self) -> dict[str, State]:
        return {"prediction": {"spark_hist_boost": {"task": self.task}}}

    def suits(self, scores: int) -> bool:
        return scores == 1

    def given(self, params: Params) -> Self:
        if params.get("quantilesCol"):
            raise InputError(ONLY_HAZARDS.format("quantilesCol"))
        return self

    def _outputs(self, scores: np.ndarray) -> Outputs:
        return {"prediction": exponentials(scores[0])}

    def _formula(self, scores: Term, count: int) -> Terms:
        return {"prediction": terms.any_exp(terms.first(scores))}


@dataclass(frozen=True)
class Times(Link):
    """Accelerated failure time. The time's logarithm is normal, and the score is its mean."""

    kind = "aft"
    task: ClassVar[Task] = "aft"

    scale: float  # the standard deviation of the logarithm
    probabilities: Sequence[float] = ()  # those of the quantiles; `given` sets them

    @property
    def widths(self) -> dict[str, int]:
        count = len(self.probabilities)
        return {"prediction": PLAIN} | ({"quantiles": count} if count else {})

    @property
    def is_logarithmic(self) -> bool:
        return True

    @property
    def metadata(self) -> dict[str, State]:
        time = {"spark_hist_boost": {"task": self.task}}
        return {"prediction": time, "quantiles": _quantiles_metadata(self.probabilities)}

    @property
    def limitations(self) -> dict[str, str]:
        fault = "An export gives only the median time, and no other quantiles."
        return {"quantilesCol": fault} if self.probabilities else {}

    def suits(self, scores: int) -> bool:
        return scores == 1 and 0 <= self.scale < np.inf

    def given(self, params: Params) -> Self:
        wanted = params.get("quantilesCol") and params.get("quantileProbabilities")
        return replace(self, probabilities=wanted or ())

    def _outputs(self, scores: np.ndarray) -> Outputs:
        outputs = {"prediction": exponentials(scores[0])}
        if self.probabilities:
            outputs["quantiles"] = exponentials(scores.T + self._shifts)
        return outputs

    def _formula(self, scores: Term, count: int) -> Terms:
        score = terms.first(scores)
        outputs = {"prediction": terms.any_exp(score)}
        if self.probabilities:
            logarithms = terms.stack([score + shift for shift in self._shifts.tolist()])
            outputs["quantiles"] = terms.each(terms.any_exp, logarithms)
        return outputs

    def to_state(self) -> State:
        return {"scale": self.scale}

    @cached_property
    def _shifts(self) -> np.ndarray:
        return self.scale * np.array(list(map(normal_quantile, self.probabilities)))


@dataclass(frozen=True)
class WithInterval(Link):
    """Another link's outputs, and an interval. The band's two scores follow that link's own.

    A model makes it for scoring. What is saved is the other link, and the band.
    """

    point: Link
    band: Band  # Its trees are not read.

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.point.kind

    @property
    def widths(self) -> dict[str, int]:
        return self.point.widths | {"interval": 2}

    @property
    def is_logarithmic(self) -> bool:
        return self.point.is_logarithmic

    @property
    def metadata(self) -> dict[str, State]:
        ours = {"spark_hist_boost": {"coverage": self.band.coverage}}
        return self.point.metadata | {"interval": ours | vector_metadata(2, ["low", "high"])}

    @property
    def limitations(self) -> dict[str, str]:
        return self.point.limitations | {"intervalCol": "An export cannot give intervals."}

    def suits(self, scores: int) -> bool:
        takes_band = isinstance(self.point, Value | Quantiles)
        return takes_band and self.point.suits(scores - 2) and self.band.is_sound()

    def outputs(self, scores: np.ndarray, offsets: np.ndarray | None = None) -> Outputs:
        outputs, bounds = self.point.outputs(scores[:-2], offsets), self.band.bounds(scores[-2:])
        if offsets is not None:
            bounds = bounds * exponentials(offsets) if self.is_logarithmic else bounds + offsets
        if self.band.holds_prediction:
            np.minimum(bounds[0], outputs["prediction"], out=bounds[0])
            np.maximum(bounds[1], outputs["prediction"], out=bounds[1])
        return outputs | {"interval": bounds.T.copy()}

    def formula(self, scores: Term, count: int, offset: Term | None = None) -> Terms:
        band, least, most = self.band, terms.minimum, terms.maximum
        outputs = self.point.formula(terms.pick(scores, np.arange(count - 2)), count - 2, offset)
        quantiles = terms.at(scores, count - 2), terms.at(scores, count - 1)
        low, high = least(*quantiles), most(*quantiles)
        margin = most((high - low + band.least_spread) * band.stretch, (low - high) / 2.0)
        low, high = low - margin, high + margin
        low, high = most(least(low, high), band.floor), most(high, band.floor)
        if offset is not None and self.is_logarithmic:
            factor = terms.any_exp(offset)
            low, high = low * factor, high * factor
        elif offset is not None:
            low, high = low + offset, high + offset
        if band.holds_prediction:
            low, high = least(low, outputs["prediction"]), most(high, outputs["prediction"])
        return outputs | {"interval": terms.stack([low, high])}


def vector_metadata(width: int, names: Sequence[str] = ()) -> State:
    """Return MLlib's description of a column of vectors."""
    slots = [{"idx": index, "name": name} for index, name in enumerate(names)]
    return {"ml_attr": {"num_attrs": width} | ({"attrs": {"numeric": slots}} if slots else {})}


def _quantiles_metadata(probabilities: Sequence[float]) -> State:
    ours = {"spark_hist_boost": {"quantileProbabilities": list(probabilities)}}
    return ours | vector_metadata(len(probabilities))


def exponentials(scores: np.ndarray) -> np.ndarray:
    """Return the numbers whose logarithms these are, in an array of the same shape."""
    flat = scores.flatten()
    _exponentiate(len(flat) * EXP_STEPS, flat, flat)
    return flat.reshape(scores.shape)


@PromptKernel
def _exponentiate(scores: np.ndarray, predictions: np.ndarray) -> None:
    for row in range(len(scores)):
        predictions[row] = any_exp(scores[row])
