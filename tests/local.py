"""Fits without a JVM: the same passes and loop as on Spark, over in-process chunks."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from spark_hist_boost.collective.callback import Callback
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import Traffic
from spark_hist_boost.data.dataset import LocalDataset
from spark_hist_boost.data.labels import ClassWeights, LabelMean, Targets
from spark_hist_boost.data.rows import GROUP, LABEL, OFFSET, VALIDATION, WEIGHT, read_rows
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.losses.metrics import CLASS_METRICS, loss_metric
from spark_hist_boost.losses.regression import SquaredLoss
from spark_hist_boost.trees.cuda.strategy import move_to_gpu
from spark_hist_boost.trees.model.describe import trees_table
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.train.fitting import TrainingSet
from spark_hist_boost.trees.train.holdout import Holdout
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.tuning import CHOSEN, Tuner


def workers(count, hosts=1, *, can_link=True):
    """Return a transport's maker. Without `can_link` the driver boosts, as under `jobs`."""
    return partial(LocalTransport, threads=count, hosts=min(hosts, count), can_link=can_link)


class Forgetful(LocalTransport):
    """As `jobs` may: it rebuilds its shards before every round, and runs each task twice."""

    def __init__(self, blocks, threads=1):
        super().__init__(blocks, threads, can_link=False)

    def start(self, strategy, snapshot):
        super().start(strategy, snapshot)
        self._snapshot = snapshot

    def gather(self, request):
        self._workers = self._build_workers(self._strategy, len(self._workers))
        for worker in self._workers:
            worker.restore(self._snapshot())
        super().gather(request)
        return super().gather(request)


def sample(rows=2000, seed=0, classes=0):
    """Return x and y. Numbers, missing values and a category (the last column) all matter."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 5))
    x[:, 2] = rng.poisson(2, rows)
    x[:, 4] = rng.integers(0, 9, rows)
    signal = x[:, 0] * x[:, 1] + np.sin(x[:, 2]) + (x[:, 4] % 3 == 0) + rng.normal(0, 0.3, rows)
    missing = rng.random(rows) < 0.1
    x[missing, 3] = np.nan
    signal += missing
    return x, _labels(signal, classes)


def wide_sample(rows=1500, width=400, seed=0, classes=0):
    """Return `sample`'s five columns, then sparse ones: flags, numbers and missing values."""
    rng = np.random.default_rng(seed)
    dense, signal = sample(rows, seed)
    rare = rng.normal(size=(rows, width)).round(2)
    rare[:, ::3] = 1
    rare[:, 1::5][rng.random((rows, len(range(1, width, 5)))) < 0.3] = np.nan
    rare[rng.random((rows, width)) > 0.12 / (1 + np.arange(width) / 30)] = 0
    signal += np.nan_to_num(rare, nan=-2) @ np.random.default_rng(0).normal(0, 1.5, width)
    return np.hstack([dense, rare]), _labels(signal, classes)


def _labels(signal, classes):
    if not classes:
        return signal
    return np.digitize(signal, np.quantile(signal, np.arange(1, classes) / classes)) * 1.0


def sparse_vectors(x, spread=1):
    """Return the rows as Spark's VectorUDT holds them. Slot j becomes j * spread."""
    kept = [np.flatnonzero(row != 0) for row in x]
    return pa.StructArray.from_arrays(
        [
            pa.array([0] * len(x), pa.int8()),
            pa.array([x.shape[1] * spread] * len(x), pa.int32()),
            pa.array([k * spread for k in kept], pa.list_(pa.int32())),
            pa.array([row[k] for row, k in zip(x, kept, strict=True)], pa.list_(pa.float64())),
        ],
        ["type", "size", "indices", "values"],
    )


