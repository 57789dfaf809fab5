"""The losses for a time to an event. A label is [time, event], and the event is 0 or 1.

A row without its event is *censored*: all that is known is that it lasted longer than its time.

Under `AftLoss` the time's logarithm is normal about the score. Under `CoxLoss` the score is the
logarithm of a row's *risk*, which multiplies a baseline hazard that all rows share. At each event
time, that hazard is the weight of the events over the risk of the rows that are still there. Given
the baseline, Cox's partial likelihood has the gradient of a Poisson loss, which is row by row.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial

import numpy as np

from spark_hist_boost.compiled import choose, float_bits, helper, kernel
from spark_hist_boost.losses.concordance import concordance
from spark_hist_boost.losses.elementary import exp_of, log_of, nearest_whole
from spark_hist_boost.losses.exact import DIGITS, ExactSum, from_digits
from spark_hist_boost.losses.fixed_point import scale_bits
from spark_hist_boost.losses.loss import NEGATIVE, ZERO, Derivatives, Loss, Truth
from spark_hist_boost.losses.metrics import MeanMetric, Metric, SampleMetric, Weighted, mean_sums
from spark_hist_boost.losses.normal import LOG_ROOT_TWO_PI, tail_terms
from spark_hist_boost.records import Uncached

LEAST_SCALE = 1e-3  # Times that are predicted exactly would take the scale to 0.
MOST_EVENT_TIMES = 1_000_000  # Each iteration sums 24 bytes for each of them over the workers.

_NEWTON_PASSES = 40  # at most; five are usual
_NEWTON_TOLERANCE = 1e-9  # the log likelihood, for each event, that a step must promise to gain
_PRECISION_BITS = 28  # A risk set's sum is taken once its rows have so many bits on average.
_LARGEST_SUM = Fraction(2**1000)
_ROWS_AT_ONCE = 1 << 16

# From a function of scores (rows,) and labels, to the weighted sums of the arrays that it returns.
Sums = Callable[[Callable[[np.ndarray, np.ndarray], Iterable[np.ndarray]]], list[Fraction]]


@dataclass(frozen=True)
class AftLoss(Loss):
    """The negative log likelihood of log-normal times, less a constant, times the squared `scale`.

    So an event's loss is half the squared error of its log time, and its hessian is 1.
    """

    name = "aft"
    has_link = True
    refused_labels = NEGATIVE, ZERO
    scale: float = 1.0  # the standard deviation of the log time about the score
    # A row that is censored long before its predicted time has next to no curvature. Leaves of such
    # rows would take full steps for ever, however little those gain.
    least_hessian: float = 0.0

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        _, slopes, curvatures, losses = _standardised(scores[0], labels, self.scale)
        curvatures = np.maximum(curvatures, self.least_hessian)
        return Derivatives(
            -self.scale * slopes[None], curvatures[None], self.scale * self.scale * losses
        )

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return exp_of(scores[0])

    def adapted(self, metric: Metric, *, for_trials: bool = False) -> Metric:
        """Give the loss's own metric its scale. Trials compare by ratios, so get no constant."""
        if metric is not AFT_METRIC:
            return metric
        constant = 0.0 if for_trials else LOG_ROOT_TWO_PI + log_of(np.array(self.scale)).item()
        return replace(AFT_METRIC, terms=partial(_surprises, self.scale, constant))


def _surprises(scale: float, constant: float, scores: np.ndarray, truth: Truth) -> Weighted:
    """Return the negative log likelihoods of the log times."""
    losses = _standardised(scores[0], truth.labels, scale)[-1]
    return losses + constant * truth.labels[:, 1], truth.weights


def _standardised(scores: np.ndarray, labels: np.ndarray, scale: float) -> list[np.ndarray]:
    """Return the errors in units of `scale`, and by them the loss's slope, curvature and value."""
    errors = (log_of(labels[:, 0]) - scores) / scale
    terms = tail_terms(errors)
    _replace_for_events(labels[:, 1] == 1, errors, terms[0], terms[1], terms[2])
    return [errors, *terms]


@kernel
def _replace_for_events(
    is_event: np.ndarray,
    errors: np.ndarray,
    slopes: np.ndarray,
    curvatures: np.ndarray,
    values: np.ndarray,
) -> None:
    for row in range(len(errors)):
        slopes[row] = choose(is_event[row], errors[row], slopes[row])
        curvatures[row] = choose(is_event[row], 1.0, curvatures[row])
        values[row] = choose(is_event[row], 0.5 * errors[row] * errors[row], values[row])


