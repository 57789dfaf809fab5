"""The params that all estimators share.

Params that are declared once, and get their checks, getters and setters from that.
"""

import difflib
import re
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, Self, TypeVar, cast

from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import HasWeightCol

from spark_hist_boost.errors import InputError
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.validators import Check, checked
from spark_hist_boost.spark.placement import ExecutionConfig

Settings = TypeVar("Settings")

_LEAST_LIKENESS, _AS_LIKELY = 0.75, 0.03  # of an unknown name and one to offer, from 0 to 1

# What XGBoost, LightGBM, SynapseML and MLlib call our params, in lower case without underscores.
_PEERS_NAMES = {
    "maxIter": "nestimators numiterations numround numboostround numtrees",
    "stepSize": "learningrate eta",
    "maxLeaves": "numleaves maxleafnodes",
    "maxBins": "maxbin",
    "minInstancesPerNode": "mindatainleaf minchildsamples minsamplesleaf",
    "minSumHessian": "minchildweight minsumhessianinleaf minweightfractionpernode",
    "minSplitGain": "mininfogain gamma mingaintosplit minsplitloss",
    "regLambda": "lambda lambdal2 l2regularization",
    "regAlpha": "alpha lambdal1",
    "subsamplingRate": "subsample baggingfraction",
    "featureFraction": "colsamplebytree",
    "featureSubsetStrategy": "colsamplebynode featurefractionbynode",
    "seed": "randomstate",
    "categoricalFeatures": "categoricalfeature categoricalslotindexes categoricalslotnames",
    "maxCategoriesPerSplit": "maxcatthreshold",
    "minInstancesPerCategory": "mindatapergroup",
    "categorySmoothing": "catsmooth",
    "categoryRegLambda": "catl2",
    "treeLearner": "parallelism",
    "leafCol": "leafpredictioncol",
    "contributionCol": "predcontribcol featuresshapcol",
    "splitMethod": "treemethod",
    "maxMemoryInMB": "histogrampoolsize",
    "numWorkers": "numtasks njobs",
    "device": "usegpu devicetype",
    "lossType": "objective loss obj",
    "metricName": "metric evalmetric feval",
    "alpha": "quantilealpha quantile",
    "huberDelta": "huberslope",
    "variancePower": "tweedievariancepower",
    "classWeights": "scaleposweight isunbalance",
    "maxLeafStep": "maxdeltastep",
    "boostingType": "boosting booster datasamplestrategy samplingmethod",
    "offsetCol": "basemargincol initscorecol",
    "groupCol": "qidcol",
    "maxPosition": "lambdaranktruncationlevel lambdaranknumpairpersample",
    "validationTol": "improvementtolerance earlystoppingmindelta",
}


def setting(default: Any, check: Check, doc: str, *, scoring: bool = False) -> Param[Any]:
    """Declare a param with its default (None for none). Models can change the `scoring` ones."""
    return _Setting(default, check, doc, scoring)


class _Setting(Param):
    def __init__(self, default: Any, check: Check, doc: str, scoring: bool) -> None:
        super().__init__(Params._dummy(), "", doc, self._convert)
        self.default, self.scoring, self._check = default, scoring, check

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self._owner = name, owner

    def __reduce__(self) -> tuple:
        """By where it is declared, since most checks are closures, which pickle refuses."""
        return _declared, (self._owner, self.name, self.parent)

    def _convert(self, value: Any) -> Any:
        return checked(self.name, value, self._check)


def _declared(owner: type, name: str, parent: str) -> _Setting:
    param = object.__new__(_Setting)
    vars(param).update(vars(vars(owner)[name]), parent=parent)
    return param


def _getter(name: str) -> Callable[[Any], Any]:
    def get(self: "StageParams") -> Any:
        """The param's value, or None if it has none."""
        return self._value(name)

    return get


def _setter(name: str) -> Callable[[Any, Any], Any]:
    def set_value(self: "StageParams", value: Any) -> "StageParams":
        """Set the param, or clear it with None."""
        return self._set(**{name: value})

    return set_value


