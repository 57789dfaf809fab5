"""The hot loop: the dense part of a histogram, from a node's rows.

While building, a cell is updated by one add. At full precision it is a vector of 256 bits. At low
precision it is one *word*, which holds all three sums, and is added in about half the time:

    gradient (25 bits, signed) | hessian (25 bits, signed) | count (14 bits)

The words are emptied into the histogram before any could overflow, so the sums are exact.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.compiled import add_lanes, helper, never_inline, prefetch, unrolled_adds
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist.batch import BUILDS, Batch
from spark_hist_boost.trees.hist.gain import NOTHING, Sums, plus
from spark_hist_boost.trees.hist.histogram import COUNT, GRADIENT, HESSIAN, Histograms
from spark_hist_boost.trees.hist.layout import SLAB, Packing, first_from
from spark_hist_boost.trees.hist.partition import START, STOP, TREE, NodeRows

_LANES = 4  # of a vector
_STRIDE = 258  # cells from one byte-sized group to the next; 256 would crowd a few cache sets
_AHEAD = 48  # rows to prefetch

_COUNT_BITS, _SUM_BITS = 14, 25
_MOST_ROWS, _MOST_SUM = 2**_COUNT_BITS - 1, 2 ** (_SUM_BITS - 1) - 1

_add_to_first_groups = unrolled_adds(SLAB, _STRIDE)


def aligned_zeros(words: int) -> np.ndarray:
    """int64. A cell that lies across two cache lines is slower by half."""
    spare = np.zeros(words + 8, np.int64)
    start = -spare.ctypes.data % 64 // 8
    return spare[start : start + words]


Work = tuple[NodeRows, Batch, np.ndarray, np.ndarray]  # and the trees' starts, and the histograms


class DenseRows(NamedTuple):
    """The bins of each row, and room to sum them in."""

    slabs: np.ndarray
    packing: Packing
    first_place: int  # of its columns, in a tree's layout
    cells: np.ndarray  # zeros between uses
    places: np.ndarray


def building_step(
    slabs: np.ndarray,
    packing: Packing,
    first_place: int,
    work: Work,
    *,
    in_words: bool,
) -> Step:
    """Columns that have no room in a tree's layout are not built.

    Words give the same sums, but are fast only if most pairs are small.
    """
    build, lanes = (_build_in_words, 1) if in_words else (_build_in_vectors, _LANES)
    stride = max(_STRIDE, int(packing.sizes.max(initial=0)) + 2)
    cells = aligned_zeros(SLAB * stride * lanes).reshape(SLAB, -1)
    dense = DenseRows(slabs, packing, first_place, cells, np.empty(SLAB, np.uint64))
    return bind(build, dense, *work)


@helper
def sum_totals(rows: NodeRows, batch: Batch, starts: np.ndarray, out: Histograms) -> None:
    """From the first dense column, once that is built. Without one, from the rows."""
    for build in range(batch.sizes[BUILDS]):
        record, total = rows.records[batch.builds[build, 0]], NOTHING
        tree, own = record[TREE], starts[record[TREE]]
        if own[-1]:
            for cell in range(own[first_from(own, 1)]):
                total = plus(total, out.dense[build], cell)
        else:
            for row in rows.order[tree, record[START] : record[STOP]]:
                pair = rows.gradient_pairs[tree, row]
                total = total[0] + pair[0], total[1] + pair[1], total[2] + 1
        out.totals[build, GRADIENT], out.totals[build, HESSIAN], out.totals[build, COUNT] = total


@helper
def _list_wanted(
    first: int,
    width: int,
    members: np.ndarray,
    bounds: np.ndarray,
    starts: np.ndarray,
    places: np.ndarray,
) -> int:
    """The places in a slab, whose groups start at `first`, of those that have a column to build."""
    count = 0
    for group in range(first, min(first + width, len(bounds) - 1)):
        room = 0
        for column in members[bounds[group] : bounds[group + 1]]:
            room += starts[column + 1] - starts[column]
        places[count] = group - first
        count += room > 0
    return count


@helper
def _row_at(slab: np.ndarray, rows: np.ndarray, gradient_pairs: np.ndarray, place: int) -> int:
    ahead, width = uint64(rows[uint64(min(place + _AHEAD, len(rows) - 1))]), uint64(slab.shape[1])
    prefetch(slab, ahead * width)
    prefetch(slab, ahead * width + width - uint64(1))
    prefetch(gradient_pairs, ahead * uint64(2))
    return uint64(rows[uint64(place)])


@helper
def _pair_of(gradient_pairs: np.ndarray, row: int) -> tuple[int, int]:
    return int64(gradient_pairs.flat[row + row]), int64(gradient_pairs.flat[row + row + uint64(1)])


@helper
def _is_plain(places: np.ndarray, cells: np.ndarray, lanes: int) -> bool:
    return cells.shape[1] == _STRIDE * lanes and int64(places[len(places) - 1]) + 1 == len(places)


@helper
def _add_row(
    values: np.ndarray, places: np.ndarray, plain: bool, cells: np.ndarray, lanes: tuple
) -> None:
    if plain:
        _add_to_first_groups(cells, values, len(places), lanes)
    else:
        for j in range(uint64(len(places))):
            cell = uint64(values[places[j]]) * uint64(len(lanes))
            add_lanes(cells, j * uint64(cells.shape[1]) + cell, lanes)


@helper
def _margin(cells: np.ndarray, lanes: int, factor: int, digits: int, digit: int) -> int:
    """The sum of a group's cells in which the column that is worth `factor` has this digit."""
    total, higher = 0, digit * factor * lanes
    while higher < len(cells):
        for lower in range(factor):
            total += cells[uint64(higher + lower * lanes)]
        higher += factor * digits * lanes
    return total


