"""Time, memory and held-out AUC beside the peers."""

import argparse
import json
import sys
from dataclasses import asdict, dataclass, field
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import BUILD, CORES
from benchmarks.contenders import FetchPush
from benchmarks.memory import ROLES
from benchmarks.races import CONTENDERS, RACES
from benchmarks.report import describe_machine, print_table
from benchmarks.targets import (
    Trials,
    Verdict,
    judge_fixed_costs,
    judge_memory,
    judge_others,
    judge_speed,
    median_peak,
)
from benchmarks.trial import WARM_UP_SCALE, WARM_UP_TREES, Trial, run_trial
from benchmarks.workloads import training_rows

DENSE_OURS = ["resident", "jobs"]  # whose compiling, and memory a row, are measured too
# Enough rows to fill each worker's reading buffers, which belong to the constant.
MEMORY_BASELINE_SCALE = 1 / 3
# Nearer to the baseline than this, the growth is lost in the noise.
MEMORY_TARGET_SCALE = 2 * MEMORY_BASELINE_SCALE


@dataclass
class Results:
    scale: float
    machine: str
    trials: Trials = field(default_factory=dict)
    memory_baselines: Trials = field(default_factory=dict)
    by_kernel_cache: dict[str, Trial] = field(default_factory=dict)


def main() -> None:
    options = parse_options()
    results = measure(options.only or list(RACES[options.race]), options.scale, options.repeats)
    verdicts = judge(results)
    print(f"\nscale {results.scale:g}, {CORES} cores", end=", ")
    print(f"median (range) of {options.repeats}\n{results.machine}")
    print_contenders(results.trials)
    print_phases(results.trials)
    print_compile_time(results.by_kernel_cache)
    print_verdicts(verdicts, results.scale)
    save(results, verdicts)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of the workloads' rows")
    parser.add_argument("--race", choices=RACES, default="dense")
    parser.add_argument("--repeats", type=int, default=1, help="trials of each contender")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="in place of a race")
    options = parser.parse_args()
    if options.scale < WARM_UP_SCALE or options.repeats < 1:
        parser.error(f"--scale must be at least {WARM_UP_SCALE}, and --repeats at least 1")
    return options


def measure(names: list[str], scale: float, repeats: int) -> Results:
    results = Results(scale, describe_machine())
    ours = [name for name in DENSE_OURS if name in names]
    if ours:
        results.by_kernel_cache = measure_compiling(ours[0])
    for _ in range(repeats):  # interleaved, so that a machine's drift falls on all alike
        for name in names:
            results.trials.setdefault(name, []).append(announced_trial(name, scale))
        for name in ours if scale >= MEMORY_TARGET_SCALE else []:
            baseline = announced_trial(name, MEMORY_BASELINE_SCALE)
            results.memory_baselines.setdefault(name, []).append(baseline)
    return results


def measure_compiling(name: str) -> dict[str, Trial]:
    """The first trial fills a new kernel cache, and the second finds it full."""
    with TemporaryDirectory() as cache:
        return {
            state: announced_trial(name, WARM_UP_SCALE, NUMBA_CACHE_DIR=cache)
            for state in ("empty", "warm")
        }


def announced_trial(name: str, scale: float, **environment: str) -> Trial:
    rows = training_rows(scale * CONTENDERS[name].scale, CONTENDERS[name].workload)
    print(f"{name}, {rows:,} rows: ", end="", file=sys.stderr, flush=True)
    trial = run_trial(name, scale, **environment)
    print(", ".join(f"{step} {s:.1f} s" for step, s in trial.seconds.items()), file=sys.stderr)
    return trial


def judge(results: Results) -> list[Verdict]:
    small_rows, rows = training_rows(MEMORY_BASELINE_SCALE), training_rows(results.scale)
    return (
        judge_speed(results.trials)
        + judge_others(results.trials)
        + judge_fixed_costs(results.trials, results.by_kernel_cache)
        + [
            judge_memory(name, baselines, small_rows, results.trials[name], rows)
            for name, baselines in results.memory_baselines.items()
        ]
    )


def print_contenders(trials: Trials) -> None:
    header = ["contender", "model", "fit, s", "transform, s", "workers, MB", "driver, MB"]
    rows = [contender_row(name, repeats) for name, repeats in trials.items()]
    print_table([*header, "JVM, MB", "held-out AUC"], rows)
    print("\nMemory is the peak resident size during the fit, without idle Python workers.")


def contender_row(name: str, trials: list[Trial]) -> list[str]:
    settings = CONTENDERS[name].settings
    size = f"depth {settings.depth}" if settings.depth else f"{settings.leaves} leaves"
    model = f"{settings.trees} trees of {size}"
    if isinstance(CONTENDERS[name], FetchPush):
        model = f"{trials[0].summary['iterations']} iterations"
    peaks = [median_peak(trials, "fit", role) for role in ROLES]
    return [
        name,
        model,
        *(with_range([trial.seconds[step] for trial in trials]) for step in ("fit", "transform")),
        *(f"{peak / 1e6:.0f}" if peak else "-" for peak in peaks),
        f"{median(trial.auc for trial in trials):.4f}",
    ]


def print_phases(trials: Trials) -> None:
    rows = [
        phases_row(name, trials[name]) for name in trials if "rounds" in trials[name][0].summary
    ]
    if rows:
        print_table(["contender", "rounds", "moved, MB", "to driver, MB", "seconds by phase"], rows)


def phases_row(name: str, trials: list[Trial]) -> list[str]:
    """From the median fit, so that the phases add up to a time that was measured."""
    summary = sorted(trials, key=lambda trial: trial.seconds["fit"])[len(trials) // 2].summary
    phases = ", ".join(f"{phase} {s:.2f}" for phase, s in summary["secondsByPhase"].items())
    return [
        name,
        summary["rounds"],
        *(f"{summary[key] / 1e6:.0f}" for key in ("bytesMoved", "bytesToDriver")),
        phases,
    ]


def print_compile_time(by_kernel_cache: dict[str, Trial]) -> None:
    if not by_kernel_cache:
        return
    rows = []
    for step in ("first fit", "first transform"):
        empty, warm = (by_kernel_cache[state].seconds[step] for state in ("empty", "warm"))
        rows.append([step, f"{empty:.1f}", f"{warm:.1f}", f"{empty - warm:.1f}"])
    size = f"{training_rows(WARM_UP_SCALE):,} rows, {WARM_UP_TREES} trees"
    print_table([size, "empty kernel cache, s", "warm, s", "compiling, s"], rows)


def print_verdicts(verdicts: list[Verdict], scale: float) -> None:
    rows = [[each.target, each.measured, "met" if each.met else "MISSED"] for each in verdicts]
    if rows:
        print_table(["target (set for --scale 1)", "measured", "verdict"], rows)
    if scale < MEMORY_TARGET_SCALE:
        print(f"\nThe memory target is not judged below --scale {MEMORY_TARGET_SCALE:.2f}.")


def with_range(values: list[float]) -> str:
    spread = f" ({min(values):.2f}-{max(values):.2f})" if len(values) > 1 else ""
    return f"{median(values):.2f}{spread}"


def save(results: Results, verdicts: list[Verdict]) -> None:
    record = asdict(results) | {
        "settings": {name: asdict(CONTENDERS[name].settings) for name in results.trials},
        "targets": [asdict(verdict) for verdict in verdicts],
    }
    path = BUILD / "speed.json"
    path.write_text(json.dumps(record, indent=2))
    print(f"\nEvery trial is in {path}")


if __name__ == "__main__":
    main()
