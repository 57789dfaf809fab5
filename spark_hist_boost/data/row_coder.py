"""What a block holds of each row besides its features, and the order in which shards keep rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.data.blocks import GROUPS, HASHES, HELD_OUT, Arrays
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.labels import Label, encode_labels
from spark_hist_boost.data.rows import Rows


@dataclass(frozen=True)
class RowCoder:
    classes: list[Label] | None = None  # the labels that have outputs; None for numbers
    outputs: int = 1
    prior: Callable[[Features, np.ndarray | None], np.ndarray] | None = None  # from the offsets

    def empty(self) -> Arrays:
        return {
            "labels": np.empty(0),  # the value, or the class's place
            "weights": np.empty(0),
            "starts": np.empty((0, self.outputs)),  # added to the initial scores
            GROUPS: np.empty(0, np.uint64),
            HELD_OUT: np.empty(0, np.bool_),
            HASHES: np.empty(0, np.uint64),
        }

    def parts(self, rows: Rows) -> Iterator[tuple[Rows, Arrays]]:
        """The training rows and then the validation rows, if there are any, with their arrays."""
        for part, held_out in (rows, False), (rows.validation, True):
            if part is not None and part.row_count:
                given = {
                    "labels": encode_labels(part.labels, self.classes),
                    "weights": part.weights,
                    "starts": self._starts(part),
                    GROUPS: part.groups,
                    HELD_OUT: np.full(part.row_count, held_out) if rows.validation else None,
                    HASHES: part.hashes,
                }
                yield part, self.empty() | {n: a for n, a in given.items() if a is not None}

    def _starts(self, rows: Rows) -> np.ndarray | None:
        if self.prior is not None:
            return self.prior(rows.features, rows.offsets).T.copy()
        return None if rows.offsets is None else rows.offsets[:, None]


def needs_ordering(by_row: Arrays) -> bool:
    return bool(len(by_row[GROUPS]) or len(by_row[HELD_OUT]))


def row_order(by_row: Arrays) -> np.ndarray:
    """Validation rows last, and each query's rows together. Within that, rows go by content."""
    hashes, groups = by_row[HASHES], by_row[GROUPS]
    keys = hashes ^ groups if len(groups) else hashes, groups, by_row[HELD_OUT]
    return np.lexsort([keys[0], *(key for key in keys[1:] if len(key))])
