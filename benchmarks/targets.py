"""The speed and memory targets, judged from trials."""

from dataclasses import dataclass
from statistics import median

from benchmarks.memory import WORKERS
from benchmarks.trial import Trial
from benchmarks.workloads import DENSE_FEATURES

# step, our contender, the peer, how many times as fast
SPEED_TARGETS = [
    ("fit", "resident", "xgboost.spark", 2),
    ("fit", "jobs", "mllib", 3),
    ("transform", "resident", "xgboost.spark", 2),
]
# Twice the binned data at a byte a cell, and 64 bytes for the one score of a binary task.
ALLOWED_BYTES_PER_ROW = 2 * len(DENSE_FEATURES) + 64

Trials = dict[str, list[Trial]]


@dataclass(frozen=True)
class Verdict:
    target: str
    measured: str
    met: bool


def judge_speed(trials: Trials) -> list[Verdict]:
    verdicts = []
    for step, ours, peer, wanted in SPEED_TARGETS:
        if ours in trials and peer in trials:
            ratio = median_seconds(trials[peer], step) / median_seconds(trials[ours], step)
            target = f"{step}, {ours}: at least {wanted}x as fast as {peer}"
            verdicts.append(Verdict(target, f"{ratio:.2f}x", ratio >= wanted))
    return verdicts


def judge_memory(
    name: str, small: list[Trial], small_rows: int, large: list[Trial], large_rows: int
) -> Verdict:
    """Two sizes separate what grows with the rows from the constant that the target allows."""
    small_peak, large_peak = (median_peak(trials, "fit", WORKERS) for trials in (small, large))
    if not (small_peak and large_peak):
        raise RuntimeError(f"no Python worker was seen during the fits of {name}")
    per_row = (large_peak - small_peak) / (large_rows - small_rows)
    constant = small_peak - per_row * small_rows
    return Verdict(
        f"Python workers, {name}: under {ALLOWED_BYTES_PER_ROW} bytes a row and a constant",
        f"{per_row:.0f} bytes a row and {constant / 1e6:.0f} MB",
        per_row < ALLOWED_BYTES_PER_ROW,
    )


def median_seconds(trials: list[Trial], step: str) -> float:
    return median(trial.seconds[step] for trial in trials)


def median_peak(trials: list[Trial], step: str, role: str) -> float:
    return median(trial.peak_bytes[step][role] for trial in trials)
