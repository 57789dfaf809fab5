"""A shard's scores, labels and gradient pairs, on its GPU.

One kernel turns each row's scores into integer gradients and hessians, by the CPU's own formulas.
It also sums their magnitudes exactly, because the booster chooses the integers' scale from those
sums. Each thread keeps its sums as digits in a local array, and adds them to the total at its end.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.losses import classification, elementary, fixed_point
from spark_hist_boost.losses.exact import DIGITS, carried
from spark_hist_boost.losses.regression import RegressionLoss
from spark_hist_boost.trees.cuda import device
from spark_hist_boost.trees.cuda.device import first_item, item_step
from spark_hist_boost.trees.cuda.translation import device_function, float_bits, on_device, times
from spark_hist_boost.trees.train import robust, sampling
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import IS_LOW
from spark_hist_boost.trees.train.scored_rows import ScoredRows, opening_reports

MAX_TERMS = 2**31 - 1  # of one sum, whose int64 digits gain less than 2**32 from each
EXPONENT_WORDS = 3 * DIGITS  # after the digits of the gradients, the hessians and the losses
SUM_WORDS = EXPONENT_WORDS + 8  # the last ones are as in `fixed_point.quantise`
LANES = 32  # copies of the sums: atomic adds to one address would wait for each other
# Link-time optimisation would run other code than the PTX that the tests read.
_AS_TESTED = {} if cuda.config.ENABLE_CUDASIM else {"lto": False}

_exp, _log = on_device(elementary.exp), on_device(elementary.log)
_quantised, _dither = on_device(fixed_point.quantised), on_device(fixed_point.dither)
_class_terms = on_device(classification.class_terms)
_is_kept = on_device(sampling.is_kept)


class GpuRows(ScoredRows):
    """`ScoredRows` on a GPU. Only validation scores and robust losses' residuals are downloaded."""

    scores: Any
    gradient_pairs: Any

    def __init__(self, problem: Problem, store: Store, workspace: device.Workspace) -> None:
        super().__init__(problem, store)
        self._workspace = workspace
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
        """Return the bag as a column of bins, in which the kept training rows have a 1."""
        device.launch(
            draw_bag, 1, self.training, self._keys, *self._draw(rate, iteration), self._bag
        )
        return self._bag

    def compute_gradients(
        self, iteration: int, scale: np.ndarray, top: float
    ) -> tuple[Message, None]:
        loss = robust.searched_loss(self._problem, iteration)
        sums = self._workspace.zeros("sums", (SUM_WORDS, LANES))
        given = self._labels, self._weights, float(loss.shape), tuple(np.ldexp(1.0, scale[:IS_LOW]))
        dithers = self._dither_keys if scale[IS_LOW] else self._no_keys, self._turn(iteration)
        kernel = gradient_kernel(loss.__class__)  # type: ignore[arg-type]  # classes do hash
        device.launch(
            kernel, 1, self.training, self.scores, *given, *dithers, self.gradient_pairs, sums
        )
        digits, exponents = joined_lanes(self._workspace.download(sums))
        magnitudes = np.array([carried(row) for row in digits])
        return opening_reports(magnitudes, exponents), None

    def residuals(self, output: int, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        residuals, weights = (
            cuda.device_array(len(rows), dtype) for dtype in (np.float64, np.int64)
        )
        given = self.scores, self._labels, self.gradient_pairs
        device.launch(gather_residuals, 1, len(rows), rows, *given, residuals, weights)
        return residuals.copy_to_host(), weights.copy_to_host()

    def _current(self, rows: slice, iteration: int) -> np.ndarray:
        outputs, count = self.scores.shape
        if not range(count)[rows]:
            return np.empty((outputs, 0))
        return np.array([self.scores[output][rows].copy_to_host() for output in range(outputs)])


def joined_lanes(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the digits (3, DIGITS) and exponents' words (2, 4) of `sums` (SUM_WORDS, LANES)."""
    digits, exponents = np.split(sums.sum(axis=1), [EXPONENT_WORDS])
    exponents[3::4] = sums[EXPONENT_WORDS + 3 :: 4].max(axis=1)
    return digits.reshape(-1, DIGITS), exponents.reshape(2, 4)


@device_function
def _add_magnitude(value: float, digits: Any, first: int) -> None:
    """Add |value| to a sum in `ExactSum`'s units. Its shifted mantissa spans three digits."""
    bits = float_bits(abs(value))
    exponent, mantissa = bits >> 52 & 0x7FF, bits & (1 << 52) - 1
    if exponent:
        exponent, mantissa = exponent - 1, mantissa | 1 << 52
    digit, shift = first + (exponent >> 5), exponent & 31
    digits[digit] += (mantissa & 0xFFFFFFFF >> shift) << shift
    digits[digit + 1] += mantissa >> 32 - shift & 0xFFFFFFFF
    digits[digit + 2] += mantissa >> 32 >> 32 - shift


@device_function
def _store_pair(terms: tuple, weight: float, rounding: tuple, pair: Any, digits: Any) -> None:
    """Write a row's weighted gradient and hessian to `pair`, and add them to the thread's sums.

    `rounding` has the factors of the gradient and of the hessian, and then the dither.
    """
    for lane in range(2):
        value = times(terms[lane], weight)
        pair[lane] = _quantised(value, rounding[lane], rounding[2])
        _add_magnitude(value, digits, lane * DIGITS)
        exponent = float_bits(value) >> 52 & 0x7FF
        first = EXPONENT_WORDS + 4 * lane
        digits[first] += min(exponent, 1)
        digits[first + 1] += exponent
        digits[first + 2] += exponent * exponent
        digits[first + 3] = max(digits[first + 3], exponent)


def _one_output(formula: Any) -> Any:
    @device_function
    def row_gradients(
        scores: Any,
        label: float,
        shape: float,
        weight: float,
        rounding: tuple,
        gradient_pairs: Any,
        thread_sums: Any,
    ) -> float:
        gradient, hessian, loss = formula(scores[0], label, shape)
        _store_pair((gradient, hessian), weight, rounding, gradient_pairs[0], thread_sums)
        return loss

    return row_gradients


@device_function
def _many_classes(
    scores: Any,
    label: float,
    _: float,
    weight: float,
    rounding: tuple,
    gradient_pairs: Any,
    thread_sums: Any,
) -> float:
    """Compute softmax gradients, summing in the order of `classification.softmax`."""
    peak, total = scores[0], 0.0
    for output in range(1, len(scores)):
        peak = max(peak, scores[output])
    for output in range(len(scores)):
        total += _exp(scores[output] - peak)
    for output in range(len(scores)):
        terms = _class_terms(_exp(scores[output] - peak) / total, label == output, len(scores))
        _store_pair(terms, weight, rounding, gradient_pairs[output], thread_sums)
    return peak + _log(total) - scores[int(label)]


@cache
def gradient_kernel(kind: type) -> Any:
    """Compile the kernel that computes the gradient pairs of this class of loss."""
    if issubclass(kind, RegressionLoss):
        row_gradients = _one_output(on_device(kind.formula))
    elif kind is classification.LogisticLoss:
        row_gradients = _one_output(on_device(classification.logistic_row))
    else:
        row_gradients = _many_classes

    @cuda.jit(**_AS_TESTED)
    def compute_gradients(
        scores: Any,
        labels: Any,
        weights: Any,
        shape: float,
        factors: tuple,
        keys: Any,
        turn: int,
        gradient_pairs: Any,
        sums: Any,
    ) -> None:
        """Fill the pairs of the first `len(labels)` rows. A single weight stands for all rows.

        `scores` is (outputs, rows), `gradient_pairs` is (outputs, rows, 2), and `sums` starts as
        (SUM_WORDS, LANES) zeros. Without `keys`, values are rounded to the nearest integer.
        """
        thread_sums = cuda.local.array(SUM_WORDS, np.int64)
        for word in range(SUM_WORDS):
            thread_sums[word] = 0
        for row in range(first_item(), len(labels), item_step()):
            weight = weights[min(row, len(weights) - 1)]
            rounding = factors[0], factors[1], _dither(keys[row], turn) if len(keys) else 0.0
            loss = row_gradients(
                scores[:, row],
                labels[row],
                shape,
                weight,
                rounding,
                gradient_pairs[:, row],
                thread_sums,
            )
            _add_magnitude(times(loss, weight), thread_sums, 2 * DIGITS)
        lane = cuda.threadIdx.x % LANES
        for word in range(SUM_WORDS):
            if word > EXPONENT_WORDS and (word - EXPONENT_WORDS) % 4 == 3:
                cuda.atomic.max(sums, (word, lane), thread_sums[word])
            elif thread_sums[word]:
                cuda.atomic.add(sums, (word, lane), thread_sums[word])

    return compute_gradients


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
