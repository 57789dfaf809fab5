"""The inspect job: print what a saved model is."""

from collections.abc import Sequence
from typing import Any

from spark_hist_boost.cli.columns import listing
from spark_hist_boost.cli.job import exit_code_of, say, start_spark
from spark_hist_boost.cli.options import parse_inspect_options
from spark_hist_boost.cli.report.page import importances
from spark_hist_boost.cli.saved import load_stages
from spark_hist_boost.ml.model import Fitted


def main(argv: Sequence[str], prog: str = "inspect") -> int:
    """Run the job with these flags, and return its exit code."""

    def job() -> None:
        options = parse_inspect_options(argv, prog)
        for stage in load_stages(start_spark("inspect"), options.model):
            say(repr(stage))
            if isinstance(stage, Fitted):
                _describe(stage, options.trees)

    return exit_code_of(job)


def _describe(model: Any, with_trees: bool) -> None:
    if hasattr(model, "classes"):
        say(f"Classes: {listing(model.classes)}")
    say(f"Reads: {listing(model.getFeaturesCols() or [model.getFeaturesCol()])}")
    if model.textFeatures:
        say(f"As text: {listing(model.textFeatures)}")
    for name, values in getattr(model, "metricHistory", {}).items():
        best = model.bestIteration
        say(f"Validation {name}: {values[best]:.6g} at iteration {best}")
    chosen = [p.name for p in model.params if model.isSet(p) and p.name != "featuresCols"]
    say(f"Params: {', '.join(f'{name}={model.getOrDefault(name)}' for name in chosen)}")
    title, weights = importances(model)
    say(f"{title}:")
    for name, weight in weights.items():
        say(f"  {weight:10.4g}  {name}")
    if with_trees and hasattr(model, "toDebugString"):
        say(model.toDebugString)
