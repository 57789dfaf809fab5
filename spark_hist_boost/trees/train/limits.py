"""How large trees and models may be: far above real use, and below what would exhaust a driver."""

from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.train.settings import TreeSettings

MOST_LEAVES = 1 << 17
MOST_DEPTH = MOST_LEAVES - 1
MOST_NODES = 100_000_000


def check_size(settings: TreeSettings, leaves: int, outputs: int) -> None:
    """Before any tree is grown. With early stopping, `maxIter` tells little."""
    iterations = min(settings.max_iter, settings.early_stopping_rounds or settings.max_iter)
    check_nodes(iterations * outputs * (2 * leaves - 1))


def check_nodes(nodes: int) -> None:
    if nodes > MOST_NODES:
        raise InputError(
            f"The model could have {nodes:,} nodes, and the most is {MOST_NODES:,}. Lower maxIter "
            "or maxLeaves."
        )
