"""How params are declared, and the params that all estimators share.

`declare_param` declares a Spark `Param` once, with its default, its type converter and its text.
`StageParams` derives the getter, the setter and their `help()` from that declaration, and
`docs/make_params.py` the reference page. The mixins at the end group the shared params.
"""

import difflib
import re
import textwrap
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, Self, TypeVar, cast

from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import HasWeightCol

from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.problem import LinearSettings
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.validators import Converter, checked
from spark_hist_boost.serving.links import Link
from spark_hist_boost.spark.placement import ExecutionConfig

_Settings = TypeVar("_Settings")

_MIN_SIMILARITY = 0.75  # A name that is less like an unknown one, from 0 to 1, is not suggested.
_SIMILARITY_MARGIN = 0.03  # Names this close to the most similar one are suggested with it.

# What XGBoost, LightGBM, SynapseML and MLlib call our params, in lower case without underscores.
_FOREIGN_NAMES = {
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
    "maxThresholds": "extratrees",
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


def declare_param(
    default: Any, converter: Converter, doc: str, *, scoring: bool = False
) -> Param[Any]:
    """Declare a Spark Param, which takes the name of the class attribute that it is assigned to.

    `default` is None if there is none. `doc` says what the param does and when to change it.
    A `scoring` param is used by `transform`, so fitted models have a setter for it too.
    """
    return _DeclaredParam(default, converter, doc, scoring)


def param_name(field: str) -> str:
    """Return the name of the param that a field of some settings is named after."""
    return re.sub("_(mb|.)", lambda match: match[1].upper(), field)


class _DeclaredParam(Param):
    """A Param that carries its default, and names itself when it rejects a value."""

    def __init__(self, default: Any, converter: Converter, doc: str, scoring: bool) -> None:
        super().__init__(Params._dummy(), "", doc, lambda x: checked(self.name, x, converter))
        self.default, self.scoring = default, scoring

    def __set_name__(self, declaring_class: type, name: str) -> None:
        self.name, self._declaring_class = name, declaring_class

    def __reduce__(self) -> tuple:
        # Converters are closures, which pickle refuses, so it stores where the param is declared.
        return _unpickle_param, (self._declaring_class, self.name, self.parent)


def _unpickle_param(declaring_class: type, name: str, parent: str) -> _DeclaredParam:
    param = object.__new__(_DeclaredParam)
    vars(param).update(vars(getattr(declaring_class, name)), parent=parent)
    return param


class StageParams(Params):
    """The base of all our stages. It gives each declared param its default, getter and setter."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        is_model = not hasattr(cls, "setParams")
        for param in cls._declared_params():
            _add_accessors(cls, param, settable=param.scoring or not is_model)

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(
            **{p.name: p.default for p in self._declared_params() if p.default is not None}
        )

    @classmethod
    def _declared_params(cls) -> list[_DeclaredParam]:
        """Return the declared params, in alphabetical order."""
        members = (getattr(cls, name, None) for name in dir(cls))
        return [member for member in members if isinstance(member, _DeclaredParam)]

    def _value(self, name: str) -> Any:
        """Return a param's value, or None if it has none or this stage has no such param."""
        return self.getOrDefault(name) if self.hasParam(name) and self.isDefined(name) else None

    def _functions(self) -> list[Param]:
        """Return the params that hold Python functions."""
        lists = {p: v if isinstance(v, list) else [v] for p, v in self._paramMap.items()}
        return [param for param, values in lists.items() if any(map(callable, values))]

    def _as_settings(self, kind: type[_Settings]) -> _Settings:
        """Fill a dataclass whose fields are named after params, as `max_memory_in_mb` is."""
        return kind(*(self._value(param_name(field.name)) for field in fields(cast(Any, kind))))

    def _set(self, **values: Any) -> Self:
        """Set params. None clears one, since PySpark would save it and then fail to load it."""
        names = [param.name for param in self._declared_params()]
        for name, value in values.items():
            if name not in names:
                hint = _suggest(name, names)
                raise InputError(f"{type(self).__name__} has no param '{name}'. {hint}")
            if value is None:
                self.clear(self.getParam(name))
            else:
                super()._set(**{name: value})
        return self


def _add_accessors(cls: type, param: Param, *, settable: bool) -> None:
    """Add `getName` and perhaps `setName` to a class, with the param's text as their docstring."""
    name = param.name

    def getter(self: StageParams) -> Any:
        return self._value(name)

    def setter(self: StageParams, value: Any) -> StageParams:
        return self._set(**{name: value})

    def add(verb: str, method: Callable, summary: str) -> None:
        method.__name__ = verb + name[0].upper() + name[1:]
        method.__qualname__ = f"{cls.__qualname__}.{method.__name__}"
        method.__doc__ = f"{summary}\n\n{textwrap.fill(param.doc, 88)}"
        setattr(cls, method.__name__, method)

    add("get", getter, f"Return the value of `{name}`, or None if it has none.")
    if settable:
        add("set", setter, f"Set `{name}`, or clear it with None, and return this stage.")


def _suggest(unknown: str, names: list[str]) -> str:
    """Return a sentence that names the params that `unknown` probably means, or else all."""
    meanings = {name.lower(): name for name in names}
    meanings |= {other: name for name in names for other in _FOREIGN_NAMES.get(name, "").split()}
    word = unknown.lower().replace("_", "")
    if word in meanings:
        return f"Use '{meanings[word]}'."
    similarity = {known: difflib.SequenceMatcher(a=known, b=word).ratio() for known in meanings}
    cutoff = max(max(similarity.values()) - _SIMILARITY_MARGIN, _MIN_SIMILARITY)
    close = dict.fromkeys(f"'{name}'" for k, name in meanings.items() if similarity[k] >= cutoff)
    return f"Use {' or '.join(close)}." if close else f"Its params are: {', '.join(names)}."


class KeywordParams(StageParams):
    """A stage that users construct with keyword arguments: an estimator or an evaluator."""

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._set(**params)

    def setParams(self, **params: Any) -> Self:
        """Set several params by keyword, and return this stage. None clears a param."""
        return self._set(**params)


class ColumnParams(StageParams, HasWeightCol):  # OneVsRest passes weights only to a HasWeightCol.
    """The input columns, and the output columns that every model has."""

    featuresCol = declare_param(
        "features",
        validators.text,
        "Column that holds all features, as vectors or numeric arrays.",
        scoring=True,
    )
    featuresCols = declare_param(
        None,
        validators.column_names,
        "Feature columns of numbers, booleans, strings, times, arrays or vectors. Set it instead "
        "of featuresCol to train without an indexer, imputer or assembler.",
        scoring=True,
    )
    labelCol = declare_param(
        "label",
        validators.text,
        "Column of labels. It must have no missing values. For the trees, an array or a vector "
        "holds several targets, or several labels that are 0 or 1.",
    )
    weightCol = declare_param(
        None, validators.text, "Column of row weights. Rows of weight 0 are left out."
    )
    offsetCol = declare_param(
        None,
        validators.text,
        "Column that is added to the raw score in fit and transform. Use it for a known effect, "
        "such as the log of an exposure. It does not work with more than two classes.",
        scoring=True,
    )
    predictionCol = declare_param(
        "prediction",
        validators.text,
        "Output column of predictions. Set it to '' to omit it.",
        scoring=True,
    )
    contributionCol = declare_param(
        "",
        validators.text,
        "Output column of each feature's SHAP value, and then the bias. Set it to explain scores.",
        scoring=True,
    )


class ClassParams(StageParams):
    """A classifier's further output columns, and its thresholds."""

    rawPredictionCol = declare_param(
        "rawPrediction",
        validators.text,
        "Output column of each class's raw score (margin). Set it to '' to omit it.",
        scoring=True,
    )
    probabilityCol = declare_param(
        "probability",
        validators.text,
        "Output column of each class's probability. Set it to '' to omit it.",
        scoring=True,
    )
    predictedLabelCol = declare_param(
        "",
        validators.text,
        "Output column of predictions in the label's own type. Set it to get strings back.",
        scoring=True,
    )
    thresholds = declare_param(
        None,
        validators.thresholds,
        "One threshold for each class. The class with the greatest probability / threshold is "
        "predicted, so lower a class's threshold to predict it more often.",
        scoring=True,
    )

    def _check_thresholds(self, link: Link) -> None:
        """Refuse before the fit those thresholds that its model would refuse."""
        link.given({"thresholds": self._value("thresholds")})


class ExecutionParams(StageParams):
    """Where a fit runs, and on how many workers."""

    execution = declare_param(
        "auto",
        validators.one_of("auto", "jobs", "resident", "driver"),
        "Where the workers run: in threads on the 'driver', in 'resident' tasks that last for the "
        "whole fit, or in new Spark 'jobs' for every round. 'auto' chooses by the data's size and "
        "the cluster. Set 'jobs', the slowest, if tasks must not hold slots or open ports.",
    )
    numWorkers = declare_param(
        None,
        validators.whole(1, 100_000),
        "Number of workers that share the data. By default it follows from the data's size and "
        "the cluster's task slots. Set it to leave slots free for other jobs.",
    )
    aggregationDepth = declare_param(
        2,
        validators.whole(1),
        "Depth of the tree in which Spark merges the tasks' results, as in treeAggregate. Raise "
        "it if the results of many partitions overload the driver.",
    )

    def _execution_config(self) -> ExecutionConfig:
        values = map(self._value, ("execution", "numWorkers", "aggregationDepth"))
        return replace(ExecutionConfig(*values), on_gpus=self._value("device") == "cuda")


class ServerParams(ExecutionParams):
    """The params of every algorithm that runs on the parameter server."""

    maxIter = declare_param(
        LinearSettings.max_iter,
        validators.whole(0),
        "Maximum number of passes over the rows, or of L-BFGS iterations. Raise it if the fit has "
        "not converged.",
    )
    batchSize = declare_param(
        LinearSettings.batch_size,
        validators.whole(1),
        "Maximum number of rows in a mini-batch. Lower it to let workers exchange their changes "
        "more often. L-BFGS does not use it.",
    )
    localSteps = declare_param(
        None,
        validators.whole(1),
        "Number of mini-batches that a worker takes between two exchanges with the servers. By "
        "default a pass has at most 8 exchanges. Lower it for fresher weights, or raise it for "
        "less traffic. L-BFGS does not use it.",
    )
    numServers = declare_param(
        None,
        validators.whole(1, 100_000),
        "Maximum number of servers that the parameters are divided among. A worker holds at most "
        "one. The default is one for every 10,000 values of the model or the largest table. Under "
        "'jobs', and where workers cannot reach each other, the driver is the only server. It "
        "changes the model by rounding at most, and rarely needs setting.",
    )


class CheckpointParams(StageParams):
    """Where and how often a fit saves its state."""

    checkpointDir = declare_param(
        None,
        validators.path,
        "Folder for checkpoints, on any of Spark's file systems. Set it for a long fit: if the "
        "driver dies, the same call resumes from the last checkpoint.",
    )
    checkpointInterval = declare_param(
        10,
        validators.interval,
        "Iterations between checkpoints, or -1 for none. Raise it if writing them slows the fit.",
    )
