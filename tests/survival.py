"""Survival fits without a JVM, and rows whose true distribution is known."""

from dataclasses import replace

import numpy as np

from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.data.labels import Targets
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.losses.survival import SURVIVAL_METRICS
from spark_hist_boost.trees.train import survival
from spark_hist_boost.trees.train.fitting import TrainingSet
from spark_hist_boost.trees.train.holdout import Holdout
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.tuning import CHOSEN, Tuner
from tests.local import Fit, chunked


def lifetimes(rows=2000, seed=0, scale=0.5, follow_up=1.0):
    """Return x, the labels, the uncensored times and their true log medians.

    The times are log-normal, and a `follow_up` of 1 censors about half of them.
    """
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 5))
    medians = x[:, 0] + np.sin(2 * x[:, 1]) + 0.5 * x[:, 0] * (x[:, 2] > 0)
    times = np.exp(medians + scale * rng.normal(size=rows))
    ends = follow_up * np.exp(rng.normal(size=rows))
    return x, np.c_[np.minimum(times, ends), times <= ends], times, medians


def fit(
    x,
    labels,
    loss,
    weights=None,
    *,
    parts=1,
    transport=LocalTransport,
    categorical=(),
    offsets=None,
    held_out=None,
    prior=None,
    scale=None,
    automatic=False,
    checkpoints=None,
    **given,
):
    """Take the estimator's steps. `loss` is a name, and `given` has fields of `TreeSettings`."""
    dataset = chunked(x, labels, weights, parts, offsets=offsets, held_out=held_out)
    schema, settings = Schema(categorical=categorical), TreeSettings(**given)
    data, metrics = TrainingSet(dataset, schema, Targets, settings.max_bins), SURVIVAL_METRICS[loss]

    def train(_view, learner, checkpoints=None):
        blocks = dataset.flat_map(learner.to_blocks)
        return learner.train(lambda _: transport(blocks), checkpoints)

    holdout = Holdout(data, train)
    if loss == "aft":
        objective = survival.aft_objective(dataset, data.stats, schema, prior, scale)
    else:
        objective = survival.cox_objective(dataset, data.stats, schema, prior)
    if automatic:
        tuner = Tuner(holdout, settings, set(CHOSEN) - set(given), objective, metrics[0])
        settings = replace(settings, **tuner.choose())
    if loss == "aft" and not scale:
        objective = survival.with_held_out_scale(holdout, settings, objective, metrics)
    learner = data.learner(settings, objective, metrics)
    return Fit(learner, train(None, learner, checkpoints))
