import os
import subprocess
import sys

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from pyspark.ml.linalg import SparseVector

from spark_hist_boost import HistBoostClassifier, HistBoostRegressor, InputError
from tests.frames import frame, halves, sparse_rows
from tests.local import sample

OUTPUTS = {"leafCol": "leaves", "contributionCol": "shap"}


@pytest.fixture(scope="module")
def shops():
    x, y = sample(900, classes=3)
    names = np.array(["a b", "é", 'q"', "", "x", "y", "z", "Z", None], object)
    columns = {"unused": "same", "x 0": x[:, 0], "x=1": x[:, 1], "shop": names[x[:, 4].astype(int)]}
    return pd.DataFrame(columns | {"code": x[:, 2].astype(int) - 2, "label": y + (y > 0)})


@pytest.fixture(scope="module")
def model(spark, shops):
    features = {"featuresCols": list(shops)[:-1], "categoricalFeatures": ["code"]}
    estimator = HistBoostClassifier(maxIter=3, minInstancesPerCategory=10, **features, **OUTPUTS)
    return estimator.fit(spark.createDataFrame(shops))


def test_lightgbm_reads_strings_and_agrees_on_every_output(spark, shops, model):
    assert {"shop", "code"} <= set(model.importancesToPandas().featureName)
    new = shops[:200].replace({"shop": {"x": "unseen"}})
    scored = model.transform(spark.createDataFrame(new)).toPandas()
    booster = lightgbm.Booster(model_str=model.toLightGBM())
    rows = new.drop(columns="label").astype(dict.fromkeys(["unused", "shop", "code"], "category"))
    probabilities, leaves, shap = (
        np.stack(scored[name]) for name in ["probability", "leaves", "shap"]
    )
    np.testing.assert_allclose(probabilities[:, [0, 2, 3]], booster.predict(rows), atol=1e-12)
    np.testing.assert_array_equal(leaves, booster.predict(rows, pred_leaf=True))
    by_class = shap.reshape(len(new), 4, 6)
    theirs = booster.predict(rows, pred_contrib=True).reshape(len(new), 3, 6)
    np.testing.assert_allclose(by_class[:, [0, 2, 3]], theirs, atol=1e-9)
    np.testing.assert_allclose(by_class.sum(axis=2), np.stack(scored.rawPrediction), atol=1e-12)
    assert model.predictLeaf(list(new.iloc[0])[:-1]) == scored.leaves[0]


def test_xgboost_reads_strings_too(shops, model):
    booster = xgboost.Booster(model_file=bytearray(model.toXGBoost(), "utf-8"))
    new = shops.drop(columns="label").replace({"shop": {"x": "unseen"}})
    coded = {
        name: pd.Categorical(new[name], listed).codes
        for name, listed in model.exportedCategories.items()
    }
    rows = new.assign(**{name: np.where(codes < 0, np.nan, codes) for name, codes in coded.items()})
    ours = model.scoreLocal(new)["probability"][:, [0, 2, 3]]
    np.testing.assert_allclose(booster.predict(xgboost.DMatrix(rows)), ours, atol=1e-5)


@pytest.mark.slow
def test_a_saved_model_scores_without_java(spark, shops, model, tmp_path):
    model.copy().setPredictedLabelCol("as written").save(tmp_path / "model")
    shops[::-1].iloc[:, ::-1].to_pickle(tmp_path / "rows")
    program = (
        "import pandas as pd, spark_hist_boost as s;"
        "model = s.HistBoostClassificationModel.loadLocal('model');"
        "pd.to_pickle(model.scoreLocal(pd.read_pickle('rows')), 'scored')"
    )
    without_java = {"PATH": "", "JAVA_HOME": "nowhere", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=without_java, check=True)
    expected = model.transform(spark.createDataFrame(shops[::-1])).toPandas()
    scored = pd.read_pickle(tmp_path / "scored")
    np.testing.assert_array_equal(scored.pop("as written"), expected.prediction)
    assert set(scored) == set(expected) - set(shops)
    for name, array in scored.items():
        np.testing.assert_array_equal(array, np.stack(expected[name]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.drop(columns="shop"), "lacks the features 'shop'"),
        (lambda rows: rows.assign(shop=1), "'shop' was a string in training"),
        (lambda rows: rows.assign(code="1"), "'code' was numeric in training"),
        (lambda rows: rows.assign(code=b"1"), "'code' was numeric in training"),
        (lambda rows: rows.to_numpy(), "5 features, but 'the data' has 6"),
        (lambda rows: rows.code, "an array of rows"),
    ],
)
def test_local_rows_of_another_form_are_refused(shops, model, change, message):
    with pytest.raises(InputError, match=message):
        model.scoreLocal(change(shops))


def test_pandas_own_types_read_like_plain_ones(shops, model):
    rows = shops.assign(code=shops.code.where(shops.code > -2))
    expected = model.scoreLocal(rows)["probability"]
    kinds = [{"shop": "category", "code": "category"}, {"shop": "string", "code": "Int64"}]
    for other in *map(rows.astype, kinds), rows.to_numpy()[:, :-1]:
        np.testing.assert_array_equal(model.scoreLocal(other)["probability"], expected)
    assert model.scoreLocal(rows[:0])["probability"].shape == (0, 4)


def test_wide_contributions_are_sparse(spark):
    data = frame(spark, [sparse_rows(*sample(200), spread=10**8)])
    scored = HistBoostRegressor(maxIter=2, **OUTPUTS).fit(data).transform(data)
    for row in scored.head(20):
        assert isinstance(row.shap, SparseVector)
        assert (row.shap.size, row.shap.indices[-1]) == (5 * 10**8 + 1, 5 * 10**8)
        assert row.shap.values.sum() == pytest.approx(row.prediction)


def test_two_classes_share_the_contributions_to_the_log_odds(spark):
    data = frame(spark, halves(sparse_rows(*sample(200, classes=2)))).localCheckpoint()
    scored = HistBoostClassifier(maxIter=2, contributionCol="shap").fit(data).transform(data)
    rows = scored.collect()
    sums, margins = [row.shap.values.sum() for row in rows], [row.rawPrediction[1] for row in rows]
    np.testing.assert_allclose(sums, margins, atol=1e-12)


def test_only_a_tree_that_exists_is_drawn(model):
    assert model.drawTree(8)._repr_svg_().startswith("<svg")
    with pytest.raises(InputError, match="no tree 9: the model has 9"):
        model.drawTree(9)
