"""A fitted logistic regression without Spark, with the state that is saved of it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import SparseMatrix
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.space import not_finite_message
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.models import Model, Params, State
from spark_hist_boost.serving.schema import InputSchema


@dataclass(frozen=True, eq=False)
class LinearModel(Model):
    """The coefficients of a logistic regression."""

    coefficients: Coefficients
    multinomial: bool

    @property
    def outputs(self) -> int:
        return len(self.coefficients.intercepts)

    def _scoring(self, params: Params) -> dict[str, Any]:
        return {"raw_scores": partial(_checked_scores, self.coefficients, self.schema)}

    def _own_state(self) -> tuple[State, pa.Table]:
        slots, values = self.coefficients.slots, self.coefficients.values
        state = {
            "multinomial": self.multinomial,
            "intercepts": self.coefficients.intercepts.tolist(),
            "slots": len(slots),
        }
        columns = {f"output{output}": column for output, column in enumerate(values.T)}
        return state, pa.table({"slot": slots} | columns)

    @classmethod
    def _of_state(
        cls, schema: InputSchema, classes: Classes | None, state: State, table: pa.Table
    ) -> Self:
        intercepts = np.array(state["intercepts"], float)
        columns = [table[f"output{output}"].to_numpy() for output in range(len(intercepts))]
        coefficients = Coefficients(table["slot"].to_numpy(), np.column_stack(columns), intercepts)
        if len(table) != state["slots"] or not coefficients.is_sound(schema.width):
            raise ValueError("its coefficients are not those that were saved")
        return cls(schema, classes, coefficients, state["multinomial"])


def _checked_scores(
    coefficients: Coefficients, schema: InputSchema, features: Features
) -> np.ndarray:
    """Return the rows' margins, or raise an error that names a feature that is not finite."""
    numbers = features.numbers
    if not (finite := np.isfinite(numbers.values)).all():
        index = (~finite).nonzero()[-1][0]
        slot = numbers.slots[index] if isinstance(numbers, SparseMatrix) else index
        raise InputError(not_finite_message(schema.name_of(int(slot))))
    return coefficients.scores(features)
