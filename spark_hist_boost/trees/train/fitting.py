"""From rows to a tree learner, wherever the rows lie: stats, derived features, bins, the learner.

`ml/trees/estimator.py` takes these steps on Spark. Without Spark, a whole fit is:

    data = TrainingSet(rows, Schema(), ClassWeights, settings.max_bins)  # of a LocalDataset
    learner = data.learner(settings)
    learner.train(lambda _: LocalTransport(rows.flat_map(learner.to_blocks)))

The rows are stored only as they were read. Holding some out and deriving features are conversions
that each pass applies anew.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.data.binning import Bins, checked_counts, find_bins
from spark_hist_boost.data.dataset import Dataset, LocalDataset, MappedDataset, StoredDataset
from spark_hist_boost.data.derived import Calendar, Derived
from spark_hist_boost.data.features import name_of
from spark_hist_boost.data.folds import FirstFold, Folds, RepeatSurvey, numbered, split_by_content
from spark_hist_boost.data.labels import LabelSummary, encode_labels
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.stats import DatasetStats, Profiler, Schema, StatsCollector
from spark_hist_boost.losses.metrics import Metric
from spark_hist_boost.trees.train import encoding
from spark_hist_boost.trees.train.encoding import Encoder
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.starts import weighted_sums
from spark_hist_boost.trees.train.validation import Validation

Step = Callable[[Rows], Rows]


class TrainingSet:
    """Rows with their stats, for any number of fits with the same `max_bins`.

    Making one takes a pass over the rows, and raises `InputError` if they cannot be trained on.
    `calendars` has the features that hold dates or times.
    """

    def __init__(
        self,
        rows: StoredDataset,
        schema: Schema,
        label_summary: LabelSummary,
        max_bins: int,
        calendars: Sequence[Calendar] = (),
    ) -> None:
        collector = StatsCollector(schema, label_summary, Profiler(schema.categorical, max_bins))
        self.stats = collector.conclude(rows.aggregate(collector))
        self._stored, self._schema, self.calendars = rows, schema, calendars
        self.rows: Dataset = rows  # as `_steps` convert the stored ones
        self._steps: list[Step] = []
        self._collector, self._max_bins = collector, max_bins
        self._views = {"": View(rows, rows, schema, self.stats)}

    def after(self, step: Step) -> "TrainingSet":
        """Return the same rows with other labels, which `step` gives them. It takes a pass."""
        _ = self._are_numbered  # The rows may be regrouped only once.
        other = copy.copy(self)
        other._steps, other.rows = [*self._steps, step], MappedDataset(self.rows, step)
        other._views = {"": other._converted([], Encoder(Derived()))}
        other.stats = other._views[""].stats
        return other

    def learner(
        self,
        settings: TreeSettings,
        objective: Objective | None = None,
        metrics: Sequence[Metric] = (),
    ) -> TreeLearner:
        """Return a new learner. The default objective is the log loss of the rows' classes."""
        if objective is None:
            classes = sorted(self.stats.labels.by_label)
            objective = Objective.of_classes(classes, (), self.rows, self.stats)
        return self.view(settings, objective).learner(settings, objective, metrics)

    def encoded(self, settings: TreeSettings) -> dict[int, pa.Table]:
        """Return the categories' counts of the features that are target-encoded, by slot."""
        counts: dict[int, pa.Table] = {}
        for slot, found in self.stats.features.categories.items():
            table = checked_counts(found, name_of(slot, self._schema.feature_names))
            if 0 < settings.target_encoding_threshold < len(table):
                counts[slot] = table
        return counts

    def sums(self, terms: Callable[[Rows], Sequence[np.ndarray]]) -> list[Fraction]:
        """Return the exact weighted sum of each of the `terms` of the training rows."""
        return weighted_sums(self.rows, terms)

    def folds(self, count: int, purpose: str, seed: int, objective: Objective) -> Folds:
        """Return a division of the training rows. The first may take a pass, and a shuffle."""
        by_query = objective.loss.by_query
        return Folds.of(count, purpose, seed, numbered=not by_query and self._are_numbered)

    def view(self, settings: TreeSettings, objective: Objective) -> "View":
        """Return the rows with their derived features. Learning those takes further passes."""
        encoder = self._encoder(self.rows, settings, objective)
        if (key := encoder.digest()) not in self._views:
            self._views[key] = self._converted([], encoder)
        return self._views[key]

    def holding_out(
        self, folds: Folds, fold: int, settings: TreeSettings, objective: Objective
    ) -> "View":
        """Return a `view` that validates on one fold, and learns nothing from it."""
        hold_out = partial(_held_out, folds, fold, objective.labels, objective.class_weights)
        encoder = self._encoder(MappedDataset(self.rows, hold_out), settings, objective)
        return self._converted([hold_out], encoder)

    @cached_property
    def _are_numbered(self) -> bool:
        repeats = self._stored.aggregate(RepeatSurvey())
        assert repeats is not None
        if are_numbered := repeats.need_numbering(self.stats, self._schema.categorical):
            self._stored.regroup(split_by_content, numbered)
        return are_numbered

    def _encoder(self, rows: Dataset, settings: TreeSettings, objective: Objective) -> Encoder:
        # A score that may only rise with a time cannot also follow its hour.
        monotone = {slot for slot, _ in settings.monotone_constraints}
        calendars = [one for one in self.calendars if one.source not in monotone]
        counts = self.encoded(settings)
        calendars = calendars if settings.calendar_features else []
        if not counts:
            return Encoder(Derived(self.stats.width, calendars))
        folds = self.folds(encoding.FOLDS, "encoding", 0, objective)
        others = Encoder(
            Derived(self.stats.width, calendars),
            {s: t["values"][:0].combine_chunks() for s, t in counts.items()},
        )
        return others.learn(rows, counts, self._after_pilot(rows, others, objective), folds)

    def _after_pilot(self, rows: Dataset, others: Encoder, objective: Objective) -> Objective:
        """Return an objective that starts from a few trees on a sample, as `others` converts it."""
        values = self.stats.values_to_visit(len(self._schema.categorical))
        values *= len(objective.initial_scores)
        count = math.ceil(
            max(self.stats.rows / encoding.PILOT_ROWS, values / encoding.PILOT_VALUES)
        )
        folds = self.folds(count, "pilot", 0, objective)
        objective = replace(objective, loss=objective.loss.rowwise)
        if not (chunks := rows.aggregate(FirstFold(folds))):
            return objective
        sample = LocalDataset([Rows.joined(chunks)])
        data = TrainingSet(sample, self._schema, self._collector.label_summary, self._max_bins)
        pilot = data._converted([], others).learner(encoding.PILOT, objective)
        pilot.phase = ""
        pilot.train(lambda _: LocalTransport(sample.flat_map(pilot.to_blocks)))
        zeros = [0.0] * len(objective.initial_scores)
        return replace(objective, prior=pilot.ensemble(), initial_scores=zeros)

    def _converted(self, steps: list[Step], encoder: Encoder) -> "View":
        """Return the view after these steps and the encoder, with stats of its own."""
        steps = [*self._steps, *steps]
        convert = partial(_in_turn, [*steps, encoder] if encoder.derived else steps)
        rows, stats = MappedDataset(self._stored, convert), self.stats
        if steps or encoder.derived:
            found = rows.aggregate(self._collector)
            assert isinstance(found, DatasetStats)
            stats = found
        categories = dict(stats.features.categories)
        for slot, kept in encoder.grouped.items():
            categories[slot] = categories[slot].filter(pc.is_in(categories[slot]["values"], kept))
        stats = replace(stats, features=replace(stats.features, categories=categories))
        underived = MappedDataset(self._stored, partial(_in_turn, steps))
        return View(rows, underived, self._schema, stats, convert, encoder.derived)


