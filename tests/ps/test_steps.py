"""Users' steps over in-process workers, against sums that can be worked out by hand."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_hist_boost import FitError
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import train
from spark_hist_boost.collective.roles import StateLost
from spark_hist_boost.ps import learner as passes
from spark_hist_boost.ps.frames import FrameAlgorithm, read_frames
from spark_hist_boost.ps.learner import PassLearner, Schedule, ServerStrategy
from spark_hist_boost.ps.tables import Table

KEYS = np.random.default_rng(0).integers(0, 40, 300)
COUNTS = {"counts": Table((50,), "int64")}


def run(
    step, tables=COUNTS, workers=1, servers=None, schedule=(1, 1000, None), transport=LocalTransport
):
    blocks = list(read_frames([pa.record_batch({"hash": np.arange(300), "key": KEYS})]))
    values = {name: table.zeros(table.shape[0]) for name, table in tables.items()}
    learner = PassLearner(values, Schedule(*schedule), 300, 300)
    strategy = ServerStrategy(FrameAlgorithm(step), tables, schedule[1], servers)
    train(learner, strategy, lambda _: transport(blocks, workers), blocks[0].row_checksum)
    return learner


def count(batch, servers):
    servers.push("counts", batch.key, 1)
    return len(batch)


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(["int32", "int64", "float32", "float64"]),
    shape=st.sampled_from([(50,), (40, 1), (41, 3)]),
    workers=st.integers(1, 4),
    servers=st.sampled_from([None, 1, 3, 60]),
    batch_size=st.sampled_from([25, 1000]),
    local_steps=st.sampled_from([None, 1, 3]),
)
def test_every_row_pushes_once_a_pass(dtype, shape, workers, servers, batch_size, local_steps):
    tables = {"counts": Table(shape, dtype), "unused": Table((3,))}
    learner = run(count, tables, workers, servers, (2, batch_size, local_steps))
    counts = learner.values["counts"]
    assert (counts.dtype, counts.shape, learner.costs) == (dtype, shape, [1, 1])
    assert (2 * np.bincount(KEYS, minlength=shape[0]) == counts.T).all()


@pytest.mark.parametrize(
    ("servers", "size", "can_link", "expected"),
    [
        (None, 10_000, True, 1),
        (None, 10_001, True, 2),
        (None, 90_000, True, 3),
        (2, 50, True, 2),
        (5, 50, True, 3),
        (5, 90_000, False, 1),
    ],
)
def test_the_servers_grow_with_the_tables_up_to_one_a_worker(
    servers, size, can_link, expected, monkeypatch
):
    made = Mock(wraps=passes.Server)
    monkeypatch.setattr(passes, "Server", made)
    run(
        count,
        {"counts": Table((size,))},
        3,
        servers,
        transport=partial(LocalTransport, can_link=can_link),
    )
    spans = [call.args[1] for call in made.call_args_list]
    assert sum(start < stop for start, stop in spans) == expected


@pytest.mark.parametrize("can_link", [False, True])
def test_first_values_reach_the_servers_in_parts_and_only_once(can_link, monkeypatch):
    monkeypatch.setattr(passes, "_WRITE_BYTES", 20_000)
    initial = np.random.default_rng(0).integers(-1, 2, (3000, 2))
    blocks = list(read_frames([pa.record_batch({"hash": np.arange(300), "key": KEYS})]))
    learner = PassLearner({"counts": initial}, Schedule(1, 1000, None), 300, 300)
    strategy = ServerStrategy(FrameAlgorithm(count), {"counts": Table((3000, 2), "int64")}, 1000, 4)
    transport = LocalTransport(blocks, 5, hosts=3, can_link=can_link)
    train(learner, strategy, lambda _: transport, blocks[0].row_checksum)
    assert (np.bincount(KEYS, minlength=3000) == (learner.values["counts"] - initial).T).all()
    assert transport.bytes_moved - transport.bytes_to_driver < 1.5 * initial.nbytes


def test_a_mean_is_over_the_workers_that_pushed_to_the_key():
    def step(batch, servers):
        servers.push("means", np.unique(batch.key), [2.0, 5.0])

    means = run(step, {"means": Table((50, 2), averaged=True)}, workers=8).values["means"]
    assert (means == np.outer(np.isin(range(50), KEYS), [2, 5])).all()


@pytest.mark.parametrize(("local_steps", "others_seen"), [(1, True), (100, False)])
def test_a_fetch_sees_own_pushes_at_once_and_others_after_a_round(local_steps, others_seen):
    seen = []

    def step(batch, servers):
        seen.append(int(servers.fetch(counts=[7, 7])[1]))
        servers.push("counts", [7, 8], len(batch))

    run(step, workers=3, schedule=(1, 10, local_steps))
    assert 80 < max(seen) < 300
    assert (max(seen) > 200) == others_seen


def test_a_push_counts_once_however_often_it_is_computed(monkeypatch):
    monkeypatch.setattr(passes, "_SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(passes, "_SNAPSHOT_SHARE", np.inf)
    rounds = iter(range(10**6))

    class Unreliable(LocalTransport):
        def gather(self, request):
            super().gather(request)
            return super().gather(request)

        def ask(self, request):
            result = super().ask(request)
            if next(rounds) % 5 == 4:  # too often for a run to get through without snapshots
                raise StateLost
            return result

    learner = run(count, schedule=(6, 100, 1), transport=partial(Unreliable, can_link=False))
    assert (learner.values["counts"] == 6 * np.bincount(KEYS, minlength=50)).all()
    assert learner.costs == [1] * 6


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (lambda batch, servers: 1 / 0, "ZeroDivisionError"),
        (lambda batch, servers: servers.fetch(count=[1]), "no table 'count', only counts"),
        (lambda batch, servers: servers.fetch(counts=[50]), "from 0 to 49, but not 50"),
        (lambda batch, servers: servers.push("counts", [-1], 1), "but not -1"),
        (lambda batch, servers: servers.fetch(counts=[1.5]), "must be a list of integers"),
        (lambda batch, servers: servers.push("counts", [1], 0.5), "must be int64"),
        (lambda batch, servers: servers.push("counts", [1], [1, 2]), r"of shape \(1,\)"),
        (
            lambda batch, servers: [servers.fetch(counts=[k]) for k in (1, 2)],
            "key 2 .* unannounced",
        ),
    ],
)
def test_a_failing_step_is_reported_with_its_line(step, complaint):
    with pytest.raises(FitError, match=rf"test_steps.py, line \d+\. .*{complaint}"):
        run(step, workers=3)


def test_a_step_in_a_folder_named_like_the_package_is_the_users():
    step = eval(compile("lambda batch, servers: 1 / 0", "spark_hist_boost/jobs/mine.py", "eval"))
    with pytest.raises(FitError, match=r"mine.py, line 1\. ZeroDivisionError"):
        run(step)
