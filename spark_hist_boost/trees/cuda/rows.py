"""A shard's scores, labels and pairs, on its GPU."""

from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.losses.exact import DIGITS, carried
from spark_hist_boost.trees.cuda import card
from spark_hist_boost.trees.cuda.gradients import EXPONENT_WORDS, SUM_WORDS, deriving_kernel
from spark_hist_boost.trees.cuda.threads import first_item, item_step
from spark_hist_boost.trees.cuda.translation import on_device
from spark_hist_boost.trees.train import robust, sampling
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import IS_LOW
from spark_hist_boost.trees.train.scored_rows import ScoredRows, opening_reports

_is_kept = on_device(sampling.is_kept)


class GpuRows(ScoredRows):
    """Only the validation rows' scores come back, and the residuals of leaves to be refitted."""

    scores: Any
    gradient_pairs: Any

    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store)
        self.scores, self.gradient_pairs = map(
            cuda.device_array_like, (self.scores, self.gradient_pairs)
        )
        self._labels = cuda.to_device(store["labels"][: self.training].astype(float))
        self._weights = cuda.to_device(store["weights"] if len(store["weights"]) else np.ones(1))
        self._keys = cuda.to_device(store["row_keys"][: self.training])
        self._dither_keys = cuda.to_device(store["dither_keys"])
        self._no_keys = cuda.to_device(store["dither_keys"][:0])
        self._bag = cuda.device_array((len(self._keys), 1), np.uint8)

    def reset(self, saved: np.ndarray) -> None:
        if self.scores.size:
            self.scores.copy_to_device(self._start(slice(None)))

    def _drawn(self, rows: slice, rate: float, iteration: int) -> Any:
        """As a column of bins: 1 for the training rows that are kept."""
        card.launch(draw_bag, 1, self.training, self._keys, *self._draw(rate, iteration), self._bag)
        return self._bag

    def compute_gradients(
        self, iteration: int, scale: np.ndarray, top: float
    ) -> tuple[Message, None]:
        loss = robust.searched_loss(self._problem, iteration)
        sums = cuda.to_device(np.zeros(SUM_WORDS, np.int64))
        given = self._labels, self._weights, float(loss.shape), tuple(np.ldexp(1.0, scale[:IS_LOW]))
        dithers = self._dither_keys if scale[IS_LOW] else self._no_keys, self._turn(iteration)
        kernel = deriving_kernel(loss.__class__)  # type: ignore[arg-type]  # classes do hash
        card.launch(
            kernel, 1, self.training, self.scores, *given, *dithers, self.gradient_pairs, sums
        )
        digits, exponents = np.split(sums.copy_to_host(), [EXPONENT_WORDS])
        magnitudes = np.array([carried(own) for own in digits.reshape(-1, DIGITS)])
        return opening_reports(magnitudes, exponents.reshape(2, 4)), None

    def residuals(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        residuals, weights = (cuda.device_array(len(rows), own) for own in (np.float64, np.int64))
        given = self.scores, self._labels, self.gradient_pairs
        card.launch(gather_residuals, 1, len(rows), rows, *given, residuals, weights)
        return residuals.copy_to_host(), weights.copy_to_host()

    def _current(self, rows: slice, iteration: int) -> np.ndarray:
        outputs, count = self.scores.shape
        if not range(count)[rows]:
            return np.empty((outputs, 0))
        return np.array([self.scores[output][rows].copy_to_host() for output in range(outputs)])


@cuda.jit
def draw_bag(keys: Any, salt: np.uint64, limit: np.uint64, bag: Any) -> None:
    for row in range(first_item(), len(keys), item_step()):
        bag[row, 0] = _is_kept(keys[row], salt, limit)


@cuda.jit
def gather_residuals(
    rows: Any, scores: Any, labels: Any, gradient_pairs: Any, residuals: Any, weights: Any
) -> None:
    for place in range(first_item(), len(rows), item_step()):
        row = rows[place]
        residuals[place], weights[place] = labels[row] - scores[0, row], gradient_pairs[0, row, 1]
