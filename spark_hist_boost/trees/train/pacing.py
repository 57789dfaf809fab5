"""How many nodes to search in a batch. It weighs wasted work, and never changes a tree."""

from typing import NamedTuple

from spark_hist_boost.collective.roles import Costs
from spark_hist_boost.compiled import helper
from spark_hist_boost.trees.hist.pool import BIN_BYTES, CELL_BYTES
from spark_hist_boost.trees.train.problem import Problem

_SECONDS_A_CELL = 1.2e-9
_SECONDS_AN_ENTRY = 1e-8
_SECONDS_A_BYTE = 4e-9  # of a histogram: to send, merge, subtract and search
_SECONDS_A_BYTE_SEARCHED = 1e-10
_LARGEST_BATCH = 4096
_RESERVE = 8  # sparse histograms are given room for their largest size, which few of them reach

# One tree's cutoff is close to the last one's, so it tells well which leaves will be split.
_EVEN_ODDS = 0.85  # the share of it at which a gain is as likely to be taken as not
_STEEPNESS = 8
_HOPELESS = 10.0


class Pace(NamedTuple):
    capacity: int  # of a batch, in histograms
    batch_bytes: float  # of one worker's
    batch_seconds: float  # what an empty batch costs each tree
    workers: float
    row_seconds: float
    dense_bytes: float
    sparse_bytes: float  # at most
    sparse_row_bytes: float

    @classmethod
    def of(cls, problem: Problem, costs: Costs) -> "Pace":
        """Where a batch costs nothing, it is one split's two children."""
        layout, fraction = problem.layout, problem.settings.feature_fraction
        dense, sparse = BIN_BYTES * layout.dense_bins, CELL_BYTES * layout.sparse_cells
        room = costs.answer_bytes * _RESERVE // max(_RESERVE * dense + sparse, 1)
        capacity = min(room, problem.most_nodes, _LARGEST_BATCH) if costs.round_seconds else 0
        return cls(
            max(capacity, 2),
            float(costs.answer_bytes),
            costs.round_seconds / problem.outputs,
            float(costs.workers),
            row_seconds(problem),
            float(fraction * dense),
            float(fraction * sparse),
            float(fraction * CELL_BYTES * problem.entries_a_row),
        )


def row_seconds(problem: Problem) -> float:
    """Roughly what it takes to add a row to a histogram."""
    dense = _SECONDS_A_CELL * len(problem.layout.dense)
    return float(dense + _SECONDS_AN_ENTRY * problem.entries_a_row)


@helper
def histogram_bytes(pace: Pace, rows: float) -> float:
    """An estimate, for so many rows on one worker."""
    return pace.dense_bytes + min(pace.sparse_bytes, rows * pace.sparse_row_bytes)


@helper
def is_worth_searching_early(pace: Pace, gain: float, cutoff: float, rows: int, built: int) -> bool:
    """For the children of a leaf with so many rows, of which so many are the smaller child's."""
    odds_against = min(_EVEN_ODDS * cutoff / gain, _HOPELESS) ** _STEEPNESS
    seconds = (
        pace.row_seconds * built / pace.workers
        + _SECONDS_A_BYTE * histogram_bytes(pace, built / pace.workers)
        + _SECONDS_A_BYTE_SEARCHED * histogram_bytes(pace, float(rows))
    )
    return odds_against * seconds <= pace.batch_seconds
