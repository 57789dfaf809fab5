"""Made-up tests of models of each task, from which pages are built without Spark."""

import re
from html import unescape

import numpy as np
import pandas as pd

from spark_hist_boost.cli.report.baseline import Baseline
from spark_hist_boost.cli.report.comparison import Comparison
from spark_hist_boost.cli.report.page import Description, Setting, render_page
from spark_hist_boost.cli.report.sample import Sample, Task

PLAIN = [
    f"{word}{suffix}"
    for suffix in ("", "_2")
    for word in ("age", "shop", "plan", "day", "zone", "visits")
]
HOSTILE = [
    '<script>alert("a")</script>',
    "customer_lifetime_value_over_the_last_twelve_months_in_euros",
    "</svg><img src=x onerror=alert(1)>",
    "W" * 90,
    "the number of days since the customer last wrote to support",
    "\u202eright to left &amp; \x00",
    "Kundenzufriedenheitsindexberechnungsgrundlage",
    "</style></title><link href=x>",
    "' onmouseover='x",
    "顧客の最後の購入からの日数と平均購入金額の比率",
    " ",
    "{0} %s {name}",
]
TASKS = {
    "binary": ("classes", 2, ["auc", "logloss", "accuracy"]),
    "three classes": ("classes", 3, ["logloss", "accuracy"]),
    "many classes": ("classes", 12, ["logloss", "accuracy"]),
    "labels": ("labels", 3, ["logloss"]),
    "amount": ("amount", 0, ["rmse", "mae"]),
    "counts": ("amount", 0, ["poisson", "rmse", "mae"]),
    "interval": ("amount", 0, ["rmse", "mae", "coverage"]),
    "quantile": ("amount", 0, ["quantile", "rmse"]),
    "quantiles": ("amount", 0, ["quantile", "rmse"]),
    "targets": ("targets", 3, ["rmse"]),
    "aft": ("survival", 0, ["concordance"]),
    "cox": ("survival", 0, ["concordance"]),
    "ranking": ("ranking", 0, ["ndcg@10", "ndcg@1"]),
}


def task_named(example, names=PLAIN):
    kind, count, metrics = TASKS[example]
    return Task(
        kind,
        "logloss" if kind == "classes" else metrics[0],
        names[:count],
        levels=[0.1, 0.5, 0.9] if example == "quantiles" else [],
        coverage=0.8 if example == "interval" else None,
        is_hazard=example == "cox",
    )


