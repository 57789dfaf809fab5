"""Trees as text and as a picture."""

from xml.etree import ElementTree

import numpy as np

from spark_hist_boost.trees.model.describe import debug_lines, draw, trees_table
from tests.local import fit, sample


def test_the_debug_text_nests_each_condition():
    x = np.repeat([1.0, 2.0, 4.0], [30, 30, 40])[:, None]
    trees = fit(x, np.repeat([-4.0, 0, 3], [30, 30, 40]), max_iter=1, step_size=1).trees
    assert list(debug_lines(trees)) == [
        "  Tree 0 (output 0):",
        "    If (0 <= 1.5)",
        "      Predict: -4.0",
        "    Else (0 > 1.5 or missing)",
        "      If (0 <= 3.0)",
        "        Predict: 0.0",
        "      Else (0 > 3.0 or missing)",
        "        Predict: 3.0",
    ]


def test_a_drawing_has_a_box_for_each_node_and_names_stay_text():
    name = '<b>&"\x00'
    table = trees_table(fit(*sample(), max_iter=1).learner.ensemble(), lambda _: name)
    titles = [title.text for title in ElementTree.fromstring(draw(table)).findall(".//{*}title")]
    assert len(titles) == len(table)
    assert sum(title.startswith('<b>&" ') for title in titles) == (table.feature >= 0).sum()
