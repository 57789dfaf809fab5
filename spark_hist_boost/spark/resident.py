"""`resident` on Spark, where the tasks can call the driver: one job for all rounds.

The tasks are ordinary ones. Barrier tasks would be refused under dynamic allocation, and could not
start on fewer slots than they ask for.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from spark_hist_boost.collective.resident import DriverUnreachable, ResidentTask, ResidentTransport
from spark_hist_boost.collective.roles import ParallelStrategy, StateLost
from spark_hist_boost.collective.tls import Credentials
from spark_hist_boost.collective.tracker import Tracker
from spark_hist_boost.progress import Progress
from spark_hist_boost.spark.background import BackgroundJob
from spark_hist_boost.spark.dataset import CELL, Batches, Convert, SparkDataset, chunks_in
from spark_hist_boost.spark.growth import Growth
from spark_hist_boost.spark.monitor import running_tasks
from spark_hist_boost.spark.task_memory import build_worker
from spark_hist_boost.spark.tasks import task_threads, this_task

_GOODBYE_SECONDS = 3.0


@dataclass(frozen=True)
class WorkerInput:
    """A partition of `chunks` for each worker, and how those become its blocks."""

    chunks: SparkDataset
    to_blocks: Convert

    def runner_of_task(self, strategy: ParallelStrategy) -> Callable[[ResidentTask, Batches], None]:
        """Return the function by which a Spark task runs a `ResidentTask` on its partition."""
        encrypts_disk = self.chunks.runner.settings.encrypts_disk
        build = partial(build_worker, strategy, encrypts_disk=encrypts_disk)
        return partial(_run_task, build, self.to_blocks)


def _run_task(build: Callable, to_blocks: Convert, task: ResidentTask, batches: Batches) -> None:
    blocks, threads = chunks_in(batches, to_blocks), task_threads()
    task.run(this_task().partitionId(), partial(build, blocks, threads), threads)


class SparkResident(ResidentTransport):
    """Starts a task on each partition of the input, and carries their rounds."""

    def __init__(self, source: WorkerInput, growth: Growth, *, can_link: bool) -> None:
        self._source, self._runner, self._growth = source, source.chunks.runner, growth
        super().__init__(source.chunks.partitions, self._runner.settings, can_link=can_link)
        self._job: BackgroundJob | None = None

    def wants_pause(self, progress: Progress) -> bool:
        return self._growth.pays(progress)

    def close(self) -> None:
        super().close()
        self._growth.close()
        if self._job is not None:
            self._job.stop(_GOODBYE_SECONDS if self._is_idle else 0)

    def _launch(self, strategy: ParallelStrategy) -> Tracker:
        runner, settings = self._runner, self._runner.settings
        credentials = Credentials.new(encrypted=settings.encrypts_network)
        try:
            tracker = Tracker(settings, range(self.costs.workers), credentials)
        except OSError as error:
            raise DriverUnreachable(f"the driver cannot listen ({error})") from None
        task = ResidentTask(tracker.address, settings, self.costs.can_link)
        run_task, self._address = self._source.runner_of_task(strategy), tracker.address
        # A task that raised would be retried for long. An accumulator tells of the first one.
        unreachable = self._unreachable = runner.spark.sparkContext.accumulator(0)

        def run(batches: Batches) -> Batches:
            try:
                run_task(task, batches)
            except DriverUnreachable:
                unreachable.add(1)
            yield from ()

        with ExitStack() as on_failure:
            on_failure.callback(tracker.close)
            self._job = BackgroundJob(runner, self._source.chunks.frame.select(CELL), run)
            on_failure.pop_all()
        return tracker

    def _all_have_slots(self) -> bool:
        assert self._job is not None
        return (running_tasks(self._runner.spark, self._job.tag) or 0) >= self.costs.workers

    def _check_tasks(self) -> None:
        """The tasks cannot tell that their job has ended: cancelled ones go on for a while."""
        assert self._job is not None
        has_ended = not self._job.running
        if self._unreachable.value and len(self._joined) < self.costs.workers:
            raise DriverUnreachable(f"the tasks cannot reach the driver at {self._address}")
        if has_ended:
            self._job.results()
            raise StateLost("the tasks ended")
