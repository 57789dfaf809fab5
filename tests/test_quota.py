"""Quotas, read from copies of Linux's files, and a task's share of them."""

import os
import resource

import pytest

from spark_hist_boost import quota
from spark_hist_boost.spark.task_memory import task_share

GIB, MIB = 1 << 30, 1 << 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that describes a machine of 16 CPUs, with 64 GiB free, by its files."""
    monkeypatch.setattr(quota, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(quota, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)

    def describe(groups, files):
        usual = {
            "proc/self/cgroup": groups,
            "proc/meminfo": f"MemFree: 1 kB\nMemAvailable:   {64 << 20} kB",
            "proc/self/status": "VmSize:\t1048576 kB\nVmData:\t524288 kB\nRssAnon:\t102400 kB",
        }
        for name, text in (usual | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return describe


V1 = "4:memory:/pod/task\n2:cpu,cpuacct:/pod/task\n1:name=systemd:/\n0::/"


@pytest.mark.parametrize(
    ("groups", "files", "cpus", "memory"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": GIB}, 3, GIB),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 12, quota.NO_LIMIT),
        (
            "0::/pod/task",
            {"pod/cpu.max": "50000 100000", "pod/memory.high": GIB, "pod/task/memory.max": 2 * GIB},
            1,
            GIB,
        ),
        (
            V1,
            {
                "cpu/pod/task/cpu.cfs_quota_us": -1,
                "cpu/pod/task/cpu.cfs_period_us": 100000,
                "cpu/pod/cpu.cfs_quota_us": 400000,
                "cpu/pod/cpu.cfs_period_us": 100000,
                "memory/pod/task/memory.limit_in_bytes": 3 * GIB,
            },
            4,
            3 * GIB,
        ),
        (V1, {"memory/memory.limit_in_bytes": GIB}, 12, GIB),  # as Docker mounts it
    ],
)
def test_the_tightest_limit_binds(machine, groups, files, cpus, memory):
    machine(groups, files)
    assert (quota.cpus(), quota.container_memory()) == (cpus, memory)


EXECUTOR = {"executor.memory": "4G", "executor.cores": "4"}


@pytest.mark.parametrize(
    ("conf", "container", "task_cpus", "share"),
    [
        ({"master": "k8s://host", **EXECUTOR}, 8 * GIB, 1, (4096 - 900) // 4 - 100),
        ({"master": "k8s://host", **EXECUTOR}, 8 * GIB, 2, (4096 - 900) // 2 - 100),
        (
            {"master": "k8s://host", "memory.offHeap.enabled": "true", "memory.offHeap.size": "1g"},
            4 * GIB,
            1,
            2048 - 900 - 100,
        ),
        ({"master": "yarn", "executor.memoryOverhead": "7044", **EXECUTOR}, "max", 1, 1536 - 100),
        ({"master": "yarn", "executor.pyspark.memory": "2gb"}, "max", 1, 2048 + 384 - 900 - 100),
        ({"master": "spark://host", **EXECUTOR}, "max", 2, 8192),
        ({"master": "local[32,2]"}, "max", 1, 2048),
        ({"master": "local[*]", "driver.memory": "124m"}, 13 * GIB, 1, 1024 - 100),
    ],
)
def test_a_task_leaves_room_for_the_jvm_and_other_tasks(machine, conf, container, task_cpus, share):
    machine("0::/", {"memory.max": container})
    assert task_share(lambda key: conf.get(key.removeprefix("spark.")), task_cpus) == share * MIB


def test_resource_limits_count_what_the_process_has_already(machine, monkeypatch):
    machine("0::/", {})
    limits = {resource.RLIMIT_AS: 2 * GIB, resource.RLIMIT_DATA: 3 * GIB}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits[kind], -1))
    assert quota.address_space() == GIB
    assert task_share({"spark.master": "local"}.get, 1) == 2560 * MIB
