from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special, stats
from sklearn import metrics

from spark_hist_boost import InputError
from spark_hist_boost.data.derived import Calendar
from spark_hist_boost.data.zones import DAY
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.expansion import Expansion
from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.explaining import linear
from spark_hist_boost.serving.explaining.sample import Sample
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.links import Hazard, Quantiles, Times, Value, Values
from spark_hist_boost.serving.models import TreeModel
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.trees.model import swaps
from tests.local import fit, sample, wide_sample
from tests.serving.explaining.samples import PARAMS, block_of, sample_of, stumps

THREE = Classes([0.0, 1.0, 2.0], [0, 1, 2], "double", {})
TWO = Classes([0.0, 1.0], [0, 1], "double", {})


def flags(rows, seed=0, share=0.5):
    rng = np.random.default_rng(seed)
    return pd.DataFrame((rng.random((rows, 3)) < share) * 1.0, columns=list("abc")), rng


def by_name(table, column="importance"):
    return dict(zip(table.featureName, table[column], strict=True))


def rescored(model, x, donors, loss, groups=None):
    """Return each feature's rise the slow way: swap its columns, and score all rows again."""
    scorer = model.scorer(PARAMS)

    def loss_of(rows):
        return loss(scorer.raw_scores(scorer.local_reader.read_rows(rows)))

    before, rises = loss_of(x), []
    for group in groups or range(x.shape[1]):
        swapped = x.copy()
        swapped[:, group] = x[donors][:, group]
        rises.append(loss_of(swapped) - before)
    return before, rises


def measured(model, x, y, given=None, **params):
    features = model.scorer(PARAMS).local_reader.read_rows(x if given is None else given)
    block = block_of(features, label=y)
    table = Sample(model, PARAMS | params, block).importance()
    return table.sort_values("feature"), block.donors()[0]


def test_a_known_model_has_its_true_rises_and_errors():
    """With label = 3a + b, a swap of `a` costs 9 in half of the pairs, independently."""
    frame, _ = flags(40_000)
    model = stumps([(0, 3.0), (1, 1.0)], "abc")
    table = sample_of(model, frame.assign(label=3 * frame.a + frame.b)).importance()
    assert table.featureName.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(table.standardError, np.array([4.5, 0.5, 0]) / 200, rtol=0.02)
    assert (abs(table.importance - [4.5, 0.5, 0]) <= 3 * table.standardError).all()
    assert table.attrs == {"loss": "squared error", "baseLoss": 0.0, "rows": 40_000}


def test_the_standard_error_is_the_spread_over_new_rows():
    """A rare flag raises the loss of its own row and of the next, so plain errors are 30% low."""
    model, tables = stumps([(0, 3.0), (1, 0.5)], "abc"), []
    for seed in range(200):
        frame, rng = flags(600, seed, share=0.06)
        frame = frame.assign(label=3 * frame.a + rng.normal(size=600), w=rng.uniform(1, 2, 600))
        tables.append(sample_of(model, frame, seed, weightCol="w").importance())
    found = pd.concat(tables).groupby("featureName")
    reported = found.standardError.apply(lambda errors: np.sqrt((errors**2).mean()))
    np.testing.assert_allclose(reported[:2], found.importance.std()[:2], rtol=0.15)
    np.testing.assert_allclose(found.importance.mean(), [18 * 0.06 * 0.94, 0, 0], atol=0.04)


def test_weights_count_on_both_sides_of_a_swap():
    frame, _ = flags(30_000)
    frame = frame.assign(label=frame.a, w=np.where(frame.a, 1.0, 9.0))
    table = sample_of(stumps([(0, 1.0)], "abc"), frame, weightCol="w").importance()
    assert table.importance[0] == pytest.approx(2 * 0.1 * 0.9, abs=3 * table.standardError[0])
    assert table.standardError[0] < 0.003


def test_a_feature_that_harms_is_negative():
    frame, _ = flags(2000)
    found = by_name(sample_of(stumps([(0, 1.0)], "abc"), frame.assign(label=-frame.a)).importance())
    assert found["a"] == pytest.approx(-3 / 4 + 1 / 4, abs=0.1)


