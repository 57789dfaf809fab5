"""A DataFrame's rows on their way to blocks. Several fits may share the steps."""

import copy
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from spark_hist_boost.cluster.placement import Placement
from spark_hist_boost.cluster.wishes import Wishes
from spark_hist_boost.collective.loop import Route
from spark_hist_boost.data.binning import find_bins
from spark_hist_boost.data.bins import Bins
from spark_hist_boost.data.labels import ClassWeights, LabelMean
from spark_hist_boost.data.profile import Profiler
from spark_hist_boost.data.survey import Survey, Surveyor
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.precompile import precompile, read_while_compiling
from spark_hist_boost.trees.train.settings import TreeSettings

Step = TypeVar("Step")


class Preparation:
    """Each step is taken once for each distinct set of the things that it depends on."""

    def __init__(self, source: TrainingInput, wishes: Wishes, *, shared: bool) -> None:
        self.source, self._shared = source, shared
        self.rows = Placement(source.frame, wishes, reused=shared)
        self.lock = threading.Lock()  # for whoever takes steps, or passes over the rows
        self._done: dict[Hashable, Any] = {}

    def close(self) -> None:
        self.rows.close()

    def survey(self, labels: type[LabelMean] | type[ClassWeights], max_bins: int) -> Survey:
        schema = self.source.schema
        surveyor = Surveyor(schema, labels, Profiler(schema.categorical, max_bins))

        def survey() -> Any:
            if self._done:
                return self.rows.aggregate(surveyor)
            precompile()
            return self.rows.read(partial(read_while_compiling, self.source.read), surveyor)

        return surveyor.conclude(self._once(("survey", max_bins), survey))

    def bins(self, survey: Survey, settings: TreeSettings, outputs: int) -> Bins:
        cells = survey.entries * survey.all_rows // survey.rows * outputs
        self._once("sized", lambda: self.rows.size_for(cells))
        limits = settings.max_bins, settings.min_instances_per_node, settings.category_smoothing
        schema, exact = self.source.schema, settings.exact
        return self._once(
            ("bins", *limits, exact),
            lambda: find_bins(self.rows, survey, schema, *limits, exact=exact),
        )

    def route(self, learner: TreeLearner, bins: Bins, settings: TreeSettings) -> Route:
        """Other limits often give the same bins, and so the same blocks."""
        dealing = self._shared or learner.needs_dealing
        content = bins.digest() if self._shared else ""
        pristine = self._once(
            ("blocks", content, settings.by_column, settings.votes),
            lambda: self.rows.route(
                learner.to_blocks,
                learner.shard_bytes,
                needs_dealing=dealing,
                workers_matter=settings.votes,
            ),
        )
        return copy.copy(pristine)  # a route remembers its fit's losses

    def _once(self, key: Hashable, take: Callable[[], Step]) -> Step:
        if key not in self._done:
            self._done[key] = take()
        return self._done[key]