def fit_errors(sums: Sums, shift: float, scale: float, *, shifting: bool) -> tuple[float, float]:
    """Return the likeliest shift of some rows' scores, if `shifting`, and scale of their errors.

    Each Newton step replaces the errors z by (1 + stretch) * z - move. The likelihood is concave in
    those two, so halving a step that overshoots is enough. Some row must have its event.
    """

    def measure(shift: float, scale: float) -> list[float]:
        events, *totals = sums(partial(_error_terms, shift, scale))
        loss, *others = (float(min(max(s / events, -_LARGEST_SUM), _LARGEST_SUM)) for s in totals)
        return [loss + log_of(np.array(scale)).item(), *others]

    current, share = measure(shift, scale), 1.0
    for _ in range(_NEWTON_PASSES):
        loss, slope, slope_z, curvature, curvature_z, curvature_zz = current
        pull, lever = (slope / curvature, curvature_z / curvature) if shifting else (0.0, 0.0)
        gradient = slope_z - 1.0 - pull * curvature_z
        stretch = -gradient / max(curvature_zz + 1.0 - lever * curvature_z, 1.0)
        stretch = min(max(stretch, -0.9), scale / LEAST_SCALE - 1.0)
        if not share * (pull * slope - gradient * stretch) > _NEWTON_TOLERANCE:
            break
        new_scale = scale / (1.0 + share * stretch)
        new_shift = shift + share * (pull + lever * stretch) * new_scale
        if (tried := measure(new_shift, new_scale))[0] < loss:
            shift, scale, current, share = new_shift, new_scale, tried, 1.0
        else:
            share /= 2
    return shift, scale


def _error_terms(
    shift: float, scale: float, scores: np.ndarray, labels: np.ndarray
) -> list[np.ndarray]:
    z, slopes, curvatures, losses = _standardised(scores + shift, labels, scale)
    levers = curvatures * z
    return [labels[:, 1], losses, slopes, slopes * z, curvatures, levers, levers * z]


