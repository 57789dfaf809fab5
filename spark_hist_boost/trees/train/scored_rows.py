"""A shard's rows without their features: labels, weights, scores and gradients.

The training rows come first. Validation rows are never in the bag, so they only follow the splits.
"""

from functools import cached_property
from itertools import pairwise

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.data.blocks import GROUPS, HASHES, HELD_OUT, Arrays
from spark_hist_boost.errors import FitError
from spark_hist_boost.losses.exact import ExactSum
from spark_hist_boost.losses.fixed_point import quantise, turn_of
from spark_hist_boost.losses.loss import Derivatives, LinkLoss, Truth
from spark_hist_boost.losses.regression import PoissonLoss, TweedieLoss
from spark_hist_boost.trees.train import leaves as forest
from spark_hist_boost.trees.train import robust, sampling
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import IS_LOW, MAXIMA, SUMS

MOST_ROWS = 2**32 - 1  # in one shard, which numbers them as uint32
MAGNITUDES = f"{SUMS}.magnitudes"  # of the gradients, hessians and losses, as exact digits
EXPONENTS = f"{SUMS}.exponents"  # as `quantise` sums them
PEAKS = f"{MAXIMA}.exponents"
_SCORES_AT_ONCE = 1 << 14  # their derivatives stay in the CPU's cache, and in the same pages


def lay_out_rows(problem: Problem, by_row: Arrays, store: Store) -> None:
    """The rows are in `row_order` if they need it. Their hashes are taken out, to be freed."""
    hashes, groups = by_row.pop(HASHES), by_row.pop(GROUPS)
    if len(hashes) > MOST_ROWS:
        advice = "Use treeLearner='data'" if problem.settings.by_column else "Raise numWorkers"
        raise FitError(f"A worker got over {MOST_ROWS:,} rows. {advice}.")
    shape = problem.outputs, len(hashes)
    training = len(hashes) - int(by_row[HELD_OUT].sum())
    queries = np.union1d(run_bounds(groups), [training]) if len(groups) else np.empty(0, np.int64)
    sampled = problem.settings.samples_rows
    store["row_keys"] = sampling.row_keys(hashes, groups, queries) if sampled else hashes[:0].copy()
    content = hashes ^ groups if len(groups) else hashes  # a query's id does not count
    store["dither_keys"] = content[: training * problem.allows_low_precision].astype(np.uint16)
    store["training"], store["queries"] = np.array([training]), queries
    store["labels"], store["starts"] = _compact(by_row["labels"]), by_row["starts"]
    store["weights"] = _weights(by_row, problem.class_weights, training)
    store["scores"], store["pairs"] = np.zeros(shape), np.zeros((*shape, 2), np.int64)


def _compact(labels: np.ndarray) -> np.ndarray:
    """Classes take a byte."""
    with np.errstate(invalid="ignore"):
        small = labels.astype(np.int8)
    return small if np.array_equal(small, labels) else labels


def opening_reports(magnitudes: np.ndarray, exponents: np.ndarray) -> Message:
    return {MAGNITUDES: magnitudes, EXPONENTS: exponents[:, :3], PEAKS: exponents[:, 3]}


def _weights(by_row: Arrays, class_weights: np.ndarray, training: int) -> np.ndarray:
    labels, weights = by_row["labels"], by_row["weights"]
    if len(class_weights):
        weights = weights.copy() if len(weights) else np.ones(len(labels))
        weights[:training] *= class_weights[labels[:training].astype(np.intp)]
    return weights