@pytest.mark.parametrize("leaves", [8, 300])
def test_trees_equal_scoring_again_with_derived_features_as_their_source(leaves):
    x, y = sample(1500)
    rng = np.random.default_rng(1)
    days, shops = rng.integers(0, 700, len(x)), rng.integers(0, 60, len(x))
    x = np.column_stack([x, days * DAY, shops, np.ones(len(x))])
    y += (days % 7 == 2) * 2 + rng.normal(size=60)[shops]
    settings = {"max_iter": 4, "max_leaves": leaves, "min_instances_per_node": 1}
    calendars = [Calendar(5, ("weekday", "dayOfYear"))]
    ensemble = fit(x, y, categorical=[4, 6], calendars=calendars, **settings).learner.ensemble()
    assert {one.source for one in ensemble.derived.derivations} >= {5, 6}
    model = TreeModel(InputSchema(8, [], []), Value(), ensemble)
    table, donors = measured(model, x, y)
    before, rises = rescored(model, x, donors, lambda s: metrics.mean_squared_error(y, s[0]))
    np.testing.assert_allclose(table.importance, rises, atol=1e-12)
    assert table.attrs["baseLoss"] == pytest.approx(before)
    assert table.iloc[-1].tolist() == [7, "f7", 0.0, 0.0]


@pytest.mark.parametrize("kind", ["trees", "linear"])
def test_sparse_rows_and_several_classes_equal_scoring_again(kind, monkeypatch):
    monkeypatch.setattr(linear, "_MOST_CELLS", 3000)
    monkeypatch.setattr(swaps, "_MOST_CELLS", 3 * 512 * 7)
    x, y = wide_sample(700, width=40, classes=3)
    schema = InputSchema(45, [], [])
    if kind == "trees":
        fitted = fit(x, y, classify=True, max_iter=4, min_instances_per_node=3)
        model = TreeModel(schema, THREE, fitted.learner.ensemble())
    else:
        x, slots = np.nan_to_num(x), np.arange(0, 45, 2, dtype=np.int32)
        values = np.random.default_rng(0).normal(size=(len(slots), 3))
        model = LinearModel(
            schema, THREE, Coefficients(slots, values, np.zeros(3)), True, Expansion(45)
        )
    table, donors = measured(model, x, y)
    _, rises = rescored(
        model, x, donors, lambda s: -special.log_softmax(s.T, 1)[range(700), y.astype(int)].mean()
    )
    np.testing.assert_allclose(table.importance, rises, atol=1e-12)
    assert 5 < np.count_nonzero(table.importance) < 45
    np.testing.assert_allclose(
        measured(model, x, y, sparse.csr_matrix(x))[0].importance, rises, atol=1e-12
    )


def test_a_vector_among_columns_is_one_feature_unless_its_slots_have_names():
    schema = InputSchema(5, ["x", "v", "named"], [], [0, 2, 2], vector_names={2: ["p", "q"]})
    model = stumps([(0, 1.0), (1, 2.0), (2, 3.0), (4, 0.5)], schema)
    x = np.random.default_rng(0).random((300, 5))
    y = (x > 0.5) @ [1, 2, 3, 0, 0.5]
    table, donors = measured(model, x, y)
    assert table.featureName.tolist() == ["x", "v", "named_p", "named_q"]
    _, rises = rescored(model, x, donors, lambda s: ((s - y) ** 2).mean(), [0, [1, 2], 3, 4])
    np.testing.assert_allclose(table.importance, rises)


def test_a_billion_slots_list_only_those_in_use():
    model = stumps([(5, 1.0), (10**9 - 1, 2.0)], InputSchema(10**9, [], []))
    slots = np.tile([5, 77, 10**9 - 1], 100)
    rows = sparse.csr_matrix((np.ones(300), slots, np.arange(301)), (300, 10**9))
    table, _ = measured(model, None, np.tile([1.0, 0, 2], 100), rows)
    assert table.featureName.tolist() == ["f5", "f999999999"]
    np.testing.assert_allclose(table.importance, [4 / 9, 16 / 9], rtol=0.2)


def pinball(y, scores):
    levels, quantiles = [0.1, 0.5, 0.9], np.sort(scores, axis=0)
    pairs = zip(levels, quantiles, strict=True)
    return np.mean([metrics.mean_pinball_loss(y, found, alpha=level) for level, found in pairs])


def aft(y, events, scores):
    z = (np.log(y) - scores[0]) / 0.7
    return -np.where(
        events, stats.norm.logpdf(z) - stats.norm.logpdf(0), stats.norm.logsf(z)
    ).mean()


def cox(y, events, scores):
    at_risk = y[None] >= y[:, None]
    return (events * (np.log(at_risk @ np.exp(scores[0]) / at_risk.sum(1)) - scores[0])).mean()