@dataclass(frozen=True, eq=False)
class EventTimes(Uncached):
    """The distinct times at which the training rows have events, ascending."""

    times: np.ndarray

    def reached(self, times: np.ndarray) -> np.ndarray:
        """Return how many event times each of these has reached, and so was at risk for."""
        return _count_reached(times + 0.0, self.times, *self._guide)

    @cached_property
    def _guide(self) -> tuple[np.ndarray, int, int]:
        """Cut the times' bits into equal cells, so that few times are left to search in each."""
        bits = (self.times + 0.0).view(np.int64)
        low, high = (int(bits[min(1, len(bits) - 1)]), int(bits[-1]))  # The first may be 0.
        shift = ((high - low) // (4 * len(bits))).bit_length()
        cells = np.maximum(bits - low, 0) >> shift
        return cells.searchsorted(np.arange(cells[-1] + 2)), low, shift


@helper
def _search(times: np.ndarray, time: float, start: int, stop: int) -> int:
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if times[middle] <= time else (start, middle)
    return start


@kernel
def _count_reached(
    given: np.ndarray, times: np.ndarray, guide: np.ndarray, low: int, shift: int
) -> np.ndarray:
    counts = np.empty(len(given), np.int64)
    for row in range(len(given)):
        cell = min(max(float_bits(given[row]) - low, 0) >> shift, len(guide) - 2)
        counts[row] = _search(times, given[row], guide[cell], guide[cell + 1])
    return counts


@dataclass(frozen=True, eq=False)
class HazardLoss(Loss):
    """Cox's loss under a given baseline, which has a hazard for each event time.

    The hessian is the row's expected events. That is an upper bound, since it holds the baseline
    still. Under Breslow's baseline for the scores, the losses add up to the negative partial log
    likelihood, less that of a perfect model.
    """

    name = "cox"
    has_link = True
    refused_labels = (NEGATIVE,)
    event_times: EventTimes
    # (2, times + 1): by the event times reached, their total hazard, and the last one's logarithm.
    baseline: np.ndarray

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        reached, events = self.event_times.reached(labels[:, 0]), labels[:, 1]
        cumulative, logarithms = self.baseline
        expected = exp_of(scores) * cumulative.take(reached)
        losses = expected[0] - events * (1.0 + scores[0] + logarithms.take(reached))
        return Derivatives(expected - events, expected, np.maximum(losses, 0.0))

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return exp_of(scores[0])


class CoxLoss(HazardLoss):
    """Cox's loss, whose baseline follows from all rows' current scores, with Breslow's ties.

    Its own `baseline` is that at the start of the fit, for whatever must work row by row.
    """

    @property
    def rowwise(self) -> Loss:
        return self.at(self.baseline)

    def at(self, state: np.ndarray) -> Loss:
        return HazardLoss(self.event_times, state)

    def adapted(self, metric: Metric, *, for_trials: bool = False) -> Metric:
        is_own = metric is COX_METRIC and for_trials
        return replace(COX_METRIC, function=_perplexity) if is_own else metric

    def pool(self, ask: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        hazards = np.append(0.0, self._hazards(ask))
        return np.array([hazards.cumsum(), log_of(hazards)])

    def _hazards(self, ask: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the hazard at each event time.

        Risks are summed as integers, at a scale that suits their total. Late risk sets can be too
        small for that scale, and are then summed again at their own.
        """
        risk, weight = map(from_digits, ask(np.empty(0, np.int64)).reshape(2, DIGITS))
        hazards, first = np.full(len(self.event_times.times), np.inf), 0
        if not 0 < risk < _LARGEST_SUM:  # The booster reports that the gradients overflow.
            return hazards
        risk_bits, weight_bits = scale_bits(risk), scale_bits(weight)
        while first < len(hazards):
            events, *exits = ask(np.array([first, risk_bits, weight_bits])).reshape(3, -1)
            risks, rows = (amounts[::-1].cumsum()[::-1] for amounts in exits)
            ratios = events / np.maximum(risks, 1)
            hazards[first:] = np.ldexp(ratios, risk_bits - weight_bits)
            coarse = np.flatnonzero((risks >> _PRECISION_BITS < rows) & (events > 0))
            if not len(coarse):
                break
            most = int(risks[coarse[0]] + rows[coarse[0]])  # Rounding took under a unit a row.
            if (finer := scale_bits(most / Fraction(2) ** risk_bits)) <= risk_bits:
                break
            first, risk_bits = first + int(coarse[0]), finer
        return hazards

    def pooled_sums(self, question: np.ndarray, scores: np.ndarray, truth: Truth) -> np.ndarray:
        """Return the digits of the total risk and weight, or else sums by event time.

        The question is then the first event time's index, and the scales of the risks and weights.
        The sums are the events' weight, and the risk and count of the rows that reach no later one.
        """
        if not len(question):
            totals = ExactSum(), ExactSum()
            for _, risks, weights in _weighted_risks(scores, truth):
                totals[0].add(risks)
                totals[1].add(weights)
            return np.concatenate([total.digits() for total in totals])
        first, risk_bits, weight_bits = question.tolist()
        sums = np.zeros((3, len(self.event_times.times) - first), np.int64)
        factors = math.ldexp(1.0, risk_bits), math.ldexp(1.0, weight_bits)
        for labels, risks, weights in _weighted_risks(scores, truth):
            lasts = self.event_times.reached(labels[:, 0]) - 1 - first
            _add_exits(lasts, labels[:, 1] == 1, risks, weights, *factors, sums)
        return sums.reshape(-1)


def _weighted_risks(scores: np.ndarray, truth: Truth) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the labels, weighted risks and weights of a few rows at a time."""
    for start in range(0, scores.shape[1], _ROWS_AT_ONCE):
        labels, weights, _ = truth.rows(start, start + _ROWS_AT_ONCE)
        weights = np.array(weights, float) if len(weights) else np.ones(len(labels))
        with np.errstate(over="ignore", invalid="ignore"):
            risks = exp_of(scores[0, start : start + _ROWS_AT_ONCE]) * weights
        yield labels, risks, weights


@kernel
def _add_exits(
    lasts: np.ndarray,
    is_event: np.ndarray,
    risks: np.ndarray,
    weights: np.ndarray,
    risk_factor: float,
    weight_factor: float,
    sums: np.ndarray,
) -> None:
    for row, last in enumerate(lasts):
        if last >= 0:
            sums[0, last] += is_event[row] * max(nearest_whole(weights[row] * weight_factor), 1)
            sums[1, last] += nearest_whole(risks[row] * risk_factor)
            sums[2, last] += 1


def breslow(event_times: np.ndarray, ask: Callable[[CoxLoss, np.ndarray], np.ndarray]) -> CoxLoss:
    """Return the loss of rows with these event times. `ask` gives its `pooled_sums` of them all."""
    loss = CoxLoss(EventTimes(event_times), np.empty(0))
    return CoxLoss(loss.event_times, loss.pool(partial(ask, loss)))


def _partial_loss(risks: np.ndarray, truth: Truth) -> float:
    """Return Cox's mean loss, with risk sets of these rows alone."""
    scores, (times, events) = log_of(risks)[None], truth.labels.T
    if not events.any():
        return 0.0
    loss = breslow(np.unique(times[events == 1]), lambda of, q: of.pooled_sums(q, scores, truth))
    with np.errstate(all="ignore"):
        total, weight = mean_sums(loss.derivatives(scores, truth.labels).losses, truth.weights)
    return float(min(total / weight, _LARGEST_SUM))


def _perplexity(risks: np.ndarray, truth: Truth) -> float:
    """Return exp(loss for each event). The loss grows with the rows, but ratios of this do not."""
    events, weight = mean_sums(truth.labels[:, 1], truth.weights)
    loss = _partial_loss(risks, truth) * float(weight / events) if events else 0.0
    return exp_of(np.array(min(loss, 700.0))).item()


def _concordance_of_risks(risks: np.ndarray, truth: Truth) -> float:
    return concordance(-risks, truth)


AFT_METRIC = MeanMetric(AftLoss.name, partial(_surprises, 1.0, LOG_ROOT_TWO_PI), "scores")
COX_METRIC = SampleMetric(CoxLoss.name, _partial_loss)
# The metrics that suit each loss, with its own first.
SURVIVAL_METRICS: dict[str, list[Metric]] = {
    AftLoss.name: [AFT_METRIC, SampleMetric("concordance", concordance, True)],
    CoxLoss.name: [COX_METRIC, SampleMetric("concordance", _concordance_of_risks, True)],
}