class ScoredRows:
    """Under a forest, the scores add up the trees, and the gradients stay those of the start."""

    def __init__(self, problem: Problem, store: Store) -> None:
        self._problem, self._store, self._settings = problem, store, problem.settings
        self.scores, self.gradient_pairs = store["scores"], store["pairs"]
        self.training = int(store["training"][0])

    def reset(self, saved: np.ndarray) -> None:
        """`saved` is empty before the first iteration."""
        self.scores[:] = saved if saved.size else self._start(slice(None))

    def gradient_pairs_at(self, scale: np.ndarray) -> np.ndarray:
        """At low precision they are int32. The untouched half of their room takes no memory."""
        if not scale[IS_LOW]:
            return self.gradient_pairs
        return (
            self.gradient_pairs.reshape(-1)
            .view(np.int32)[: self.gradient_pairs.size]
            .reshape(self.gradient_pairs.shape)
        )

    def bag(self, iteration: int) -> np.ndarray | None:
        """Which of the training rows are sampled by the rate. None where all are."""
        rate = self._settings.subsampling_rate
        return self._drawn(slice(self.training), rate, iteration) if rate < 1 else None

    def compute_gradients(
        self, iteration: int, scale: np.ndarray, top: float
    ) -> tuple[Message, np.ndarray | None]:
        """Write the pairs. Returns what a round's opening reports and, given a `top`, the bag."""
        by_gradient = sampling.samples_by_gradient(self._settings, self._overall(iteration))
        importances, bag = np.empty(self.training * by_gradient), np.empty(self.training, np.bool_)
        sums = [ExactSum(absolute=True) for _ in Derivatives._fields]
        factors, exponents = np.ldexp(1.0, scale[:IS_LOW]), np.zeros((2, 4), np.int64)
        keys = self._store["dither_keys"][: self.training * scale[IS_LOW]]
        all_pairs = self.gradient_pairs_at(scale)
        with np.errstate(all="ignore"):  # the learner sees it in the sums
            for rows in self._runs:
                derivatives = self._derivatives(rows, iteration)
                for total, values in zip(sums, derivatives, strict=True):
                    total.add(values)
                if by_gradient:
                    importances[rows] = sampling.importances(derivatives)
                if top:
                    bag[rows] = self._amplify(derivatives, importances[rows] < top, rows, iteration)
                dithers = keys[rows], self._turn(iteration)
                for gradients, hessians, gradient_pairs in zip(
                    *derivatives[:2], all_pairs, strict=True
                ):
                    quantise(
                        gradients,
                        hessians,
                        factors,
                        *dithers,
                        gradient_pairs[rows].ravel(),
                        exponents,
                    )
        reports = opening_reports(np.array([total.digits() for total in sums]), exponents)
        if by_gradient and not top:
            reports |= sampling.importance_report(importances)
        return reports, bag if top else None

    def validate(self, iteration: int) -> Message:
        if self._problem.validation is None:
            return {}
        scores = self._current(slice(self.training, None), iteration)
        truth = self._truth.rows(self.training, self.scores.shape[1])
        return self._problem.validation.measure(self._problem.loss, scores, truth)

    def residuals(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With their whole weights. The loss is a `RobustLoss`."""
        rows = rows.astype(np.intp)
        scores = self._start(rows)[0] if self._settings.is_forest else self.scores[0].take(rows)
        return self._truth.labels.take(rows) - scores, self.gradient_pairs.reshape(-1).take(
            2 * rows + 1
        )

    def count(self, leaves: list[tuple[int, np.ndarray]], iteration: int) -> Message:
        """What `forest.fitted_leaves` asks. Each leaf comes as its output and its rows."""
        loss, everyone = self._problem.loss, slice(self.training)
        assert isinstance(loss, LinkLoss)

        def sums(
            loss: LinkLoss, output: int, rows: slice | np.ndarray, scores: np.ndarray
        ) -> np.ndarray:
            labels, weights, _ = self._truth
            terms = loss.observed_and_expected(scores, labels[rows].astype(float), output)
            return forest.digits_of(terms, weights[rows] if len(weights) else weights)

        with np.errstate(all="ignore"):
            counts = [sums(loss, output, rows, self._start(rows)) for output, rows in leaves]
            plain = PoissonLoss() if isinstance(loss, TweedieLoss) else loss  # weighs rows alike
            counts.append(sums(plain, leaves[0][0], everyone, self._current(everyone, iteration)))
        return {forest.COUNTS: np.array(counts)}

    @cached_property
    def _truth(self) -> Truth:
        return Truth(*(self._store[name] for name in Truth._fields))

    @cached_property
    def _runs(self) -> list[slice]:
        step, queries = max(_SCORES_AT_ONCE // len(self.scores), 256), self._truth.queries
        cuts = np.append(np.arange(0, self.training, step), self.training)
        cuts = np.unique(queries[queries.searchsorted(cuts)]) if len(queries) else cuts
        return [slice(*run) for run in pairwise(cuts.tolist())]

    def _overall(self, iteration: int) -> int:
        return self._problem.earlier_iterations + iteration

    def _turn(self, iteration: int) -> int:
        return turn_of(self._overall(iteration))

    def _drawn(self, rows: slice, rate: float, iteration: int) -> np.ndarray:
        return sampling.is_kept(self._store["row_keys"][rows], *self._draw(rate, iteration))

    def _draw(self, rate: float, iteration: int) -> tuple[np.uint64, np.uint64]:
        return sampling.row_draw(rate, self._settings.seed, self._overall(iteration))

    def _start(self, rows: slice | np.ndarray) -> np.ndarray:
        initial, starts = self._problem.initial_scores[:, None], self._store["starts"]
        start = initial + starts[rows].T if len(starts) else initial
        return np.broadcast_to(start, self.scores[:, rows].shape).copy()

    def _current(self, rows: slice, iteration: int) -> np.ndarray:
        """What the model would give if it ended here."""
        if not (self._settings.is_forest and iteration):
            return self.scores[:, rows]
        start = self._start(rows)
        return start + (self.scores[:, rows] - start) / iteration

    def _derivatives(self, rows: slice, iteration: int) -> Derivatives:
        truth = self._truth.rows(rows.start, rows.stop)
        against = robust.searched_loss(self._problem, iteration).against
        derivatives = against(self._current(rows, iteration), truth)
        if self._settings.is_forest:
            derivatives = against(self._start(rows), truth)._replace(losses=derivatives.losses)
        for values in derivatives if len(truth.weights) else ():
            values *= truth.weights
        return derivatives

    def _amplify(
        self, derivatives: Derivatives, others: np.ndarray, rows: slice, iteration: int
    ) -> np.ndarray:
        """Returns which rows are kept."""
        share = sampling.other_share(self._settings)
        factors = np.where(others, 1 / share, 1.0)
        for values in derivatives[:2]:
            values *= factors
        return ~others | self._drawn(rows, share, iteration)
