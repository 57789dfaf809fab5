"""`spark-hist-boost inspect`: what a saved model is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.estimators import param_values
from spark_hist_boost.cli.flags import Parser, flag
from spark_hist_boost.cli.job import exit_code_of, start_spark
from spark_hist_boost.cli.names import listing
from spark_hist_boost.cli.report.evidence import importances
from spark_hist_boost.cli.saved import load_stages
from spark_hist_boost.ml.model import Fitted


@dataclass(frozen=True)
class _Options:
    """Describe a saved model or pipeline."""

    model: str | None = flag(str, "the same as PATH", metavar="PATH")
    trees: bool = flag(bool, "print every tree", False)


def main(argv: Sequence[str], prog: str = "inspect") -> int:
    def job() -> None:
        parser = Parser(prog, _Options)
        parser.add_argument("path", metavar="PATH", nargs="?", default=None, help="the model")
        flags = vars(parser.parse_args(argv))
        path = flags["path"] or flags.get("model") or parser.error("name the model")
        for stage in load_stages(start_spark("inspect"), path):
            say(repr(stage))
            if isinstance(stage, Fitted):
                _describe(stage, flags.get("trees", False))

    return exit_code_of(job)


def _describe(model: Any, with_trees: bool) -> None:
    if hasattr(model, "classes"):
        say(f"Classes: {listing(model.classes)}")
    columns = model.getFeaturesCols() or [model.getFeaturesCol()]
    say(f"Reads: {listing(columns)}")
    if model.textFeatures:
        say(f"As text: {listing(model.textFeatures)}")
    for name, values in getattr(model, "metricHistory", {}).items():
        best = model.bestIteration
        say(f"Validation {name}: {values[best]:.6g} at iteration {best}")
    chosen = {name: own for name, own in param_values(model).items() if model.isSet(name)}
    say(f"Params: {', '.join(f'{k}={v}' for k, v in chosen.items() if k != 'featuresCols')}")
    title, weights = importances(model)
    say(f"{title}:")
    for name, weight in weights.items():
        say(f"  {weight:10.4g}  {name}")
    if with_trees and hasattr(model, "toDebugString"):
        say(model.toDebugString)
