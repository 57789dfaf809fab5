"""Who runs against whom, on which workload."""

from benchmarks import contenders as c
from benchmarks.settings import BEST_FIRST, DEPTH_SIX, EVERY_COLUMN, EXACT, MANY_LEAVES

NATIVE_PEERS: dict[str, type[c.Contender]] = {
    "lightgbm": c.LightGBM,
    "lightgbm-quantised": c.QuantisedLightGBM,
    "xgboost": c.XGBoost,
}
SHAPES = {
    "leaves": c.HistBoost("dense", MANY_LEAVES, "resident"),
    "classes": c.HistBoost("classes", BEST_FIRST, "resident"),
    "broad": c.HistBoost("broad", BEST_FIRST, "resident"),
    "flights": c.OnColumns("flights", BEST_FIRST, "resident", targetEncodingThreshold=0),
}


def _beside_native_peers(name: str, ours: c.Contender) -> dict[str, c.Contender]:
    peers = NATIVE_PEERS.items()
    return {
        name: ours,
        **{f"{name}-{peer}": kind(ours.workload, ours.settings) for peer, kind in peers},
    }


RACES: dict[str, dict[str, c.Contender]] = {
    "dense": {
        "resident": c.HistBoost("dense", BEST_FIRST, "resident"),
        "xgboost.spark": c.XGBoostSpark("dense", BEST_FIRST),
        **{peer: kind("dense", BEST_FIRST) for peer, kind in NATIVE_PEERS.items()},
        "jobs": c.HistBoost("dense", DEPTH_SIX, "jobs"),
        "mllib": c.MLlib("dense", DEPTH_SIX),
    },
    **{name: _beside_native_peers(name, ours) for name, ours in SHAPES.items()},
    "encoded": {"flights-encoded": c.OnColumns("flights", BEST_FIRST, "resident")},
    "small": {
        "small": c.Small("dense", BEST_FIRST, "auto"),
        "small-xgboost.spark": c.SmallXGBoostSpark("dense", BEST_FIRST),
        "few-rows": c.FewRows("dense", BEST_FIRST, "auto"),
        "few-rows-lightgbm": c.FewRowsLightGBM("dense", BEST_FIRST),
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
        "one-worker": c.HistBoost("dense", BEST_FIRST, "resident", numWorkers=1),
        "once": c.HistBoost("dense", BEST_FIRST, "resident"),
        "crowded": c.Crowded("dense", BEST_FIRST),
        "cold": c.Cold("dense", BEST_FIRST, "resident"),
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
