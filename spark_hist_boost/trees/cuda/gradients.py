"""The kernels that turn scores into pairs of integers, and sum their magnitudes exactly."""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.losses import classification, elementary, fixed_point
from spark_hist_boost.losses.exact import DIGITS
from spark_hist_boost.losses.regression import RegressionLoss
from spark_hist_boost.trees.cuda.threads import first_item, item_step
from spark_hist_boost.trees.cuda.translation import device_function, float_bits, on_device, times

MOST_TERMS = 2**31 - 1  # of one sum, whose int64 digits gain less than 2**32 from each
EXPONENT_WORDS = 3 * DIGITS  # after the digits of the gradients, the hessians and the losses
SUM_WORDS = EXPONENT_WORDS + 8  # the last ones are as in `fixed_point.quantise`
# Link-time optimisation would run other code than the PTX that the tests read.
_AS_TESTED = {} if cuda.config.ENABLE_CUDASIM else {"lto": False}

_exp, _log = on_device(elementary.exp), on_device(elementary.log)
_quantised, _dither = on_device(fixed_point.quantised), on_device(fixed_point.dither)
_class_terms = on_device(classification.class_terms)


@device_function
def _add_magnitude(value: float, digits: Any, first: int) -> None:
    """In `ExactSum`'s units. A mantissa, shifted to its exponent, lies in three digits."""
    bits = float_bits(abs(value))
    exponent, mantissa = bits >> 52 & 0x7FF, bits & (1 << 52) - 1
    if exponent:
        exponent, mantissa = exponent - 1, mantissa | 1 << 52
    digit, shift = first + (exponent >> 5), exponent & 31
    digits[digit] += (mantissa & 0xFFFFFFFF >> shift) << shift
    digits[digit + 1] += mantissa >> 32 - shift & 0xFFFFFFFF
    digits[digit + 2] += mantissa >> 32 >> 32 - shift


@device_function
def _keep(terms: tuple, weight: float, rounding: tuple, pair: Any, digits: Any) -> None:
    """`rounding` has the factors of the gradient and of the hessian, and the dither."""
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
    def derive_row(
        scores: Any,
        label: float,
        shape: float,
        weight: float,
        rounding: tuple,
        gradient_pairs: Any,
        own: Any,
    ) -> float:
        gradient, hessian, loss = formula(scores[0], label, shape)
        _keep((gradient, hessian), weight, rounding, gradient_pairs[0], own)
        return loss

    return derive_row


@device_function
def _many_classes(
    scores: Any,
    label: float,
    _: float,
    weight: float,
    rounding: tuple,
    gradient_pairs: Any,
    own: Any,
) -> float:
    """The sums run in the order of `classification.softmax`."""
    peak, total = scores[0], 0.0
    for output in range(1, len(scores)):
        peak = max(peak, scores[output])
    for output in range(len(scores)):
        total += _exp(scores[output] - peak)
    for output in range(len(scores)):
        terms = _class_terms(_exp(scores[output] - peak) / total, label == output, len(scores))
        _keep(terms, weight, rounding, gradient_pairs[output], own)
    return peak + _log(total) - scores[int(label)]


@cache
def deriving_kernel(kind: type) -> Any:
    if issubclass(kind, RegressionLoss):
        derive_row = _one_output(on_device(kind.formula))
    elif kind is classification.LogisticLoss:
        derive_row = _one_output(on_device(classification.logistic_row))
    else:
        derive_row = _many_classes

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
        """For as many rows as there are labels. A single weight stands for all."""
        own = cuda.local.array(SUM_WORDS, np.int64)
        for word in range(SUM_WORDS):
            own[word] = 0
        for row in range(first_item(), len(labels), item_step()):
            weight = weights[min(row, len(weights) - 1)]
            rounding = factors[0], factors[1], _dither(keys[row], turn) if len(keys) else 0.0
            loss = derive_row(
                scores[:, row], labels[row], shape, weight, rounding, gradient_pairs[:, row], own
            )
            _add_magnitude(times(loss, weight), own, 2 * DIGITS)
        for word in range(SUM_WORDS):
            if word > EXPONENT_WORDS and (word - EXPONENT_WORDS) % 4 == 3:
                cuda.atomic.max(sums, word, own[word])
            elif own[word]:
                cuda.atomic.add(sums, word, own[word])

    return compute_gradients
