"""The hot loop: building the dense part of a histogram from a node's rows.

For one slab at a time (`layout.py`), each row adds its gradient pair to one *accumulator* of each
group, by a single instruction. At full precision an accumulator is a *vector* of four int64. At low
precision it is one *word*, which holds all three sums and is added in about half the time:

    gradient (25 bits, signed) | hessian (25 bits, signed) | count (14 bits)

The words are flushed into the histogram before any could overflow, so the sums are exact.
The roots of an iteration's trees have the same rows, so one vector can take the words of four.

In the kernels, `slab` is (all rows, groups), `pairs` is (all rows, 2), `rows` lists the node's rows
and `wanted` the slab's groups to build. Row j of `sums` has the accumulators of group `wanted[j]`.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.compiled import add_lanes, helper, never_inline, prefetch, unrolled_adds
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist.batch import BUILDS, Batch
from spark_hist_boost.trees.hist.gain import EMPTY, Sums, plus_bin
from spark_hist_boost.trees.hist.histogram import COUNT, GRADIENT, HESSIAN, Histograms
from spark_hist_boost.trees.hist.layout import SLAB, Packing, lower_bound
from spark_hist_boost.trees.hist.partition import PARENT, START, STOP, TREE, NodeRows

LANES = 4  # of a vector
_STRIDE = 258  # accumulators from one byte-sized group to the next; 256 would crowd some cache sets
_AHEAD = 48  # rows to prefetch

_COUNT_BITS, _SUM_BITS = 14, 25
_MAX_ROWS, _MAX_SUM = 2**_COUNT_BITS - 1, 2 ** (_SUM_BITS - 1) - 1

_add_to_first_groups = unrolled_adds(SLAB, _STRIDE)

# The rows, the batch, `TreeLayouts.starts`, and the `Histograms.dense` (builds, bins, 3) to fill.
Work = tuple[NodeRows, Batch, np.ndarray, np.ndarray]


class _DenseRows(NamedTuple):
    slabs: np.ndarray  # (slabs, rows, groups)
    packing: Packing
    first_column: int  # where the slabs' columns begin in a tree's layout
    sums: np.ndarray  # int64 (SLAB, stride * lanes); all zeros between uses
    wanted: np.ndarray  # uint64 (SLAB,): scratch
    keep: int  # -1 to add to the histograms, or 0 to overwrite them


def building_step(
    slabs: np.ndarray,
    packing: Packing,
    first_column: int,
    work: Work,
    *,
    in_words: bool,
    adds: bool = False,
    joins_roots: bool = False,
) -> Step:
    """Return the step that builds the sampled columns' bins for each of a batch's builds.

    Words give the same sums as vectors, but are fast only if most gradient pairs are small. If
    the step `adds`, the histograms keep what they had. Joining roots pays if most columns are
    sampled, and applies only to words.
    """
    build, lanes = (_build_in_words, 1) if in_words else (_build_in_vectors, LANES)
    stride = max(_STRIDE, int(packing.sizes.max(initial=0)) + 2)
    sums = aligned_zeros(SLAB * stride * lanes).reshape(SLAB, -1)
    dense = _DenseRows(slabs, packing, first_column, sums, np.empty(SLAB, np.uint64), -int(adds))
    if in_words and joins_roots:
        vectors = aligned_zeros(sums.size * LANES).reshape(SLAB, -1)
        return bind(_build_with_joined_roots, dense, *work, vectors)
    return bind(build, dense, *work)


def aligned_zeros(words: int) -> np.ndarray:
    """Return int64 zeros that start a cache line. A vector across two lines is slower by half."""
    padded = np.zeros(words + 8, np.int64)
    start = -padded.ctypes.data % 64 // 8
    return padded[start : start + words]


@helper
def sum_totals(nodes: NodeRows, batch: Batch, all_starts: np.ndarray, out: Histograms) -> None:
    """Fill `out.totals` from the first dense column, once it is built, or else from the rows."""
    for build in range(batch.sizes[BUILDS]):
        record, total = nodes.records[batch.builds[build, 0]], EMPTY
        tree, starts = record[TREE], all_starts[record[TREE]]
        if starts[-1]:
            for index in range(starts[lower_bound(starts, 1)]):
                total = plus_bin(total, out.dense[build], index)
        else:
            for row in nodes.order[tree, record[START] : record[STOP]]:
                pair = nodes.gradient_pairs[tree, row]
                total = total[0] + pair[0], total[1] + pair[1], total[2] + 1
        out.totals[build, GRADIENT], out.totals[build, HESSIAN], out.totals[build, COUNT] = total


@helper
def _build_in_vectors(
    dense: _DenseRows, nodes: NodeRows, batch: Batch, all_starts: np.ndarray, built: np.ndarray
) -> None:
    (members, bounds, factors, sizes), sums = dense.packing, dense.sums
    for build in range(batch.sizes[BUILDS]):
        record, out = nodes.records[batch.builds[build, 0]], built[build]
        tree = record[TREE]
        rows = nodes.order[tree, record[START] : record[STOP]]
        pairs, starts = nodes.gradient_pairs[tree], all_starts[tree, dense.first_column :]
        for number in range(len(dense.slabs)):
            slab, first = dense.slabs[number], number * dense.slabs.shape[2]
            wanted = dense.wanted[: _list_wanted(dense, first, starts)]
            if len(wanted):
                _add_vectors(slab, rows, pairs, wanted, sums)
            for j in range(len(wanted)):
                group = first + int64(wanted[j])
                vectors = sums[j, : sizes[group] * LANES]
                for column in members[bounds[group] : bounds[group + 1]]:
                    bins = out[starts[column] : starts[column + 1]]
                    _flush_vectors(vectors, factors[column], dense.keep, bins)
                _clear(vectors)


@helper
def _add_vectors(
    slab: np.ndarray, rows: np.ndarray, pairs: np.ndarray, wanted: np.ndarray, sums: np.ndarray
) -> None:
    never_inline()
    unrolled = _can_unroll(wanted, sums, LANES)
    for i in range(len(rows)):
        row = _prefetched_row(slab, rows, pairs, i)
        _add_row(slab[row], wanted, unrolled, sums, (*_pair_of(pairs, row), 1, 0))


@helper
def _flush_vectors(vectors: np.ndarray, factor: int, keep: int, out: np.ndarray) -> None:
    """Add a group's vectors to one column's bins (n, 3). `keep` is -1, or 0 to overwrite those."""
    alone = len(out) * LANES == len(vectors)
    for digit in range(len(out)):
        for lane in range(3):
            if alone:
                total = vectors[uint64(digit * LANES + lane)]
            else:
                total = _marginal(vectors[lane:], LANES, factor, len(out), digit)
            out[digit, lane] = (out[digit, lane] & keep) + total


@helper
def _build_in_words(
    dense: _DenseRows, nodes: NodeRows, batch: Batch, all_starts: np.ndarray, built: np.ndarray
) -> None:
    _build_words_from(0, dense, nodes, batch, all_starts, built)


@helper
def _build_words_from(
    first_build: int,
    dense: _DenseRows,
    nodes: NodeRows,
    batch: Batch,
    all_starts: np.ndarray,
    built: np.ndarray,
) -> None:
    for build in range(first_build, batch.sizes[BUILDS]):
        record, out = nodes.records[batch.builds[build, 0]], built[build]
        tree = record[TREE]
        pairs, starts = nodes.gradient_pairs[tree], all_starts[tree, dense.first_column :]
        for number in range(len(dense.slabs)):
            slab, first = dense.slabs[number], number * dense.slabs.shape[2]
            wanted = dense.wanted[: _list_wanted(dense, first, starts)]
            rows = nodes.order[tree, record[START] : record[STOP]]
            keep = dense.keep  # A flush that overwrites `out` must run even without rows.
            while len(wanted) and (len(rows) or not keep):
                taken, is_outsize = _add_words(slab, rows[:_MAX_ROWS], pairs, wanted, dense.sums)
                outsize = _pair_of(pairs, uint64(rows[0])) if is_outsize else (0, 0)
                _flush_slab(dense, first, wanted, starts, outsize, keep, out)
                rows, keep = rows[taken:], -1


@helper
def _add_words(
    slab: np.ndarray, rows: np.ndarray, pairs: np.ndarray, wanted: np.ndarray, sums: np.ndarray
) -> tuple[int, bool]:
    """Add rows while no word can overflow. Return how many, and whether the first was *outsize*.

    An outsize row's pair fits no word, so the row is only counted, and the flush adds its pair.
    """
    never_inline()
    unrolled, room = _can_unroll(wanted, sums, 1), (_MAX_SUM, _MAX_SUM)
    for i in range(len(rows)):
        row = _prefetched_row(slab, rows, pairs, i)
        word, room = _word_of(pairs, row, room)
        if room[0] | room[1] < 0:
            if i == 0:
                _add_row(slab[row], wanted, False, sums, (1,))
            return max(i, 1), i == 0
        _add_row(slab[row], wanted, unrolled, sums, (word,))
    return len(rows), False


@helper
def _build_with_joined_roots(
    dense: _DenseRows,
    nodes: NodeRows,
    batch: Batch,
    all_starts: np.ndarray,
    built: np.ndarray,
    vectors: np.ndarray,
) -> None:
    """Do as `_build_in_words`, but take the roots that begin the batch several at a time."""
    builds, roots, done = batch.builds[: batch.sizes[BUILDS]], 0, 0
    while roots < len(builds) and nodes.records[builds[roots, 0], PARENT] < 0:
        roots += 1
    while roots - done > 1:
        trees, record = builds[done:roots, 1][:LANES], nodes.records[builds[done, 0]]
        for number in range(len(dense.slabs)):
            slab, first = dense.slabs[number], number * dense.slabs.shape[2]
            sizes = dense.packing.sizes[first : first + slab.shape[1]]
            wanted = dense.wanted[: len(sizes)]
            for j in range(len(wanted)):
                wanted[j] = j
            rows, keep = nodes.order[trees[0], record[START] : record[STOP]], dense.keep
            while len(wanted) and (len(rows) or not keep):
                some, pairs = rows[:_MAX_ROWS], nodes.gradient_pairs
                taken, is_outsize = _add_joined_words(slab, some, pairs, trees, wanted, vectors)
                for lane, tree in enumerate(trees):
                    for j in range(len(wanted)):
                        for word in range(uint64(sizes[j])):
                            dense.sums[j, word] = vectors[j, word * uint64(LANES) + uint64(lane)]
                    outsize = _pair_of(pairs[tree], uint64(rows[0])) if is_outsize else (0, 0)
                    starts = all_starts[tree, dense.first_column :]
                    _flush_slab(dense, first, wanted, starts, outsize, keep, built[done + lane])
                for j in range(len(wanted)):
                    _clear(vectors[j, : sizes[j] * LANES])
                rows, keep = rows[taken:], -1
        done += len(trees)
    _build_words_from(done, dense, nodes, batch, all_starts, built)


@helper
def _add_joined_words(
    slab: np.ndarray,
    rows: np.ndarray,
    all_pairs: np.ndarray,
    trees: np.ndarray,
    wanted: np.ndarray,
    vectors: np.ndarray,
) -> tuple[int, bool]:
    """Do as `_add_words`, with a lane for each of two to four trees. Spare lanes repeat one."""
    never_inline()
    unrolled, first, second = _can_unroll(wanted, vectors, LANES), trees[0], trees[1]
    third, fourth = trees[min(2, len(trees) - 1)], trees[-1]
    a_room = b_room = c_room = d_room = _MAX_SUM, _MAX_SUM
    for i in range(len(rows)):
        row = uint64(rows[uint64(i)])
        a, a_room = _word_of(all_pairs[first], row, a_room)
        b, b_room = _word_of(all_pairs[second], row, b_room)
        c, c_room = _word_of(all_pairs[third], row, c_room)
        d, d_room = _word_of(all_pairs[fourth], row, d_room)
        gradient_room = a_room[0] | b_room[0] | c_room[0] | d_room[0]
        if gradient_room | a_room[1] | b_room[1] | c_room[1] | d_room[1] < 0:
            if i == 0:
                _add_row(slab[row], wanted, False, vectors, (1, 1, 1, 1))
            return max(i, 1), i == 0
        _add_row(slab[row], wanted, unrolled, vectors, (a, b, c, d))
    return len(rows), False


@helper
def _word_of(pairs: np.ndarray, row: int, room: tuple[int, int]) -> tuple[int, tuple[int, int]]:
    """Return a row's word, and what it leaves of the room for gradients and for hessians."""
    gradient, hessian = _pair_of(pairs, row)
    word = ((gradient << _SUM_BITS) + hessian << _COUNT_BITS) + 1
    return word, (room[0] - abs(gradient), room[1] - abs(hessian))


