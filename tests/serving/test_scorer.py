"""The scorer gives the same outputs for a frame, a row and an Arrow batch, without Spark."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.links import Value
from spark_hist_boost.serving.local import LocalReader
from spark_hist_boost.serving.schema import InputColumn, Inputs, InputSchema, Kind
from spark_hist_boost.serving.scorer import Scorer

READER = FeatureReader(InputSchema(1, ["x"], []))
CONVERSION = READER.conversion(Inputs([InputColumn("x", Kind.NUMBER, "double")], "x"))
ROWS = pd.DataFrame({"x": [-1.0, 0.5, 2.0], "base": [1.0, 0.0, -2.0]})


def scorer_of(link, **fields):
    """Return a scorer whose raw score is the feature `x`."""
    return Scorer(LocalReader(READER), link, lambda features: features.numbers.values.T, **fields)


def test_a_class_is_chosen_by_its_threshold_on_every_path():
    classes = Classes(["no", "unseen", "yes"], [0, 2], "string", {})
    scorer = scorer_of(classes.given({"thresholds": [0.3, 1.0, 0.7]}))
    outputs, batch = scorer.score(ROWS), scorer.score_batch(CONVERSION, [pa.array(ROWS.x)])
    np.testing.assert_allclose(outputs["probability"][:, 2], 1 / (1 + np.exp(-ROWS.x)))
    assert outputs["predictedLabel"].tolist() == ["no", "no", "yes"]
    assert outputs["prediction"].tolist() == batch["predictedLabel"].to_pylist() == [0, 0, 2]
    for name in "rawPrediction", "probability":
        by_row = [scorer.score_row([x], name).tolist() for x in ROWS.x]
        assert outputs[name].tolist() == batch[name].field("values").to_pylist() == by_row


def test_the_offset_is_added_before_the_link():
    scorer = scorer_of(Value("poisson"), offset_column="base")
    found = scorer.score(ROWS)["prediction"]
    np.testing.assert_allclose(found, np.exp(ROWS.x + ROWS.base))
    batch = scorer.score_batch(CONVERSION, [pa.array(ROWS.x), pa.array(ROWS.base)])
    assert batch["prediction"].to_pylist() == found.tolist()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[["x"]], "no column 'base'"),
        (ROWS.assign(base="1"), "'base' is a string, not numeric"),
        (ROWS.assign(base=np.inf), "'base' is null, NaN or infinite"),
    ],
)
def test_a_bad_offset_column_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        scorer_of(Value(), offset_column="base").score(rows)
