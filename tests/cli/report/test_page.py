"""What the page says for each task, from made-up rows."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from spark_hist_boost.cli.report.baseline import Baseline
from spark_hist_boost.cli.report.comparison import Comparison
from spark_hist_boost.cli.report.markup import number, percent
from spark_hist_boost.cli.report.orders import kaplan_meier
from spark_hist_boost.cli.report.sample import Sample, Task
from tests.cli.report.examples import HOSTILE, TASKS, answer_of, comparison, page, text_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def parsed(html):
    body = html[html.index("<body>") : html.index("</html>")]
    return ElementTree.fromstring(body.replace("<wbr>", ""))


def table_under(html, title):
    figure = next(one for one in parsed(html).iter("figure") if one.findtext(".//h3") == title)
    return [[" ".join(cell.itertext()) for cell in row] for row in figure.findall(".//tbody/tr")]


@pytest.mark.parametrize("example", TASKS)
def test_the_answer_has_three_sentences_and_bad_news_comes_first(example):
    good, bad = (answer_of(page(comparison(example, 600, skill=skill))) for skill in (1, 0))
    assert re.fullmatch(r"This model .*day\.csv\. It learnt .*\. It does better than .*\.", good)
    assert re.match(r"This model (does worse|is no better|is not clearly better) than", bad)
    for answer in good, bad:
        assert answer.count(". ") == 2
        assert "95% interval" in answer
        assert (
            "2,000 rows, and was tested on the 600 latest, those with plan from 2024-03-01."
            in answer
        )


def test_the_answer_gives_the_gain_and_the_constants_accuracy():
    test = comparison("binary")
    loss, (_, low, high) = (
        test.of_model["logloss"] / test.of_constant["logloss"],
        test.gain("logloss"),
    )
    answer = answer_of(page(test))
    assert f"{percent(1 - loss)} lower (95% interval: {percent(low)} to {percent(high)})" in answer
    assert f"the constant gets {percent(test.of_constant['accuracy'])}" in answer


def test_a_model_that_ranks_well_with_bad_probabilities_is_told_so():
    test = comparison("binary")
    shifted = test.rows.outputs["probability"][:, 1] / 10
    test.rows.outputs["probability"] = np.column_stack([1 - shifted, shifted])
    answer = answer_of(page(Comparison(test.task, test.rows, test.baseline)))
    assert re.match(
        r"This model does worse .* higher .*though it does rank the rows better", answer
    )


def test_rounding_does_not_make_a_constant_better_than_itself():
    test = comparison("amount", 300)
    test.rows.labels[:] += 5
    test.rows.outputs["prediction"] = test.constant("rmse")["prediction"] + 1e-9
    answer = answer_of(page(Comparison(test.task, test.rows, test.baseline)))
    assert answer.startswith("This model is no better than a constant guess: its RMSE is the same.")


def test_a_survival_model_with_offsets_has_to_beat_those():
    test = comparison("aft", 300)
    rows = replace(test.rows, offsets=np.log(test.rows.outputs["prediction"]))
    text = text_of(page(Comparison(test.task, rows, test.baseline)))
    assert "is no better than the offsets alone" in text
    assert "random order" not in text


def test_errors_are_shown_only_where_the_prediction_is_the_median():
    test = comparison("quantiles", 300)
    assert "How large the errors are" in page(test)
    test.rows.outputs["prediction"] = test.rows.outputs["quantiles"][:, 2]
    assert "How large the errors are" not in page(test)


def test_one_useless_target_is_named_first():
    test = comparison("targets")
    test.rows.outputs["prediction"][:, 1] = 0
    assert answer_of(page(test)).startswith(
        "This model is not clearly better than a constant guess for shop:"
    )


def test_the_matrix_and_the_thresholds_agree_with_scikit_learn():
    test = comparison("binary")
    html, labels, outputs = page(test), test.rows.labels, test.rows.outputs
    counts = [
        [int(x.split()[0].replace(",", "")) for x in row[1:]]
        for row in table_under(html, "Confusion matrix")
    ]
    assert counts == metrics.confusion_matrix(labels, outputs["prediction"]).tolist()
    lines = table_under(html, "Choosing a threshold")
    assert len(lines) >= 8
    for threshold, *cells, lift in lines:
        flagged = outputs["probability"][:, 1] >= float(threshold)
        precision, recall = (
            metrics.precision_score(labels, flagged),
            metrics.recall_score(labels, flagged),
        )
        assert cells == list(map(percent, (flagged.mean(), precision, recall)))
        assert lift[:-1] == number(precision / labels.mean())


def test_each_class_agrees_with_scikit_learn():
    test = comparison("many classes")
    precisions, recalls, *_ = metrics.precision_recall_fscore_support(
        test.rows.labels, test.rows.outputs["prediction"]
    )
    expected = [
        [percent(one), percent(other)] for one, other in zip(precisions, recalls, strict=True)
    ]
    assert [row[2:4] for row in table_under(page(test), "Each class")] == expected


def test_errors_and_coverage_are_those_of_the_rows():
    test = comparison("interval", 1001)
    html, rows = page(test), test.rows
    median = np.median(np.abs(rows.labels - rows.outputs["prediction"]))
    assert table_under(html, "How large the errors are")[1][:2] == ["50% of rows", number(median)]
    assert f"They hold {percent(test.of_model['coverage'])} of the actual values" in text_of(html)
    assert "in line with the promised 80%" in text_of(html)
    rows.outputs["interval"] /= 2
    assert "less than the promised 80%" in text_of(page(test))


def test_the_survival_curve_is_kaplan_and_meiers():
    times, alive = kaplan_meier(np.array([1.0, 2, 2, 3, 4]), np.array([1, 1, 0, 0, 1]), np.ones(5))
    assert list(times) == [0, 1, 2, 3, 4]
    assert alive == pytest.approx([1, 0.8, 0.6, 0.6, 0])


@pytest.mark.parametrize("example", ["aft", "cox"])
def test_the_groups_of_higher_risk_have_their_events_sooner(example):
    medians = [
        float(row[3])
        for row in table_under(page(comparison(example)), "What happened in each group")
    ]
    assert medians == sorted(medians, reverse=True)
    assert len(medians) == 4


def test_the_best_row_of_a_query_is_found_where_it_lies():
    task, labels = Task("ranking", "ndcg@10"), np.array([2.0, 0, 0, 0, 0, 1, 1, 0, 3, 3])
    outputs = {"prediction": -np.arange(10.0)}
    rows = Sample(labels, np.ones(10), outputs, queries=np.array([0, 4, 8, 10]))
    html = page(Comparison(task, rows, Baseline(task, rows)))
    assert table_under(html, "How soon the best row comes") == [
        ["First place", "50.0%", "37.5%"],
        ["First 3", "100%", "87.5%"],
    ]


def test_a_feature_that_harms_is_named():
    assert "the model is harmed by visits_2." in text_of(page(comparison("amount", 300)))


def test_the_noisier_shop_is_the_worst_segment():
    assert table_under(page(comparison("amount")), "The worst segments")[0][0].split() == [
        "shop",
        "day",
    ]


@pytest.mark.parametrize("example", TASKS)
def test_names_stay_text(example):
    html = page(comparison(example, 300, names=HOSTILE), HOSTILE)
    assert not re.search("<(script|img|link)|https?:|\x00|\u202e", html)
    assert html.count("</style>") == html.count("</title>") == 1
    text = "".join(parsed(html).itertext())
    assert all(name in text for name in HOSTILE if name.isprintable())


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(TASKS)),
    st.sampled_from([1, 2, 3, 25, 70]),
    st.sampled_from([1e-12, 1.0, 1e18]),
    st.sets(st.sampled_from(["labels", "outputs", "times", "perfect"])),
)
def test_any_rows_give_a_page_without_nan(example, size, scale, flat):
    test = comparison(example, size, scale=scale)
    rows, first = test.rows, np.zeros(size, int)
    if "labels" in flat:
        rows = replace(
            rows, labels=rows.labels[first], events=None if rows.events is None else 0 * rows.events
        )
    if "outputs" in flat:
        rows = replace(rows, outputs={name: values[first] for name, values in rows.outputs.items()})
    if "times" in flat:
        rows = replace(rows, times=rows.times.where(np.arange(size) % 2 == 1))
    if "perfect" in flat:
        rows.outputs["prediction"] = rows.labels
    html = page(Comparison(test.task, rows, Baseline(test.task, rows)))
    assert parsed(html).find("footer") is not None
    assert not re.search(r"\b(nan|inf|NaT|None)\b", html)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.778553, "0.779"),
        (0.5, "0.500"),
        (123456, "123,000"),
        (99.96, "100"),
        (0, "0"),
        (-0.000123456, "\u22120.000123"),
        (2.5e12, "2.50e12"),
    ],
)
def test_numbers_have_three_significant_digits(value, text):
    assert number(value) == text
