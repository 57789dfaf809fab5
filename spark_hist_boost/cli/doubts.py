"""Refusing the columns that a run uses, where their cells leave doubt of what they hold."""

from spark_hist_boost.cli.features import Features
from spark_hist_boost.cli.files.table import Table
from spark_hist_boost.cli.labels import Label
from spark_hist_boost.cli.names import column
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.errors import InputError

_FEW_VALUES = 20  # so few numbers lose little by being categories


def refuse_doubtful(table: Table, label: Label, features: Features, options: TrainOptions) -> None:
    """Numbers taken for categories would train without complaint, and predict badly."""
    categorical = options.set.get("categoricalFeatures", [])
    remedies = {
        name: f"--set 'categoricalFeatures={name}'"
        for slot, name in enumerate(features.columns)
        if name in table.doubtful
        and name not in categorical
        and slot not in categorical
        and table.rows.select(column(name)).distinct().count() > _FEW_VALUES
    }
    if label.name in label.sources and options.task != "classification":
        remedies[label.name] = "--task classification"
    for name, doubt in table.doubtful.items():
        if name in remedies:
            raise InputError(
                f"column {name!r} {doubt}. If these are categories, pass {remedies[name]}"
            )
