"""The jobs' flags, and the TOML config file that can stand in for them.

Each flag is declared once, as a dataclass field made by `flag`. The argument parser, the checks of
the config file and `resolved.toml` are all derived from those fields.
"""

# ruff: noqa: RUF009 (`flag` returns a dataclass field, which copies a mutable default.)

import argparse
import codecs
import json
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, asdict, dataclass, field, fields, replace
from typing import Any, NoReturn, Self

import tomli_w

from spark_hist_boost.cli.columns import require_name
from spark_hist_boost.errors import InputError

FORMATS = ("csv", "libsvm", "parquet", "orc", "json", "table")
MISSING_TOKENS = ["NA", "N/A", "#N/A", "?", "NULL", "\\N"]
_TASKS = ("classification", "regression", "ranking", "survival")
_LIST_PARAMS = {
    *("categoricalFeatures", "featuresCols", "monotoneConstraints"),
    *("thresholds", "quantileProbabilities"),
}
_TEST_FLAGS = {"test", "test_time"}
_DATA_HELP = "a file, a folder, a glob or a table"
_EVENT_HELP = "for survival, a column or condition that is true where the event was seen"
_TYPE_NAMES = {
    str: "a string that is not empty",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list of strings",
    dict: "a table of params",
}


def flag(kind: type, doc: str, default: Any = None, **parsing: Any) -> Any:
    """Declare a flag. `parsing` goes to argparse, and a `default` of MISSING makes it required."""
    metadata = {"kind": kind, "parsing": {"help": doc, **parsing}}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The flags that say how a file is written. What they leave open is inferred from the file."""

    format: str | None = flag(str, "default: inferred from the first bytes", choices=FORMATS)
    separator: str | None = flag(str, "between CSV cells: a character, or tab", metavar="CHAR")
    decimal: str | None = flag(str, "the decimal mark", choices=(".", ","), metavar="CHAR")
    header: bool | None = flag(bool, "whether a line names the columns")
    skip_lines: int | None = flag(int, "lines above the header or the rows", metavar="N")
    encoding: str | None = flag(str, "such as cp1252; default: UTF-8 or UTF-16", metavar="NAME")
    missing: list[str] | None = flag(
        list, f"cells that count as empty; default: {','.join(MISSING_TOKENS)}", metavar="TEXT,..."
    )
    date_format: str | None = flag(str, "Spark's pattern, such as d.M.yyyy", metavar="PATTERN")
    first_index: int | None = flag(int, "the index of libsvm's first feature", choices=(0, 1))

    def __post_init__(self) -> None:
        if self.skip_lines is not None and self.skip_lines < 0:
            raise InputError("--skip-lines cannot be negative")
        if self.delimiter and (len(self.delimiter) > 1 or self.delimiter in '"\r\n'):
            raise InputError(f"--separator must be one character, or tab, not {self.separator!r}")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding!r} is unknown") from None

    @property
    def delimiter(self) -> str | None:
        return "\t" if self.separator in ("tab", "\\t") else self.separator

    @property
    def has_wide_encoding(self) -> bool:
        """Whether a line break takes several bytes, so that Spark cannot split the file."""
        return len("\n".encode(self.encoding or "utf-8")) > 1

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy in which flags that were not given take these values."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})


@dataclass(frozen=True)
class TrainOptions(ReadOptions):
    """Train a model, test it, and save it."""

    data: str = flag(str, _DATA_HELP, MISSING, metavar="PATH")
    output: str = flag(str, "where to write the model and its report", MISSING, metavar="FOLDER")
    label: str | None = flag(
        str, "the column to predict, or a SQL expression; or several", metavar="COLUMN,..."
    )
    event: str | None = flag(str, _EVENT_HELP, metavar="COLUMN")
    test: str | None = flag(str, "the test rows; default: a fifth of the data", metavar="PATH")
    test_time: str | None = flag(
        str,
        "test on the latest fifth by this column, or none; default: the first of dates or times",
        metavar="COLUMN",
    )
    refit: bool | None = flag(
        bool, "after the test, train on all rows; default: if the test rows were the latest"
    )
    task: str | None = flag(str, "default: inferred from the labels", choices=_TASKS)
    algorithm: str = flag(str, "default: trees", "trees", choices=("trees", "logistic"))
    drop: list[str] = flag(list, "columns to leave out of the features", [], metavar="COLUMN,...")
    keep: list[str] = flag(list, "id-like columns to train on anyway", [], metavar="COLUMN,...")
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
    set: dict[str, Any] = flag(dict, "an estimator's param", {}, metavar="PARAM=VALUE")
    grid: dict[str, list] = flag(dict, "the values to cross-validate, by param", {})
    folds: int = flag(int, "folds for the config file's grid; default: 3", 3, metavar="N")
    dry_run: bool = flag(bool, "read and check the data, but do not train", False)
    overwrite: bool = flag(bool, "replace an earlier model", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "labelCol" in self.set:
            raise InputError("name the label with --label, not with labelCol")
        if self.event and "censorCol" in self.set:
            raise InputError("name the event in one way: by --event or by censorCol")
        if self.event_condition and self.task not in (None, "survival"):
            raise InputError(f"an event makes the task survival, not {self.task}")
        if self.task == "survival" and not self.event_condition:
            raise InputError("survival needs --event: a column that is 1 where the event was seen")
        if self.validation_fraction is not None and not 0 < self.validation_fraction < 1:
            raise InputError("--validation-fraction must lie between 0 and 1")
        by_share = self.validation_time or self.validation_fraction
        ways = [by_share, self.validation_column, self.set.get("validationIndicatorCol")]
        if sum(map(bool, ways)) > 1:
            raise InputError("choose the validation rows in one way: by column, time or fraction")
        if self.has_validation and self.algorithm == "logistic":
            raise InputError("--algorithm logistic takes no validation rows")
        if self.test and "--test-time" in self.time_flags:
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
    def event_condition(self) -> str | None:
        return self.event or self.set.get("censorCol")

    @property
    def validation_condition(self) -> str | None:
        return self.validation_column or self.set.get("validationIndicatorCol")

    @property
    def has_validation(self) -> bool:
        return bool(self.validation_condition or self.validation_time or self.validation_fraction)

    @property
    def tunes_on_folds(self) -> bool:
        """Whether the fit is in automatic mode, and no flag gives it rows to choose params on."""
        is_automatic = self.algorithm == "trees" and not self.set.keys() & {"maxIter", "stepSize"}
        has_trials = is_automatic and self.set.get("boostingType") != "rf"
        return has_trials and not self.has_validation and not self.grid

    @property
    def tests_by_content(self) -> bool:
        return (self.test_time or "").lower() == "none"

    @property
    def time_flags(self) -> dict[str, str]:
        """The time columns that the user named to split by, by flag."""
        test_time = None if self.tests_by_content else self.test_time
        named = {"--test-time": test_time, "--validation-time": self.validation_time}
        return {flag: name for flag, name in named.items() if name}

    def to_toml(self) -> str:
        """Return the config file that repeats this run."""
        values = asdict(self) | {"dry_run": None, "overwrite": None}
        return tomli_w.dumps({_dashed(k): v for k, v in values.items() if v is not None})


@dataclass(frozen=True)
class PredictOptions(ReadOptions):
    """Score rows with a saved model, and check them for drift."""

    model: str = flag(
        str, "the train job's FOLDER/model, or what Python saved", MISSING, metavar="PATH"
    )
    data: str = flag(str, _DATA_HELP, MISSING, metavar="PATH")
    output: str = flag(
        str, "a Parquet folder, or one CSV file if it ends in .csv", MISSING, metavar="PATH"
    )
    overwrite: bool = flag(bool, "replace earlier predictions", False)


@dataclass(frozen=True)
class InspectOptions(ReadOptions):
    """Describe a saved model or pipeline, and test it on rows."""

    model: str = flag(str, "the same as PATH", "", metavar="PATH")
    trees: bool = flag(bool, "print every tree", False)
    data: str | None = flag(str, "rows with labels to test the model on", metavar="PATH")
    report: str | None = flag(str, "where to write the report of that test", metavar="FILE.html")
    label: str | None = flag(
        str, "a column or a SQL expression; default: the model's labelCol", metavar="COLUMN,..."
    )
    event: str | None = flag(str, f"{_EVENT_HELP}; default: its censorCol", metavar="COLUMN")
    time: str | None = flag(
        str, "show the score over this; default: the first of dates or times", metavar="COLUMN"
    )
    overwrite: bool = flag(bool, "replace an earlier report", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.data) != bool(self.report):
            raise InputError("--data and --report go together: the report is a test on those rows")


def parse_train_options(argv: Sequence[str], prog: str = "train.py") -> TrainOptions:
    """Parse the train job's flags, and take those that are absent from the --config file."""
    parser = _Parser(prog, TrainOptions)
    parser.add_argument("--config", metavar="FILE.toml", help="has these flags as keys; flags win")
    flags = vars(parser.parse_args(argv))
    config = _read_config(flags.pop("config")) if "config" in flags else {}
    if flags.keys() & _TEST_FLAGS:  # A flag also overrides the other way to choose the test rows.
        config = {name: value for name, value in config.items() if name not in _TEST_FLAGS}
    params = dict(flags.get("set", []))
    grid = {name: values for name, values in config.get("grid", {}).items() if name not in params}
    return parser.build(config | flags | {"set": config.get("set", {}) | params, "grid": grid})


