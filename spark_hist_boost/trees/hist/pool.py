"""Which histograms the owners keep. The learner decides, so that all owners keep the same ones."""

import numpy as np

from spark_hist_boost.trees.train.grower import Node


class Retention:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._held: dict[Node, tuple[float, int]] = {}  # the gain, and the bytes on any one owner

    def clear(self) -> None:
        self._held.clear()

    def add(self, node: Node, size: int) -> None:
        assert node.split is not None
        self._held[node] = node.split.gain, size

    def has(self, node: Node) -> bool:
        return node in self._held

    def take(self, node: Node) -> bool:
        """Whether the owners have this parent's histogram. Subtracting from it uses it up."""
        return self._held.pop(node, None) is not None

    def trimmed(self) -> np.ndarray:
        """The numbers of the nodes to keep. Those of least gain, which split last, are dropped."""
        excess = sum(size for _, size in self._held.values()) - self._most_bytes
        for node in sorted(self._held, key=self._held.__getitem__) if excess > 0 else ():
            if excess > 0:
                excess -= self._held.pop(node)[1]
        return np.array([node.number for node in self._held], np.int64)