@helper
def _clear(cells: np.ndarray) -> None:
    for word in range(uint64(len(cells))):
        cells[word] = 0


@helper
def _build_in_vectors(
    dense: DenseRows, nodes: NodeRows, batch: Batch, all_starts: np.ndarray, built: np.ndarray
) -> None:
    (members, bounds, factors, sizes), cells, spare = dense.packing, dense.cells, dense.places
    for build in range(batch.sizes[BUILDS]):
        record, out = nodes.records[batch.builds[build, 0]], built[build]
        rows = nodes.order[record[TREE], record[START] : record[STOP]]
        gradient_pairs, starts = (
            nodes.gradient_pairs[record[TREE]],
            all_starts[record[TREE], dense.first_place :],
        )
        for number in range(len(dense.slabs)):
            slab, first = dense.slabs[number], number * dense.slabs.shape[2]
            places = spare[: _list_wanted(first, slab.shape[1], members, bounds, starts, spare)]
            if len(places):
                _add_vectors(slab, rows, gradient_pairs, places, cells)
            for j in range(len(places)):
                group = first + int64(places[j])
                own = cells[j, : sizes[group] * _LANES]
                for column in members[bounds[group] : bounds[group + 1]]:
                    _write_vectors(own, factors[column], out[starts[column] : starts[column + 1]])
                _clear(own)


@helper
def _add_vectors(
    slab: np.ndarray,
    rows: np.ndarray,
    gradient_pairs: np.ndarray,
    places: np.ndarray,
    cells: np.ndarray,
) -> None:
    never_inline()
    plain = _is_plain(places, cells, _LANES)
    for place in range(len(rows)):
        row = _row_at(slab, rows, gradient_pairs, place)
        _add_row(slab[row], places, plain, cells, (*_pair_of(gradient_pairs, row), 1, 0))


@helper
def _write_vectors(cells: np.ndarray, factor: int, out: np.ndarray) -> None:
    alone = len(out) * _LANES == len(cells)
    for digit in range(len(out)):
        for lane in range(3):
            if alone:
                out[digit, lane] = cells[uint64(digit * _LANES + lane)]
            else:
                out[digit, lane] = _margin(cells[lane:], _LANES, factor, len(out), digit)


