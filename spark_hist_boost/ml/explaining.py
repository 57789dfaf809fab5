"""The output columns that explain a score."""

from dataclasses import dataclass

import numpy as np

from spark_hist_boost.data.features import Features
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.classification import CERTAIN
from spark_hist_boost.ml.vectors import RowVectors
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.model.shap import Explainer

_LONGEST_VECTOR = 2**31 - 1


def leaf_vectors(predictor: Predictor, features: Features) -> RowVectors:
    return RowVectors.dense(predictor.leaves(features).T)


@dataclass(frozen=True)
class Contributions:
    """A vector has `blocks` parts, each with a value for every feature and then the bias."""

    explainer: Explainer
    width: int
    blocks: int
    scored: list[int]  # the block of each output; the others are of classes that had no rows

    def __post_init__(self) -> None:
        if self.blocks * (self.width + 1) > _LONGEST_VECTOR:
            raise InputError(
                f"contributionCol would need {self.blocks * (self.width + 1):,} slots, and a "
                f"vector has at most {_LONGEST_VECTOR:,}."
            )

    def __call__(self, features: Features) -> RowVectors:
        used = np.append(self.explainer.predictor.slots, self.width)
        values = np.zeros((len(features), self.blocks, len(used)))
        values[:, :, -1] = -CERTAIN
        values[:, self.scored] = self.explainer.contributions(features)
        slots = (np.arange(self.blocks)[:, None] * (self.width + 1) + used).ravel()
        size = self.blocks * (self.width + 1)
        return RowVectors(values.reshape(len(features), len(slots)), slots, size)