def sample(example, size, seed=0, skill=1.0, names=PLAIN, scale=1.0):
    """Return scored rows. The model knows the truth at a `skill` of 1, and nothing at 0."""
    random, task = np.random.default_rng(seed), task_named(example, names)
    signal = random.normal(size=(size, max(len(task.names), 1)))
    guess = skill * signal + (1 - abs(skill)) * random.normal(size=signal.shape)
    shop = random.choice(names[:4], size)
    noise = random.normal(size=signal.shape) * np.where(shop == names[3], 2, 1)[:, None]
    outputs, more = {}, {}
    if task.kind == "classes":
        labels = (signal + random.gumbel(size=signal.shape)).argmax(axis=1)
        odds = np.exp(guess)
        outputs = {
            "probability": odds / odds.sum(axis=1)[:, None],
            "prediction": guess.argmax(axis=1),
        }
    elif task.kind == "labels":
        labels = 1.0 * (signal + random.logistic(size=signal.shape) > 0)
        outputs = {"probability": 1 / (1 + np.exp(-guess)), "prediction": 1.0 * (guess > 0)}
    elif task.kind == "targets":
        labels, outputs = scale * (signal + noise), {"prediction": scale * guess}
    else:
        labels, predictions = (signal + noise)[:, 0], guess[:, 0]
        if example == "counts":
            labels, predictions = 1.0 * random.poisson(np.exp(signal[:, 0])), np.exp(predictions)
        elif task.kind == "survival":
            ends = random.exponential(4, size)
            more["events"] = 1.0 * (np.exp(labels) < ends)
            labels = np.minimum(np.exp(labels), ends)
            predictions = np.exp(-predictions if task.is_hazard else predictions)
        elif task.kind == "ranking":
            labels, scale = np.clip(labels.round(), 0, 4), 1.0
            more["queries"] = np.unique([0, *random.integers(size, size=size // 8), size])
        labels, outputs = scale * labels, {"prediction": scale * predictions}
        ranges = scale * (predictions[:, None] + [-1.6, 0, 1.6])
        if task.levels:
            outputs["quantiles"] = ranges
        if task.coverage:
            outputs["interval"] = ranges[:, ::2]
    days = pd.Timestamp("2024-03-01") + pd.to_timedelta(random.integers(90, size=size), "D")
    columns = {
        names[0]: np.where(signal[:, 0] > 1.5, np.nan, signal[:, 0]),
        names[1]: shop,
        names[2]: days,
    }
    times = pd.Series(days, name=names[2])
    return Sample(
        labels, np.ones(size), outputs, columns=pd.DataFrame(columns), times=times, **more
    )


def comparison(example, size=3000, seed=0, skill=1.0, names=PLAIN, scale=1.0):
    task = task_named(example, names)
    baseline = Baseline(task, sample(example, 2000, seed + 1, 1.0, names, scale))
    test = Comparison(task, sample(example, size, seed, skill, names, scale), baseline)
    with np.errstate(all="ignore"):
        for metric in TASKS[example][2]:
            parts = test.terms_by_label(metric) if task.has_several else [test.terms(metric)]
            if all(parts):
                values = np.mean([part.values() for part in parts], axis=0)[:, 0]
                test.of_model[metric], test.of_constant[metric] = values
    return test


def page(test, names=PLAIN, **more):
    """Return the whole page for a `comparison`."""
    task, steps = test.task, np.arange(21)
    importance = pd.DataFrame(
        {
            "featureName": names,
            "importance": np.linspace(0.3, -0.05, len(names)),
            "standardError": 0.01,
        }
    )
    importance.attrs = {"loss": "loss", "baseLoss": 0.5, "rows": len(test.rows)}
    outputs = [f"output_{index}" for index in range(1 if task.is_binary else len(task.names))]
    dependences = []
    for feature, values in zip(
        names,
        (np.append(steps * 1e5, np.nan), names, pd.date_range("2024", periods=9)),
        strict=False,
    ):
        curve = pd.DataFrame({"value": values})
        for place, output in enumerate(outputs or ["prediction"]):
            curve[output] = np.linspace(0.1, 0.2 + place / 20, len(curve))
        curve.attrs = {"feature": feature, "categorical": values is names}
        dependences.append(curve)
    settings = [
        Setting("maxIter", 20, "set", "The number of iterations"),
        Setting(
            "targetEncodingThreshold", 0.125, "chosen", "When categories get target statistics"
        ),
        Setting("featuresCols", names, "default", ""),
    ]
    curves = {
        task.metric: {
            "Training": (steps, 1 / (steps + 1)),
            "Validation": (steps, 1 / (steps + 1) + steps / 200),
        }
    }
    description = Description(
        task, "20 boosted trees", len(names), settings, importance, dependences, curves=curves
    )
    record = {
        "rows": {"train": 2000, "test": len(test.rows), "skipped": 3},
        "testRows": {"by": "time", "column": names[2], "from": "2024-03-01 00:00:00"},
        "label": names[4],
        "data": f"s3a://lake/{names[1]}/{names[3]}.csv",
        "leftOut": {names[0]: "dropped", names[3]: "dropped", names[6]: "read by the label"},
        "warnings": [f"{names[3]!r} may be a leak"] * (names is HOSTILE),
        "version": "1.0",
    }
    return render_page(record | more, description, test)


def text_of(html):
    """Return the words that a reader sees, with a space between cells and blocks."""
    body = re.sub("</(p|td|th|h.|text)>|<small>", " ", html.partition("<body>")[2])
    return " ".join(unescape(re.sub("<[^>]*>", "", body)).split())


def answer_of(html):
    return text_of("<body>" + re.search('<p class="answer.*?</p>', html)[0])
