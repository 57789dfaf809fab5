from dataclasses import replace
from datetime import date, datetime, timedelta
from functools import reduce

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special

from spark_hist_boost import InputError
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix
from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.explaining import dependence
from spark_hist_boost.serving.explaining.dependence import Dependence, GridFinder
from spark_hist_boost.serving.explaining.inputs import InputFeatures
from spark_hist_boost.serving.links import Quantiles, Times, Value, Values
from spark_hist_boost.serving.models import TreeModel
from spark_hist_boost.serving.schema import InputSchema, Kind
from tests.local import fit, sample
from tests.serving.explaining.samples import PARAMS, block_of, sample_of, stumps

FRAME = pd.DataFrame({"a": [0.0, 1, 1, 1], "b": [0.0, 0, 0, 1], "label": 0})


def inputs_of(schema):
    return InputFeatures(FeatureReader(schema))


def grid_of(*parts, **fields):
    finder = GridFinder(inputs_of(InputSchema(1, ["x"], [], **fields)), 0)
    blocks = (block_of(Features(DenseMatrix(np.array(part, float)[:, None]))) for part in parts)
    return finder.grid(reduce(finder.merge, map(finder.summarise, blocks))).to_pylist()


def test_the_mean_is_of_the_predictions_with_weights_and_offsets():
    model = stumps([(0, np.log(2)), (1, np.log(3))], "ab", Value("poisson"))
    frame = FRAME.assign(w=[1, 1, 1, 5], o=np.log([10, 1, 1, 1]))
    table = sample_of(model, frame, weightCol="w", offsetCol="o").dependence("a")
    mean = (10 + 1 + 1 + 5 * 3) / 8
    np.testing.assert_allclose(table, [[0, mean], [1, 2 * mean]])
    assert table.attrs == {"feature": "a", "categorical": False}


@pytest.mark.parametrize(
    ("link", "outputs", "columns"),
    [
        (Classes(["n", "y"], [0, 1], "string", {}), 1, {"probability": special.expit(1)}),
        (
            *(Classes([0.0, 1.0, 2.0], [0, 2], "double", {}), 1),
            {
                "probability_0": special.expit(-1),
                "probability_1": 0,
                "probability_2": special.expit(1),
            },
        ),
        (Labels(2), 2, {"probability_0": special.expit(2), "probability_1": special.expit(-1)}),
        (Values(2, names=["p", "q"]), 2, {"prediction_p": 2, "prediction_q": -1}),
        (Quantiles([0.1, 0.5], 1), 2, {"prediction": 2, "quantile_0.1": -1, "quantile_0.5": 2}),
        (Times(1.0), 1, {"prediction": np.e}),
    ],
)
def test_each_kind_of_model_has_its_columns(link, outputs, columns):
    table = sample_of(stumps([(0, 2.0), (0, -1.0)], "ab", link, outputs), FRAME).dependence("a")
    assert table.iloc[1].to_dict() == pytest.approx({"value": 1} | columns)


@pytest.mark.parametrize("slot", [0, 3, 4])
@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix])
def test_fitted_trees_equal_scoring_changed_rows(slot, form):
    x, y = sample(500)
    ensemble = fit(x, y, categorical=[4], max_iter=4).learner.ensemble()
    scorer = TreeModel(InputSchema(5, [], []), Value(), ensemble).scorer(PARAMS)
    values, block = [1.0, 0.0, None, 3.0], block_of(scorer.local_reader.read_rows(form(x)))
    found = Dependence(scorer, slot, pa.array(values))
    table = found.table(found.summarise(block))
    changed = (np.where(np.arange(5) == slot, value, x) for value in np.array(values, float))
    expected = [scorer.score(rows)["prediction"].mean() for rows in changed]
    np.testing.assert_allclose(table.prediction, expected)
    assert np.ptp(expected) > 0.01
    parts = map(found.summarise, [block.rows(77, 500), block.rows(0, 77)])
    assert found.table(found.merge(*parts)).equals(table)


