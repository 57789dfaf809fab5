"""The features' names. A column of vectors may have millions of slots, so they are not listed."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from spark_hist_boost.data.runs import offsets_of

PLAIN = 0  # as the width of a column of single values


def name_of(slot: int, names: Sequence[str] = ()) -> str:
    return names[slot] if names else f"f{slot}"


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the closest name, with a space before it; or nothing."""
    by_folded = {known.lower(): known for known in names}
    close = difflib.get_close_matches(name.lower(), by_folded, n=1)
    return f" Did you mean '{by_folded[close[0]]}'?" if close else ""


@dataclass(frozen=True)
class SlotNames(Sequence[str]):
    """A plain column gives its name to its slot. Those of a vector `v` are `v_0`, `v_1`, ..."""

    columns: Sequence[str] = ()
    widths: Sequence[int] = ()  # by column; empty where all are PLAIN

    @cached_property
    def starts(self) -> np.ndarray:
        """Each column's first slot, and then the number of slots."""
        return offsets_of(np.maximum(self.widths or [PLAIN] * len(self.columns), 1))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, slot: Any) -> Any:
        if not self.widths:
            return self.columns[slot]
        place = int(self.starts.searchsorted(slot, "right")) - 1
        name = self.columns[place]
        return f"{name}_{slot - self.starts[place]}" if self.widths[place] else name

    def find(self, name: str) -> int | None:
        """Features without names go by those of `name_of`."""
        if not self.columns:
            return int(name[1:]) if name[:1] == "f" and name[1:].isdecimal() else None
        stem, _, index = name.rpartition("_")
        for column, offset in (name, 0), (stem, int(index) if index.isdecimal() else len(self)):
            if column in self.columns:
                slot = int(self.starts[self.columns.index(column)]) + offset
                if slot < len(self) and self[slot] == name:
                    return slot
        return None
