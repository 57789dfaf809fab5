"""A process has one Spark, so a test that needs another runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*command, cwd=ROOT, code=0, **variables):
    """Run a command, check its exit code, and return what it printed."""
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | path | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1500,
    )
    if done.returncode != code:
        lines = [line for line in done.stdout.splitlines() if not line.lstrip().startswith("at ")]
        raise AssertionError(f"exit code {done.returncode}:\n" + "\n".join(lines[-60:]))
    return done.stdout


def run_apart(function, *arguments, **options):
    """Call a function in a new process. Its arguments must be plain values."""
    name = function.__name__
    code = f"from {function.__module__} import {name}; {name}(*{arguments!r})"
    return run(sys.executable, "-c", code, **options)