def chunked(
    x, y=None, weights=None, parts=1, sparse=False, offsets=None, groups=None, held_out=None
):
    """Return a dataset of `parts` chunks. `sparse` may be a number: the vectors' `spread`."""
    columns = {f"f{j}": column for j, column in enumerate(x.T)}
    if sparse:
        columns = {"x": sparse_vectors(x, int(sparse))}
    columns[LABEL] = np.zeros(len(x)) if y is None else y
    if targets := y.shape[1] if np.ndim(y) == 2 else 0:
        columns[LABEL] = pa.array(list(y))
    given = {WEIGHT: weights, OFFSET: offsets, GROUP: groups, VALIDATION: held_out}
    batch = pa.record_batch(columns | {name: a for name, a in given.items() if a is not None})
    cuts = np.linspace(0, len(x), parts + 1).astype(int)
    pieces = (batch[start:stop] for start, stop in pairwise(cuts))
    return LocalDataset(
        [chunk for piece in pieces for chunk in read_rows([piece], targets=targets)]
    )


def prepare(
    dataset,
    settings,
    classify=False,
    categorical=(),
    loss=None,
    metrics=(),
    prior=None,
    class_weights=(),
    on_gpu=False,
    calendars=(),
    choose=(),
    transport=LocalTransport,
):
    """Return the learner, its blocks and the row checksum. A classifier's `loss` is a function.

    `choose` names the settings that are to be tuned first, by trials over `transport`.
    """
    schema = Schema(categorical=categorical)
    summary = ClassWeights if classify else LabelMean
    summary = Targets if pa.types.is_nested(next(iter(dataset)).labels.type) else summary
    data = TrainingSet(dataset, schema, summary, settings.max_bins, calendars)
    stats = data.stats
    if classify:
        labels = sorted(stats.labels.by_label)
        objective = Objective.of_classes(labels, class_weights, dataset, stats, prior)
        objective = objective if loss is None else objective.by_function(loss)
    else:
        objective = Objective.of_numbers(loss or SquaredLoss(), dataset, stats, prior)
    if choose:

        def train(_view, trial):
            trial.train(lambda _: transport(dataset.flat_map(trial.to_blocks)))

        metrics = metrics or [
            CLASS_METRICS["logloss"] if classify else loss_metric(objective.loss.part(0))
        ]
        choices = Tuner(Holdout(data, train), settings, choose, objective, metrics[0]).choose()
        settings = replace(settings, **choices)
    learner = data.learner(settings, objective, metrics)
    if on_gpu:
        move_to_gpu(learner, lambda: None)
    return learner, dataset.flat_map(learner.to_blocks), stats.row_checksum


@dataclass
class Fit:
    """A finished fit."""

    learner: TreeLearner
    traffic: Traffic

    @property
    def trees(self):
        return trees_table(self.learner.ensemble(), str)

    def scores(self, x, sparse=False):
        parts = (rows.features for rows in chunked(x, sparse=sparse))
        return np.hstack(list(map(Predictor.of(self.learner.ensemble()).scores, parts)))

    def same_as(self, other):
        same_history = self.learner.objective_history == other.learner.objective_history
        same_metrics = self.learner.metric_history == other.learner.metric_history
        return self.trees.equals(other.trees) and same_history and same_metrics


def fit(
    x,
    y,
    weights=None,
    *,
    classify=False,
    categorical=(),
    parts=1,
    sparse=False,
    transport=LocalTransport,
    checkpoints=None,
    callback=None,
    automatic=False,
    **settings,
):
    """Fit trees. `settings` may also have the further arguments of `chunked` and of `prepare`."""

    def take(*names):
        return {name: settings.pop(name) for name in names if name in settings}

    dataset = chunked(x, y, weights, parts, sparse, **take("offsets", "groups", "held_out"))
    options = take("loss", "metrics", "prior", "class_weights", "on_gpu", "calendars")
    if automatic:
        options |= {"choose": set(CHOSEN) - set(settings), "transport": transport}
    learner, blocks, _ = prepare(
        dataset, TreeSettings(**settings), classify, categorical, **options
    )
    return Fit(learner, learner.train(lambda _: transport(blocks), checkpoints, Callback(callback)))
