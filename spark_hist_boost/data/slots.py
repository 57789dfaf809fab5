"""Finding slots among millions, in time that does not depend on the declared width."""

import numpy as np
from numba import int64, uint64

from spark_hist_boost.compiled import choose, kernel, prefetch
from spark_hist_boost.data.runs import offsets_of

ABSENT = -1


class SlotIndex:
    """Ascending slots, with a table from a slot's leading bits to the few that share them."""

    def __init__(self, slots: np.ndarray) -> None:
        self.slots = slots.astype(np.int32)
        last = int(slots[-1]) if len(slots) else 0
        self._shift = max(last.bit_length() - len(slots).bit_length(), 0)
        counts = np.bincount(self.slots >> self._shift, minlength=1)
        self._starts = offsets_of(counts).astype(np.int32)

    def find(self, wanted: np.ndarray) -> np.ndarray:
        """int32: each one's place, or ABSENT."""
        places = wanted.astype(np.int32)
        _find(self.slots, self._starts, self._shift, places)
        return places


@kernel
def _find(slots: np.ndarray, starts: np.ndarray, shift: int, wanted: np.ndarray) -> None:
    """Replaces each of `wanted` by its place."""
    for i in range(len(wanted)):
        far, near = wanted[min(i + 32, len(wanted) - 1)], wanted[min(i + 12, len(wanted) - 1)]
        prefetch(starts, uint64(far >> shift))
        prefetch(slots, uint64(starts[min(uint64(near >> shift), uint64(len(starts) - 1))]))
        slot, place = wanted[i], ABSENT
        if 0 <= slot >> shift < len(starts) - 1:
            low, high = int64(starts[slot >> shift]), int64(starts[(slot >> shift) + 1])
            while high - low > 1:
                middle = (low + high) >> 1
                beyond = slots[uint64(middle)] <= slot
                low, high = choose(beyond, middle, low), choose(beyond, high, middle)
            if low < high:
                place = choose(slots[uint64(low)] == slot, low, ABSENT)
        wanted[i] = place
