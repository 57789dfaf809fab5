"""The messages of tree training: a `Request` to the shards, and an `Outcome` for the driver.

A shard's answer has whatever the `SplitFinder` asked for, and *reports* on its rows. The prefix of
a report's name says how two shards' reports merge: as sums, as maxima, as sketches, or as the rows
of both. Of any other report, one is kept.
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
ROWS = f"{_REPORT}rows"
POOLED = f"{SUMS}.pooled"
SCORES = f"{_REPORT}scores"
OUTCOMES = f"{_REPORT}outcome"
_SKETCH = f"{_REPORT}sketch"
_ERROR = f"{_REPORT}error"
_CAPACITY = ".capacity"

# A *scale* is int64 (3,): the powers of two that turn gradients and hessians into integers, and
# then 1 for low precision or 0 for full.
IS_LOW = 2

# A node of a finished tree. Trees count from the iteration's first, and a leaf has no column.
FINISHED = np.dtype(
    [(name, np.int64) for name in ("tree", "count", "column")]
    + [(name, np.float64) for name in ("value", "cover", "gain", "threshold")]
)


class Partitions(NamedTuple):
    """A run of an iteration's splits, with all that a shard needs to partition its rows by them."""

    earlier: np.ndarray  # (1,): how many splits come before these
    top: np.ndarray  # (1,): GOSS's threshold, from which a row is always kept; 0 keeps all rows
    nodes: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray  # the bytes that each split has in `bitmaps`
    bitmaps: np.ndarray  # uint8: a set bit sends a bin left or, under the column learner, a row


class Update(NamedTuple):
    """What a finished iteration adds to the scores: its `Partitions`, leaves and leaf values.

    Splits below the leaves were speculative. Checkpoints store these fields under these names.
    """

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
    """The state that the shards must reach, and what they are `asked` there, by these keys:

    pooled     the answer to a question of `Loss.pool`
    gradients  the sums of |gradient|, hessian and loss, the metrics, and GOSS's sketch
    scores     all rows' scores, which the driver saves under the column learner
    leaves     these leaves' residuals, as `robust.py` needs them
    counts     what is observed and expected in these leaves of a forest (`leaves.py`)

    Any other keys are a `SplitFinder`'s, and describe a batch.
    """

    iteration: int  # how many are finished
    scale: np.ndarray
    samples: np.ndarray  # each tree's column sample
    partitions: Partitions  # the splits of this iteration that no earlier request has had
    previous: Update | None  # in an iteration's first requests: the rest of the one before
    dropped: list[Update]  # beside `previous`: the trees that DART leaves out of this iteration
    loss_state: np.ndarray  # from `Loss.pool`
    asked: Message

    def packed(self) -> Message:
        return {
            "iteration": np.array(self.iteration),
            "scale": self.scale,
            "samples": self.samples,
            **with_prefix("split", self.partitions._asdict()),
            **with_prefix("previous", self.previous._asdict() if self.previous else {}),
            "loss_state": self.loss_state,
            **{
                f"dropped.{number}.{name}": array
                for number, update in enumerate(self.dropped)
                for name, array in update._asdict().items()
            },
            **with_prefix("ask", self.asked),
        }

    @classmethod
    def unpacked(cls, message: Message) -> "Request":
        previous, dropped = under_prefix("previous", message), under_prefix("dropped", message)
        count = len(dropped) // len(Update._fields)
        return cls(
            int(message["iteration"]),
            message["scale"],
            message["samples"],
            Partitions(**under_prefix("split", message)),
            Update(**previous) if previous else None,
            [Update(**under_prefix(str(number), dropped)) for number in range(count)],
            message["loss_state"],
            under_prefix("ask", message),
        )


class Outcome(NamedTuple):
    """An iteration's trees, and how the model then does. The first one of a run has no trees."""

    update: Update | None
    nodes: np.ndarray  # FINISHED: tree after tree, each in preorder
    masks: np.ndarray  # uint8 (splits, bytes), in the same order
    figures: np.ndarray  # the mean training loss, and then the validation rows' metrics
    scores: np.ndarray  # all rows' scores, if they are to replace the updates so far; else empty

    def packed(self) -> Message:
        arrays = self._asdict() | {"nodes": self.nodes.view(np.uint8)}
        del arrays["update"]
        return arrays | with_prefix("update", self.update._asdict() if self.update else {})

    @classmethod
    def unpacked(cls, message: Message) -> "Outcome":
        fields, nodes = under_prefix("update", message), message["nodes"].view(FINISHED)
        update = Update(**fields) if fields else None
        return cls(update, nodes, message["masks"], message["figures"], message["scores"])


def leaves_in(nodes: np.ndarray) -> np.ndarray:
    """Return (2, leaves): the output and the value of each leaf among FINISHED nodes."""
    leaves = nodes[nodes["column"] < 0]
    return np.array([leaves["tree"], leaves["value"]])


def placeholder_scale(*, is_low: bool) -> np.ndarray:
    """Return a scale that rounds all gradients to 0, for when only their reports are wanted."""
    return np.array([-1022, -1022, is_low])


def merge_reports(total: Message, other: Message) -> Message:
    """Take the reports out of two answers, and return them merged."""
    first, second = _pop_reports(total), _pop_reports(other)
    merged = first | second
    for name in sorted(first.keys() & second.keys()):
        if name.startswith(SUMS):
            merged[name] = first[name] + second[name]
        elif name.startswith(MAXIMA):
            merged[name] = np.maximum(first[name], second[name])
        elif name.startswith(ROWS):
            merged[name] = np.concatenate([first[name], second[name]])
        elif name.endswith(_CAPACITY):
            subject, capacity = name[len(_SKETCH) + 1 : -len(_CAPACITY)], int(first[name])
            both = merge_sketches(sketch_in(first, subject), sketch_in(second, subject), capacity)
            merged |= sketch_report(subject, both, capacity)
    return merged


def _pop_reports(answer: Message) -> Message:
    return {name: answer.pop(name) for name in list(answer) if name.startswith(_REPORT)}


def sketch_report(subject: str, sketch: Sketch, capacity: int) -> Message:
    return with_prefix(f"{_SKETCH}.{subject}", sketch._asdict() | {"capacity": np.array(capacity)})


def sketch_in(result: Message, subject: str) -> Sketch:
    arrays = under_prefix(f"{_SKETCH}.{subject}", result)
    return Sketch(*(arrays[name] for name in Sketch._fields))


def error_report(error: InputError) -> Message:
    """Report a user's error. Raised in a task, it would look like a lost worker and be retried."""
    return {_ERROR: as_text(error)}


def raise_reported_error(result: Message) -> None:
    if _ERROR in result:
        raise InputError(from_text(result[_ERROR]))
