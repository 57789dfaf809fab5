"""A shard's rows without their features: labels, weights, scores and gradient pairs.

The training rows come first. Validation rows are never in the bag, so they only follow the splits.
In a random forest the scores add up the trees, but the gradients stay those of the initial scores.
Under DART they are those of the scores without the `dropped` trees.
"""

from functools import cached_property
from itertools import pairwise

import numpy as np

from spark_hist_boost.arena import Arena, rows_of
from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.data.blocks import GROUPS, HASHES, HELD_OUT, Arrays
from spark_hist_boost.errors import FitError
from spark_hist_boost.losses.exact import ExactSum, weighted_sum
from spark_hist_boost.losses.fixed_point import quantise, turn_of
from spark_hist_boost.losses.loss import Derivatives, Loss, Truth
from spark_hist_boost.losses.stacked import labels_of
from spark_hist_boost.trees.train import robust, sampling
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import IS_LOW, MAXIMA, SUMS
from spark_hist_boost.trees.train.validation import in_sample

MOST_ROWS = 2**32 - 1  # A shard numbers its rows as uint32.
MAGNITUDES = f"{SUMS}.magnitudes"  # (3, digits): the exact sums of |gradient|, hessian and loss
EXPONENTS = f"{SUMS}.exponents"  # (2, 3): as `quantise` sums them
PEAKS = f"{MAXIMA}.exponents"  # (2,): the greatest exponents of a gradient and of a hessian
COUNTS = f"{SUMS}.counts"  # (leaves + 1, sides, 2, digits): what is observed and expected
_SCORES_AT_ONCE = 1 << 14  # Their derivatives stay in the CPU's cache, and in the same pages.

Selection = slice | np.ndarray  # some of a shard's rows


def lay_out_rows(problem: Problem, by_row: Arrays, store: Store) -> None:
    """Store rows that are in `row_order` if they need it. Their hashes are taken, to be freed."""
    hashes, groups = by_row.pop(HASHES), by_row.pop(GROUPS)
    if len(hashes) > MOST_ROWS:
        advice = "Use treeLearner='data'" if problem.settings.by_column else "Raise numWorkers"
        raise FitError(f"A worker got over {MOST_ROWS:,} rows. {advice}.")
    shape, arena = (problem.outputs, len(hashes)), store.arena
    training = len(hashes) - int(by_row[HELD_OUT].sum())
    queries = np.union1d(run_bounds(groups), [training]) if len(groups) else np.empty(0, np.int64)
    sampled = problem.settings.samples_rows
    keys = sampling.row_keys(hashes, groups, queries) if sampled else hashes[:0]
    store["row_keys"] = arena.computed(np.asarray, keys)
    dithered = training if problem.allows_low_precision else 0
    store["dither_keys"] = arena.computed(_dither_keys, hashes[:dithered], groups[:dithered])
    share = problem.validation.sample_share if problem.validation else 0.0
    store["sample"] = np.flatnonzero(in_sample(hashes[training:], share))
    del hashes, groups, keys
    store["training"], store["queries"] = np.array([training]), queries
    store["weights"] = _row_weights(by_row, problem.class_weights, training, arena)
    store["labels"] = _as_bytes_if_exact(by_row.pop("labels"), arena)
    store["starts"] = by_row["starts"]
    store["pairs"], store["scores"] = arena.zeros((*shape, 2), np.int64), arena.zeros(shape, float)
    store["dropped"] = arena.zeros(shape if problem.settings.dropout.rate else (shape[0], 0), float)


