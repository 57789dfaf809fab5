"""Several hosts on one Linux machine, joined by a router that can drop and delay their packets.

A host is a set of namespaces, with its own address, name, processes and local disk. Its first
process only waits for a pipe from the tests to close. The kernel then ends the host's other
processes and removes its links, so nothing outlives the tests, even if they are killed. The
namespaces have no names that two runs could share, and none has a route to the outside.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tests.processes import ROOT

_SUBNET = "10.77.0"
_ROUTER = f"{_SUBNET}.254"
_PROGRAMS = {"ip": "iproute2", "nft": "nftables", "nsenter": "util-linux", "unshare": "util-linux"}
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
# A host's first process inherits its orphans, and the kernel reaps them if it ignores SIGCHLD.
_BOOT = """
hostname "$0" && ip link set lo up && mount --bind "$1/hosts" /etc/hosts &&
mount --bind "$2" "$1/local" && echo up && exec env --ignore-signal=CHLD cat
"""
# `calls` records every connection that is accepted, as callee . caller . port.
_RULES = """
table ip router {
    set calls { type ipv4_addr . ipv4_addr . inet_service; flags dynamic; }
    chain faults { type filter hook forward priority 0; }
    chain record {
        type filter hook forward priority 1;
        tcp flags & (syn|ack) == syn|ack add @calls { ip saddr . ip daddr . tcp sport }
    }
}
"""


@cache
def obstacle() -> str | None:
    """Return why this machine cannot make hosts, or None if it can."""
    if sys.platform != "linux" or os.geteuid():
        return "network namespaces need Linux and root"
    if missing := sorted({name for tool, name in _PROGRAMS.items() if not shutil.which(tool)}):
        return f"install {' and '.join(missing)}"
    probe = [*_UNSHARE, "sh", "-c", "ip link add type veth && nft -f -"]
    done = subprocess.run(probe, input=_RULES, capture_output=True, text=True)
    return f"the kernel refuses: {done.stderr.strip()}" if done.returncode else None


class Host:
    """One host. Every host sees its own `disk` at the same path, `local`."""

    def __init__(self, name: str, address: str, folder: Path) -> None:
        self.name, self.address = name, address
        self.disk, self.local = Path(tempfile.mkdtemp(prefix=name, dir=folder)), folder / "local"
        self.log = folder / f"{name}.log"
        self._started: list[subprocess.Popen] = []
        self._holder = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", _BOOT, name, folder, self.disk],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid  # a process in the host's network namespace

    def run(self, *command: object, stdin: str = "") -> str:
        """Run a command to its end, and return what it printed."""
        done = subprocess.run(self._entered(command), input=stdin, capture_output=True, text=True)
        assert not done.returncode, f"{command} failed on {self.name}: {done.stderr}"
        return done.stdout

    def start(self, *command: object, **options: object) -> subprocess.Popen:
        """Start a command, which prints to the host's log unless Popen's `options` say so."""
        with self.log.open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._started.append(subprocess.Popen(self._entered(command), **streams | options))
        return self._started[-1]

    def kill(self) -> None:
        """End all of the host's processes with SIGKILL, and delete its disk."""
        if self._holder.returncode is None:
            self._holder.communicate()
            for process in self._started:
                process.wait()
            shutil.rmtree(self.disk)

    def _entered(self, command: tuple) -> list[str]:
        pids = f"--pid=/proc/{self.pid}/ns/pid_for_children"
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", pids]
        variables = [f"TMPDIR={self.local}", f"SPARK_LOCAL_IP={self.address}", f"PYTHONPATH={ROOT}"]
        return [*enter, "env", f"--chdir={self.local}", *variables, *map(str, command)]


class Lan:
    """The hosts and their router. Faults add up until `heal`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.hosts = folder, {}
        self._links = 0
        (folder / "local").mkdir()
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        self._router = Host("router", _ROUTER, folder)
        self._router.run("nft", "-f", "-", stdin=_RULES)
        # Delayed packets come back in through another link than their sender's.
        settings = "echo 1 >ip_forward; echo 0 | tee conf/all/rp_filter conf/default/rp_filter"
        self._router.run("sh", "-ec", f"cd /proc/sys/net/ipv4; {settings}")

    def boot(self, name: str) -> Host:
        """Add a host. One of the same name is killed, and gives up its address."""
        if name in self.hosts:
            self.hosts[name].kill()
            address = self.hosts[name].address
        else:
            address = f"{_SUBNET}.{len(self.hosts) + 1}"
            with (self.folder / "hosts").open("a") as names:
                names.write(f"{address} {name}\n")
        host = self.hosts[name] = Host(name, address, self.folder)
        self._links += 1
        link, router = f"link{self._links}", self._router
        ends = [link, "netns", router.pid, "type", "veth", "peer", "eth0", "netns", host.pid]
        subprocess.run(["ip", "link", "add", *map(str, ends)], check=True)
        _ip(
            router,
            f"address add {_ROUTER} dev {link}",
            f"link set {link} up",
            f"route replace {address} dev {link}",
        )
        _ip(
            host,
            f"address add {address} peer {_ROUTER} dev eth0",
            "link set eth0 up",
            f"route add {_SUBNET}.0/24 via {_ROUTER}",
        )
        return host

    def cut(self, name: str) -> None:
        """Drop every packet to and from a host, so that it falls silent."""
        for end in ("saddr", "daddr"):
            self._drop(f"ip {end} {self.hosts[name].address}")

    def firewall(self, name: str, open_ports: Collection[int]) -> None:
        """Drop new calls to a host, but for those to the open ports."""
        calls = f"ip daddr {self.hosts[name].address} tcp flags & (syn|ack) == syn"
        self._drop(f"{calls} tcp dport != {{ {', '.join(map(str, open_ports))} }}")

    def heal(self) -> None:
        """Let all packets pass again."""
        self._router.run("nft", "flush chain ip router faults")

    @contextmanager
    def delayed(self, seconds: float) -> Iterator[None]:
        """Hold every packet back for this long on its way from one host to another."""
        program = sys.executable, Path(__file__).with_name("delay_line.py"), "delay", seconds
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with self._router.start(*program, **pipes) as line:
            assert line.stdout.readline(), self._router.log.read_text()
            _ip(
                self._router,
                "link set delay up",
                "route add default dev delay table 1",
                "rule add priority 1 iif delay table main",
                "rule add priority 2 table 1",
            )
            try:
                yield
            finally:
                _ip(self._router, "rule delete priority 2", "rule delete priority 1")

    def take_calls(self) -> list[tuple[str, str, int]]:
        """Return the (caller, callee, port) of the connections made since the last time."""
        listing = json.loads(self._router.run("nft", "--json", "list set ip router calls"))
        self._router.run("nft", "flush set ip router calls")
        names = {host.address: name for name, host in self.hosts.items()}
        calls = (element["concat"] for element in listing["nftables"][-1]["set"].get("elem", []))
        return [(names[caller], names[callee], port) for callee, caller, port in calls]

    def close(self) -> None:
        for host in [*self.hosts.values(), self._router]:
            host.kill()

    def _drop(self, packets: str) -> None:
        self._router.run("nft", f"add rule ip router faults {packets} drop")


def _ip(host: Host, *commands: str) -> None:
    host.run("ip", "-batch", "-", stdin="\n".join(commands) + "\n")
