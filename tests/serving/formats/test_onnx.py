"""ONNX Runtime gives the model's answers."""

import numpy as np
import pyarrow as pa
import pytest

from spark_hist_boost import FetchPushLogisticRegressionModel, InputError
from spark_hist_boost.data.features import to_floats
from tests.serving.formats import cases
from tests.serving.formats.cases import CASES, assert_same, make

pytestmark = pytest.mark.slow


def missing_word(model):
    """To trees, the empty string can be a category."""
    return "" if isinstance(model, FetchPushLogisticRegressionModel) else "<missing>"


def as_input(column, missing):
    column = column.combine_chunks()
    if pa.types.is_string(column.type):
        return column.fill_null(missing).to_numpy(zero_copy_only=False)[:, None]
    if pa.types.is_list(column.type):
        return to_floats(column.flatten()).reshape(len(column), -1)
    return to_floats(column)[:, None]


def score(content, rows, part=slice(None), missing=""):
    """Return the outputs by name, for some of the rows of an Arrow table."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(content, options)
    inputs = {one.name: as_input(rows[one.name], missing)[part] for one in session.get_inputs()}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_a_graph_is_valid_and_scores_any_number_of_rows_as_the_model_does(case):
    import onnx

    model, rows = make(case)
    content, expected = model.toONNX(), model.scoreLocal(rows)
    onnx.checker.check_model(content, full_check=True)
    for part in slice(None), slice(1), slice(0):
        found = score(content, rows, part, missing_word(model))
        assert_same(found, {k: v[part] for k, v in expected.items()})


def test_every_raw_column_is_an_input():
    import onnxruntime

    def inputs(case):
        session = onnxruntime.InferenceSession(make(case).model.toONNX())
        return {given.name: (given.type, given.shape) for given in session.get_inputs()}

    double = "tensor(double)"
    assert inputs(cases.text_file) == {
        "x": (double, ["N", 1]),
        "word": ("tensor(string)", ["N", 1]),
    }
    assert inputs(cases.arrays)["floats"] == (double, ["N", 3])
    assert {"unused", "exposure"} < set(inputs(cases.numbers))


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        (cases.numbers, "exposure", np.nan),
        (cases.logistic, "x", np.inf),
        (cases.logistic, "vector", [0.0, np.nan, 0.0, 0.0, 0.0, 0.0]),
    ],
)
def test_a_value_that_the_model_refuses_is_refused_by_name(case, name, value):
    model, rows = make(case)
    rows = rows.drop_columns(name)[:1].append_column(name, pa.array([value]))
    with pytest.raises(InputError, match="NaN or infinite"):
        model.scoreLocal(rows)
    with pytest.raises(Exception, match=f"'{name}' .*NaN or infinite"):
        score(model.toONNX(), rows)


def test_a_model_too_large_is_refused_with_the_limit(monkeypatch):
    monkeypatch.setattr("spark_hist_boost.serving.formats.onnx.MAX_BYTES", 2000)
    with pytest.raises(InputError, match="too large for ONNX, which holds 2,000 bytes"):
        make(cases.numbers).model.toONNX()
