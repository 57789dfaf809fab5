"""One contender's warm-up, fit, transform and held-out AUC, in a process and JVM of its own."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks import ROOT, memory, workloads
from benchmarks.contenders import Contender
from benchmarks.races import CONTENDERS

WARM_UP_SCALE = 0.01
WARM_UP_TREES = 3


@dataclass(frozen=True)
class Trial:
    """`seconds` and `peak_bytes` are by step: first fit, first transform, fit and transform."""

    seconds: dict[str, float]
    peak_bytes: dict[str, dict[str, int]]
    auc: float
    summary: dict[str, Any]


def run_trial(name: str, scale: float, **environment: str) -> Trial:
    # Generated here, so that the trial's own memory shows no trace of it.
    workload, scale = CONTENDERS[name].workload, scale * CONTENDERS[name].scale
    folders = [workloads.training_folder(size, workload) for size in (WARM_UP_SCALE, scale)]
    folders.append(workloads.held_out_folder(workload))
    with TemporaryDirectory() as scratch:
        result, log = Path(scratch, "result.json"), Path(scratch, "log")
        command = [sys.executable, "-m", __name__, name, result, *folders]
        with log.open("w") as output:
            process = psutil.Popen(
                command, cwd=ROOT, env=os.environ | environment, stdout=output, stderr=output
            )
        samples = memory.sample_until_exit(process)
        if process.returncode:
            sys.exit(f"{log.read_text()}\n{name} failed with status {process.returncode}")
        spans, auc, summary = json.loads(result.read_text())
    seconds = {step: end - start for step, (start, end) in spans.items()}
    peaks = {step: memory.peak_bytes(samples, *span) for step, span in spans.items()}
    return Trial(seconds, peaks, auc, summary)


class _Stopwatch:
    """Notes each step's start and end on the clock that the memory samples use."""

    def __init__(self) -> None:
        self.spans: dict[str, tuple[float, float]] = {}

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.spans[step] = (start, time.monotonic())


def _measure(contender: Contender, result: Path, warm_up: Path, train: Path, test: Path) -> None:
    watch = _Stopwatch()
    data = contender.load(train if contender.warms_up_in_full else warm_up)
    trees = contender.settings.trees if contender.warms_up_in_full else WARM_UP_TREES
    with watch.timing("first fit"):
        model = contender.fit(data, replace(contender.settings, trees=trees))
    with watch.timing("first transform"):
        contender.transform(model, data)
    data = data if contender.warms_up_in_full else contender.load(train)
    with watch.timing("fit"):
        model = contender.fit(data, contender.settings)
    with watch.timing("transform"):
        contender.transform(model, data)
    auc = _held_out_auc(contender, model, test)
    result.write_text(json.dumps([watch.spans, auc, contender.summary(model)]))


def _held_out_auc(contender: Contender, model: Any, folder: Path) -> float:
    """Of class 1 against all others."""
    from sklearn.metrics import roc_auc_score  # late, to keep it out of the memory figures

    labels, probabilities = contender.labels_and_probabilities(model, contender.load(folder))
    return float(roc_auc_score(labels == 1, probabilities))


if __name__ == "__main__":
    _measure(CONTENDERS[sys.argv[1]], *map(Path, sys.argv[2:]))
