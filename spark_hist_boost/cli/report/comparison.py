"""The test of a model against the constant, from which the page's sections take their figures."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from spark_hist_boost.cli.report.baseline import Baseline
from spark_hist_boost.cli.report.gains import Estimate, Terms, pooled, terms_by_label, terms_of
from spark_hist_boost.cli.report.markup import number, percent
from spark_hist_boost.cli.report.sample import Outputs, Sample, Task
from spark_hist_boost.losses.metrics import ndcg_positions

_SHARES = ("accuracy", "error", "coverage")
# Each metric's name in a sentence, and what it means.
_METRICS = {
    "logloss": ("log loss", "How far the probabilities are from what happened. Lower is better."),
    "auc": ("AUC", "How often a positive row is ranked above a negative one."),
    "aucpr": ("average precision", "The precision, averaged over all levels of recall."),
    "accuracy": ("accuracy", "The share of rows that are predicted right."),
    "error": ("error rate", "The share of rows that are predicted wrong."),
    "rmse": ("RMSE", "The typical error, in which large ones count more."),
    "mae": ("mean absolute error", "The average size of an error."),
    "r2": ("R\N{SUPERSCRIPT TWO}", "The share of the variance that is explained."),
    "quantile": ("pinball loss", "The error of a quantile. Lower is better."),
    "huber": ("Huber loss", "An error in which outliers count less. Lower is better."),
    "poisson": ("Poisson deviance", "The error of a count. Lower is better."),
    "gamma": ("gamma deviance", "The error in proportion to the amount. Lower is better."),
    "tweedie": ("Tweedie deviance", "The error of an amount that is often 0. Lower is better."),
    "coverage": ("coverage", "The share of actual values that lie within their interval."),
    "concordance": ("concordance", "How often it knows which of two rows has its event first."),
    "aft": ("change in the log-likelihood loss", ""),  # Only learning curves have these two.
    "cox": ("change in the Cox loss", ""),
}


@dataclass(frozen=True)
class Comparison:
    """A model's outputs for a sample of the test rows, beside those of the constant."""

    task: Task
    rows: Sample
    baseline: Baseline
    # These are the metrics of all test rows.
    of_model: dict[str, float] = field(default_factory=dict)
    of_constant: dict[str, float] = field(default_factory=dict)
    is_another_period: bool = False  # whether the rows may be from another time than training's
    _terms: dict[str, Terms | None] = field(default_factory=dict)

    def constant(self, metric: str) -> Outputs:
        return self.baseline.outputs(metric, self.rows)

    def terms(self, metric: str) -> Terms | None:
        if metric not in self._terms:
            self._terms[metric] = terms_of(self.task, metric, self.rows, self.constant(metric))
        return self._terms[metric]

    def terms_by_label(self, metric: str) -> list[Terms | None]:
        return terms_by_label(self.task, metric, self.rows, self.constant(metric))

    def gain(self, metric: str) -> Estimate | None:
        """Return the gain over the constant in all test rows, if the metric has terms."""
        terms, known = self.terms(metric), None
        if metric in self.of_model and metric in self.of_constant:
            known = self.of_model[metric], self.of_constant[metric]
        return terms.gain(self.shared_times, known) if terms else None

    @cached_property
    def main_terms(self) -> Terms | None:
        """The terms of the task's own metric, for all its labels together."""
        if not self.task.has_several:
            return self.terms(self.task.metric)
        parts = [terms for terms in self.terms_by_label(self.task.metric) if terms]
        return pooled(parts) if parts else None

    @cached_property
    def times(self) -> np.ndarray | None:
        """The time of each row, or the earliest of each query."""
        times = self.rows.times
        if times is not None and self.rows.queries is not None:
            times = times.groupby(self._query_numbers).min()
        return None if times is None else times.to_numpy()

    @property
    def shared_times(self) -> np.ndarray | None:
        """The times, where an interval must allow for the luck that close rows share."""
        return self.times if self.is_another_period else None

    @cached_property
    def columns(self) -> pd.DataFrame:
        """The features of each row, or those that describe a whole query, with its size."""
        if self.rows.queries is None:
            return self.rows.columns
        columns, starts = self.rows.columns, self.rows.queries[:-1]
        sizes = pd.DataFrame({"rows in the query": np.diff(self.rows.queries)})
        if columns.empty:
            return sizes
        is_whole = columns.groupby(self._query_numbers).nunique(dropna=False).max() == 1
        return columns.loc[:, is_whole].iloc[starts].reset_index(drop=True).assign(**sizes)

    @property
    def _query_numbers(self) -> np.ndarray:
        assert self.rows.queries is not None
        sizes = np.diff(self.rows.queries)
        return np.arange(len(sizes)).repeat(sizes)


def metric_name(metric: str, *, capital: bool = False) -> str:
    """Return a metric's name for a sentence, or for a heading."""
    name = metric.upper() if ndcg_positions(metric) else _METRICS.get(metric, [metric])[0]
    return name[0].upper() + name[1:] if capital else name


def metric_meaning(metric: str) -> str:
    if positions := ndcg_positions(metric):
        top = "the first place is" if positions == 1 else f"the first {positions} places are"
        return f"How well {top} filled, where 1 is the ideal order."
    return _METRICS.get(metric, ["", ""])[1]


def metric_text(metric: str, value: float) -> str:
    return percent(value) if metric in _SHARES else number(value)
