"""What the boosting loop asks of the shards, and what it tells the driver.

An answer has the reports (`reports.py`), and whatever the parallel strategy has asked for.
"""

from typing import NamedTuple

import numpy as np

from spark_hist_boost.collective.message import Message, under_prefix, with_prefix

# A scale is int64 (3,): the shifts that turn gradients and hessians into integers, and then 1 for
# low precision or 0 for full.
IS_LOW = 2


def any_scale(*, is_low: bool) -> np.ndarray:
    """For gradients of which only the sums are wanted. It rounds them all away."""
    return np.array([-1022, -1022, is_low])


class Partitions(NamedTuple):
    """A run of an iteration's splits, as far as they tell which rows are in which node."""

    earlier: np.ndarray  # (1,): how many come before these
    top: np.ndarray  # (1,): under GOSS, the importance from which a row is kept; 0 keeps them all
    nodes: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray  # of each one's part of `bitmaps`
    bitmaps: np.ndarray  # uint8: a set bit sends a bin left or, under the column learner, a row


class Update(NamedTuple):
    """What a finished iteration adds to the scores. Splits below its leaves were tried in vain."""

    earlier: np.ndarray
    top: np.ndarray
    nodes: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray
    bitmaps: np.ndarray
    leaves: np.ndarray
    values: np.ndarray

    @property
    def partitions(self) -> Partitions:
        return Partitions(*self[: len(Partitions._fields)])


class Request(NamedTuple):
    """It names the state that it wants the shards in. Besides a batch, `asked` may have:

    opening   the sums of |gradient|, hessian and loss, the metrics, and GOSS's sketch
    saving    all rows' scores, under the column learner
    leaves    their residuals: a sketch within `ranges`, or the sums about `centres`
    counted   what is observed and expected in these leaves, and by the whole forest
    """

    iteration: int  # how many are finished
    scale: np.ndarray
    draws: np.ndarray  # each tree's sample of the columns
    partitions: Partitions  # those of this iteration that no earlier request has had
    previous: Update | None  # when opening an iteration: the rest of the one just finished
    asked: Message

    def packed(self) -> Message:
        return {
            "iteration": np.array(self.iteration),
            "scale": self.scale,
            "draws": self.draws,
            **with_prefix("split", self.partitions._asdict()),
            **with_prefix("previous", self.previous._asdict() if self.previous else {}),
            **with_prefix("ask", self.asked),
        }

    @classmethod
    def unpacked(cls, message: Message) -> "Request":
        previous = under_prefix("previous", message)
        return cls(
            int(message["iteration"]),
            message["scale"],
            message["draws"],
            Partitions(**under_prefix("split", message)),
            Update(**previous) if previous else None,
            under_prefix("ask", message),
        )


# A finished node. Trees count from the iteration's first, and a leaf has no column.
FINISHED = np.dtype(
    [(name, np.int64) for name in ("tree", "count", "column")]
    + [(name, np.float64) for name in ("value", "cover", "gain", "threshold")]
)


class Outcome(NamedTuple):
    """An iteration's trees, and how the model then does. The first one of a run has no trees."""

    update: Update | None
    nodes: np.ndarray  # FINISHED: tree after tree, each in preorder
    masks: np.ndarray  # of those that are split
    figures: np.ndarray  # the mean training loss, and then the validation rows' metrics
    scores: np.ndarray  # of all rows, if they are to replace the updates so far; else empty

    def packed(self) -> Message:
        arrays = self._asdict() | {"nodes": self.nodes.view(np.uint8)}
        del arrays["update"]
        return arrays | with_prefix("update", self.update._asdict() if self.update else {})

    @classmethod
    def unpacked(cls, message: Message) -> "Outcome":
        update, rest = under_prefix("update", message), map(message.__getitem__, cls._fields[2:])
        return cls(Update(**update) if update else None, message["nodes"].view(FINISHED), *rest)
