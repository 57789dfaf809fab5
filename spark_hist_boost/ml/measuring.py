"""The evaluator's passes over a scored DataFrame, whose columns are named after its params.

Each task checks its Arrow batches and returns exact sums, which the driver adds up. Most metrics
take that one job, and NDCG first shuffles each query to one task. The areas and the concordance
compare rows with each other. They shuffle the rows by ranges, so that no process sees them all.
"""

import math
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from itertools import pairwise, zip_longest
from statistics import fmean

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.data.features import to_floats
from spark_hist_boost.data.labels import count_unusual, refuse_labels
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.concordance import exit_order, from_pair_sums, pair_sums
from spark_hist_boost.losses.loss import NEGATIVE, NO_CLASS, Truth
from spark_hist_boost.losses.metrics import (
    AreaMetric,
    MeanMetric,
    Metric,
    R2Metric,
    Weighted,
    loss_metric,
    mean_sums,
    ndcg_positions,
)
from spark_hist_boost.losses.regression import QuantileLoss
from spark_hist_boost.spark.session import JobRunner
from spark_hist_boost.spark.tasks import guarded

_SCORE_RANGES = 4096  # probabilities are shuffled in this many equal ranges
_ROUNDING = 1e-6  # the most by which two orders of adding up the weights differ, as a share
_RANGE_ROWS = 2_000_000  # about as many rows are compared in one task, for the concordance
_PAIR_COLUMNS = ["exit", "event", "lifetime", "weight"]  # what `pair_sums` takes

Batches = Iterable[pa.RecordBatch]


@dataclass(frozen=True)
class Concordance:
    """Harrell's index over all rows, of predicted times or else of hazards."""

    of_hazards: bool = False
    name = "concordance"
    reads = "values"
    larger_is_better = True
    refused_labels = (NEGATIVE,)


def _covered(intervals: np.ndarray, truth: Truth) -> Weighted:
    is_within = (intervals[:, 0] <= truth.labels) & (truth.labels <= intervals[:, 1])
    return is_within.astype(float), truth.weights


COVERAGE = MeanMetric("coverage", _covered, larger_is_better=True)
AnyMetric = Metric | Concordance


