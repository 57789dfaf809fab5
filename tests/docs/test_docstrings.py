"""`help()` describes everything that users call, and its examples run."""

import ast
import doctest
import inspect
from functools import cached_property

import pytest
from pyspark.ml.param import Params

import spark_hist_boost
from spark_hist_boost import ps, serving
from tests.processes import ROOT

PUBLIC = {
    name: getattr(module, name)
    for module in (spark_hist_boost, ps, serving)
    for name in module.__all__
}
STAGES = [name for name, item in PUBLIC.items() if inspect.isclass(item) and Params in item.__mro__]


def members_of(item):
    """Yield the public methods and properties that this package defines on a class, by name."""
    for base in getattr(item, "__mro__", ()):
        if base.__module__.startswith("spark_hist_boost"):
            for name, member in vars(base).items():
                is_api = inspect.isroutine(member) or isinstance(member, property | cached_property)
                is_overridden = member is not inspect.getattr_static(item, name)
                if is_api and not is_overridden and not name.startswith("_"):
                    yield name, getattr(item, name)


def docstrings_with_examples():
    """Return each such docstring once, by name, although several classes may inherit it."""
    names = {}
    for name, item in PUBLIC.items():
        names.setdefault(item.__doc__, name)
        for member_name, member in members_of(item):
            names.setdefault(member.__doc__, f"{name}.{member_name}")
    return {name: text for text, name in names.items() if ">>>" in (text or "")}


EXAMPLES = docstrings_with_examples()


def test_every_module_has_a_docstring():
    paths = sorted(ROOT.glob("spark_hist_boost/**/*.py"))
    assert paths
    assert [path for path in paths if not ast.get_docstring(ast.parse(path.read_text()))] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_and_its_members_have_docstrings(name):
    """As in `help()`, a method that overrides one of Spark's may keep Spark's docstring."""
    assert PUBLIC[name].__doc__
    assert [key for key, member in members_of(PUBLIC[name]) if not inspect.getdoc(member)] == []


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_has_an_example(name):
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    assert ">>>" in text.partition("Examples\n--------\n")[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_prints_what_it_shows(name, spark, working_in, tmp_path):
    names = {"__name__": "__main__", "spark": spark}
    test = doctest.DocTestParser().get_doctest(EXAMPLES[name], names, name, None, None)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    runner = doctest.DocTestRunner(verbose=False, optionflags=flags)
    report = []
    with working_in(tmp_path):
        result = runner.run(test, out=report.append)
    assert not result.failed, "".join(report)