class StageParams(Params):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for param in cls._settings():
            title = param.name[0].upper() + param.name[1:]
            setattr(cls, f"get{title}", _getter(param.name))
            if param.scoring or hasattr(cls, "setParams"):  # which models do not have
                setattr(cls, f"set{title}", _setter(param.name))

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(**{s.name: s.default for s in self._settings() if s.default is not None})

    @classmethod
    def _settings(cls) -> list[_Setting]:
        members = (getattr(cls, name, None) for name in dir(cls))
        return [member for member in members if isinstance(member, _Setting)]

    def _value(self, name: str) -> Any:
        """None also for a param that this stage does not have."""
        return self.getOrDefault(name) if self.hasParam(name) and self.isDefined(name) else None

    def _functions(self) -> list[Param]:
        """The params that hold Python functions."""
        listed = {p: own if isinstance(own, list) else [own] for p, own in self._paramMap.items()}
        return [param for param, own in listed.items() if any(map(callable, own))]

    def _as_settings(self, kind: type[Settings]) -> Settings:
        """`kind` is a dataclass with a field for each param, in snake case."""
        names = (field.name for field in fields(cast(Any, kind)))
        return kind(*(self._value(re.sub("_(mb|.)", lambda m: m[1].upper(), n)) for n in names))

    def _set(self, **values: Any) -> Self:
        """None clears a param. PySpark would store it, and then fail to load what it saved."""
        names = [param.name for param in self._settings()]
        for name, value in values.items():
            if name not in names:
                raise InputError(
                    f"{type(self).__name__} has no param '{name}'.{_offer(name, names)}"
                )
            if value is None:
                self.clear(self.getParam(name))
            else:
                super()._set(**{name: value})
        return self


class KeywordParams(StageParams):
    """A stage that users make themselves, and so no model. Every param has a setter."""

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._set(**params)

    def setParams(self, **params: Any) -> Self:
        return self._set(**params)


def _offer(unknown: str, names: list[str]) -> str:
    ours = {name.lower(): name for name in names}
    ours |= {peer: name for name in names for peer in _PEERS_NAMES.get(name, "").split()}
    word = unknown.lower().replace("_", "")
    likeness = {known: difflib.SequenceMatcher(a=known, b=word).ratio() for known in ours}
    least = 1 if word in ours else max(max(likeness.values()) - _AS_LIKELY, _LEAST_LIKENESS)
    close = dict.fromkeys(f"'{ours[known]}'" for known in ours if likeness[known] >= least)
    return f" Use {' or '.join(close)}." if close else f" Its params are: {', '.join(names)}."


class ColumnParams(StageParams, HasWeightCol):  # OneVsRest passes weights only to a HasWeightCol
    featuresCol = setting(
        "features", validators.text, "column of vectors or numeric arrays", scoring=True
    )
    featuresCols = setting(
        None,
        validators.column_names,
        "columns of numbers, booleans, strings, times, arrays or vectors, in place of featuresCol",
        scoring=True,
    )
    labelCol = setting("label", validators.text, "column of labels")
    weightCol = setting(
        None, validators.text, "column of row weights; rows of weight 0 are left out"
    )
    offsetCol = setting(
        None,
        validators.text,
        "column that is added to the score; not for more than two classes",
        scoring=True,
    )
    predictionCol = setting(
        "prediction", validators.text, "output column; empty for none", scoring=True
    )


class ClassParams(StageParams):
    rawPredictionCol = setting(
        "rawPrediction", validators.text, "output column of margins; empty for none", scoring=True
    )
    probabilityCol = setting(
        "probability",
        validators.text,
        "output column of probabilities; empty for none",
        scoring=True,
    )
    predictedLabelCol = setting(
        "", validators.text, "output column of labels as written; empty for none", scoring=True
    )
    thresholds = setting(
        None,
        validators.thresholds,
        "one for each class: the class with the greatest probability / threshold is predicted",
        scoring=True,
    )

    def _thresholds(self, classes: int, trained: list[int]) -> list[float] | None:
        thresholds = self._value("thresholds")
        if thresholds is not None and len(thresholds) != classes:
            raise InputError(f"thresholds has {len(thresholds)} values, for {classes} classes.")
        return thresholds


class ExecutionParams(StageParams):
    execution = setting(
        "auto",
        validators.one_of("auto", "jobs", "resident", "driver"),
        "how rounds are carried: auto, jobs, resident or driver",
    )
    numWorkers = setting(
        None,
        validators.whole(1, 100_000),
        "shards to train on; by default chosen from rows and slots",
    )
    aggregationDepth = setting(2, validators.whole(1), "depth of treeAggregate")

    def _execution_config(self) -> ExecutionConfig:
        given = map(self._value, ("execution", "numWorkers", "aggregationDepth"))
        return replace(ExecutionConfig(*given), on_gpus=self._value("device") == "cuda")


class CheckpointParams(StageParams):
    checkpointDir = setting(
        None, validators.path, "folder on Spark's file systems, from which a killed fit goes on"
    )
    checkpointInterval = setting(
        10, validators.interval, "iterations between checkpoints; -1: none"
    )
