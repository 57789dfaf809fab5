"""Who runs against whom, on which workload."""

from benchmarks import contenders as c
from benchmarks.settings import BEST_FIRST, DEPTH_SIX, EVERY_COLUMN, EXACT

RACES: dict[str, dict[str, c.Contender]] = {
    "dense": {
        "resident": c.HistBoost("dense", BEST_FIRST, "resident"),
        "xgboost.spark": c.XGBoostSpark("dense", BEST_FIRST),
        "lightgbm": c.LightGBM("dense", BEST_FIRST),
        "lightgbm-quantised": c.QuantisedLightGBM("dense", BEST_FIRST),
        "xgboost": c.XGBoost("dense", BEST_FIRST),
        "jobs": c.HistBoost("dense", DEPTH_SIX, "jobs"),
        "mllib": c.MLlib("dense", DEPTH_SIX),
    },
    "wide": {
        "text": c.HistBoost("text", BEST_FIRST, "resident"),
        "text-voting": c.HistBoost("text", BEST_FIRST, "resident", treeLearner="voting"),
        "text-lightgbm": c.LightGBMByColumn("text", BEST_FIRST),
        "clicks": c.HistBoost("clicks", BEST_FIRST, "resident"),
        "clicks-xgboost": c.XGBoostOnUsableColumns("clicks", BEST_FIRST),
        "all-clicks": c.HistBoost("clicks", EVERY_COLUMN, "resident"),
        "all-clicks-xgboost": c.XGBoostOnUsableColumns("clicks", EVERY_COLUMN),
    },
    "scale": {
        "once": c.HistBoost("dense", BEST_FIRST, "resident"),
        "tenfold": c.Tenfold("dense", BEST_FIRST, "resident"),
    },
    "exact": {"exact": c.Exact("dense", EXACT), "exact-xgboost": c.XGBoostExact("dense", EXACT)},
    "logistic": {
        **{f"{name}-lbfgs": c.FetchPush(name) for name in ("dense", "text", "clicks")},
        **{f"{name}-mllib": c.MLlibLogistic(name) for name in ("dense", "text", "clicks")},
        **{f"{name}-sgd": c.FetchPush(name, solver="sgd") for name in ("dense", "text", "clicks")},
        "clicks-lbfgs-widened": c.Widened("clicks"),
    },
}
CONTENDERS = {name: contender for race in RACES.values() for name, contender in race.items()}
