"""What binning must know of the features: a sketch of each, and counts of the categories."""

from collections.abc import Sequence
from dataclasses import dataclass

from spark_hist_boost.data.categories import Counts, count_categories, merge_counts
from spark_hist_boost.data.edges import sketch_capacity
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.sketch import Sketch, merge_sketches, sketch_values


@dataclass(frozen=True)
class Profile:
    sketch: Sketch
    categories: dict[int, Counts]


@dataclass(frozen=True)
class Profiler:
    categorical: Sequence[int]
    max_bins: int

    def summarise(self, rows: Rows) -> Profile:
        slots, starts, values = rows.features.numbers.sorted_columns()
        return Profile(
            sketch_values(slots, starts[:-1], starts[1:], values, sketch_capacity(self.max_bins)),
            {
                slot: count_categories(rows.features.categories(slot))
                for slot in self.categorical
                if slot < rows.features.numbers.width
            },
        )

    def merge(self, first: Profile, second: Profile) -> Profile:
        return Profile(
            merge_sketches(first.sketch, second.sketch, sketch_capacity(self.max_bins)),
            {
                slot: merge_counts(counts, second.categories[slot])
                for slot, counts in first.categories.items()
            },
        )
