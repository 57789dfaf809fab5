"""What the docs list is what the code has."""

import re
import runpy
from dataclasses import fields

import pytest

from spark_hist_boost import HistBoostClassifier, HistBoostRanker, InputError
from spark_hist_boost.cli.options import PredictOptions, TrainOptions
from tests.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_param_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_params.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/make_params.py"


def test_every_flag_is_described():
    page = (ROOT / "docs/jobs.md").read_text() + (ROOT / "docs/files.md").read_text()
    names = {field.name for kind in (TrainOptions, PredictOptions) for field in fields(kind)}
    assert [name for name in names if f"`--{name.replace('_', '-')}" not in page] == ["grid"]


def test_the_peers_names_lead_to_ours():
    table = (ROOT / "docs/migrating.md").read_text().split("## ")[1]
    for ours, *peers in (re.findall(r"`(\w+)`", row) for row in table.splitlines() if "`" in row):
        kind = HistBoostRanker if ours == "groupCol" else HistBoostClassifier
        assert kind().hasParam(ours)
        for name in set(peers) - {ours}:
            with pytest.raises(InputError, match=f"Use '{ours}'"):
                kind(**{name: 1})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub("[`,]", "", t).lower().replace(" ", "-") for t in titles]
