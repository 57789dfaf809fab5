"""Fitted models without Spark, with the state that is saved of each. The models in `ml/` wrap them.

A model has no params. `scorer` joins it with their values, whether those come from a stage in
Spark or from its saved metadata. A state is plain JSON and one table (`docs/models.md`).
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.derived import Derived
from spark_hist_boost.records import Uncached
from spark_hist_boost.serving import links
from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.links import Link, Params, State, WithInterval
from spark_hist_boost.serving.local import LocalReader
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.serving.scorer import Contributions, Scorer, leaf_vectors
from spark_hist_boost.trees.model.band import Band
from spark_hist_boost.trees.model.ensemble import NODE_SCHEMA, Conventions, Ensemble, Growth
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.model.shap import Explainer

# A state has one of these keys, for its link.
_LINKS: dict[str, type[Link]] = {
    "task": links.Value,
    "classes": Classes,
    "targets": links.Values,
    "labels": Labels,
    "quantiles": links.Quantiles,
    "aft": links.Times,
    "cox": links.Hazard,
}
_KEYS = {link: key for key, link in _LINKS.items()}


@dataclass(frozen=True, eq=False)
class Model(Uncached, ABC):
    """What every model has: its input in training, and the link from its scores to its outputs."""

    schema: InputSchema
    link: Link

    @cached_property
    @abstractmethod
    def reader(self) -> FeatureReader:
        """What plans the conversion of raw columns to this model's features."""

    def scorer(self, params: Params, *, explaining: bool = True) -> Scorer:
        """Return the scorer for these params. Unless `explaining`, it has no leaves or SHAP."""
        if not explaining:
            params = {**params, "leafCol": "", "contributionCol": ""}
        fields: dict[str, Any] = {"link": self.link.given(params)} | self._scoring(params)
        outputs = [*fields["link"].widths, *fields.get("explanations", ())]
        return Scorer(
            LocalReader(self.reader, params.get("featuresCols"), params["featuresCol"]),
            offset_column=params.get("offsetCol"),
            columns={output: params.get(f"{output}Col") or "" for output in outputs},
            **fields,
        )

    @abstractmethod
    def _scoring(self, params: Params) -> dict[str, Any]:
        """Return the scorer's other fields. Executors get them, so none refers to `self`."""

    def to_state(self) -> tuple[State, pa.Table]:
        state, table = self._own_state()
        link = {_KEYS[type(self.link)]: self.link.to_state()}
        return {"features": self.schema.to_state()} | link | state, table

    @classmethod
    def from_state(cls, state: State, table: pa.Table) -> Self:
        """Load a model. Raise ValueError or the like if it is not sound."""
        found = (kind.from_state(state[key]) for key, kind in _LINKS.items() if key in state)
        link = next(found, links.Value())
        model = cls._of_state(InputSchema.from_state(state["features"]), link, state, table)
        if not link.suits(model.outputs):
            raise ValueError(f"its outputs do not suit its {model.outputs} scores")
        return model

    @property
    @abstractmethod
    def outputs(self) -> int:
        """The number of raw scores that the link takes for a row."""

    @abstractmethod
    def _own_state(self) -> tuple[State, pa.Table]: ...

    @classmethod
    @abstractmethod
    def _of_state(cls, schema: InputSchema, link: Any, state: State, table: pa.Table) -> Self: ...


@dataclass(frozen=True, eq=False)
class TreeModel(Model):
    """An ensemble of trees, with what its fit recorded, and perhaps a band for intervals."""

    ensemble: Ensemble
    band: Band | None = None
    validation: State = field(default_factory=dict)  # the fields of a `MetricHistory`
    chosen: State = field(default_factory=dict)  # the params that an automatic fit chose

    @property
    def outputs(self) -> int:
        return len(self.ensemble.initial_scores)

    @property
    def ensembles(self) -> list[Ensemble]:
        """The model's own trees, and then any band's."""
        return [self.ensemble, *([self.band.ensemble] if self.band else [])]

    @cached_property
    def reader(self) -> FeatureReader:
        return FeatureReader.of_trees(self.schema, *self.ensembles)

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor.of(self.ensemble)

    @cached_property
    def _contributions(self) -> Contributions:
        explainer = Explainer.of(self.ensemble, self.predictor)
        return Contributions(explainer, self.schema.width, self.link)

    def _scoring(self, params: Params) -> dict[str, Any]:
        explanations: dict[str, Any] = {}
        if params.get("leafCol"):
            explanations["leaf"] = partial(leaf_vectors, self.predictor)
        if params.get("contributionCol"):
            explanations["contribution"] = self._contributions
        fields: dict[str, Any] = {
            "raw_scores": self.predictor.scores,
            "row_scores": self.predictor.row_scores,
            "explanations": explanations,
        }
        if self.band and params.get("intervalCol"):
            both = self.predictor, Predictor.of(self.band.ensemble)
            fields["link"] = WithInterval(self.link.given(params), self.band.without_trees())
            fields["raw_scores"] = partial(_stacked, [one.scores for one in both])
            fields["row_scores"] = partial(_stacked, [one.row_scores for one in both])
        return fields

    def _own_state(self) -> tuple[State, pa.Table]:
        """The band's nodes follow the model's own, in the one table."""
        state = _ensemble_state(self.ensemble) | {
            "validation": {"values": {}, "best_iteration": None} | self.validation,
            "chosenParams": self.chosen,
        }
        if self.band:
            state["band"] = self.band.to_state() | _ensemble_state(self.band.ensemble)
        return state, pa.concat_tables(one.nodes for one in self.ensembles)

    @classmethod
    def _of_state(cls, schema: InputSchema, link: Link, state: State, table: pa.Table) -> Self:
        own = state["nodes"] if "band" in state else len(table)
        ensemble, band = _ensemble_of(state, table[:own], schema.width), None
        if "band" in state:
            trees = _ensemble_of(state["band"], table[own:], schema.width)
            band = Band.from_state(state["band"], trees)
            if not WithInterval(link, band).suits(len(ensemble.initial_scores) + 2):
                raise ValueError("its band gives no intervals")
        recorded = state.get("validation", {}), state.get("chosenParams", {})
        return cls(schema, link, ensemble, band, *recorded)


def _stacked(scorers: list, rows: Any) -> np.ndarray:
    return np.concatenate([score(rows) for score in scorers])


def _ensemble_state(ensemble: Ensemble) -> State:
    state = {
        "initialScores": ensemble.initial_scores.tolist(),
        "vocabularies": {str(s): v.to_pylist() for s, v in ensemble.vocabularies.items()},
        "conventions": ensemble.conventions.to_state(),
        "derived": ensemble.derived.to_state(),
        "nodes": len(ensemble.nodes),
    }
    return state | ({} if ensemble.growth == Growth() else {"growth": asdict(ensemble.growth)})


def _ensemble_of(state: State, nodes: pa.Table, width: int) -> Ensemble:
    ensemble = Ensemble(
        nodes.cast(NODE_SCHEMA),
        np.array(state["initialScores"]),
        {int(slot): pa.array(words) for slot, words in state["vocabularies"].items()},
        Conventions.from_state(state.get("conventions", {})),
        Derived.from_state(state.get("derived", []), width),
        Growth(**state.get("growth", {})),
    )
    if len(nodes) != state["nodes"] or not ensemble.is_sound(width):
        raise ValueError("its nodes do not form the trees that were saved")
    return ensemble