@helper
def _build_in_words(
    dense: DenseRows, nodes: NodeRows, batch: Batch, all_starts: np.ndarray, built: np.ndarray
) -> None:
    (members, bounds, factors, sizes), cells, spare = dense.packing, dense.cells, dense.places
    for build in range(batch.sizes[BUILDS]):
        record, out = nodes.records[batch.builds[build, 0]], built[build]
        gradient_pairs, starts = (
            nodes.gradient_pairs[record[TREE]],
            all_starts[record[TREE], dense.first_place :],
        )
        for number in range(len(dense.slabs)):
            slab, first = dense.slabs[number], number * dense.slabs.shape[2]
            places = spare[: _list_wanted(first, slab.shape[1], members, bounds, starts, spare)]
            rows = nodes.order[record[TREE], record[START] : record[STOP]]
            kept = 0  # it masks what `out` held before
            while len(places) and (len(rows) or not kept):
                taken, is_lone = _add_words(slab, rows[:_MOST_ROWS], gradient_pairs, places, cells)
                lone = _pair_of(gradient_pairs, uint64(rows[0])) if is_lone else (0, 0)
                for j in range(len(places)):
                    group = first + int64(places[j])
                    own = cells[j, : sizes[group]]
                    for column in members[bounds[group] : bounds[group + 1]]:
                        bins = out[starts[column] : starts[column + 1]]
                        _empty_words(own, factors[column], lone, kept, bins)
                    _clear(own)
                rows, kept = rows[taken:], -1


@helper
def _add_words(
    slab: np.ndarray,
    rows: np.ndarray,
    gradient_pairs: np.ndarray,
    places: np.ndarray,
    cells: np.ndarray,
) -> tuple[int, bool]:
    """Returns how many rows fitted. A first row that is too large is *lone*: it is only counted."""
    never_inline()
    plain, gradient_room, hessian_room = _is_plain(places, cells, 1), _MOST_SUM, _MOST_SUM
    for place in range(len(rows)):
        row = _row_at(slab, rows, gradient_pairs, place)
        gradient, hessian = _pair_of(gradient_pairs, row)
        gradient_room, hessian_room = gradient_room - abs(gradient), hessian_room - abs(hessian)
        if gradient_room | hessian_room < 0:
            if place == 0:
                _add_row(slab[row], places, False, cells, (1,))
            return max(place, 1), place == 0
        word = ((gradient << _SUM_BITS) + hessian << _COUNT_BITS) + 1
        _add_row(slab[row], places, plain, cells, (word,))
    return len(rows), False


@helper
def _empty_words(
    cells: np.ndarray, factor: int, lone: tuple[int, int], kept: int, out: np.ndarray
) -> None:
    alone = len(out) == len(cells)
    if alone and not (lone[0] or lone[1]):
        flat, three = out.flat, uint64(3)
        for digit in range(uint64(len(out))):  # on vectors
            gradient, hessian, count = _unpacked(cells[digit])
            first = digit * three
            flat[first] = (flat[first] & kept) + gradient
            flat[first + uint64(1)] = (flat[first + uint64(1)] & kept) + hessian
            flat[first + uint64(2)] = (flat[first + uint64(2)] & kept) + count
        return
    for digit in range(len(out)):
        word = cells[digit] if alone else _margin(cells, 1, factor, len(out), digit)
        gradient, hessian, count = _unpacked(word)
        out[digit, GRADIENT] = (out[digit, GRADIENT] & kept) + gradient + count * lone[0]
        out[digit, HESSIAN] = (out[digit, HESSIAN] & kept) + hessian + count * lone[1]
        out[digit, COUNT] = (out[digit, COUNT] & kept) + count


@helper
def _unpacked(word: int) -> Sums:
    both = word >> _COUNT_BITS
    gradient = both + _MOST_SUM + 1 >> _SUM_BITS  # a negative hessian has borrowed from it
    return gradient, both - (gradient << _SUM_BITS), word & _MOST_ROWS
