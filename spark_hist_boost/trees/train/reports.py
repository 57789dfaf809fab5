"""What shards tell the boosting loop besides splits, and what linked shards tell the driver.

A report's name says how it merges: as sums, as maxima or as a sketch. Of the rest, one is kept.
"""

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
