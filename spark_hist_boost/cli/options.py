"""The jobs' flags, and the config file that can stand in for them."""

import argparse
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn

from spark_hist_boost.cli.names import require_name
from spark_hist_boost.errors import InputError

TASKS = ("classification", "regression")
FORMATS = ("csv", "libsvm", "parquet")
ALGORITHMS = ("trees", "logistic")
_CHOICES = {"task": TASKS, "algorithm": ALGORITHMS, "format": FORMATS}
_LIST_PARAMS = {"categoricalFeatures", "featuresCols", "thresholds"}


@dataclass(frozen=True)
class TrainOptions:
    """The fields are the flags of train.py, and the keys of its config file."""

    data: str
    output: str
    label: str | None = None
    test: str | None = None
    task: str | None = None
    algorithm: str = "trees"
    format: str | None = None
    drop: list[str] = field(default_factory=list)
    where: str | None = None
    set: dict[str, Any] = field(default_factory=dict)
    overwrite: bool = False

    @property
    def side_columns(self) -> dict[str, str]:
        """The columns that the estimator reads besides the features and the label, by role."""
        roles = "weight", "offset", "validationIndicator"
        return {role: self.set[f"{role}Col"] for role in roles if self.set.get(f"{role}Col")}


@dataclass(frozen=True)
class PredictOptions:
    model: str
    data: str
    output: str
    format: str | None = None
    overwrite: bool = False


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        # Absent flags stay absent, so that the config file can fill them in.
        super().__init__(
            prog, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parse_train_options(argv: Sequence[str]) -> TrainOptions:
    parser = _train_parser()
    flags = vars(parser.parse_args(argv))
    config = _read_config(flags.pop("config")) if "config" in flags else {}
    params = config.get("set", {}) | dict(flags.get("set", []))
    values = config | flags | {"set": params}
    for required in ("data", "output"):
        if required not in values:
            parser.error(f"--{required} is required")
    return TrainOptions(**values)


def parse_predict_options(argv: Sequence[str]) -> PredictOptions:
    parser = _Parser("predict.py", "Score rows with a model that train.py saved.")
    add = parser.add_argument
    add("--model", metavar="FOLDER/model", type=_text, required=True, help="the saved model")
    add("--data", metavar="PATH", type=_text, required=True, help="a file, a folder or a glob")
    add(
        "--output",
        metavar="PATH",
        type=_text,
        required=True,
        help="a Parquet folder, or one CSV file if it ends in .csv",
    )
    add("--format", choices=FORMATS, help="default: told from the data's first lines")
    add("--overwrite", action="store_true", help="replace earlier predictions")
    return PredictOptions(**vars(parser.parse_args(argv)))


def _train_parser() -> _Parser:
    parser = _Parser("train.py", "Train a model, test it, and save it.")
    add = parser.add_argument
    add("--data", metavar="PATH", type=_text, help="a file, a folder or a glob")
    add("--label", metavar="COLUMN", type=_text, help="the column to predict, or a SQL expression")
    add("--output", metavar="FOLDER", type=_text, help="gets model/ and metrics.json")
    add("--test", metavar="PATH", type=_text, help="default: a fifth of the data is held out")
    add("--task", choices=TASKS, help="default: told from the labels")
    add("--algorithm", choices=ALGORITHMS, help="default: trees")
    add("--format", choices=FORMATS, help="default: told from the data's first lines")
    add("--drop", metavar="COLUMN,...", type=_items, action="extend", help="no features")
    add("--where", metavar="SQL", type=_text, help="use only the rows that meet this condition")
    add("--set", metavar="PARAM=VALUE", type=_param, action="append", help="an estimator's param")
    add("--config", metavar="FILE.toml", help="a local file with these flags as keys; flags win")
    add("--overwrite", action=argparse.BooleanOptionalAction, help="replace an earlier model")
    return parser


def _text(value: str) -> str:
    if not value.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return value


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _param(assignment: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"{assignment!r} is not of the form PARAM=VALUE")
    if name in _LIST_PARAMS:
        return name, [_number_or_text(item) for item in _items(text.strip("[]"))]
    if name.endswith("Col"):
        return name, text
    return name, {"true": True, "false": False}.get(text.lower(), _number_or_text(text))


def _number_or_text(text: str) -> Any:
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return text.strip("\"'")


def _read_config(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            config = tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the config file {path}: {error}") from error
    if isinstance(config.get("drop"), str):
        config["drop"] = _items(config["drop"])
    for key, value in config.items():
        require_name(key, [option.name for option in fields(TrainOptions)], f"{path} has the key")
        if wanted := _unmet_expectation(key, value):
            raise InputError(f"{path}: {key} must be {wanted}, not {value!r}")
    return config


def _unmet_expectation(key: str, value: Any) -> str | None:
    if key in _CHOICES:
        met, wanted = value in _CHOICES[key], "one of " + ", ".join(_CHOICES[key])
    elif key == "drop":
        met = isinstance(value, list) and all(isinstance(name, str) for name in value)
        wanted = "a list of column names"
    elif key == "set":
        met, wanted = isinstance(value, dict), "a table of params"
    elif key == "overwrite":
        met, wanted = isinstance(value, bool), "true or false"
    else:
        met, wanted = isinstance(value, str) and bool(value.strip()), "a string that is not empty"
    return None if met else wanted
