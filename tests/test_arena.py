"""Shards in mapped files: the arena itself, and the same models as in memory."""

import os
import resource
import tracemalloc
from functools import partial

import numpy as np
import pytest

from spark_hist_boost.arena import Arena, Buffer, is_mapped, rows_of
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.roles import DictStore
from spark_hist_boost.collective.worker import Worker
from spark_hist_boost.data.blocks import HASHES, LENGTHS, ArrayBlock, concatenate, reordered
from spark_hist_boost.errors import FitError
from spark_hist_boost.trees.hist.sweeps import DenseSweeps
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.linear.local import fit_linear, linear_sample
from tests.local import chunked, fit, prepare, sample, wide_sample
from tests.trees.variants import fit_variant


class Limited(LocalTransport):
    """Gives each worker an arena with its own limit, and checks that the first one needs files."""

    def __init__(self, blocks, limits, names=("slabs",), hosts=1, can_link=True):
        super().__init__(blocks, len(limits), hosts, can_link=can_link)
        self._stores, self._names = [DictStore(Arena(limit)) for limit in limits], names

    def _build_workers(self, strategy, count):
        split = [block.hash_partition(count, salt=0) for block in self._blocks]
        workers = [
            Worker.build(strategy, [parts[rank] for parts in split], [store])
            for rank, store in enumerate(self._stores)
        ]
        assert all(is_mapped(self._stores[0][name]) for name in self._names)
        return workers


def test_memory_goes_to_the_first_arrays_and_returns_when_they_are_freed(tmp_path):
    arena = Arena(100_000, tmp_path)
    first, second = arena.zeros((50_000,), np.uint8), arena.zeros((50, 1000), np.uint8)
    assert [is_mapped(first), is_mapped(second), is_mapped(second[3, 5:])] == [False, True, True]
    assert not second.any()
    assert not list(tmp_path.iterdir())
    del first
    assert not is_mapped(arena.zeros((50_000,), np.uint8))


@pytest.mark.parametrize("backwards", [False, True])
def test_a_sweep_has_each_row_once_and_keeps_what_was_written(backwards):
    arena = Arena(100_000)
    array = arena.zeros((30_001, 3), np.int32)
    for rows in arena.sweep(len(array), rows_of(array), backwards=backwards):
        assert array[rows].nbytes <= arena.piece_bytes
        array[rows] += 1
    assert (array == 1).all()


def append_parts(arena):
    buffer = Buffer(arena)
    for _ in range(10):
        buffer.write(np.zeros(30))
    return buffer.array((300,), float)


@pytest.mark.parametrize("allocate", [lambda arena: arena.zeros((300,), float), append_parts])
def test_a_full_disk_is_one_error_that_names_the_folder(tmp_path, allocate):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(FitError, match=rf"{tmp_path} \(File too large\)"):
            allocate(Arena(1000, tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("limit", [20_000, 1 << 30])
def test_reordering_piece_by_piece_equals_taking_the_rows(limit):
    rng, arena = np.random.default_rng(0), Arena(limit)
    lengths = rng.integers(0, 5, 3000).astype(np.uint32)
    by_row = {HASHES: np.arange(3000), LENGTHS: lengths, "bins": rng.random((3000, 2))}
    block = ArrayBlock(by_row | {"unused": np.empty(0)}, {"cells": rng.random(lengths.sum())})
    order = rng.permutation(3000)
    moved = reordered(concatenate([block], block.take(order[:0]), arena), order, arena)
    np.testing.assert_equal(moved.arrays(), block.take(order).arrays())


@pytest.mark.parametrize(
    ("name", "further"),
    [
        ("validation", {"gradient_precision": "low"}),
        ("ranking", {}),
        ("goss", {}),
        ("constraints", {}),
        ("absolute", {"tree_learner": "column"}),
    ],
)
def test_trees_from_files_are_the_same(name, further):
    names = ["slabs"] if "tree_learner" in further else ["slabs", "row_cells", "cell_rows", "pairs"]
    mapped = partial(Limited, limits=[6000], names=names)
    grow = partial(
        fit_variant, name, wide=True, parts=3, max_iter=3, min_instances_per_node=2, **further
    )
    assert grow(transport=mapped).same_as(grow())


@pytest.mark.parametrize("options", [{}, {"hosts": 2}, {"can_link": False}])
def test_workers_agree_on_a_plan_when_only_some_have_files(options):
    mixed = partial(Limited, limits=[9000, 1 << 30, 1 << 20], **options)
    grow = partial(fit, *wide_sample(), parts=4, max_iter=3)
    assert grow(transport=mixed).same_as(grow())


def test_a_dear_sweep_builds_many_nodes(monkeypatch):
    sweeps, narrowing = [], DenseSweeps._narrowing

    def counted(self, nodes, builds, records):
        sweeps.append(len(builds))
        return narrowing(self, nodes, builds, records)

    class Roomy(Arena):
        """It has room for histograms, but for no array."""

        def __init__(self, limit):
            super().__init__(limit)
            self.work_bytes = 1 << 30

    monkeypatch.setattr(DenseSweeps, "_narrowing", counted)
    monkeypatch.setattr(f"{__name__}.Arena", Roomy)
    monkeypatch.setattr("spark_hist_boost.trees.train.shard._DISK_BYTES_A_SECOND", 1e4)
    fit(*sample(5000), transport=partial(Limited, limits=[30_000]), max_iter=3, max_leaves=63)
    assert len(sweeps) < 3 * 20 < 3 * 60 < sum(sweeps)


@pytest.mark.parametrize("solver", ["l-bfgs", "sgd"])
def test_logistic_regression_from_files_is_the_same(solver):
    layout = {"parts": 3, "sparse": True}
    train = partial(fit_linear, *linear_sample(width=200), layout=layout, solver=solver, max_iter=3)
    mapped = train(transport=partial(Limited, limits=[20_000], names=["indices"]))
    np.testing.assert_array_equal(mapped.matrix, train().matrix)


@pytest.mark.parametrize("threads", [1, 2])
def test_laying_out_keeps_within_the_limit_and_leaves_no_file_open(threads):
    learner, (block,), _ = prepare(chunked(*wide_sample(4000, 100)), TreeSettings())
    limit, open_files = 2 << 20, len(os.listdir("/dev/fd"))

    def build(copies):
        stores = [DictStore(Arena(limit // threads)) for _ in range(threads)]
        return Worker.build(learner.strategy, (block for _ in range(copies)), stores)

    build(20)  # This loads the kernels.
    tracemalloc.start()
    try:
        build(100)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * limit < 100 * sum(a.nbytes for a in block.arrays().values()) / 5
    assert len(os.listdir("/dev/fd")) <= open_files