def test_the_values_are_all_or_quantiles_or_the_commonest():
    assert grid_of([3, np.nan, -0.0], [0, 3]) == [0, 3, None]
    assert grid_of(range(1, 2001)) == list(range(50, 2000, 100))
    assert grid_of([np.nan]) == [None]
    assert grid_of([7, 7, 7, 50, 50], range(100), categorical=[0]) == [
        7,
        50,
        *range(7),
        *range(8, 19),
    ]
    assert grid_of([2, 2, 0], nominal={0: ["low", "mid", "high"]}, ordinal=[0]) == [0, 2]
    mostly_zero = grid_of(np.zeros(100_000), range(1, 1001))
    assert (mostly_zero[0], len(mostly_zero)) == (0, 19)


@given(st.lists(st.floats(width=32), min_size=2, max_size=300), st.integers(1, 299))
def test_the_values_do_not_depend_on_the_parts(values, cut):
    values, cut = [*values, *np.linspace(1, 2, 200)], cut % len(values) + 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dependence, "_MOST_COUNTED", 128)
        assert grid_of(values[cut:], values[:cut]) == grid_of(values)


@pytest.mark.parametrize(("days", "period"), [(400, 7), (60, 1), (3, 1 / 24)])
def test_times_far_apart_share_their_hour_and_weekday(days, period):
    times = np.array(grid_of(np.arange(days * 24) * 3600, kinds={0: Kind.TIMESTAMP})) / 86400
    np.testing.assert_allclose(times, (np.arange(20) + 0.5) * days / 20, atol=period)
    np.testing.assert_allclose(steps := np.diff(times) / period, steps.round())


def test_many_distinct_times_keep_their_resolution():
    times = 1.7e9 + np.arange(100_000.0)
    np.testing.assert_allclose(grid_of(times[::2], times[1::2]), times[2500::5000], rtol=0, atol=9)


@pytest.mark.parametrize(
    ("kind", "given", "shown"),
    [
        (Kind.DATE, date(9999, 12, 31), datetime(9999, 12, 31)),
        (Kind.DATE, "2024-02-29", datetime(2024, 2, 29)),
        (Kind.TIMESTAMP, datetime(2024, 1, 1, 9), pd.Timestamp("2024-01-01", tz="UTC")),
        (Kind.TIMESTAMP_NTZ, np.datetime64("2024-01-01T09:00"), datetime(2024, 1, 1, 9)),
        (Kind.INTERVAL, timedelta(minutes=3), timedelta(minutes=3)),
        (Kind.BOOLEAN, True, True),
        (Kind.FLOAT, 0.1, float(np.float32(0.1))),
        (Kind.TEXT, "007", "007"),
    ],
)
def test_given_values_are_read_as_a_column_would_be(kind, given, shown):
    text, kinds = ([0], {}) if kind is Kind.TEXT else ([], {0: kind})
    inputs = inputs_of(InputSchema(1, ["x"], text, kinds=kinds, time_zone="Asia/Tokyo"))
    values = inputs.shown(0, inputs.read(0, [given, None]))
    assert values[0] == shown
    assert values.isna().tolist() == [False, True]
    assert inputs.shown(0, inputs.read(0, [None])).isna().all()


def test_bad_features_and_values_are_named():
    schema = InputSchema(
        6, ["age", "v", "n"], [], [0, 3, 2], kinds={}, vector_names={2: ["p", "q"]}
    )
    inputs = inputs_of(replace(schema, nominal={4: ["red", "blue"]}))
    assert list(map(inputs.slot_of, ["AGE", "v_2", "n_q", "n_1", np.int64(2)])) == [0, 3, 5, 5, 2]
    assert inputs.read(4, ["blue", 0]).to_pylist() == [1, 0]
    for call, message in [
        (lambda: inputs.slot_of("aeg"), "no feature 'aeg'. Did you mean 'age'"),
        (lambda: inputs.slot_of("v"), "'v' is a vector. Name one of its slots, such as 'v_0'"),
        (lambda: inputs.slot_of(6), "no feature 6: the model has 6"),
        (lambda: inputs.slot_of(["age", "v_0"]), "one feature's name or index"),
        (lambda: inputs.read(0, []), "one or more values"),
        (lambda: inputs.read(0, 20), "one or more values"),
        (lambda: inputs.read(0, ["old"]), "'age' was numeric in training, not a string"),
        (lambda: inputs.read(4, ["bleu"]), "no category 'bleu'. Did you mean 'blue'"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
