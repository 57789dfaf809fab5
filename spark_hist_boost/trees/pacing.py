"""How much to ask in a round. It weighs work that may be wasted, and never changes the model."""

from dataclasses import dataclass, field

from spark_hist_boost.collective.roles import Costs
from spark_hist_boost.trees.hist.histogram import COUNT
from spark_hist_boost.trees.train.grower import Node
from spark_hist_boost.trees.train.problem import Problem

_SECONDS_A_CELL = 1.2e-9
_SECONDS_AN_ENTRY = 1e-8
_SECONDS_A_BYTE = 4e-9  # of a histogram: to send, merge, subtract and search
_SECONDS_A_BYTE_SEARCHED = 1e-10


@dataclass(frozen=True)
class Pacing:
    """For one iteration."""

    problem: Problem
    costs: Costs
    _seconds_by_node: dict[Node, float] = field(default_factory=dict)

    def is_worth_expanding(self, parent: Node, odds_against: float) -> bool:
        trees = len(self.problem.initial_scores)  # they share a round's cost
        if parent not in self._seconds_by_node:
            self._seconds_by_node[parent] = self._seconds(parent)
        return odds_against * self._seconds_by_node[parent] <= self.costs.round_seconds / trees

    def answer_bytes(self, node: Node, *, subtracting: bool) -> int:
        if subtracting or not node.children:
            return self.problem.histogram_bytes(self._rows_to_build(node))
        rows = (child.sums[COUNT] / self.costs.workers for child in node.children)
        return sum(map(self.problem.histogram_bytes, rows))

    def _seconds(self, parent: Node) -> float:
        problem, rows = self.problem, self._rows_to_build(parent)
        dense = _SECONDS_A_CELL * len(problem.layout.dense)
        building = rows * (dense + _SECONDS_AN_ENTRY * problem.entries_a_row)
        searching = _SECONDS_A_BYTE_SEARCHED * problem.histogram_bytes(parent.sums[COUNT])
        return building + searching + _SECONDS_A_BYTE * problem.histogram_bytes(rows)

    def _rows_to_build(self, node: Node) -> float:
        """On one worker, for a root or for a parent's children."""
        if node.split is None:
            return self.problem.rows / self.costs.workers
        left = node.split.left[COUNT]
        return min(left, node.sums[COUNT] - left) / self.costs.workers
