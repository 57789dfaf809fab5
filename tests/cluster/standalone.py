"""A Spark standalone cluster with a host each for the master, the driver and every worker.

Spark's own ports are fixed, so that a firewall can leave them open and close all others.
"""

import os
import sys
import tempfile
from pathlib import Path

import pyspark
from pyspark.sql import SparkSession

from spark_hist_boost.spark.settings import task_slots
from tests.cluster.hosts import Lan
from tests.cluster.remote import RemotePython
from tests.spark.faults import eventually

WORKERS = ("w1", "w2", "w3")
TIMEOUT = 8  # spark.histBoost.timeout
_RPC_PORT, _BLOCKS_PORT = 7077, 7079
SPARK_PORTS = (_RPC_PORT, _BLOCKS_PORT)
_MASTER = f"spark://master:{_RPC_PORT}"
_SPARK_HOME = Path(pyspark.__file__).parent
_CONF = {
    "spark.master": _MASTER,
    "spark.driver.port": _RPC_PORT,
    "spark.blockManager.port": _BLOCKS_PORT,
    "spark.executor.memory": "600m",
    "spark.histBoost.timeout": TIMEOUT,
    "spark.sql.shuffle.partitions": len(WORKERS),
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}


class Cluster:
    """Starts the master and the `WORKERS`, of one core each. `lan` has the network's faults."""

    def __init__(self, lan: Lan) -> None:
        self.lan, local = lan, lan.folder / "local"
        # JVMs on two hosts can have one process id, and would then share a file of counters.
        java = f"{os.environ['JAVA_TOOL_OPTIONS']} -XX:-UsePerfData -Djava.io.tmpdir={local}"
        self._environment = os.environ | {
            "JAVA_TOOL_OPTIONS": java,
            "NUMBA_CACHE_DIR": os.environ.get("NUMBA_CACHE_DIR", tempfile.gettempdir()),
            "PYSPARK_PYTHON": sys.executable,
            "SPARK_DAEMON_MEMORY": "256m",
            "SPARK_HOME": str(_SPARK_HOME),
        }
        self._workers: set[str] = set()  # all that were ever started
        self._healthy: set[str] = set()
        for name in ("master", "driver", *WORKERS):
            lan.boot(name)
        self._start_daemon("master", "master.Master")
        assert eventually(lambda: "ALIVE" in lan.hosts["master"].log.read_text(), 120)
        for name in WORKERS:
            self._start_worker(name)
        self.driver: RemotePython | None = None

    def start_driver(self, conf: dict[str, object] | None = None) -> None:
        """Start a session with further settings in a new `driver`, and wait for its executors."""
        if self.driver is not None:
            self.driver.call(_stop_session)
        self.driver = RemotePython(self.lan.hosts["driver"], self._environment)
        self.driver.call(_start_session, _CONF | (conf or {}))
        self.await_slots(len(WORKERS))

    def await_slots(self, slots: int) -> None:
        """Wait until the session's executors have just this many slots."""
        assert eventually(lambda: self.driver.call(_slots) == slots, 180)

    def add_worker(self, name: str) -> None:
        """Boot a worker with an empty disk: a further one, or a new one in a lost one's place."""
        self.lan.boot(name)
        self._start_worker(name)

    def kill(self, name: str) -> None:
        """End all of a worker's processes, and lose its disk."""
        self._healthy.discard(name)
        self.lan.hosts[name].kill()

    def cut(self, name: str) -> None:
        """Drop all of a worker's packets."""
        self._healthy.discard(name)
        self.lan.cut(name)

    def restore(self) -> None:
        """End every fault, and go back to the `WORKERS`, with new hosts for the lost ones."""
        self.lan.heal()
        kept = self._healthy.intersection(WORKERS)
        for name in self._workers - kept:
            self.kill(name)
        self.await_slots(len(kept))
        for name in set(WORKERS) - kept:
            self.add_worker(name)
        self.await_slots(len(WORKERS))

    def firewall(self, *names: str) -> None:
        """Close these hosts to all calls but Spark's own."""
        for name in names:
            self.lan.firewall(name, SPARK_PORTS)

    def take_links(self) -> set[frozenset[str]]:
        """Return the pairs of hosts that have connected outside Spark since the last time."""
        return {frozenset(ends) for *ends, port in self.lan.take_calls() if port not in SPARK_PORTS}

    def _start_worker(self, name: str) -> None:
        self._workers.add(name)
        self._healthy.add(name)
        folder = self.lan.hosts[name].local / "work"
        options = "--cores", 1, "--memory", "1g", "--work-dir", folder
        self._start_daemon(name, "worker.Worker", *options, _MASTER)

    def _start_daemon(self, name: str, main: str, *options: object) -> None:
        command = _SPARK_HOME / "bin" / "spark-class", f"org.apache.spark.deploy.{main}"
        address = "--host", name, "--port", _RPC_PORT
        self.lan.hosts[name].start(*command, *address, *options, env=self._environment)


def _start_session(conf: dict[str, object]) -> None:
    SparkSession.builder.config(map=conf).getOrCreate()


def _stop_session() -> None:
    SparkSession.active().stop()


def _slots() -> int:
    return task_slots(SparkSession.active())
