"""Explaining a model on a random sample of rows that fits in this process, as the report does."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from spark_hist_boost import quota
from spark_hist_boost.data.dataset import Summariser, merged
from spark_hist_boost.data.rows import GROUP
from spark_hist_boost.serving.explaining.blocks import Block
from spark_hist_boost.serving.explaining.dependence import Dependence, GridFinder
from spark_hist_boost.serving.explaining.importance import Permutation, block_count
from spark_hist_boost.serving.explaining.inputs import InputFeatures
from spark_hist_boost.serving.links import Params
from spark_hist_boost.serving.models import Model

_DEPENDENCE_ROWS = 4096  # A curve's points share their rows, so its shape needs few.


@dataclass(frozen=True)
class Sample:
    """A model with some labelled rows, which are in random order but for their queries."""

    model: Model
    params: Params
    block: Block

    def __len__(self) -> int:
        return len(self.block)

    def importance(self) -> pd.DataFrame:
        """Return what `permutationImportance` does."""
        permutation, units = Permutation.of(self.model, self.params), self.block.units
        queries = len(units) - 1 if GROUP in self.block.roles else None
        parts = self._parts(len(units) - 1, block_count(len(self), queries))
        return permutation.table(_summary(permutation, parts))

    def plottable(self, importance: pd.DataFrame) -> list[str]:
        """Return the names of the features that help and that `dependence` takes, best first."""
        inputs = InputFeatures(self.model.reader)
        helpful = importance["feature"][importance["importance"] > 0].tolist()
        return [inputs.name(slot) for slot in helpful if not inputs.is_whole_vector(slot)]

    def dependence(self, feature: str | int) -> pd.DataFrame:
        """Return what `partialDependence` does. The means are those of the first rows."""
        inputs = InputFeatures(self.model.reader)
        finder = GridFinder(inputs, inputs.slot_of(feature))
        scorer = self.model.scorer({**self.params, "intervalCol": ""}, explaining=False)
        dependence = Dependence(scorer, finder.slot, finder.grid(finder.summarise(self.block)))
        units = int(self.block.units.searchsorted(min(_DEPENDENCE_ROWS, len(self))))
        return dependence.table(_summary(dependence, self._parts(units, min(quota.cpus(), 4))))

    def _parts(self, units: int, count: int) -> list[Block]:
        """Cut the first rows or queries into about so many blocks."""
        cuts = self.block.units[np.unique(np.arange(count + 1) * units // count)]
        return [self.block.rows(start, stop) for start, stop in pairwise(cuts.tolist())]


def _summary(summariser: Summariser, blocks: list[Block]) -> Any:
    with ThreadPoolExecutor(quota.cpus()) as pool:
        return merged(pool.map(summariser.summarise, blocks), summariser.merge)
