import numba
import numpy as np

from spark_hist_boost.losses.elementary import exp, exp_of, log, log_of


@numba.njit
def exps_and_logs(exponents, positives):
    return [exp(x) for x in exponents], [log(x) for x in positives]


def test_exp_and_log_are_within_a_few_ulps_of_numpy():
    exponents = np.linspace(-707, 709, 20_001)
    positives = np.concatenate([np.exp(exponents), np.linspace(0.5, 2, 5001)])
    exps, logs = exps_and_logs(exponents, positives)
    np.testing.assert_array_max_ulp(np.array(exps), np.exp(exponents), 2)
    np.testing.assert_array_max_ulp(np.array(logs), np.log(positives), 3)


def test_exp_and_log_of_arrays():
    np.testing.assert_allclose(exp_of(np.array([-800, 0, 1, 800])), [0, 1, np.e, np.inf])
    np.testing.assert_allclose(log_of(np.array([1, np.e, 0])), [0, 1, -1022 * np.log(2)])
