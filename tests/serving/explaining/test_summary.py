from dataclasses import replace

from spark_hist_boost.serving.explaining.summary import summary_html
from spark_hist_boost.serving.schema import InputSchema
from tests.serving.explaining.samples import PARAMS, stumps


def test_the_metric_is_that_of_the_trees_that_were_kept():
    history = {"values": {"<rmse>": [9.0, 2.0, 3.14159, 4.0]}, "best_iteration": 1}
    model = replace(stumps([(0, 1.0), (1, 1.0)], "ab"), validation=history)
    page = summary_html("Model", model, PARAMS)
    assert all(text in page for text in ["&lt;rmse&gt;", "3.14, from 9", "2, with 4 leaves"])


def test_a_wide_model_with_long_names_has_a_short_summary():
    wide = summary_html("Model", stumps([], InputSchema(10**9, [], [])), PARAMS)
    assert "1,000,000,000: f0, f1, f2, f3, f4, f5, …" in wide
    assert len(summary_html("Model", stumps([(0, 1.0)], ["x" * 5000]), PARAMS)) < 1000
