"""Many feature columns on their way from Spark, as a few arrays.

Spark takes milliseconds to plan, compile and convert each column of a query. So where there are
many, those of one type travel as a *pack*: a single column whose rows are arrays of their values.
The packs come first, and then the columns that travel alone.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

Packs = Sequence[Sequence[int]]  # for each pack, the indices of its columns among all


def unpacked(columns: Sequence[pa.Array], packs: Packs) -> list[pa.Array]:
    """Return the columns in their own order, with each pack taken apart."""
    placed: dict[int, pa.Array] = {}
    for column, indices in zip(columns, packs, strict=False):
        values, starts = column.flatten(), np.arange(len(column)) * len(indices)
        # Each gets buffers of its own, since the pickle of a slice would hold the whole pack.
        placed |= {index: values.take(starts + place) for place, index in enumerate(indices)}
    alone, count = iter(columns[len(packs) :]), len(placed) + len(columns) - len(packs)
    return [placed[index] if index in placed else next(alone) for index in range(count)]