@dataclass(frozen=True)
class Measurement:
    """A metric of rows whose first columns are the label and the model's output.

    Vector labels count as a row for each entry, as in a fit. With the `levels` of several
    quantiles, the output has a slot for each.
    """

    metric: AnyMetric
    levels: tuple[float, ...] = ()

    def run(self, rows: DataFrame, names: dict[str, str], runner: JobRunner) -> float:
        """Return the value. `names` has the user's name of each column, for errors."""
        metric, rows = self.metric, runner.in_few_partitions(rows)
        if not isinstance(metric, MeanMetric):
            runner.persist(rows)  # These take several passes, and one scoring is enough.
        totals = _aggregate(rows, self._row_totals)
        self._check(totals, names)
        if isinstance(metric, MeanMetric):
            return fmean(map(metric.value, totals.sums))
        if isinstance(metric, Concordance):
            return _concordance(metric, rows, totals.counts["weighted"], totals.sums[0][0])
        assert isinstance(metric, AreaMetric)
        rows = _by_entry(rows) if totals.widths("labelCol") else rows
        return _area(metric, rows, _positive_class(totals.classes))

    def _check(self, totals: "_Totals", names: dict[str, str]) -> None:
        """Raise an InputError if any row cannot be evaluated."""
        for param, name in names.items():
            if count := totals.counts[param]:
                fault = "null, negative or not finite" if param == "weightCol" else None
                if self._holds_flags(param, is_vector=bool(totals.widths(param))):
                    fault = "null, or neither 0 nor 1,"
                raise InputError(
                    f"{param} '{name}' is {fault or 'null or not finite'} "
                    f"in {count:,} of {totals.counts['rows']:,} rows."
                )
        if not totals.counts["weighted"]:
            raise InputError("There are no rows with a weight above 0 to evaluate.")
        if fault := self._misshapen(totals, names):
            raise InputError(fault)
        user = f"metricName='{self.metric.name}'"
        refuse_labels(totals.counts, self.metric.refused_labels, names["labelCol"], user)

    def _holds_flags(self, param: str, *, is_vector: bool) -> bool:
        are_labels = param == "labelCol" and is_vector and self.metric.reads != "values"
        return are_labels or param == "censorCol"

    def _misshapen(self, totals: "_Totals", names: dict[str, str]) -> str | None:
        """Return the error message if some vectors have the wrong length."""
        targets, output = sorted(totals.widths("labelCol")), list(names)[1]
        if len(targets) > 1 or targets == [0]:
            lengths = " and ".join(map(str, targets[:2]))
            return f"labelCol '{names['labelCol']}' has vectors of {lengths} values."
        wanted = 2 if output == "intervalCol" else len(self.levels) or sum(targets)
        if wanted and (others := totals.widths(output) - {wanted}):
            return f"{output} '{names[output]}' has {min(others)} values in a row, not {wanted}."
        return None

    def _row_totals(self, batches: Batches) -> Iterator["_Totals"]:
        """Check and sum a partition's rows. Bad rows end in an error, so they are only counted."""
        metric = self.metric
        for batch in _whole_groups(batches) if ndcg_positions(metric.name) else batches:
            columns = {name: _to_numpy(batch[name]) for name in batch.schema.names}
            invalid = {
                name: self._count_invalid(name, batch[name], columns[name]) for name in columns
            }
            shapes = _Totals(Counter(invalid | {"rows": len(batch)}), lengths=set(_widths(batch)))
            yield shapes
            weights = columns.get("weightCol", np.empty(0))
            if not weights.all():
                columns = {name: values[weights != 0] for name, values in columns.items()}
            labels, predictions, *_ = columns.values()
            unusual = count_unusual(labels.ravel()) if metric.refused_labels else Counter()
            yield _Totals(unusual + Counter(weighted=len(labels)))
            is_refused = any(unusual[kind] for kind in metric.refused_labels)
            is_refused = is_refused or bool(self._misshapen(shapes, dict.fromkeys(columns, "")))
            if is_refused or any(invalid.values()) or not len(labels):
                continue
            queries = run_bounds(columns["groupCol"]) if "groupCol" in columns else np.empty(0, int)
            yield self._summed(
                predictions, Truth(labels, columns.get("weightCol", weights), queries)
            )

    def _count_invalid(self, param: str, column: pa.Array, values: np.ndarray) -> int:
        is_valid = np.isfinite(values)
        if param == "weightCol":
            is_valid &= values >= 0
        if self._holds_flags(param, is_vector=values.ndim > 1):
            is_valid &= (values == 0) | (values == 1)
        if values.ndim > 1:
            is_valid = is_valid.all(axis=1)
        return int(np.count_nonzero(~is_valid | np.asarray(column.is_null())))

    def _summed(self, predictions: np.ndarray, truth: Truth) -> "_Totals":
        """Return a mean metric's sums. The others get what their further passes need to know."""
        metric, labels = self.metric, truth.labels
        if isinstance(metric, AreaMetric):
            return _Totals(classes=set(np.unique(labels).astype(int).tolist()))
        if not isinstance(metric, MeanMetric):
            return _Totals(sums=[mean_sums(labels, truth.weights)[1:]])
        if self.levels:
            metrics = (loss_metric(QuantileLoss(level)) for level in self.levels)
            quantiles = zip(metrics, predictions.T, strict=True)
            return _Totals(sums=[one.sums(values, truth) for one, values in quantiles])
        if labels.ndim == 1:
            return _Totals(sums=[metric.sums(predictions, truth)])
        if isinstance(metric, R2Metric):  # Each target varies about its own mean.
            targets = zip(predictions.T, labels.T, strict=True)
            return _Totals(sums=[metric.sums(p, truth._replace(labels=t)) for p, t in targets])
        return _Totals(sums=[metric.sums(predictions.ravel(), truth.cells())])


@dataclass
class _Totals:
    """What a task reports of its rows. Totals merge by `+`."""

    # These count all "rows", the "weighted" ones, bad values by param, and unusual labels by kind.
    counts: Counter[str] = field(default_factory=Counter)
    # The metric's sums. There are several lists where it is a mean over quantiles or targets.
    sums: list[list[Fraction]] = field(default_factory=list)
    classes: set[int] = field(default_factory=set)  # the labels that occur, for an area
    lengths: set[tuple[str, int]] = field(default_factory=set)  # of vectors, with their params

    def __add__(self, other: "_Totals") -> "_Totals":
        sums = [
            [a + b for a, b in zip_longest(ours, theirs, fillvalue=Fraction())]
            for ours, theirs in zip_longest(self.sums, other.sums, fillvalue=list[Fraction]())
        ]
        found = self.classes | other.classes, self.lengths | other.lengths
        return _Totals(self.counts + other.counts, sums, *found)

    def widths(self, param: str) -> set[int]:
        return {width for key, width in self.lengths if key == param}


