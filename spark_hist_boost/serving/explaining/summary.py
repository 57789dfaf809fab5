"""A model's short summary in a notebook. Names are the user's, so all text is escaped."""

from collections.abc import Iterable, Iterator
from html import escape

from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.explaining.dependence import output_names
from spark_hist_boost.serving.explaining.held_out import held_out_loss
from spark_hist_boost.serving.explaining.inputs import InputFeatures
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.links import Params, Quantiles, Values
from spark_hist_boost.serving.models import Model, TreeModel

_SHOWN = 6  # names in a list
_LONGEST = 40  # characters in a name
_SEVERAL = {Classes: "Classes", Labels: "Labels", Values: "Targets", Quantiles: "Quantiles"}


def summary_html(title: str, model: Model, params: Params) -> str:
    """Return a table of what the model predicts, from what, and how well."""
    cell = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {cell}>{escape(name)}</th><td {cell}>{escape(text)}</td></tr>"
        for name, text in _facts(model, params)
    )
    # The classes keep notebooks from reading the text between two dollar signs as mathematics.
    table = '<table class="tex2jax_ignore mathjax_ignore">'
    return f'{table}<tr><th {cell} colspan="2">{escape(title)}</th></tr>{rows}</table>'


def _facts(model: Model, params: Params) -> Iterator[tuple[str, str]]:
    inputs, schema = InputFeatures(model.reader), model.schema
    if schema.profile:  # An imported model knows nothing of its training.
        yield "Label", params["labelCol"]
        is_custom = params.get("lossType") == "custom"
        yield "Loss", "a Python function" if is_custom else held_out_loss(model, params).name
        yield "Training rows", f"{schema.profile.rows:,}"
    if names := output_names(model.link):
        yield _SEVERAL[type(model.link)], _listing(names, len(names))
    names = [inputs.slot_name(slot) for slot in range(min(schema.width, _SHOWN))]
    yield "Features", f"{schema.width:,}: {_listing(names, schema.width)}"
    if isinstance(model, LinearModel):
        yield "Coefficients", f"{int((model.coefficients.values != 0).sum()):,} that are not 0"
    if isinstance(model, TreeModel):
        yield from _of_trees(model, inputs)


def _of_trees(model: TreeModel, inputs: InputFeatures) -> Iterator[tuple[str, str]]:
    trees, nodes = len(model.ensemble.roots), len(model.ensemble.nodes)
    yield "Trees", f"{trees:,}, with {(nodes + trees) // 2:,} leaves"
    if model.band:
        yield "Intervals", f"{100 * model.band.coverage:g}% coverage"
    added = model.ensemble.iterations - model.ensemble.earlier_iterations
    for name, values in model.validation.get("values", {}).items():
        kept = values[min(added, len(values) - 1)]
        yield f"Validation {name}", f"{kept:.3g}, from {values[0]:.3g} at the start"
    gains = model.ensemble.gain_by_feature()
    if (total := sum(gains.values())) > 0:
        top = sorted(gains, key=gains.__getitem__, reverse=True)[:_SHOWN]
        shares = (f"{_short(inputs.slot_name(slot))} {gains[slot] / total:.0%}" for slot in top)
        yield "Gain in training", ", ".join(shares)


def _listing(names: Iterable[str], count: int) -> str:
    return ", ".join(map(_short, list(names)[:_SHOWN])) + (", …" if count > _SHOWN else "")


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST else f"{name[: _LONGEST - 1]}…"
