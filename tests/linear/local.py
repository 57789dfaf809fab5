"""Logistic regression without a JVM, and its objective written out plainly."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from scipy.special import logsumexp

from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import Traffic
from spark_hist_boost.data.dataset import LocalDataset
from spark_hist_boost.data.features import read_columns
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.rows import LABEL, WEIGHT, read_rows
from spark_hist_boost.data.stats import Schema, StatsCollector
from spark_hist_boost.linear.design import Design, Surveyor, Terms
from spark_hist_boost.linear.fitting import LogisticFit
from spark_hist_boost.linear.predictor import LinearPredictor
from spark_hist_boost.linear.problem import LinearSettings
from tests.local import chunked


def linear_sample(rows=600, width=30, classes=2, seed=0):
    """Return x and y, with five dense features on very different scales and then sparse ones."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, width))
    x[:, 5:] = (x[:, 5:] + 1) * (rng.random((rows, width - 5)) < 0.1)
    margins = x @ np.random.default_rng(0).normal(0, 0.7, (width, classes))
    y = (margins + rng.gumbel(size=margins.shape)).argmax(axis=1) * 1.0
    x[:, :3] = x[:, :3] * [100, 0.01, 1] + [0, 0, 5]
    return x, y


@dataclass
class LinearFit:
    matrix: np.ndarray  # (outputs, width)
    intercepts: np.ndarray
    history: list
    traffic: Traffic
    converged: bool

    def margins(self, x):
        return x @ self.matrix.T + self.intercepts


def prepare_linear(x, y, layout=None, multinomial=False, **settings):
    """Return a fit, its blocks and the stats. `layout` has the further arguments of `chunked`."""
    return prepare_rows(chunked(x, y, **layout or {}), multinomial=multinomial, **settings)


def prepare_rows(dataset, categorical=(), calendars=(), multinomial=False, **settings):
    """Return what `prepare_linear` does, for any rows."""
    schema, settings = Schema(categorical=categorical), LinearSettings(**settings)
    collector = StatsCollector(schema, ClassWeights, Surveyor(categorical))
    stats = collector.conclude(dataset.aggregate(collector))
    design = Design.of(stats, schema, calendars, settings.min_category_rows)
    multinomial = multinomial or max(stats.labels.by_label) > 1
    terms = Terms.of(design, dataset, stats)
    fit = LogisticFit(settings, stats, schema, terms, multinomial=multinomial)
    return fit, dataset.flat_map(fit.to_blocks), stats


def table_rows(table, labels, weights=None, parts=1):
    """Return a dataset of `parts` chunks, from a pandas frame or a dict of columns."""
    columns = {f"f{n}": pa.array(table[name], from_pandas=True) for n, name in enumerate(table)}
    columns[LABEL] = np.asarray(labels, float)
    batch = pa.record_batch(columns | ({} if weights is None else {WEIGHT: weights}))
    cuts = pairwise(np.linspace(0, len(batch), parts + 1).astype(int))
    return LocalDataset([rows for start, stop in cuts for rows in read_rows([batch[start:stop]])])


def features_of(table):
    return read_columns([pa.array(table[name], from_pandas=True) for name in table])


def fit_table(table, labels, weights=None, parts=1, transport=LocalTransport, **arguments):
    """Fit raw columns, and return the predictor and the fit. Strings are categorical."""
    names, dataset = list(table), table_rows(table, labels, weights, parts)
    arguments.setdefault("categorical", list(dataset.chunks[0].features.text))
    fit, blocks, _ = prepare_rows(dataset, **arguments)
    fit.train(lambda _: transport(blocks))
    return LinearPredictor(fit.expansion, fit.coefficients(), names.__getitem__), fit


def fit_linear(x, y, *, transport=LocalTransport, checkpoints=None, **arguments):
    """Fit logistic regression. The further arguments are those of `prepare_linear`."""
    fit, blocks, stats = prepare_linear(x, y, **arguments)
    traffic = fit.train(lambda _: transport(blocks), checkpoints)
    found = fit.coefficients()
    matrix = np.zeros((len(found.intercepts), x.shape[1]))
    matrix[:, found.slots // (stats.width // x.shape[1])] = found.values.T
    return LinearFit(matrix, found.intercepts, fit.objective_history, traffic, fit.converged)


def objective(
    x, y, matrix, intercepts, reg=0.0, l1_share=0.0, standardized=True, weights=None, offsets=0.0
):
    """Return the weighted mean log loss plus the elastic net penalty, as MLlib defines them."""
    margins = x @ matrix.T + intercepts
    if len(matrix) == 1:
        margins = np.column_stack([np.zeros(len(x)), margins[:, 0] + offsets])
    losses = logsumexp(margins, axis=1) - margins[np.arange(len(y)), y.astype(int)]
    weights = np.ones(len(y)) if weights is None else weights
    squares = weights @ (x - np.average(x, axis=0, weights=weights)) ** 2
    spread = np.sqrt(squares / (weights.sum() - weights @ weights / weights.sum()))
    scaled = matrix * (spread if standardized else 1)
    penalty = l1_share * np.abs(scaled).sum() + (1 - l1_share) / 2 * (scaled**2).sum()
    return np.average(losses, weights=weights) + reg * penalty
