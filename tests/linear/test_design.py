"""Logistic regression on strings, times and missing values, without a JVM."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

from spark_hist_boost import InputError
from spark_hist_boost.data.derived import Calendar
from spark_hist_boost.data.features import Row
from spark_hist_boost.linear import design, predictor, priors
from spark_hist_boost.linear.expansion import PERIODS, Expansion
from spark_hist_boost.linear.predictor import LinearPredictor
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.schema import CellFormat, InputSchema
from tests.linear.local import (
    features_of,
    fit_table,
    linear_sample,
    prepare_linear,
    prepare_rows,
    table_rows,
)
from tests.local import chunked, workers

CLOCK = [Calendar(3, tuple(PERIODS))]


def people(rows=1500, seed=0, classes=2):
    """Return a table with a number that has gaps, two strings and a time, and its labels."""
    rng = np.random.default_rng(seed)
    age, job, town = rng.normal(40, 10, rows), rng.integers(0, 5, rows), rng.zipf(1.6, rows)
    when = pd.Series(pd.to_datetime(1.7e9 + rng.integers(0, 4e7, rows), unit="s"))
    is_secret = rng.random(rows) < 0.2
    margin = np.where(is_secret, 1, (age - 40) / 10) + job / 2 - 1 + np.sin(town)
    margin += (when.dt.weekday > 4).to_numpy() + rng.logistic(size=rows)
    table = {
        "age": np.where(is_secret, np.nan, age),
        "job": np.take([None, "cook", "maid", "poet", "spy"], job),
        "town": [f"t{number}" for number in town],
        "when": when,
    }
    return pd.DataFrame(table), np.digitize(margin, np.linspace(0.5, 2, classes - 1))


def by_name(found, table):
    names = (
        found.expansion.name_of(s, table.columns.__getitem__, {}) for s in found.coefficients.slots
    )
    return pd.DataFrame(found.coefficients.values, list(names))


def log_loss(found, table, labels):
    (margins,) = found.scores(features_of(table))
    return np.mean(np.logaddexp(0, margins) - labels * margins)


def encoded_by_hand(table, weights):
    """Return the terms by name. The first two are not indicators."""
    known = table.age.notna()
    towns = table.town.where(table.town.map(table.town.value_counts()) > 1, "(other)")
    levels = {
        "job": table.job.fillna("(missing)"),
        "town": towns,
        "when.hour": table.when.dt.hour.astype(str),
        "when.weekday": table.when.dt.day_name().str[:3],
        "when.month": table.when.dt.month.astype(str),
    }
    numbers = {
        "age": table.age.fillna(np.average(table.age[known], weights=weights[known])),
        "when": (table.when - pd.Timestamp(0)).dt.total_seconds(),
        "age=(missing)": ~known,
    }
    dummies = pd.get_dummies(pd.DataFrame(levels), prefix_sep="=")
    return pd.concat([pd.DataFrame(numbers), dummies], axis=1).astype(float)


@pytest.mark.parametrize(("solver", "classes"), [("l-bfgs", 2), ("sgd", 2), ("l-bfgs", 3)])
def test_the_coefficients_are_the_optimum_on_columns_encoded_by_hand(solver, classes):
    table, labels = people(classes=classes)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(table))
    settings = {"solver": solver, "category_reg_param": 0.002, "tol": 1e-10, "max_iter": 900}
    found, _ = fit_table(table, labels, weights, 3, workers(2), calendars=CLOCK, **settings)

    terms = encoded_by_hand(table, weights)
    scales = np.append(terms.std()[:2], np.ones(terms.shape[1] - 2))
    x = np.column_stack([(terms - terms.mean()) / scales, np.ones(len(terms))])
    penalty, shares = np.r_[0, 0, np.full(len(scales) - 2, 0.002), 0], weights / weights.sum()
    outputs, truth = classes if classes > 2 else 1, np.eye(classes)[labels]

    def objective(flat):
        w = flat.reshape(-1, outputs)
        margins = np.pad(x @ w, ((0, 0), (classes - outputs, 0)))
        logs = margins - logsumexp(margins, axis=1, keepdims=True)
        slopes = x.T @ (shares[:, None] * (np.exp(logs) - truth))[:, -outputs:]
        value = penalty @ (w**2).sum(axis=1) / 2 - shares @ (logs * truth).sum(axis=1)
        return value, (slopes + penalty[:, None] * w).ravel()

    start, options = np.zeros(x.shape[1] * outputs), {"ftol": 0, "gtol": 1e-10}
    best = minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
    ours = by_name(found, table)
    assert sorted(ours.index) == sorted(terms.columns)
    expected = best.reshape(-1, outputs)
    np.testing.assert_allclose(ours.loc[terms.columns] * scales[:, None], expected[:-1], atol=1e-4)
    margins = found.scores(features_of(table)).T
    gaps = margins - x @ expected  # Three classes may all be shifted alike.
    np.testing.assert_allclose(gaps - (outputs > 1) * gaps.mean(), 0, atol=1e-3)


def test_rare_categories_and_ids_do_no_harm():
    def with_noise(table, labels, seed):
        rng = np.random.default_rng(seed)
        ids = [f"{seed}-{row}" for row in range(len(table))]
        return table.assign(id=ids, noise=rng.integers(0, 600, len(table)).astype(str)), labels

    (train, labels), (test, truth) = (with_noise(*people(3000, seed), seed) for seed in (0, 1))
    found, fit = fit_table(train, labels, calendars=CLOCK)
    names = by_name(found, train)
    assert fit.converged
    assert not names.index.str.startswith("id").any()
    assert names.filter(like="noise=", axis=0).abs().max(axis=None) < 0.3
    assert names.filter(like="=", axis=0).abs().max(axis=None) < 2

    clean, _ = fit_table(train.iloc[:, :4], labels, calendars=CLOCK)
    assert log_loss(found, test, truth) < log_loss(clean, test.iloc[:, :4], truth) + 0.002
    unshrunk, _ = fit_table(train, labels, calendars=CLOCK, category_reg_param=0.0)
    assert log_loss(unshrunk, test, truth) > 2 * log_loss(found, test, truth)


def test_a_category_that_separates_the_classes_stays_finite():
    table = pd.DataFrame({"side": ["left", "right"] * 500})
    found, fit = fit_table(table, np.arange(1000) % 2)
    assert fit.converged
    assert 4 < by_name(found, table).loc["side=right", 0] < 9


@pytest.mark.parametrize("spread", [0.125, 0.5, 2.0])
def test_the_prior_follows_the_true_spread_of_the_levels(spread):
    rng, count = np.random.default_rng(0), 40_000
    fine = rng.integers(0, 400, count)
    # The fine levels lie within coarse ones, whose larger effects must not be taken for theirs.
    margins = rng.normal(0, spread, 400)[fine] + np.array([-1, 1])[fine % 2]
    classes = (rng.random(count) < expit(margins)).astype(np.int32)
    ones, levels = np.ones(count, np.int64), np.column_stack([fine, fine % 2])
    sample = priors.Sample(np.arange(count, dtype=np.uint64), ones, ones * 1.0, classes, levels)
    assert 0.5 <= priors.precisions(sample, 2)[0] * spread**2 <= 2


def test_the_model_depends_on_neither_order_nor_parts_nor_the_scale_of_weights(monkeypatch):
    monkeypatch.setattr(priors, "_MOST_ROWS", 900)
    table, labels = people()
    table, labels = pd.concat([table, table[:300]]), np.append(labels, labels[:300])
    order = np.random.default_rng(0).permutation(len(table))
    fits = [
        fit_table(
            table.iloc[rows], labels[rows], weights, parts, calendars=CLOCK, tol=1e-12, max_iter=400
        )[0]
        for rows, weights, parts in [(slice(None), np.ones(1800), 1), (order, np.ones(1800), 7)]
    ]
    monkeypatch.undo()
    fits += [
        fit_table(table, labels, np.full(1800, weight), tol=1e-12, max_iter=400)[0]
        for weight in (1.0, 1e6)
    ]
    for one, other in fits[:2], fits[2:]:
        assert one.expansion.to_state() == other.expansion.to_state()
        np.testing.assert_allclose(*(f.scores(features_of(table)) for f in (one, other)), atol=1e-4)


def test_missing_rare_and_unknown_categories():
    words = ["a"] * 60 + ["b"] * 60 + [None, "", " "] * 20 + [f"rare{n}" for n in range(60)]
    labels = np.concatenate([np.arange(60) < ones for ones in (20, 40, 5, 55)])
    found, _ = fit_table(pd.DataFrame({"word": words}), labels)
    asked = {"word": ["a", " A ", None, "", "rare3", "new"]}
    a, folded, null, blank, rare, new = found.scores(features_of(asked))[0]
    assert (a, null, rare) == (folded, blank, new)
    np.testing.assert_allclose(expit([a, null, new]), [1 / 3, 1 / 12, 11 / 12], atol=0.03)

    found, _ = fit_table(
        pd.DataFrame({"word": words[:120] + ["b"] * 900}), np.resize(labels[:100], 1020)
    )
    a, b, null, new = found.scores(features_of({"word": ["a", "b", None, "new"]}))[0]
    assert null == new == pytest.approx((a + b) / 2, abs=1e-12)


def test_a_column_of_one_value_and_gaps_has_only_its_indicator():
    rng = np.random.default_rng(0)
    is_gap, weights = rng.random(300) < 0.4, rng.random(300)
    table = pd.DataFrame(
        {
            "flag": np.where(is_gap, np.nan, 0.1),
            "empty": np.nan,
            "none": pd.array([None] * 300, "string"),
        }
    )
    found, _ = fit_table(table, is_gap ^ (rng.random(300) < 0.2), weights, parts=4)
    assert list(by_name(found, table).index) == ["flag=(missing)"]


def test_later_rows_keep_the_weekly_pattern_and_the_last_level_of_the_trend():
    rng = np.random.default_rng(0)
    days = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 140, 8000), "D"))
    margins = (days - days.min()).dt.days / 70 - 1 + 1.5 * (days.dt.weekday == 6)
    labels, calendars = rng.random(8000) < expit(margins), [Calendar(0, ("weekday",))]
    found, _ = fit_table(pd.DataFrame({"day": days}), labels, calendars=calendars)
    later = {"day": pd.to_datetime(["2024-05-19", "2044-05-22", "2044-05-23"])}
    last_sunday, sunday, monday = found.scores(features_of(later))[0]
    assert sunday == last_sunday
    assert (sunday, monday) == pytest.approx((2.5, 1), abs=0.3)


def test_dense_and_sparse_vectors_with_gaps_and_codes_give_one_model():
    x, y = linear_sample(width=60)
    x[::7, 1], x[::50, 30], x[:, 40] = np.nan, np.nan, np.arange(len(x)) % 4 * (y + 1)
    scores = []
    for sparse in False, True:
        rows = chunked(x, y, sparse=sparse, parts=2)
        fit, blocks, _ = prepare_rows(rows, [40], reg_param=0.01, tol=1e-12)
        fit.train(lambda _, blocks=blocks: workers(1)(blocks))
        found = LinearPredictor(fit.expansion, fit.coefficients(), str)
        assert (fit.expansion.gaps, len(fit.expansion.vocabularies[40])) == ([1, 30], 6)
        scores.append(np.hstack([found.scores(chunk.features) for chunk in rows]))
    np.testing.assert_allclose(*scores, atol=1e-5)


def test_one_class_needs_no_coefficients():
    table, _ = people(100)
    fit, _, _ = prepare_rows(table_rows(table, np.ones(100)), [1, 2], CLOCK)
    found = LinearPredictor(fit.expansion, fit.coefficients(), str)
    assert found.contributions(features_of(table)).tolist() == [[[1000.0]]] * 100


def test_plain_numbers_take_no_further_pass(monkeypatch):
    monkeypatch.delattr(design, "_TermFinder")
    assert not prepare_linear(*linear_sample())[0].expansion


@pytest.fixture(scope="module")
def fitted():
    table, labels = people(classes=3)
    return table, fit_table(table, labels, calendars=CLOCK, max_iter=10)[0]


def test_one_row_a_saved_expansion_and_a_batch_give_the_same_bits(fitted):
    found, (table, _) = fitted[1], people(200, seed=1)
    table.loc[::9, "when"], table.loc[::11, "town"] = pd.NaT, " "
    table.loc[1::9, "when"] += pd.Timedelta(days=999)
    features = features_of(table)
    expansion = Expansion.from_state(found.expansion.to_state(), 4)
    loaded = pickle.loads(pickle.dumps(LinearPredictor(expansion, found.coefficients, str)))
    rows = (
        Row(numbers, {slot: words[n].as_py() for slot, words in features.text.items()}, False)
        for n, numbers in enumerate(features.numbers.values)
    )
    expected = found.scores(features)
    np.testing.assert_array_equal(np.hstack(list(map(loaded.row_scores, rows))), expected)
    assert found.scores(features.rows(0, 0)).shape == (3, 0)


def test_a_contribution_is_the_change_from_drawing_that_feature_from_training(fitted, monkeypatch):
    table, found = fitted
    values = found.contributions(features_of(table))
    np.testing.assert_allclose(values.sum(axis=2).T, found.scores(features_of(table)), atol=1e-9)
    for slot, name in enumerate(table):
        others = table.iloc[[5] * len(table)].assign(**{name: table[name].to_numpy()})
        change = values[5].sum(axis=1) - found.scores(features_of(others)).mean(axis=1)
        np.testing.assert_allclose(values[5, :, slot], change, atol=1e-9)
    monkeypatch.setattr(predictor, "_MOST_CONTRIBUTIONS", 100)
    with pytest.raises(InputError, match="too many for 1,500 rows"):
        found.contributions(features_of(table))


def test_too_many_categories_are_refused(monkeypatch):
    monkeypatch.setattr("spark_hist_boost.data.features.MAX_DISTINCT", 10)
    rows = table_rows({"id": list(map(str, range(30)))}, np.arange(30) % 2, parts=2)
    with pytest.raises(InputError, match=r"'f0' has over .* categories"):
        prepare_rows(rows, [0])


def test_a_model_of_a_text_file_tells_missing_from_unknown_however_the_file_is_read():
    words = ["007"] * 40 + [None] * 40 + [str(number) for number in range(100, 140)]
    labels = np.concatenate([np.arange(40) < ones for ones in (20, 4, 36)])
    found, _ = fit_table({"zip": words}, labels)
    schema = InputSchema(1, ["zip"], [0], kinds={}, cells=CellFormat(["?"]))
    classes = Classes([0.0, 1.0], [0, 1], "double", {})
    model = LinearModel(schema, classes, found.coefficients, False, found.expansion)
    scorer = model.scorer({"featuresCol": "", "featuresCols": ["zip"], "probabilityCol": "p"})
    expected = expit(found.scores(features_of({"zip": ["007", None, "999"]}))[0])
    assert len(set(expected)) == 3
    for cells in ["007", "?", "999"], [" 007", "", "999"], [7, np.nan, 999]:
        for rows in pd.DataFrame({"zip": cells}), [{"zip": cell} for cell in cells]:
            np.testing.assert_allclose(scorer.score(rows)["p"][:, 1], expected)
