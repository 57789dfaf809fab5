"""Our exports, loaded into LightGBM and XGBoost."""

import lightgbm
import numpy as np
import xgboost

CITIES = ["Bern", "Köln", "Paris", "Zürich"]
SPELLINGS = [
    *CITIES,
    "",
    " a b",
    "a,b",
    'q"',
    "[x]",
    "a:b",
    "\\u00e9",
    "é",
    "東京",
    "大阪",
    "🙂",
    "7",
]


def predictions(model, rows):
    scored = model.scoreLocal(rows)
    return scored.get("probability", scored["prediction"])


def as_lightgbm(model, **arguments):
    return lightgbm.Booster(model_str=model.toLightGBM(**arguments))


def as_xgboost(model, **arguments):
    return xgboost.Booster(
        {"nthread": 1}, model_file=bytearray(model.toXGBoost(**arguments), "utf-8")
    )


def assert_predicts(found, expected, tolerance=1e-5):
    """Compare with a library's `predict`, which gives only the second of two probabilities."""
    expected = expected[:, 1] if found.ndim < expected.ndim else expected
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def assert_exports_agree(model, rows, accept=(), missing=None):
    expected, given = predictions(model, rows), model.toExportInput(rows, missing=missing)
    assert_predicts(as_lightgbm(model, accept=accept).predict(given, num_threads=1), expected, 1e-9)
    booster = as_xgboost(model, accept=accept, missing=missing)
    assert_predicts(
        booster.predict(xgboost.DMatrix(given, enable_categorical=True, nthread=1)), expected
    )
    assert_predicts(booster.inplace_predict(given), expected)