def parse_predict_options(argv: Sequence[str], prog: str = "predict.py") -> PredictOptions:
    parser = _Parser(prog, PredictOptions)
    return parser.build(vars(parser.parse_args(argv)))


def parse_inspect_options(argv: Sequence[str], prog: str) -> InspectOptions:
    parser = _Parser(prog, InspectOptions)
    parser.add_argument("path", metavar="PATH", nargs="?", default=None, help="the model")
    flags = vars(parser.parse_args(argv))
    flags["model"] = flags.pop("path") or flags.get("model") or parser.error("name the model")
    return parser.build(flags)


class _Parser(argparse.ArgumentParser):
    """A parser for the fields of an options class. It raises InputError instead of exiting."""

    def __init__(self, prog: str, options: Any) -> None:
        super().__init__(prog, description=options.__doc__, allow_abbrev=False)
        self.argument_default = argparse.SUPPRESS  # A config file can then fill in absent flags.
        self._options = options
        by_kind: dict[type, dict[str, Any]] = {
            str: {"type": _non_empty},
            bool: {"action": argparse.BooleanOptionalAction},
            list: {"type": _split_list, "action": "extend"},
            dict: {"type": _parse_param, "action": "append"},
        }
        # The help shows the job's flags before those of ReadOptions.
        for option in sorted(fields(options), key=lambda option: bool(option.kw_only)):
            if option.name != "grid":  # Only a config file can give a grid.
                kind = option.metadata["kind"]
                parsing = by_kind.get(kind, {"type": kind}) | option.metadata["parsing"]
                self.add_argument(f"--{_dashed(option.name)}", **parsing)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def build(self, values: dict[str, Any]) -> Any:
        """Return the options, after checking that the required ones are there."""
        for option in fields(self._options):
            is_required = option.default is MISSING and option.default_factory is MISSING
            if is_required and option.name not in values:
                self.error(f"--{option.name} is required")
        return self._options(**values)


