"""A flag is declared once, as a dataclass field. The parser and the config file follow from it."""

import argparse
import tomllib
from dataclasses import MISSING, Field, field, fields
from typing import Any, NoReturn

from spark_hist_boost.cli.names import require_name
from spark_hist_boost.errors import InputError

_IN_CONFIG = {
    str: "a string that is not empty",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list of strings",
    dict: "a table of params",
}


def flag(kind: type, doc: str, default: Any = None, **parsing: Any) -> Any:
    """`parsing` goes to argparse. A `default` of MISSING makes the flag required."""
    metadata = {"kind": kind, "parsing": {"help": doc, **parsing}}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def key_of(name: str) -> str:
    return name.replace("_", "-")


def items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, options: Any) -> None:
        # Absent flags stay absent, so that a config file can fill them in.
        super().__init__(
            prog,
            description=options.__doc__,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self._options = options
        for option in sorted(fields(options), key=lambda option: bool(option.kw_only)):
            if parsing := _parsing(option):
                self.add_argument(f"--{key_of(option.name)}", **parsing)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def build(self, values: dict[str, Any]) -> Any:
        for option in fields(self._options):
            is_required = option.default is MISSING and option.default_factory is MISSING
            if is_required and option.name not in values:
                self.error(f"--{option.name} is required")
        return self._options(**values)


def _parsing(option: Field) -> dict[str, Any] | None:
    kind, own = option.metadata["kind"], option.metadata["parsing"]
    by_kind: dict[type, dict[str, Any]] = {
        str: {"type": _text},
        bool: {"action": argparse.BooleanOptionalAction},
        list: {"type": items, "action": "extend"},
    }
    is_config_only = kind is dict and "type" not in own
    return None if is_config_only else by_kind.get(kind, {"type": kind}) | own


def _text(value: str) -> str:
    if not value:
        raise argparse.ArgumentTypeError("it is empty")
    return value


def read_config(path: str, options: Any) -> dict[str, Any]:
    """By field name."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            config = tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the config file {path}: {error}") from error
    known = {key_of(option.name): option for option in fields(options)}
    values = {}
    for key, value in config.items():
        require_name(key_of(key), list(known), f"{path} has the key")
        option = known[key_of(key)]
        if option.metadata["kind"] is list and isinstance(value, str):
            value = items(value)
        if wanted := _unmet_expectation(option, value):
            raise InputError(f"{path}: {key} must be {wanted}, not {value!r}")
        values[option.name] = value
    return values


def _unmet_expectation(option: Field, value: Any) -> str | None:
    kind, choices = option.metadata["kind"], option.metadata["parsing"].get("choices")
    if choices and value not in choices:
        return "one of " + ", ".join(map(str, choices))
    is_met = type(value) is kind and value != ""
    if is_met and kind is list:
        is_met = all(isinstance(item, str) for item in value)
    return None if is_met else _IN_CONFIG[kind]
