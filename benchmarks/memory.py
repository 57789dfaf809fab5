"""Resident memory of a process and its descendants, sampled from outside, by role."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import psutil

ROLES = WORKERS, DRIVER, JVM = "workers", "driver", "jvm"
LARGEST = "largest"  # of the single Python processes
MOST_SECONDS, MOST_BYTES = 1800, 18 << 30  # a trial is ended beyond either
SAMPLE_SECONDS = 0.1
# Listing descendants reads the whole process table, so it is done less often than sampling.
SAMPLES_PER_LISTING = 10
IDLE_CPU_SECONDS = 0.05


@dataclass(frozen=True)
class Sample:
    """Samples that were taken together have the same `time`."""

    time: float
    pid: int
    role: str
    resident_bytes: int
    cpu_seconds: float


def sample_until_exit(driver: psutil.Popen) -> list[Sample]:
    samples: list[Sample] = []
    roles: dict[psutil.Process, str] = {}
    deadline = time.monotonic() + MOST_SECONDS
    while driver.poll() is None:
        roles = _list_roles(driver) or roles
        for _ in range(SAMPLES_PER_LISTING):
            samples += (latest := _sample(roles))
            if sum(s.resident_bytes for s in latest) > MOST_BYTES or time.monotonic() > deadline:
                with suppress(psutil.NoSuchProcess):
                    driver.kill()
            time.sleep(SAMPLE_SECONDS)
    # The JVM outlives its driver by a moment, and must not overlap the next trial.
    psutil.wait_procs(roles, timeout=5)
    return samples


def peak_bytes(samples: list[Sample], start: float, end: float) -> dict[str, int]:
    """Each role's largest total at one moment, without the workers that sat idle throughout."""
    during = [sample for sample in samples if start <= sample.time <= end]
    busy = _busy_pids(during)
    totals: dict[str, Counter[float]] = {role: Counter() for role in ROLES}
    for sample in during:
        if sample.role != WORKERS or sample.pid in busy:
            totals[sample.role][sample.time] += sample.resident_bytes
    largest = max((sample.resident_bytes for sample in during if sample.role != JVM), default=0)
    return {role: max(totals[role].values(), default=0) for role in ROLES} | {LARGEST: largest}


def _busy_pids(samples: list[Sample]) -> set[int]:
    first = {sample.pid: sample.cpu_seconds for sample in reversed(samples)}
    return {s.pid for s in samples if s.cpu_seconds - first[s.pid] > IDLE_CPU_SECONDS}


def _list_roles(driver: psutil.Process) -> dict[psutil.Process, str]:
    """Empty if a process ended while it was being listed."""
    with suppress(psutil.NoSuchProcess):
        children = driver.children(recursive=True)
        roles = {child: JVM if child.name() == "java" else WORKERS for child in children}
        return {driver: DRIVER, **roles}
    return {}


def _sample(roles: dict[psutil.Process, str]) -> list[Sample]:
    now = time.monotonic()
    samples = []
    for process, role in roles.items():
        with suppress(psutil.NoSuchProcess):
            cpu = process.cpu_times()
            resident = process.memory_info().rss
            samples.append(Sample(now, process.pid, role, resident, cpu.user + cpu.system))
    return samples