@helper
def _flush_slab(
    dense: _DenseRows,
    first: int,
    wanted: np.ndarray,
    starts: np.ndarray,
    outsize: tuple[int, int],
    keep: int,
    out: np.ndarray,
) -> None:
    """Move `dense.sums`, the words of the slab that starts at group `first`, to a histogram."""
    members, bounds, factors, sizes = dense.packing
    for j in range(len(wanted)):
        group = first + int64(wanted[j])
        words = dense.sums[j, : sizes[group]]
        for column in members[bounds[group] : bounds[group + 1]]:
            bins = out[starts[column] : starts[column + 1]]
            _flush_words(words, factors[column], outsize, keep, bins)
        _clear(words)


@helper
def _flush_words(
    words: np.ndarray, factor: int, outsize: tuple[int, int], keep: int, out: np.ndarray
) -> None:
    """Add a group's words to one column's bins (n, 3). `keep` is -1, or 0 to overwrite those."""
    alone = len(out) == len(words)
    if alone and not (outsize[0] or outsize[1]):
        flat, three = out.flat, uint64(3)
        for digit in range(uint64(len(out))):  # This loop is vectorised.
            gradient, hessian, count = _unpacked(words[digit])
            first = digit * three
            flat[first] = (flat[first] & keep) + gradient
            flat[first + uint64(1)] = (flat[first + uint64(1)] & keep) + hessian
            flat[first + uint64(2)] = (flat[first + uint64(2)] & keep) + count
        return
    for digit in range(len(out)):
        word = words[digit] if alone else _marginal(words, 1, factor, len(out), digit)
        gradient, hessian, count = _unpacked(word)
        out[digit, GRADIENT] = (out[digit, GRADIENT] & keep) + gradient + count * outsize[0]
        out[digit, HESSIAN] = (out[digit, HESSIAN] & keep) + hessian + count * outsize[1]
        out[digit, COUNT] = (out[digit, COUNT] & keep) + count


