"""What the boosting loop asks of the shards, and what it tells the driver.

An answer has the reports (`reports.py`), and whatever the parallel strategy has asked for.

What shards tell the boosting loop besides splits, and what linked shards tell the driver.

A report's name says how it merges: as sums, as maxima or as a sketch. Of the rest, one is kept.
"""

from typing import NamedTuple

import numpy as np

from spark_hist_boost.collective.message import (
    Message,
    as_text,
    from_text,
    under_prefix,
    with_prefix,
)
from spark_hist_boost.data.sketch import Sketch, merge_sketches
from spark_hist_boost.errors import InputError

_REPORT = "report."
SUMS = f"{_REPORT}sums"
MAXIMA = f"{_REPORT}maxima"
SCORES = f"{_REPORT}scores"
OUTCOMES = f"{_REPORT}outcome"
_SKETCH = f"{_REPORT}sketch"
_CAPACITY = ".capacity"
_FAULT = f"{_REPORT}fault"  # UTF-8


def merge_reports(total: Message, other: Message) -> Message:
    """Takes them out of both answers."""
    first, second = (
        {name: own.pop(name) for name in list(own) if name.startswith(_REPORT)}
        for own in (total, other)
    )
    merged = first | second
    for name in sorted(first.keys() & second.keys()):
        if name.startswith(SUMS):
            merged[name] = first[name] + second[name]
        elif name.startswith(MAXIMA):
            merged[name] = np.maximum(first[name], second[name])
        elif name.endswith(_CAPACITY):
            subject, capacity = name[len(_SKETCH) + 1 : -len(_CAPACITY)], int(first[name])
            both = merge_sketches(sketch_in(first, subject), sketch_in(second, subject), capacity)
            merged |= sketch_report(subject, both, capacity)
    return merged


def sketch_report(subject: str, sketch: Sketch, capacity: int) -> Message:
    return with_prefix(f"{_SKETCH}.{subject}", sketch._asdict() | {"capacity": np.array(capacity)})


def sketch_in(result: Message, subject: str) -> Sketch:
    arrays = under_prefix(f"{_SKETCH}.{subject}", result)
    return Sketch(*(arrays[name] for name in Sketch._fields))


def fault_report(error: InputError) -> Message:
    """Raised in a task, it would look like a lost worker, and be tried again and again."""
    return {_FAULT: as_text(error)}


def raise_fault(result: Message) -> None:
    if _FAULT in result:
        raise InputError(from_text(result[_FAULT]))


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
