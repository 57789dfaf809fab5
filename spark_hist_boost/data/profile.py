"""What the reading pass learns for binning: counts of the categories, and perhaps sketches."""

from collections.abc import Sequence
from dataclasses import dataclass

from spark_hist_boost.data.categories import Counts, count_categories, merge_counts
from spark_hist_boost.data.matrix import Matrix
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.sketch import Sketch, merge_sketches, sketch_values

_NARROW = 256  # the sketches of this many features take up to 30 MB at the default maxBins


def sketch_capacity(max_bins: int) -> int:
    """Buckets for each feature: enough that a second pass is rare."""
    return max(min(16 * max_bins, 16384), 4 * max_bins, 1024)


def sketch_of(numbers: Matrix, capacity: int) -> Sketch:
    slots, starts, values = numbers.sorted_columns()
    return sketch_values(slots, starts[:-1], starts[1:], values, capacity)


@dataclass(frozen=True)
class Profile:
    sketch: Sketch | None  # None for wide data
    categories: dict[int, Counts]


@dataclass(frozen=True)
class Profiler:
    categorical: Sequence[int]
    max_bins: int

    def summarise(self, rows: Rows) -> Profile:
        numbers, capacity = rows.features.numbers, sketch_capacity(self.max_bins)
        return Profile(
            sketch_of(numbers, capacity) if numbers.width <= _NARROW else None,
            {
                slot: count_categories(rows.features.categories(slot))
                for slot in self.categorical
                if slot < numbers.width
            },
        )

    def merge(self, first: Profile, second: Profile) -> Profile:
        sketch = None
        if first.sketch is not None and second.sketch is not None:
            sketch = merge_sketches(first.sketch, second.sketch, sketch_capacity(self.max_bins))
        categories = {
            slot: merge_counts(counts, second.categories[slot])
            for slot, counts in first.categories.items()
        }
        return Profile(sketch, categories)
