"""The ratios to peers that `speed` prints, each with the least value that counts as a pass."""

from dataclasses import dataclass
from functools import reduce
from operator import getitem
from statistics import median
from typing import cast

from benchmarks.memory import LARGEST, WORKERS
from benchmarks.races import NATIVE_PEERS, SHAPES
from benchmarks.trial import Trial
from benchmarks.workloads import WIDTH

# step, our contender, the peer, how many times as fast
SPEED_TARGETS = [
    ("fit", "resident", "xgboost.spark", 4),
    ("fit", "jobs", "mllib", 6),
    ("transform", "resident", "xgboost.spark", 3),
    ("fit", "small", "small-xgboost.spark", 2),
    *(("fit", "resident", peer, 1.75) for peer in NATIVE_PEERS),
    *(
        ("fit", shape, f"{shape}-{peer}", 1 if shape == "flights" else 1.5)
        for shape in SHAPES
        for peer in NATIVE_PEERS
    ),
    ("fit", "text", "text-lightgbm", 4),
    ("fit", "clicks", "clicks-xgboost", 3),
    ("fit", "all-clicks", "all-clicks-xgboost", 5),
    ("fit", "exact", "exact-xgboost", 4),
    ("fit", "clicks-lbfgs", "clicks-mllib", 12),
    ("fit", "text-lbfgs", "text-mllib", 3),
    ("fit", "dense-lbfgs", "dense-mllib", 2),
]
# our contender, the other, how far below the other's our held-out AUC may lie
AUC_TARGETS = [
    ("text", "text-lightgbm", 0.002),
    ("clicks", "clicks-xgboost", 0.002),
    ("all-clicks", "all-clicks-xgboost", 0.002),
    ("text-voting", "text", 0.003),
    *((f"{name}-sgd", f"{name}-lbfgs", 0.005) for name in WIDTH),
]
# a figure of the summary, our contender, the other, the greatest ratio of the two
RATIO_TARGETS = [
    ("seconds", "tenfold", "once", 11),
    ("secondsByPhase.training", "once", "one-worker", 0.571),
    ("secondsByPhase.training", "crowded", "once", 1.3),
    ("bytesMoved", "clicks-lbfgs-widened", "clicks-lbfgs", 1.2),
    ("secondsByPhase.training", "clicks-lbfgs-widened", "clicks-lbfgs", 1.2),
    *(("objective", f"{name}-lbfgs", f"{name}-mllib", 1.001) for name in WIDTH),
]
PROCESS_BYTES = {"all-clicks": 1.5e9}
ALLOWED_BYTES_PER_ROW = {"resident": 70, "jobs": 120}
FEW_ROWS_SPEED, FIRST_FIT_RATIO, COMPILING_SECONDS = 2, 1.3, 6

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


def judge_others(trials: Trials) -> list[Verdict]:
    verdicts = []
    for ours, other, slack in AUC_TARGETS:
        if ours in trials and other in trials:
            lead = median(t.auc for t in trials[ours]) - median(t.auc for t in trials[other])
            target = f"AUC, {ours}: at most {slack} below {other}"
            verdicts.append(Verdict(target, f"{lead:+.4f}", lead >= -slack))
    for figure, ours, other, most in RATIO_TARGETS:
        if ours in trials and other in trials:
            ratio = _median_figure(trials[ours], figure) / _median_figure(trials[other], figure)
            target = f"{figure}, {ours}: at most {most}x that of {other}"
            verdicts.append(Verdict(target, f"{ratio:.4f}x", ratio <= most))
    for name in PROCESS_BYTES.keys() & trials.keys():
        peak, most = median_peak(trials[name], "fit", LARGEST), PROCESS_BYTES[name]
        target = f"{name}: under {most / 1e9} GB in each Python process"
        verdicts.append(Verdict(target, f"{peak / 1e9:.2f} GB", peak < most))
    return verdicts


def judge_fixed_costs(trials: Trials, by_kernel_cache: dict[str, Trial]) -> list[Verdict]:
    verdicts = []
    if {"few-rows", "few-rows-lightgbm"} <= trials.keys():
        ours = _median_figure(trials["few-rows"], "secondsByPhase.training")
        ratio = median_seconds(trials["few-rows-lightgbm"], "fit") / ours
        target = f"training, few-rows: at least {FEW_ROWS_SPEED}x as fast as LightGBM's whole fit"
        verdicts.append(Verdict(target, f"{ratio:.2f}x", ratio >= FEW_ROWS_SPEED))
    if "cold" in trials:
        ratio = median_seconds(trials["cold"], "first fit") / median_seconds(trials["cold"], "fit")
        target = f"a session's first fit: at most {FIRST_FIT_RATIO}x as long as its second"
        verdicts.append(Verdict(target, f"{ratio:.2f}x", ratio <= FIRST_FIT_RATIO))
    if by_kernel_cache:
        empty, warm = (by_kernel_cache[state].seconds["first fit"] for state in ("empty", "warm"))
        target = f"a machine's first fit: at most {COMPILING_SECONDS} s longer"
        verdicts.append(Verdict(target, f"{empty - warm:.1f} s", empty - warm <= COMPILING_SECONDS))
    return verdicts


def _median_figure(trials: list[Trial], path: str) -> float:
    return median(cast(float, reduce(getitem, path.split("."), t.summary)) for t in trials)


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
        f"Python workers, {name}: under {ALLOWED_BYTES_PER_ROW[name]} bytes a row and a constant",
        f"{per_row:.0f} bytes a row and {constant / 1e6:.0f} MB",
        per_row < ALLOWED_BYTES_PER_ROW[name],
    )


def median_seconds(trials: list[Trial], step: str) -> float:
    return median(trial.seconds[step] for trial in trials)


def median_peak(trials: list[Trial], step: str, role: str) -> float:
    return median(trial.peak_bytes[step][role] for trial in trials)