ROWS = 240
RNG = np.random.default_rng(0)
GRADES, EVENTS = RNG.integers(1, 5, ROWS) * 1.0, RNG.integers(0, 2, ROWS) * 1.0
PAIRS = RNG.integers(0, 2, (ROWS, 2)) * 1.0
KINDS = {
    "log loss": (TWO, 1, EVENTS, {}, lambda s: metrics.log_loss(EVENTS, special.expit(s[0]))),
    "labels": (
        *(Labels(2), 2, PAIRS, {}),
        lambda s: metrics.log_loss(PAIRS.ravel(), special.expit(s.T.ravel())),
    ),
    "targets": (Values(2), 2, PAIRS, {}, lambda s: metrics.mean_squared_error(PAIRS, s.T)),
    "absolute": (
        *(Value(), 1, GRADES, {"lossType": "absolute"}),
        lambda s: metrics.mean_absolute_error(GRADES, s[0]),
    ),
    "quantile": (
        *(Value(), 1, GRADES, {"lossType": "quantile", "alpha": 0.2}),
        lambda s: metrics.mean_pinball_loss(GRADES, s[0], alpha=0.2),
    ),
    "imported poisson": (
        *(Value("poisson"), 1, GRADES, {"lossType": "squared"}),
        lambda s: metrics.mean_poisson_deviance(GRADES, np.exp(s[0])),
    ),
    "tweedie": (
        *(Value("tweedie"), 1, GRADES, {"lossType": "tweedie", "variancePower": 1.2}),
        lambda s: metrics.mean_tweedie_deviance(GRADES, np.exp(s[0]), power=1.2),
    ),
    "quantiles": (
        Quantiles([0.1, 0.5, 0.9], 1),
        3,
        GRADES / 4,
        {},
        lambda s: pinball(GRADES / 4, s),
    ),
    "aft": (Times(0.7), 1, GRADES, {"censorCol": "event"}, lambda s: aft(GRADES, EVENTS, s)),
    "cox": (Hazard(), 1, GRADES, {"censorCol": "event"}, lambda s: cox(GRADES, EVENTS, s)),
    "ranking": (
        *(Value("ranking"), 1, GRADES, {"groupCol": "query", "metricName": "ndcg@3"}),
        lambda s: 1 - metrics.ndcg_score(2 ** GRADES.reshape(-1, 8) - 1, s.reshape(-1, 8), k=3),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_has_its_own_loss(kind):
    link, outputs, labels, params, loss = KINDS[kind]
    frame, rng = flags(ROWS, seed=1)
    x, offsets = frame.to_numpy(), rng.integers(0, 2, ROWS) / 8
    steps = [(0, 1.0), (1, -0.5), (2, 0.25), (1, 0.75), (0, -0.25), (2, 0.5)]
    model = stumps(steps, "abc", link, outputs)
    frame = frame.assign(label=list(labels), event=EVENTS, query=np.arange(ROWS) // 8, o=offsets)
    found = sample_of(model, frame, offsetCol="o", **params)
    table = found.importance().sort_values("feature")
    before, rises = rescored(model, x, found.block.donors()[0], lambda s: loss(s + offsets))
    np.testing.assert_allclose(table.importance, rises, atol=1e-9)
    assert table.attrs["baseLoss"] == pytest.approx(before)
    assert (table.standardError > 0).all()


def test_a_class_that_training_lacked_adds_no_rise():
    frame, _ = flags(400)
    model = stumps([(0, 2.0)], "abc", replace(TWO, labels=["no", "yes"]))
    table = sample_of(model, frame.assign(label="maybe")).importance()
    assert table.importance.tolist() == [0, 0, 0]
    assert table.attrs["baseLoss"] == pytest.approx(36, abs=0.1)


@pytest.mark.parametrize(
    ("link", "label", "params", "message"),
    [
        (TWO, "yes", {}, r"Label column 'label' has strings, and the classes are \[0.0, 1.0\]"),
        (Value("poisson"), -1, {}, "'label' is negative in some rows, which Poisson deviance"),
        (Value("ranking"), 0.5, {"groupCol": "a"}, "not a whole number from 0 to 31"),
        (Values(1), [[1, 2]] * 5, {}, "must have the model's 1 values in every row"),
        (Labels(1), [[2]] * 5, {}, "'label' has values other than 0 and 1"),
        (Times(1.0), 0, {"censorCol": "a"}, "'label' is 0 in some rows"),
        (Hazard(), 2, {"censorCol": "label"}, "Censor column 'label' has values other than 0"),
    ],
)
def test_a_bad_label_is_named(link, label, params, message):
    found = sample_of(stumps([(0, 1.0)], "abc", link), flags(5)[0].assign(label=label), **params)
    with pytest.raises(InputError, match=message):
        found.importance()


@pytest.mark.parametrize("steps", [[], [(0, 1.0)]])
def test_one_row_or_no_tree_gives_no_rise(steps):
    table = sample_of(stumps(steps, "abc"), flags(1)[0].assign(label=1)).importance()
    assert table.importance.tolist() == [0, 0, 0]
    assert table.standardError.isna().sum() == len(steps)
