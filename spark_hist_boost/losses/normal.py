"""The tail and the quantiles of the standard normal distribution, with the same bits everywhere.

All of it follows from the *hazard*: the density at z over the probability of exceeding z. Far out,
both vanish, and the hazard tends to z. So what is approximated is its *excess* over z, from which
the tail's logarithm and both its derivatives follow without cancellation.
"""

import math
from functools import cache

import numpy as np

from spark_hist_boost.compiled import choose, helper, interpreted, kernel, use_widest_vectors
from spark_hist_boost.losses.elementary import any_log, exp, log

LOG_ROOT_TWO_PI = 0.9189385332046728
_BEND = 4.0
# For x >= 0, excess(x) * (x + _BEND) is this polynomial in (x - _BEND) / (x + _BEND), to 14 digits.
# It interpolates at 24 Chebyshev points, and the highest power comes first.
_EXCESS_SERIES = (
    *(4.8611188317376884e-08, -5.758154730748813e-07, -4.3258501062037176e-08),
    *(5.552337172428697e-06, -2.8963738589122513e-06, -2.811684666836474e-05),
    *(2.6866094168557683e-05, 0.0001016056039574222, -0.00015108724827217072),
    *(-0.0002872814143784525, 0.0006658013546922561, 0.0005940270115250867),
    *(-0.002485874442278416, -0.0003733595953788336, 0.007961425277866013),
    *(-0.004488629246346234, -0.020800455752336886, 0.03165653153985306),
    *(0.03370366772968806, -0.1382244916950516, 0.0675179279211914),
    *(0.40195670381075316, -1.1822045015192741, 1.804857155915753),
)
_NEWTON_STEPS = 7  # These reach the last bit from the worst start, which is near the median.


def tail_terms(z: np.ndarray) -> np.ndarray:
    """Return (3, values): the slope, the curvature and the value of -log P(Z > z)."""
    terms = np.empty((3, len(z)))
    _fill_terms(np.ascontiguousarray(z, np.float64), terms[0], terms[1], terms[2])
    return terms


@cache
def normal_quantile(level: float) -> float:
    """Return the z below which this share lies. It runs in Python, so nothing is compiled."""
    if level == 0.5:
        return 0.0
    wanted = -interpreted(any_log)(min(level, 1.0 - level))
    z = math.sqrt(2.0 * wanted)  # This is too high, so the steps on a convex curve never overshoot.
    for _ in range(_NEWTON_STEPS):
        slope, _, value = interpreted(_tail)(z)
        z -= (value - wanted) / slope
    return z if level > 0.5 else -z


@helper
def _tail(z: float) -> tuple[float, float, float]:
    distance = abs(z)
    inverse, series = 1.0 / (distance + _BEND), 0.0
    for place in range(len(_EXCESS_SERIES)):
        series = series * ((distance - _BEND) * inverse) + _EXCESS_SERIES[place]
    excess, exponent = series * inverse, 0.5 * z * z + LOG_ROOT_TWO_PI
    mirrored, density = distance + excess, exp(-exponent)  # The first is the hazard at |z|.
    below = density / mirrored
    above = 1.0 - below
    # Both sides are computed, since a loop without branches is vectorised.
    is_high = z >= 0.0
    hazard = choose(is_high, mirrored, density / above)
    logarithm, rounded_away = log(choose(is_high, mirrored, above)), below - (1.0 - above)
    value = choose(is_high, exponent + logarithm, rounded_away - logarithm)
    return hazard, hazard * choose(is_high, excess, hazard - z), value


@kernel
def _fill_terms(
    z: np.ndarray, slopes: np.ndarray, curvatures: np.ndarray, values: np.ndarray
) -> None:
    use_widest_vectors()
    for i in range(len(z)):
        slopes[i], curvatures[i], values[i] = _tail(z[i])
