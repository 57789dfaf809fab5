"""Our optimum against MLlib's, on public data."""

import numpy as np
import pytest
from pyspark.ml.classification import LogisticRegression

from benchmarks.datasets import PUBLIC
from spark_hist_boost import FetchPushLogisticRegression
from tests.frames import frame, halves, sparse_rows, vector_rows
from tests.linear.local import objective

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name", ["heart_scale", "agaricus", "higgs_sample", "sparse_text", "letter"]
)
def test_the_optimum_is_mllibs(spark, public_data, name):
    data = PUBLIC[name](public_data / name)
    x = data.features.toarray() if data.is_sparse else data.features.to_numpy(float)
    rows = frame(spark, halves((sparse_rows if data.is_sparse else vector_rows)(x, data.labels)))
    rows = rows.localCheckpoint()  # Six fits read them.
    for l1_share in (0, 0.5, 1):
        params = {"regParam": 0.01, "elasticNetParam": l1_share, "tol": 1e-12, "maxIter": 2000}
        kinds = FetchPushLogisticRegression, LogisticRegression
        models = [kind(**params).fit(rows) for kind in kinds]
        ours, theirs = (
            (m.coefficientMatrix.toArray(), m.interceptVector.toArray()) for m in models
        )
        if l1_share < 1:
            assert np.abs(ours[0] - theirs[0]).max() < 1e-4 * np.abs(theirs[0]).max()
        else:  # The optimum need not be unique.
            values = [objective(x, data.labels, *found, 0.01, 1) for found in (ours, theirs)]
            assert values[0] == pytest.approx(values[1], abs=1e-6)