@helper
def _unpacked(word: int) -> Sums:
    both = word >> _COUNT_BITS
    gradient = both + _MAX_SUM + 1 >> _SUM_BITS  # A negative hessian has borrowed from it.
    return gradient, both - (gradient << _SUM_BITS), word & _MAX_ROWS


@helper
def _list_wanted(dense: _DenseRows, first: int, starts: np.ndarray) -> int:
    """Fill `dense.wanted` for the slab that starts at group `first`, and return its length."""
    members, bounds, count = dense.packing.members, dense.packing.bounds, 0
    for group in range(first, min(first + dense.slabs.shape[2], len(bounds) - 1)):
        sampled_bins = 0
        for column in members[bounds[group] : bounds[group + 1]]:
            sampled_bins += starts[column + 1] - starts[column]
        dense.wanted[count] = group - first
        count += sampled_bins > 0
    return count


@helper
def _prefetched_row(slab: np.ndarray, rows: np.ndarray, pairs: np.ndarray, i: int) -> int:
    """Return `rows[i]`, and start loading the bins and the pair of a row further on."""
    ahead, width = uint64(rows[uint64(min(i + _AHEAD, len(rows) - 1))]), uint64(slab.shape[1])
    prefetch(slab, ahead * width)
    prefetch(slab, ahead * width + width - uint64(1))
    prefetch(pairs, ahead * uint64(2))
    return uint64(rows[uint64(i)])