@dataclass(frozen=True, eq=False)
class View:
    """The rows as a learner sees them, which `convert` makes of the stored ones."""

    rows: Dataset
    underived: Dataset  # the same with only the input's features, as a model scores them
    schema: Schema
    stats: DatasetStats
    convert: Step | None = None
    derived: Derived = field(default_factory=Derived)
    _bins: dict[tuple, Bins] = field(default_factory=dict)

    def bins(self, settings: TreeSettings) -> Bins:
        """Return the bins for these settings. Finding new ones may take further passes."""
        limits = settings.max_bins, settings.min_instances_per_node, settings.category_smoothing
        key, exact = (*limits, settings.exact), settings.exact
        if key not in self._bins:
            self._bins[key] = find_bins(self.rows, self.stats, self.schema, *limits, exact=exact)
        return self._bins[key]

    def learner(
        self,
        settings: TreeSettings,
        objective: Objective,
        metrics: Sequence[Metric] = (),
        negligible: float = 0.0,
    ) -> TreeLearner:
        """Return a new learner. A derived feature may interact with whatever its source may."""
        sources = {slot: one.source for slot, (one, _) in self.derived.features.items()}
        groups = [
            [*group, *(slot for slot, source in sources.items() if source in group)]
            for group in settings.interaction_constraints
        ]
        settings = replace(settings, interaction_constraints=groups)
        metrics = list(map(objective.loss.adapted, metrics))
        validation = Validation.of(metrics, self.stats, self.schema, objective.labels)
        validation = validation and replace(validation, negligible=negligible)
        bins = self.bins(settings)
        return TreeLearner(
            settings, self.stats, bins, objective, validation, self.derived, self.convert
        )


def _held_out(
    folds: Folds, fold: int, labels: list | None, class_weights: Sequence[float], rows: Rows
) -> Rows:
    """Hold a fold out. Its rows get the class weights, so that they measure what is minimised."""
    rows = folds.hold_out(fold, rows)
    if (held := rows.validation) and len(class_weights):
        rows = replace(rows, weights=rows.weights_or_ones)  # All rows have weights, or none has.
        factors = np.take(class_weights, encode_labels(held.labels, labels).astype(np.intp))
        rows = replace(rows, validation=replace(held, weights=held.weights_or_ones * factors))
    return rows


def _in_turn(steps: Sequence[Step], rows: Rows) -> Rows:
    for step in steps:
        rows = step(rows)
    return rows
