"""The executors' side of the `resident` transport. `resident.py` describes the conversation."""

from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass

from spark_hist_boost.cluster.channel import Channel
from spark_hist_boost.cluster.gate import Invitation
from spark_hist_boost.cluster.mesh import Mesh
from spark_hist_boost.cluster.settings import ClusterSettings
from spark_hist_boost.collective.message import Message, as_text, under_prefix
from spark_hist_boost.collective.owners import Host
from spark_hist_boost.collective.roles import Block, Program
from spark_hist_boost.collective.worker import Worker
from spark_hist_boost.errors import FitError

ADDRESSES = "addresses"
CONSULT = "consult"  # the prefix of a message for a hosted owner
UNLINKED = "unlinked"  # why a task could not listen or reach its peers, as UTF-8
REFUSED = "refused"  # why it cannot hold its shard, likewise


@dataclass(frozen=True)
class Duty:
    """What travels in the tasks' closure."""

    invitation: Invitation
    settings: ClusterSettings
    workers: int
    hosting: bool  # whether the owners live in the tasks

    def serve(self, program: Program, rank: int, blocks: Iterable[Block], threads: int) -> None:
        """A task's whole life. It ends quietly when the driver or a peer is gone."""
        with closing(self.invitation.accept(rank)) as driver:
            try:
                worker = Worker.in_memory(program, blocks, threads)
            except FitError as error:
                driver.send({REFUSED: as_text(error)})
                return
            with suppress(ConnectionError, TimeoutError):
                if self.hosting:
                    self._serve_as_host(program, rank, driver, worker)
                else:
                    _answer_the_driver(driver, worker)

    def _serve_as_host(self, program: Program, rank: int, driver: Channel, worker: Worker) -> None:
        with Mesh(self.settings, self.invitation, rank, self.workers) as mesh:
            _link(driver, mesh)
            worker.restore(driver.receive())
            _host(driver, Host(program, worker, rank, self.workers, mesh.swap))


def _answer_the_driver(driver: Channel, worker: Worker) -> None:
    def serve(keys: Message) -> Message:
        driver.send(keys)
        return driver.receive()

    driver.send({})
    worker.restore(driver.receive())
    while True:
        driver.send(worker.answer(worker.fetch(driver.receive(), serve)))


def _link(driver: Channel, mesh: Mesh) -> None:
    try:
        driver.send({ADDRESSES: mesh.listen(driver.local_host)})
        mesh.link(driver.receive()[ADDRESSES])
        driver.send({})
    except OSError as error:  # the driver hangs up on reading this
        driver.send({UNLINKED: as_text(error)})


def _host(driver: Channel, host: Host) -> None:
    while True:
        message = driver.receive()
        part = under_prefix(CONSULT, message)
        driver.send(host.consult(part) if part else host.take_part(message))