@helper
def _pair_of(pairs: np.ndarray, row: int) -> tuple[int, int]:
    return int64(pairs.flat[row + row]), int64(pairs.flat[row + row + uint64(1)])


@helper
def _can_unroll(wanted: np.ndarray, sums: np.ndarray, lanes: int) -> bool:
    """Say whether the wanted groups are the slab's first ones, and each fits a byte."""
    return sums.shape[1] == _STRIDE * lanes and int64(wanted[len(wanted) - 1]) + 1 == len(wanted)


@helper
def _add_row(
    values: np.ndarray, wanted: np.ndarray, unrolled: bool, sums: np.ndarray, lanes: tuple
) -> None:
    if unrolled:
        _add_to_first_groups(sums, values, len(wanted), lanes)
    else:
        for j in range(uint64(len(wanted))):
            offset = uint64(values[wanted[j]]) * uint64(len(lanes))
            add_lanes(sums, j * uint64(sums.shape[1]) + offset, lanes)


@helper
def _marginal(sums: np.ndarray, lanes: int, factor: int, digits: int, digit: int) -> int:
    """Sum a group's accumulators in which the column with the place value `factor` is `digit`."""
    total, higher = 0, digit * factor * lanes
    while higher < len(sums):
        for lower in range(factor):
            total += sums[uint64(higher + lower * lanes)]
        higher += factor * digits * lanes
    return total


@helper
def _clear(sums: np.ndarray) -> None:
    for word in range(uint64(len(sums))):
        sums[word] = 0