def _aggregate(rows: DataFrame, measure: Callable[[Batches], Iterator[_Totals]]) -> _Totals:
    """Run `measure` on every partition, and add up all that it yields."""

    def task(batches: Batches) -> Iterator[pa.RecordBatch]:
        with np.errstate(all="ignore"):
            totals = sum(measure(batch for batch in batches if len(batch)), _Totals())
        yield pa.record_batch({"totals": [pickle.dumps(totals)]})

    results = rows.mapInArrow(guarded(task), "totals binary").collect()
    return sum((pickle.loads(row.totals) for row in results), _Totals())


def _whole_groups(batches: Batches) -> Batches:
    """Cut batches that are sorted by group anew, so that no group is divided between two."""
    held: list[pa.RecordBatch] = []
    for batch in batches:
        if last_start := run_bounds(_to_numpy(batch["groupCol"]))[-2]:
            yield pa.concat_batches([*held, batch[:last_start]])
            held = []
        held.append(batch[last_start:])
    if held:
        yield pa.concat_batches(held)


def _to_numpy(column: pa.Array) -> np.ndarray:
    """Return query ids as int64, numbers as floats, and vectors as (rows, slots)."""
    if pa.types.is_integer(column.type):
        return column.fill_null(0).to_numpy()
    if not pa.types.is_nested(column.type):
        return to_floats(column)
    lengths = column.value_lengths().fill_null(0).to_numpy()
    table = np.zeros((len(column), max(lengths.max(), 1)))  # Shorter vectors are padded with 0.
    table[np.arange(table.shape[1]) < lengths[:, None]] = to_floats(column.flatten())
    return table


def _widths(batch: pa.RecordBatch) -> Iterator[tuple[str, int]]:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_nested(column.type):
            yield from (
                (name, width) for width in column.value_lengths().drop_null().unique().tolist()
            )


def _by_entry(rows: DataFrame) -> DataFrame:
    """Return a row for each of several 0/1 labels, with the probabilities of two classes."""
    vectors = "labelCol", "probabilityCol"
    others = [name for name in rows.columns if name not in vectors]
    entries = rows.select(F.inline(F.arrays_zip(*vectors)), *others)
    probability = entries.probabilityCol
    return entries.withColumn("probabilityCol", F.array(1 - probability, probability))


def _positive_class(classes: set[int]) -> int:
    if NO_CLASS in classes:
        raise InputError("auc and aucpr cannot rank rows whose label is no class of the model.")
    if len(classes) != 2:
        found = "only one" if len(classes) == 1 else "more than two"
        raise InputError(
            f"auc and aucpr need two distinct labels, and the rows have {found}. "
            "Use logloss or accuracy."
        )
    return max(classes)


def _area(metric: AreaMetric, rows: DataFrame, positive: int) -> float:
    """Return the exact area. The driver sees only each range's total weights."""
    score, is_positive = rows.probabilityCol[positive], rows.labelCol == positive
    weight = rows.weightCol if "weightCol" in rows.columns else F.lit(1.0)
    points = rows.where(weight > 0).select(
        F.floor(score * _SCORE_RANGES).alias("range"),
        score.alias("score"),
        F.when(is_positive, 0.0).otherwise(weight).alias("negatives"),
        F.when(is_positive, weight).otherwise(0.0).alias("positives"),
    )
    sums = [F.sum(name).alias(name) for name in ("negatives", "positives")]
    above, total = {}, np.zeros(2)
    for key, *weights in sorted(points.groupBy("range").agg(*sums).collect(), reverse=True):
        above[key], total = total, total + weights
    distinct = points.groupBy("range", "score").agg(*sums).repartition("range")
    ordered = distinct.sortWithinPartitions(F.desc("score")).drop("score")
    bounds = dict(zip(above, pairwise([*above.values(), total]), strict=True))
    totals = _aggregate(ordered, partial(_area_totals, metric, bounds, total[1]))
    if totals.counts["changed"] or totals.counts["unchanged"] != len(bounds):
        raise InputError(
            "The DataFrame is not deterministic: its scores differed between two passes. "
            "Write it out, and evaluate that."
        )
    [(area, mass)] = totals.sums
    return float(area / mass)


