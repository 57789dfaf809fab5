"""A fitted logistic regression without Spark, with the state that is saved of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.expansion import Expansion
from spark_hist_boost.linear.predictor import LinearPredictor
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.links import Params, State
from spark_hist_boost.serving.models import Model
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.serving.scorer import Contributions


@dataclass(frozen=True, eq=False)
class LinearModel(Model):
    """The coefficients of a logistic regression, and the expansion that makes their terms."""

    coefficients: Coefficients
    multinomial: bool
    expansion: Expansion

    @property
    def outputs(self) -> int:
        return len(self.coefficients.intercepts)

    @cached_property
    def reader(self) -> FeatureReader:
        known = {slot: words for slot, words in self.expansion.vocabularies.items() if len(words)}
        return FeatureReader(self.schema, known)

    @cached_property
    def predictor(self) -> LinearPredictor:
        expansion, file = self.expansion, self.schema.cells
        if file:  # A caller's own CSV reader leaves the words for a missing cell as they are.
            expansion = expansion.with_blanks(["NaN", *file.missing])
        return LinearPredictor(expansion, self.coefficients, self.schema.name_of)

    def term_name(self, term: int) -> str:
        return self.expansion.name_of(term, self.schema.name_of, self.schema.nominal)

    def _scoring(self, params: Params) -> dict[str, Any]:
        predictor, explanations = self.predictor, {}
        if params.get("contributionCol"):
            if self.coefficients.means is None:
                raise InputError(
                    "contributionCol needs the features' means, which this model was saved "
                    "without. Fit it again."
                )
            explanations["contribution"] = Contributions(predictor, self.schema.width, self.link)
        return {
            "raw_scores": predictor.scores,
            "row_scores": predictor.row_scores,
            "explanations": explanations,
        }

    def _own_state(self) -> tuple[State, pa.Table]:
        found = self.coefficients
        state = {
            "multinomial": self.multinomial,
            "intercepts": found.intercepts.tolist(),
            "slots": len(found.slots),
        }
        state |= {"expansion": self.expansion.to_state()} if self.expansion else {}
        columns = {f"output{output}": column for output, column in enumerate(found.values.T)}
        columns |= {} if found.means is None else {"mean": found.means}
        return state, pa.table({"slot": found.slots} | columns)

    @classmethod
    def _of_state(
        cls, schema: InputSchema, classes: Classes, state: State, table: pa.Table
    ) -> Self:
        expansion = Expansion(schema.width)
        if "expansion" in state:
            expansion = Expansion.from_state(state["expansion"], schema.width)
        intercepts = np.array(state["intercepts"], float)
        columns = [table[f"output{output}"].to_numpy() for output in range(len(intercepts))]
        means = table["mean"].to_numpy() if "mean" in table.column_names else None
        found = Coefficients(table["slot"].to_numpy(), np.column_stack(columns), intercepts, means)
        if len(table) != state["slots"] or not found.is_sound(expansion.width):
            raise ValueError("its coefficients are not those that were saved")
        return cls(schema, classes, found, state["multinomial"], expansion)
