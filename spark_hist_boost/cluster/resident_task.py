"""The executors' side of the `resident` transport. `resident.py` describes the conversation.

Tasks are on the same *host* if they can open each other's memory files, which Linux allows to the
processes of one user in one container. Names and addresses would not tell that.
"""

import os
import secrets
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from spark_hist_boost.cluster.channel import Channel
from spark_hist_boost.cluster.gate import Invitation
from spark_hist_boost.cluster.mesh import Allgather, Mesh
from spark_hist_boost.cluster.settings import ClusterSettings
from spark_hist_boost.collective.communicator import Communicator, Team, memory_file
from spark_hist_boost.collective.message import Message, as_text, from_text, under_prefix
from spark_hist_boost.collective.network import Network, partners
from spark_hist_boost.collective.owners import Host, hosted_shares
from spark_hist_boost.collective.roles import Block, Program, StateLost
from spark_hist_boost.collective.worker import Worker
from spark_hist_boost.errors import FitError

LINES = "lines"  # UTF-8: a task's line for all others, or all tasks' lines
CONSULT = "consult"  # the prefix of a message for a hosted owner
UNLINKED = "unlinked"  # why a task could not listen or reach its peers, as UTF-8
REFUSED = "refused"  # why it cannot hold its shard, likewise


@dataclass(frozen=True)
class Duty:
    """What travels in the tasks' closure."""

    invitation: Invitation
    settings: ClusterSettings
    workers: int
    may_link: bool

    def serve(self, program: Program, rank: int, blocks: Iterable[Block], threads: int) -> None:
        """A task's whole life. It ends quietly when the driver or a peer is gone."""
        with closing(self.invitation.accept(rank)) as driver:
            try:
                worker = Worker.in_memory(program, blocks, threads)
            except FitError as error:
                driver.send({REFUSED: as_text(error)})
                return
            mesh = Mesh(self.settings, self.invitation, rank, driver)
            with suppress(ConnectionError, TimeoutError, StateLost), mesh:
                hosting = self.may_link and hosted_shares(program, self.workers)
                try:
                    if hosting:
                        others = set(range(self.workers)) - {rank}
                        mesh.link(others, partial(_allgather, driver))
                    elif self.may_link and program.sharing(self.workers).linked:
                        worker.link(_communicators(driver, mesh, rank, threads))
                except OSError as error:  # the driver hangs up on reading this
                    driver.send({UNLINKED: as_text(error)})
                    return
                driver.send({})
                worker.restore(driver.receive())
                if hosting:
                    _host(driver, Host(program, worker, rank, self.workers, mesh.swap))
                else:
                    _answer_the_driver(driver, worker)


def _allgather(driver: Channel, line: str) -> list[str]:
    driver.send({LINES: as_text(f"{line}\n")})
    return from_text(driver.receive()[LINES]).splitlines()


def _communicators(driver: Channel, mesh: Mesh, rank: int, threads: int) -> list[Communicator]:
    """One for each of this task's threads."""
    allgather = partial(_allgather, driver)
    memory, files = _hosts_memory(rank, allgather, mesh)
    leaders = sorted(files.index(file) for file in set(files))
    host, hosts = leaders.index(files.index(files[rank])), len(leaders)
    mesh.link([leaders[own] for own in partners(host, hosts) if rank == leaders[host]], allgather)

    def swap(messages: dict[int, Message], senders: Iterable[int]) -> dict[int, Message]:
        outgoing = {leaders[receiver]: own for receiver, own in messages.items()}
        received = mesh.swap(outgoing, [leaders[sender] for sender in senders])
        return {leaders.index(sender): own for sender, own in received.items()}

    first, size = (own.count(files[rank]) * threads for own in (files[:rank], files))
    teams = (
        Team(first + thread, size, host, hosts, len(files) * threads, threads)
        for thread in range(threads)
    )
    return [Communicator(team, memory, Network(host, hosts, swap), driver.check) for team in teams]


def _hosts_memory(rank: int, allgather: Allgather, held: ExitStack) -> tuple[BinaryIO, list[str]]:
    """Each task offers a file, and takes the first that it can open. All hear who took whose."""
    name = f"hist-boost-{secrets.token_hex(16)}"
    memory, taken = held.enter_context(memory_file(name)), rank
    offers = allgather(f"{name} /proc/{os.getpid()}/fd/{memory.fileno()}")
    for other, (name, path) in enumerate(offer.split() for offer in offers[:rank]):
        with suppress(OSError):
            if name in os.readlink(path):  # on another machine, the path leads to something else
                memory = held.enter_context(open(path, "r+b", buffering=0))  # noqa: SIM115
                taken = other
                break
    return memory, allgather(str(taken))


def _answer_the_driver(driver: Channel, worker: Worker) -> None:
    def serve(keys: Message) -> Message:
        driver.send(keys)
        return driver.receive()

    while True:
        driver.send(worker.answer(worker.fetch(driver.receive(), serve)))


def _host(driver: Channel, host: Host) -> None:
    while True:
        message = driver.receive()
        part = under_prefix(CONSULT, message)
        driver.send(host.consult(part) if part else host.take_part(message))