def _area_totals(
    metric: AreaMetric, bounds: dict[int, tuple], positives: float, batches: Batches
) -> Iterator[_Totals]:
    """Sum a partition's distinct scores, which descend, and fill whole ranges.

    For each range, `bounds` has the weights of the negative and the positive rows in all higher
    ranges, and then those with its own. A range that ends elsewhere is counted as "changed".
    """
    reached: dict[int, np.ndarray] = {}  # A range may go on in the next batch.
    for batch in batches:
        ranges = batch["range"].to_numpy()
        weights = np.array([to_floats(batch["negatives"]), to_floats(batch["positives"])])
        running = np.empty_like(weights)
        for start, stop in pairwise(run_bounds(ranges).tolist()):
            key = ranges[start]
            before = reached.get(key, bounds[key][0] if key in bounds else np.zeros(2))
            running[:, start:stop] = before[:, None] + weights[:, start:stop].cumsum(axis=1)
            reached[key] = running[:, stop - 1].copy()
        yield _Totals(sums=[mean_sums(*metric.terms(weights, running, positives))])
    for key, end in reached.items():
        is_same = key in bounds and np.allclose(end, bounds[key][1], rtol=_ROUNDING, atol=0)
        yield _Totals(Counter(["unchanged" if is_same else "changed"]))


def _concordance(metric: Concordance, rows: DataFrame, count: int, total: Fraction) -> float:
    """Return the exact concordance, from rows that are divided by ranges of time and prediction.

    The rows of a pair share a range of time, or else a range of prediction, or neither. A shuffle
    by the shared range finds each of the first two kinds. The third needs only the ranges' weights.
    """
    weight = rows.weightCol / float(total) if "weightCol" in rows.columns else F.lit(1.0)
    lifetime = -rows.predictionCol if metric.of_hazards else rows.predictionCol
    rows = rows.select("labelCol", "censorCol", lifetime.alias("lifetime"), weight.alias("weight"))
    rows, edges = rows.where("weight > 0"), [list[float]()] * 2
    if (ranges := math.ceil(count / _RANGE_ROWS)) > 1:
        levels = [part / ranges for part in range(1, ranges)]
        edges = rows.approxQuantile(["labelCol", "lifetime"], levels, 0.1 / ranges)
    schema = ", ".join(f"{name} double" for name in _PAIR_COLUMNS) + ", period long, band long"
    points = rows.mapInArrow(guarded(partial(_in_ranges, *edges)), schema)
    lead, known = _pairs_within(points, "period")
    if ranges > 1:
        coarse = points.withColumn("exit", points.period.cast("double"))
        cells = coarse.groupBy("exit", "event", "band").agg(F.sum("weight")).collect()
        cell_lead, cell_known = pair_sums(*np.array(cells, float).T)
        lead, known = lead + _pairs_within(coarse, "band")[0] + cell_lead, known + cell_known
    if not known:
        raise InputError("concordance needs a row that outlived another row's event. None did.")
    return from_pair_sums(lead, known)


def _in_ranges(
    times: list[float], lifetimes: list[float], batches: Batches
) -> Iterator[pa.RecordBatch]:
    """Number each row's ranges, given their edges. Each edge is a range by itself, an odd one."""
    edges = np.unique([times, np.nextafter(times, np.inf)]), np.unique(lifetimes)
    for batch in batches:
        labels, events, predicted, weights = map(to_floats, batch.columns)
        exits = exit_order(labels, events)
        ranges = [
            some.searchsorted(values, "left") + some.searchsorted(values, "right")
            for some, values in zip(edges, (exits, predicted), strict=True)
        ]
        names = [*_PAIR_COLUMNS, "period", "band"]
        yield pa.record_batch([exits, events, predicted, weights, *ranges], names)


def _pairs_within(points: DataFrame, column: str) -> list[float]:
    """Return the `pair_sums` of all ranges. An odd one is a tie, however large, and so adds 0."""
    grouped = points.where(points[column] % 2 == 0)
    grouped = grouped.select(*_PAIR_COLUMNS, points[column].alias("groupCol"))
    totals = _aggregate(
        grouped.repartition("groupCol").sortWithinPartitions("groupCol"), _pair_totals
    )
    return list(map(float, totals.sums[0])) if totals.sums else [0.0, 0.0]


def _pair_totals(batches: Batches) -> Iterator[_Totals]:
    for batch in _whole_groups(batches):
        for start, stop in pairwise(run_bounds(_to_numpy(batch["groupCol"])).tolist()):
            sums = pair_sums(*(to_floats(batch[name][start:stop]) for name in _PAIR_COLUMNS))
            yield _Totals(sums=[list(map(Fraction, sums))])