def _read_config(path: str) -> dict[str, Any]:
    """Return a config file's checked values, by the field names of TrainOptions."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            config = tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the config file {path}: {error}") from error
    known = {_dashed(option.name): option for option in fields(TrainOptions)}
    values = {}
    for key, value in config.items():
        require_name(_dashed(key), list(known), f"{path} has the key")
        option = known[_dashed(key)]
        if option.metadata["kind"] is list and isinstance(value, str):
            value = _split_list(value)
        elif option.name == "label" and isinstance(value, list):
            value = ",".join(map(str, value))
        if expected := _unmet_expectation(option, value):
            raise InputError(f"{path}: {key} must be {expected}, not {value!r}")
        values[option.name] = value
    return values


def _unmet_expectation(option: Field, value: Any) -> str | None:
    kind, choices = option.metadata["kind"], option.metadata["parsing"].get("choices")
    if choices and value not in choices:
        return "one of " + ", ".join(map(str, choices))
    is_met = type(value) is kind and value != ""
    if is_met and kind is list:
        is_met = all(isinstance(item, str) for item in value)
    return None if is_met else _TYPE_NAMES[kind]


def _parse_param(assignment: str) -> tuple[str, Any]:
    """Parse PARAM=VALUE. The value is JSON, TOML, a list with commas, or a single value."""
    name, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"{assignment!r} is not of the form PARAM=VALUE")
    if name.endswith(("Col", "Dir")):
        return name, text
    if text.startswith(("[", "{")):
        with suppress(ValueError):
            return name, json.loads(text)
        with suppress(ValueError):
            return name, tomllib.loads(f"value = {text}")["value"]
    if name in _LIST_PARAMS or "," in text:
        return name, [_number_or_text(item) for item in _split_list(text.strip("[]"))]
    return name, {"true": True, "false": False}.get(text.lower(), _number_or_text(text))


def _number_or_text(text: str) -> Any:
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return text.strip("\"'")


def _non_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _dashed(name: str) -> str:
    return name.replace("_", "-")
