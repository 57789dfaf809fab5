"""The jobs' flags, and the config file that can stand in for them."""

import argparse
import json
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, asdict, dataclass
from typing import Any

import tomli_w

from spark_hist_boost.cli.flags import Parser, flag, items, key_of, read_config
from spark_hist_boost.cli.io.spelling import Spelling
from spark_hist_boost.errors import InputError

TASKS = ("classification", "regression", "ranking")
ALGORITHMS = ("trees", "logistic")
_LIST_PARAMS = {"categoricalFeatures", "featuresCols", "thresholds", "monotoneConstraints"}
_TEST_ROWS = {"test", "test_time"}
_DATA = "a file, a folder, a glob or a table"


def _param(assignment: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"{assignment!r} is not of the form PARAM=VALUE")
    if name.endswith(("Col", "Dir")):
        return name, text
    if text.startswith(("[", "{")):
        for parse in (json.loads, lambda text: tomllib.loads(f"value = {text}")["value"]):
            with suppress(ValueError):
                return name, parse(text)
    if name in _LIST_PARAMS or "," in text:
        return name, [_number_or_text(item) for item in items(text.strip("[]"))]
    return name, {"true": True, "false": False}.get(text.lower(), _number_or_text(text))


def _number_or_text(text: str) -> Any:
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return text.strip("\"'")


@dataclass(frozen=True)
class TrainOptions(Spelling):
    """Train a model, test it, and save it."""

    data: str = flag(str, _DATA, MISSING, metavar="PATH")
    output: str = flag(str, "gets the model and its report", MISSING, metavar="FOLDER")
    label: str | None = flag(str, "the column to predict, or a SQL expression", metavar="COLUMN")
    test: str | None = flag(str, "default: a fifth of the data is held out", metavar="PATH")
    test_time: str | None = flag(
        str,
        "test on the latest fifth by this column, or none; default: the first of dates or times",
        metavar="COLUMN",
    )
    refit: bool | None = flag(
        bool, "after the test, train on all rows; default: if the test rows were the latest"
    )
    task: str | None = flag(str, "default: told from the labels", choices=TASKS)
    algorithm: str = flag(str, "default: trees", "trees", choices=ALGORITHMS)
    drop: list[str] = flag(list, "columns that are no features", [], metavar="COLUMN,...")
    keep: list[str] = flag(list, "features that look like ids", [], metavar="COLUMN,...")
    where: str | None = flag(str, "use only the rows that meet this condition", metavar="SQL")
    validation_column: str | None = flag(
        str, "a column or condition that is true in the validation rows", metavar="COLUMN"
    )
    validation_time: str | None = flag(
        str, "validate on the latest rows by this column", metavar="COLUMN"
    )
    validation_fraction: float | None = flag(
        float, "the share to validate on: the latest, or else at random", metavar="SHARE"
    )
    set: dict[str, Any] = flag(
        dict, "an estimator's param", {}, type=_param, action="append", metavar="PARAM=VALUE"
    )
    grid: dict[str, list] = flag(dict, "the values to cross-validate, by param", {})
    folds: int = flag(int, "of the config file's grid; default: 3", 3, metavar="N")
    dry_run: bool = flag(bool, "print what was understood, and stop", False)
    overwrite: bool = flag(bool, "replace an earlier model", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "labelCol" in self.set:
            raise InputError("name the label with --label, not with labelCol")
        if self.validation_fraction is not None and not 0 < self.validation_fraction < 1:
            raise InputError("--validation-fraction must lie between 0 and 1")
        by_share = self.validation_time or self.validation_fraction
        ways = [by_share, self.validation_column, self.set.get("validationIndicatorCol")]
        if sum(map(bool, ways)) > 1:
            raise InputError("choose the validation rows in one way: by column, time or fraction")
        if any(ways) and self.algorithm == "logistic":
            raise InputError("--algorithm logistic takes no validation rows")
        if self.test and "--test-time" in self.named_times:
            raise InputError("choose the test rows in one way: by --test or by --test-time")
        if self.folds < 2:
            raise InputError("--folds must be at least 2")
        for name, values in self.grid.items():
            if not (isinstance(values, list) and values) or name.endswith(("Col", "Cols")):
                raise InputError(f"the grid must give {name} a list of values, and name no column")

    @property
    def side_columns(self) -> dict[str, str]:
        """The columns that the estimator reads besides the features and the label, by role."""
        roles = "weight", "offset", "group"
        return {role: self.set[f"{role}Col"] for role in roles if self.set.get(f"{role}Col")}

    @property
    def validation_condition(self) -> str | None:
        return self.validation_column or self.set.get("validationIndicatorCol")

    @property
    def tests_by_content(self) -> bool:
        return (self.test_time or "").lower() == "none"

    @property
    def named_times(self) -> dict[str, str]:
        """The columns that flags name to split by, by flag."""
        test_time = None if self.tests_by_content else self.test_time
        named = {"--test-time": test_time, "--validation-time": self.validation_time}
        return {flag: name for flag, name in named.items() if name}

    def to_toml(self) -> str:
        own = {key_of(name): value for name, value in asdict(self).items() if value is not None}
        run = {key: own[key] for key in own if key not in ("dry-run", "overwrite")}
        return tomli_w.dumps(run)


@dataclass(frozen=True)
class PredictOptions(Spelling):
    """Score rows with a model that the train job saved."""

    model: str = flag(str, "the saved model", MISSING, metavar="FOLDER/model")
    data: str = flag(str, _DATA, MISSING, metavar="PATH")
    output: str = flag(
        str, "a Parquet folder, or one CSV file if it ends in .csv", MISSING, metavar="PATH"
    )
    overwrite: bool = flag(bool, "replace earlier predictions", False)


def parse_train_options(argv: Sequence[str], prog: str = "train.py") -> TrainOptions:
    parser = Parser(prog, TrainOptions)
    parser.add_argument("--config", metavar="FILE.toml", help="has these flags as keys; flags win")
    flags = vars(parser.parse_args(argv))
    config = read_config(flags.pop("config"), TrainOptions) if "config" in flags else {}
    if flags.keys() & _TEST_ROWS:  # flags win, also over the other way to choose the test rows
        config = {name: own for name, own in config.items() if name not in _TEST_ROWS}
    given = dict(flags.get("set", []))
    grid = {name: values for name, values in config.get("grid", {}).items() if name not in given}
    return parser.build(config | flags | {"set": config.get("set", {}) | given, "grid": grid})


def parse_predict_options(argv: Sequence[str], prog: str = "predict.py") -> PredictOptions:
    parser = Parser(prog, PredictOptions)
    return parser.build(vars(parser.parse_args(argv)))
