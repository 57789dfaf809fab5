import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import shap
from matplotlib import pyplot
from scipy import sparse

from spark_hist_boost import InputError
from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.explaining.shap import to_shap
from spark_hist_boost.serving.links import Quantiles, Value, Values
from spark_hist_boost.serving.models import TreeModel
from spark_hist_boost.serving.schema import InputSchema, Kind
from spark_hist_boost.trees.model.ensemble import Ensemble, TreeNode
from tests.serving.explaining.samples import PARAMS, stumps

matplotlib.use("Agg")

FLAGS = pd.DataFrame({"a": [0.0, 1.0], "b": [1.0, 1.0]})


@pytest.fixture(scope="module")
def shops():
    """Return rows of a number, a string and a date, each missing in some, and a model of them."""
    rng = np.random.default_rng(0)
    days = pd.Series(pd.to_datetime(rng.integers(-3, 4, 60), unit="D")).dt.date
    frame = pd.DataFrame(
        {"x": rng.random(60), "shop": rng.choice(["a", "b", "c"], 60), "day": days}
    )
    frame = frame.mask(rng.random((60, 3)) < 0.1, None)
    schema = InputSchema(3, list(frame), [1], kinds={2: Kind.DATE})
    nodes = stumps(
        [(0, 1.0)] * 3 + [(1, 2.0)] * 3 + [(2, 4.0)] * 3, schema
    ).ensemble.nodes.to_pylist()
    on_shop = {"threshold": None, "categories": [0]}
    nodes = [TreeNode(**node | (on_shop if node["feature"] == 1 else {})) for node in nodes]
    words = {1: pa.array(["a", "b"])}
    return frame, TreeModel(schema, Value(), Ensemble.of(nodes, np.zeros(1), words))


def test_the_values_add_up_and_the_data_is_raw(shops):
    frame, model = shops
    frame, params = frame.assign(o=np.arange(60)), PARAMS | {"offsetCol": "o"}
    found = to_shap(model, params, frame[["o", "day", "shop", "x"]])
    assert (found.shape, found.feature_names) == ((60, 3), ["x", "shop", "day"])
    np.testing.assert_allclose(found[:, "shop"].values, np.where(frame.shop == "a", -3, 3))
    scores = model.scorer(params).score(frame)["prediction"]
    np.testing.assert_allclose(found.values.sum(axis=1) + found.base_values, scores)
    np.testing.assert_array_equal(found.data[:, 0].astype(float), frame.x)
    assert found.data[:, 1].tolist() == frame.shop.fillna("(missing)").tolist()
    assert list(map(str, found.data[:, 2])) == list(map(str, frame.day.fillna("(missing)")))
    assert np.nanmax(found.data[:, 2].astype(float)) == pytest.approx(1970 + 3 / 365)


PLOTS = {
    "beeswarm": (lambda e: shap.plots.beeswarm(e, show=False), "shop"),
    "bar": (lambda e: shap.plots.bar(e, show=False), "day"),
    "one row's bar": (lambda e: shap.plots.bar(e[0], show=False), "= shop"),
    "waterfall": (lambda e: shap.plots.waterfall(e[0], show=False), "1970-01-0"),
    "scatter": (
        lambda e: shap.plots.scatter(e[:, "x"], color=e[:, "shop"], show=False),
        "(missing)",
    ),
    "scatter of strings": (lambda e: shap.plots.scatter(e[:, "shop"], show=False), "(missing)"),
    "scatter of dates": (
        lambda e: shap.plots.scatter(e[:, "day"], color=e, show=False),
        "day",
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("plot", PLOTS)
def test_the_plots_of_shap_show_names_and_values(shops, plot, outputs):
    (frame, model), (draw, text) = shops, PLOTS[plot]
    if outputs == 3:
        ensemble = replace(model.ensemble, initial_scores=np.zeros(3))
        model = TreeModel(model.schema, Classes(list("pqr"), [0, 1, 2], "string", {}), ensemble)
    found = to_shap(model, PARAMS, frame)
    try:
        draw(found if outputs == 1 else found[:, :, "q"])
        ticks = (
            [*a.get_xticklabels(), *a.get_yticklabels(), a.xaxis.label] for a in pyplot.gcf().axes
        )
        assert text in " ".join(label.get_text() for labels in ticks for label in labels)
    finally:
        pyplot.close("all")


@pytest.mark.parametrize(
    ("link", "outputs", "names"),
    [
        (Classes(["n", "y"], [0, 1], "string", {}), 1, None),
        (Classes([0.0, 1.0, 2.0, 3.0], [0, 2, 3], "double", {}), 3, ["0", "2", "3"]),
        (Labels(2, ["p", "q"]), 2, ["p", "q"]),
        (Values(2), 2, ["0", "1"]),
        (Quantiles([0.1, 0.9], 0), 2, ["0.1", "0.9"]),
    ],
)
def test_several_outputs_are_the_last_axis(link, outputs, names):
    model = stumps(
        [(0, 1.0), (1, 2.0), (1, -1.0), (0, 5.0), (0, 3.0), (1, 0.5)], "ab", link, outputs
    )
    found = to_shap(model, PARAMS, FLAGS)
    scores = model.predictor.scores(model.scorer(PARAMS).local_reader.read_rows(FLAGS)).T
    scores = np.sort(scores, axis=1) if isinstance(link, Quantiles) else scores
    assert (found.shape, found.output_names) == ((2, 2, outputs) if names else (2, 2), names)
    totals = found.values.sum(axis=1) + found.base_values
    np.testing.assert_allclose(totals, scores if names else scores[:, 0])


def test_wide_rows_have_only_the_features_in_use():
    model = stumps([(5, 2.0), (10**6 - 1, 4.0)], InputSchema(10**6, [], []))
    found = to_shap(model, PARAMS, sparse.csr_matrix(([7.0], [5], [0, 1]), (1, 10**6)))
    assert found.feature_names == ["f5", "f999999"]
    np.testing.assert_allclose([found.values, found.data], [[[1, -2]], [[7, 0]]])


def test_what_is_lacking_is_named(monkeypatch):
    model = stumps([(0, 1.0)], "ab")
    with pytest.raises(InputError, match="at least one row"):
        to_shap(model, PARAMS, FLAGS[:0])
    with pytest.raises(InputError, match="Offset column 'o' is null"):
        to_shap(model, PARAMS | {"offsetCol": "o"}, FLAGS.assign(o=np.nan))
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(ImportError, match=r"spark-hist-boost\[shap\]"):
        to_shap(model, PARAMS, FLAGS)