class ScoredRows:
    """The `scores` (outputs, rows) and `gradient_pairs` (outputs, rows, 2) of a shard's rows."""

    def __init__(self, problem: Problem, store: Store) -> None:
        self._problem, self._store, self._settings = problem, store, problem.settings
        self.scores, self.gradient_pairs = store["scores"], store["pairs"]
        self.training, self.dropped = int(store["training"][0]), store["dropped"]
        self.loss_state = np.empty(0)  # It comes with each request.

    def reset(self, saved: np.ndarray) -> None:
        """Set the scores to the `saved` ones or, if those are empty, to the initial ones."""
        for start in range(0, self.scores.shape[1], _SCORES_AT_ONCE):
            rows = slice(start, start + _SCORES_AT_ONCE)
            self.scores[:, rows] = saved[:, rows] if saved.size else self._start(rows)
        self.dropped[:] = 0.0

    def shrink_dropped(self, iteration: int) -> None:
        """End an iteration of DART: the dropped trees give up the share that the new ones got."""
        if (share := self._settings.dropout.share(iteration)) < 1:
            for start in range(0, self.scores.shape[1], _SCORES_AT_ONCE):
                rows = slice(start, start + _SCORES_AT_ONCE)
                self.scores[:, rows] -= share * self.dropped[:, rows]
                self.dropped[:, rows] = 0.0

    def pooled_sums(self, question: np.ndarray) -> np.ndarray:
        scores = self._searched(slice(self.training))
        with np.errstate(all="ignore"):
            return self._problem.loss.pooled_sums(
                question, scores, self._truth.rows(0, self.training)
            )

    def gradient_pairs_at(self, scale: np.ndarray) -> np.ndarray:
        """Return the pairs. At low precision they are int32, and half their room is untouched."""
        pairs = self.gradient_pairs
        if scale[IS_LOW]:
            return pairs.reshape(-1).view(np.int32)[: pairs.size].reshape(pairs.shape)
        return pairs

    def bag(self, iteration: int) -> np.ndarray | None:
        """Return which training rows bagging keeps, or None if it keeps all."""
        rate = self._settings.subsampling_rate
        return self._drawn(slice(self.training), rate, iteration) if rate < 1 else None

    def compute_gradients(
        self, iteration: int, scale: np.ndarray, top: float
    ) -> tuple[Message, np.ndarray | None]:
        """Write the gradient pairs. Return their reports and, given GOSS's threshold, its bag."""
        goss = sampling.uses_goss(self._settings, self._overall(iteration))
        importances, bag = np.empty(self.training if goss else 0), np.empty(self.training, np.bool_)
        sums = [ExactSum(absolute=name != "losses") for name in Derivatives._fields]
        factors, exponents = np.ldexp(1.0, scale[:IS_LOW]), np.zeros((2, 4), np.int64)
        keys = self._store["dither_keys"][: self.training if scale[IS_LOW] else 0]
        turn = self._turn(iteration)
        with np.errstate(all="ignore"):  # The booster sees any overflow in the sums.
            for rows in self._chunks:
                derivatives = self._derivatives(rows, iteration)
                for total, values in zip(sums, derivatives, strict=True):
                    total.add(values)
                if goss:
                    importances[rows] = sampling.importances(derivatives)
                if top:
                    bag[rows] = self._goss(derivatives, importances[rows] < top, rows, iteration)
                for output, pairs in enumerate(self.gradient_pairs_at(scale)[:, rows]):
                    gradient, hessian = derivatives.gradients[output], derivatives.hessians[output]
                    quantise(gradient, hessian, factors, keys[rows], turn, pairs.ravel(), exponents)
        reports = opening_reports(np.array([total.digits() for total in sums]), exponents)
        if goss and not top:
            reports |= sampling.importance_report(importances)
        return reports, bag if top else None

    def validate(self, iteration: int) -> Message:
        """Return the reports from which the validation rows' metrics follow."""
        if self._problem.validation is None:
            return {}
        scores = self._current(slice(self.training, None), iteration)
        truth = self._truth.rows(self.training, self.scores.shape[1])
        return self._problem.validation.measure(
            self._problem.loss, scores, truth, self._store["sample"]
        )

    def residuals(self, output: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return some rows' residuals and their weights, which are a robust loss's hessians."""
        rows = rows.astype(np.intp)
        is_forest, labels = self._settings.is_forest, self._truth.labels
        scores = self._start(rows)[output] if is_forest else self.scores[output].take(rows)
        if self.dropped.size:
            scores -= self.dropped[output].take(rows)
        weights = self.gradient_pairs.reshape(-1).take(2 * rows + 1)
        return labels_of(labels.take(rows, axis=0), output) - scores, weights

    def count(self, leaves: list[tuple[int, np.ndarray]], iteration: int) -> Message:
        """Report COUNTS for each leaf's output and rows, then for all rows under the forest."""
        loss, all_rows = self._problem.loss, slice(self.training)
        with np.errstate(all="ignore"):
            counts = [self._count(loss, output, rows, self._start(rows)) for output, rows in leaves]
            scores = self._current(all_rows, iteration)
            counts.append(self._count(loss.evenly_weighted, leaves[0][0], all_rows, scores))
        return {COUNTS: np.array(counts)}

    def _count(self, loss: Loss, output: int, rows: Selection, scores: np.ndarray) -> list:
        labels, weights, _ = self._truth
        weights = weights[rows] if len(weights) else weights
        sides = loss.observed_and_expected(scores, labels[rows].astype(float), output)
        return [[weighted_sum(terms, weights).digits() for terms in side] for side in sides]

    def _derivatives(self, rows: slice, iteration: int) -> Derivatives:
        """Return some rows' weighted gradients, hessians and losses, as floats."""
        truth = self._truth.rows(rows.start, rows.stop)
        loss = robust.searched_loss(self._problem, iteration).at(self.loss_state)
        derivatives = loss.against(self._current(rows, iteration), truth)
        if self._settings.is_forest or self.dropped[:, rows].any():
            searched = loss.against(self._searched(rows), truth)
            derivatives = searched._replace(losses=derivatives.losses)
        if len(units := self._problem.units):
            derivatives.gradients[:] /= units[:, :1]
            derivatives.hessians[:] /= units[:, 1:]
        if len(truth.weights):
            for values in derivatives:
                values *= truth.weights
        return derivatives

    def _goss(
        self, derivatives: Derivatives, is_small: np.ndarray, rows: slice, iteration: int
    ) -> np.ndarray:
        """Sample the rows with small gradients, amplify theirs, and return which rows are kept."""
        rate = sampling.goss_rate(self._settings)
        factors = np.where(is_small, 1 / rate, 1.0)
        for values in derivatives.gradients, derivatives.hessians:
            values *= factors
        return ~is_small | self._drawn(rows, rate, iteration)

    def _start(self, rows: Selection) -> np.ndarray:
        """Return some rows' scores before the first tree, with their offsets."""
        initial, offsets = self._problem.initial_scores[:, None], self._store["starts"]
        start = initial + offsets[rows].T if len(offsets) else initial
        return np.broadcast_to(start, self.scores[:, rows].shape).copy()

    def _searched(self, rows: slice) -> np.ndarray:
        """Return the scores that this iteration's trees are to improve."""
        if self._settings.is_forest:
            return self._start(rows)
        scores = self.scores[:, rows]
        return scores - self.dropped[:, rows] if self.dropped.size else scores

    def _current(self, rows: slice, iteration: int) -> np.ndarray:
        """Return the scores that the model would give if it ended here."""
        if not (self._settings.is_forest and iteration):
            return self.scores[:, rows]
        start = self._start(rows)
        return start + (self.scores[:, rows] - start) / iteration

    def _drawn(self, rows: slice, rate: float, iteration: int) -> np.ndarray:
        """Return which of these rows are in an iteration's sample at this rate."""
        return sampling.is_kept(self._store["row_keys"][rows], *self._draw(rate, iteration))

    def _draw(self, rate: float, iteration: int) -> tuple[np.uint64, np.uint64]:
        return sampling.salt_and_limit(rate, self._settings.seed, self._overall(iteration))

    def _turn(self, iteration: int) -> int:
        return turn_of(self._overall(iteration))

    def _overall(self, iteration: int) -> int:
        return self._problem.earlier_iterations + iteration

    @cached_property
    def _truth(self) -> Truth:
        return Truth(*(self._store[name] for name in Truth._fields))

    @cached_property
    def _chunks(self) -> list[slice]:
        """The runs of training rows whose gradients are computed together. No query is cut."""
        step, queries = max(_SCORES_AT_ONCE // len(self.scores), 256), self._truth.queries
        cuts = np.append(np.arange(0, self.training, step), self.training)
        cuts = np.unique(queries[queries.searchsorted(cuts)]) if len(queries) else cuts
        return [slice(start, stop) for start, stop in pairwise(cuts.tolist())]


def opening_reports(magnitudes: np.ndarray, exponents: np.ndarray) -> Message:
    """Return the reports on new gradients, from which the booster gets the loss and the scale."""
    return {MAGNITUDES: magnitudes, EXPONENTS: exponents[:, :3], PEAKS: exponents[:, 3]}


def _dither_keys(hashes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    content = hashes ^ groups if len(groups) else hashes  # This takes a query's id out of the hash.
    return content.astype(np.uint16)


def _as_bytes_if_exact(labels: np.ndarray, arena: Arena) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        small = arena.computed(lambda some: some.astype(np.int8), labels)
    pieces = arena.sweep(len(labels), rows_of(labels))
    return small if all(np.array_equal(small[rows], labels[rows]) for rows in pieces) else labels


def _row_weights(
    by_row: Arrays, class_weights: np.ndarray, training: int, arena: Arena
) -> np.ndarray:
    labels, given = by_row["labels"], by_row["weights"]
    if not len(class_weights):
        return given
    weights = arena.zeros(labels.shape, float)
    weights[:] = given if len(given) else 1
    for rows in arena.sweep(training, rows_of(labels, weights)):
        weights[rows] *= class_weights[labels[rows].astype(np.intp)]
    return weights
