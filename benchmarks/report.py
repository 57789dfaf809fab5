"""What every report shares: Markdown tables, and the machine and versions behind the figures."""

import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from importlib import import_module
from os import environ
from pathlib import Path

import psutil

LIBRARIES = ["spark_hist_boost", "pyspark", "numba", "numpy", "pyarrow", "xgboost", "lightgbm"]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print()
    for row in cells:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def describe_machine() -> str:
    gibibytes = psutil.virtual_memory().total / 2**30
    hardware = f"{_processor()}, {psutil.cpu_count()} CPUs, {gibibytes:.0f} GiB"
    versions = ", ".join(f"{name} {import_module(name).__version__}" for name in LIBRARIES)
    runtimes = f"{platform.system()}, Python {platform.python_version()}, {_java_version()}"
    return f"{hardware}; {runtimes}; {versions}"


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return named[1] if named else platform.machine()


def _java_version() -> str:
    java = Path(environ["JAVA_HOME"], "bin", "java") if environ.get("JAVA_HOME") else "java"
    return " ".join(subprocess.check_output([java, "--version"], text=True).split()[:2])
