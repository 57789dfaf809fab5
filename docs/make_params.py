"""Writes params.md from the params' declarations: `python docs/make_params.py`."""

from pathlib import Path

import spark_hist_boost
from spark_hist_boost import ps

PAGE = Path(__file__).with_name("params.md")
TREES = [
    "HistBoostClassifier",
    "HistBoostRegressor",
    "HistBoostRanker",
    "HistBoostSurvivalRegressor",
]
OTHERS = ["FetchPushLogisticRegression", "HistBoostEvaluator"]
HEAD = """# Params

Each param is a keyword argument, and has a getter and a setter. A star marks those that a fitted
model can change too. `explainParams()` and `help()` show the same texts.
In [automatic mode](automatic.md), a fit chooses some of the trees' params itself.

`docs/make_params.py` writes this page from the code.
"""


def rows_of(stage: type) -> list[str]:
    """Return a table row for each of a stage's params."""
    rows = []
    for param in stage._declared_params():
        star = " *" if param.scoring else ""
        default = "" if param.default in (None, "") else f"`{param.default}`"
        rows.append(f"| `{param.name}`{star} | {default} | {param.doc} |")
    return rows


def section(title: str, rows: list[str]) -> str:
    return "\n".join(
        ["", f"## {title}", "", "| param | default | meaning |", "|---|---|---|", *rows, ""]
    )


def page() -> str:
    trees = {name: rows_of(getattr(spark_hist_boost, name)) for name in TREES}
    shared = [row for row in trees[TREES[0]] if all(row in rows for rows in trees.values())]
    sections = {"All tree estimators": shared}
    sections |= {name: [row for row in rows if row not in shared] for name, rows in trees.items()}
    sections |= {name: rows_of(getattr(spark_hist_boost, name)) for name in OTHERS}
    sections["ps.ParameterServer"] = rows_of(ps.ParameterServer)
    return HEAD + "".join(section(title, rows) for title, rows in sections.items())


if __name__ == "__main__":
    PAGE.write_text(page())
