"""Fitted models without Spark, with the state that is saved of each. The models in `ml/` wrap them.

A model has no params. `scorer` joins it with their values, whether those come from a stage in
Spark or from its saved metadata. A state is plain JSON and one table (`docs/models.md`).
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any, Self, get_args

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.derived import Derived
from spark_hist_boost.records import Uncached
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.local import LocalReader
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.serving.scorer import OUTPUTS, Contributions, Scorer, leaf_vectors
from spark_hist_boost.trees.model.ensemble import NODE_SCHEMA, Conventions, Ensemble, Growth
from spark_hist_boost.trees.model.formats.portable import LOGARITHMIC, Task
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.model.shap import Explainer

State = dict[str, Any]
Params = Mapping[str, Any]  # the values of the params that have one, by name


@dataclass(frozen=True, eq=False)
class Model(Uncached, ABC):
    """What every model has: its input in training, and a classifier's classes."""

    schema: InputSchema
    classes: Classes | None

    @cached_property
    def reader(self) -> FeatureReader:
        return FeatureReader(self.schema)

    def scorer(self, params: Params, *, explaining: bool = True) -> Scorer:
        """Return the scorer for these params. Unless `explaining`, it has no leaves or SHAP."""
        return Scorer(
            LocalReader(self.reader, params.get("featuresCols"), params["featuresCol"]),
            offset_column=params.get("offsetCol"),
            classes=self.classes,
            thresholds=self.classes.thresholds(params) if self.classes else None,
            columns={output: params.get(f"{output}Col") or "" for output in OUTPUTS},
            **self._scoring(params if explaining else {}),
        )

    @abstractmethod
    def _scoring(self, params: Params) -> dict[str, Any]:
        """Return the scorer's other fields. Executors get them, so none refers to `self`."""

    def to_state(self) -> tuple[State, pa.Table]:
        state, table = self._own_state()
        classes = {"classes": asdict(self.classes)} if self.classes else {}
        return {"features": self.schema.to_state()} | classes | state, table

    @classmethod
    def from_state(cls, state: State, table: pa.Table) -> Self:
        """Load a model. Raise ValueError or the like if it is not sound."""
        classes = Classes(**state["classes"]) if "classes" in state else None
        model = cls._of_state(InputSchema.from_state(state["features"]), classes, state, table)
        if not (classes.suit(model.outputs) if classes else model.outputs == 1):
            raise ValueError(f"its classes do not suit its {model.outputs} scores")
        return model

    @property
    @abstractmethod
    def outputs(self) -> int:
        """The number of raw scores for a row."""

    @abstractmethod
    def _own_state(self) -> tuple[State, pa.Table]: ...

    @classmethod
    @abstractmethod
    def _of_state(
        cls, schema: InputSchema, classes: Classes | None, state: State, table: pa.Table
    ) -> Self: ...


@dataclass(frozen=True, eq=False)
class TreeModel(Model):
    """An ensemble of trees, with what its fit recorded."""

    ensemble: Ensemble
    task: Task = "regression"  # unless it has classes
    validation: State = field(default_factory=dict)  # the fields of a `MetricHistory`
    chosen: State = field(default_factory=dict)  # the params that an automatic fit chose

    @property
    def outputs(self) -> int:
        return len(self.ensemble.initial_scores)

    @cached_property
    def reader(self) -> FeatureReader:
        return FeatureReader.of_trees(self.schema, self.ensemble)

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor.of(self.ensemble)

    @cached_property
    def _contributions(self) -> Contributions:
        classes, blocks, scored = self.classes, 1, [0]
        if classes and not classes.share(self.outputs):
            blocks, scored = len(classes.labels), classes.trained
        explainer = Explainer.of(self.ensemble, self.predictor)
        return Contributions(explainer, self.schema.width, blocks, scored)

    def _scoring(self, params: Params) -> dict[str, Any]:
        explanations: dict[str, Any] = {}
        if params.get("leafCol"):
            explanations["leaf"] = partial(leaf_vectors, self.predictor)
        if params.get("contributionCol"):
            explanations["contribution"] = self._contributions
        return {
            "raw_scores": self.predictor.scores,
            "row_scores": self.predictor.row_scores,
            "log_link": self.task in LOGARITHMIC,
            "explanations": explanations,
        }

    def _own_state(self) -> tuple[State, pa.Table]:
        ensemble = self.ensemble
        state = {
            "initialScores": ensemble.initial_scores.tolist(),
            "vocabularies": {str(s): v.to_pylist() for s, v in ensemble.vocabularies.items()},
            "conventions": ensemble.conventions.to_state(),
            "derived": ensemble.derived.to_state(),
            "nodes": len(ensemble.nodes),
            "validation": {"values": {}, "best_iteration": None} | self.validation,
            "chosenParams": self.chosen,
        }
        state |= {} if ensemble.growth == Growth() else {"growth": asdict(ensemble.growth)}
        return state | ({} if self.classes else {"task": self.task}), ensemble.nodes

    @classmethod
    def _of_state(
        cls, schema: InputSchema, classes: Classes | None, state: State, table: pa.Table
    ) -> Self:
        ensemble = Ensemble(
            table.cast(NODE_SCHEMA),
            np.array(state["initialScores"]),
            {int(slot): pa.array(words) for slot, words in state["vocabularies"].items()},
            Conventions.from_state(state.get("conventions", {})),
            Derived.from_state(state.get("derived", []), schema.width),
            Growth(**state.get("growth", {})),
        )
        if len(table) != state["nodes"] or not ensemble.is_sound(schema.width):
            raise ValueError("its nodes do not form the trees that were saved")
        if (task := state.get("task", "regression")) not in get_args(Task):
            raise ValueError(f"its task is {task!r}")
        recorded = state.get("validation", {}), state.get("chosenParams", {})
        return cls(schema, classes, ensemble, task, *recorded)
