"""Writes params.md from the params' declarations: `python docs/make_params.py`."""

from pathlib import Path

import spark_hist_boost

PAGE = Path(__file__).with_name("params.md")
TREES = ["HistBoostClassifier", "HistBoostRegressor", "HistBoostRanker"]
HEAD = """# Params

`docs/make_params.py` writes this page from the code. A model can change the params with a star.
"""


def rows_of(stage: str) -> list[str]:
    rows = []
    for param in getattr(spark_hist_boost, stage)._settings():
        default = "" if param.default in (None, "") else f"`{param.default}`"
        rows.append(f"| `{param.name}`{' *' * param.scoring} | {default} | {param.doc} |")
    return rows


def section(title: str, rows: list[str]) -> str:
    return "\n".join(
        ["", f"## {title}", "", "| param | default | meaning |", "|---|---|---|", *rows, ""]
    )


def page() -> str:
    shared = [row for row in rows_of(TREES[0]) if all(row in rows_of(own) for own in TREES)]
    sections = [section("All three tree estimators", shared)]
    sections += [section(own, [row for row in rows_of(own) if row not in shared]) for own in TREES]
    others = ["FetchPushLogisticRegression", "HistBoostEvaluator"]
    return "".join([HEAD, *sections, *(section(own, rows_of(own)) for own in others)])


if __name__ == "__main__":
    PAGE.write_text(page())
