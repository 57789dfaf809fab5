import sys

import pytest

from spark_hist_boost.losses.ranking import LambdaRank
from tests.local import fit, sample, wide_sample

X, Y = sample(300, classes=2)


@pytest.mark.parametrize(
    ("arrays", "params", "reason"),
    [
        ((X, Y), {"tree_learner": "column"}, "treeLearner"),
        ((X, Y), {"tree_learner": "voting"}, "treeLearner"),
        ((X, Y), {"boosting_type": "goss"}, "goss"),
        ((X, Y), {"loss": LambdaRank(5), "groups": X[:, 4].astype(int)}, "ranking"),
        (wide_sample(), {}, "sparse"),
    ],
)
def test_what_a_gpu_cannot_do_says_that_it_runs_on_the_cpu(arrays, params, reason, caplog):
    assert fit(*arrays, max_iter=1, on_gpu=True, **params).same_as(
        fit(*arrays, max_iter=1, **params)
    )
    (warning,) = caplog.messages
    assert "on the CPU" in warning
    assert reason in warning
    assert "spark_hist_boost.trees.cuda.device" not in sys.modules
