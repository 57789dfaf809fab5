"""The trained trees, as one table of nodes in the features' own values. Nothing here knows of bins.

A categorical feature has a *vocabulary*, the sorted list of categories that the trees know, and its
splits hold indices into that list. Any other category counts as missing.

The trees may also split on features that are derived from the input (`data/derived.py`).

Imported trees keep their library's `Conventions` for reading a value. For a warm start,
`translated` restates earlier trees in the terms of new rows, and `continued` appends the new trees.
`Ensemble.truncated` cuts trees off again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.arrays import is_set, offsets_of
from spark_hist_boost.data.derived import Derivation, Derived, TargetEncoding, joined_vocabularies
from spark_hist_boost.data.features import Features, find_categories, to_floats
from spark_hist_boost.data.matrix import with_columns
from spark_hist_boost.trees.model.dropout import Dropout

LEAF = -1  # a leaf's feature
NODE_SCHEMA = pa.schema(
    {
        "tree": pa.int32(),
        "value": pa.float64(),
        "cover": pa.float64(),
        "rows": pa.int64(),
        "feature": pa.int32(),
        "gain": pa.float64(),
        "missing_left": pa.bool_(),
        "threshold": pa.float64(),
        "categories": pa.list_(pa.int32()),
    }
)

LIGHTGBM, XGBOOST = "LightGBM", "XGBoost"
LIGHTGBM_ZERO = float(np.float32(1e-35))  # LightGBM reads every number up to this size as 0.
OTHER = -0.5  # In a vocabulary of codes, this stands for all codes that are not listed.
LOST = "\ufffd"  # In a category, this stands for a character that XGBoost did not save.


class TreeNode(NamedTuple):
    """A split or a leaf: one row of `Ensemble.nodes`."""

    tree: int  # The tree adds to output `tree % outputs`.
    value: float  # what it would add as a leaf, with the step size applied
    cover: float  # the sum of its rows' hessians
    rows: int
    feature: int = LEAF
    gain: float = 0.0
    missing_left: bool = False
    threshold: float | None = None  # Values up to and including it go left.
    categories: list[int] | None = None  # the indices in the vocabulary that go left


@dataclass(frozen=True)
class Conventions:
    """How imported trees read a value. Our own trees have the defaults, which change nothing.

    LightGBM and XGBoost can take a number, such as 0 or -999, for a missing value. They cut the
    fraction off a category's code, and XGBoost tells a code that it does not know from a missing
    one. These rules hold in scoring, in explaining and in a warm start alike.
    """

    library: str = ""
    missing: float | None = None  # Numeric splits in the first `missing_trees` take it for NaN.
    missing_trees: int = 0
    code_slots: list[int] = field(default_factory=list)  # Their categories are bare codes.
    # Where a file leaves a slot's categories in doubt, these hold other readings of them, and the
    # one category that ends in LOST.
    aliases: dict[int, dict[str, str]] = field(default_factory=dict)
    cut_words: dict[int, str] = field(default_factory=dict)

    @property
    def missing_range(self) -> tuple[float, float]:
        """The values in (low, high] that equal `missing` in the library. NaN is no low bound."""
        if self.missing is None:
            return np.nan, np.nan
        if self.library == LIGHTGBM:
            return float(np.nextafter(-LIGHTGBM_ZERO, -1)), LIGHTGBM_ZERO
        marker, infinity = np.float32(self.missing), np.float32(np.inf)
        low = np.nan if marker == -infinity else last_below(marker)
        return low, np.inf if marker == infinity else last_below(np.nextafter(marker, infinity))

    def is_missing(self, values: Any) -> Any:
        low, high = self.missing_range
        return np.less_equal(values, high) & ~np.less_equal(values, low)

    def read(self, features: Features, vocabularies: Mapping[int, pa.Array]) -> Features:
        """Return the features with each category written as the vocabulary has it."""

        def known(slot: int) -> pa.Array:
            return self.as_known(slot, features.categories(slot), vocabularies[slot])

        if words := {slot: known(slot) for slot in self.cut_words}:
            features = replace(features, text=features.text | words)
        if slots := self.code_slots:
            codes = np.column_stack([to_floats(known(slot)) for slot in slots])
            numbers = with_columns(features.numbers, np.array(slots), codes)
            features = replace(features, numbers=numbers)
        return features

    def as_known(self, slot: int, values: pa.Array, vocabulary: pa.Array) -> pa.Array:
        """Rewrite those of one slot's categories that are not in the vocabulary as they are."""
        if slot in self.code_slots:
            guesses = self._codes(to_floats(values), vocabulary.to_numpy())
        elif slot in self.cut_words:
            distinct = values.dictionary_encode()
            words = [self._word(slot, word) for word in distinct.dictionary.to_pylist()]
            guesses = pa.array(words, pa.string()).take(distinct.indices)
        else:
            return values
        return pc.if_else(pc.is_in(values, vocabulary), values, guesses)

    def _codes(self, values: np.ndarray, vocabulary: np.ndarray) -> pa.Array:
        if self.library == LIGHTGBM:
            return pa.array(np.trunc(values) + 0.0, from_pandas=True)
        with np.errstate(over="ignore"):
            narrow = values.astype(np.float32).astype(float)
        codes = np.trunc(narrow) + 0.0
        codes = np.where((narrow >= 0) & np.isin(codes, vocabulary), codes, OTHER)
        return pa.array(codes, mask=np.isnan(values) | self.is_missing(values))

    def _word(self, slot: int, value: str) -> str:
        cut = self.cut_words[slot]
        fits = len(value) == len(cut) and value.startswith(cut.rstrip(LOST))
        return self.aliases[slot].get(value, cut if fits else value)

    def moved(self, slots: Mapping[int, int]) -> "Conventions":
        """Return the conventions after each slot has become `slots[slot]`."""
        return replace(
            self,
            code_slots=sorted(slots[slot] for slot in self.code_slots),
            aliases={slots[slot]: words for slot, words in self.aliases.items()},
            cut_words={slots[slot]: word for slot, word in self.cut_words.items()},
        )

    def to_state(self) -> dict[str, Any]:
        """Return plain JSON values. `missing` is a string, since JSON has no infinity."""
        return asdict(self) | {"missing": None if self.missing is None else repr(self.missing)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Conventions":
        saved = cls(**state)
        return replace(
            saved,
            missing=None if saved.missing is None else float(saved.missing),
            aliases={int(slot): words for slot, words in saved.aliases.items()},
            cut_words={int(slot): word for slot, word in saved.cut_words.items()},
        )


@dataclass(frozen=True)
class Growth:
    """How trees were grown, as far as cutting some off depends on it."""

    # The first `forest_iterations` were averaged, so their values are divided by that number.
    forest_iterations: int = 0
    # Each of the first `bundled_iterations` has `bundle` trees for each output, as in XGBoost.
    bundled_iterations: int = 0
    bundle: int = 1
    earlier_trees: int = 0  # those of the initial model, in the last warm start
    # For each fit by DART: the trees an output before it, its iterations, its rate and its seed.
    dropouts: Sequence[Sequence[Any]] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "dropouts", tuple(map(tuple, self.dropouts)))  # JSON has lists.

    def trees_an_output(self, iterations: int) -> int:
        return iterations + min(iterations, self.bundled_iterations) * (self.bundle - 1)

    def iterations(self, trees_an_output: int) -> int:
        bundled = min(trees_an_output // self.bundle, self.bundled_iterations)
        return trees_an_output - bundled * (self.bundle - 1)


@dataclass(frozen=True)
class Ensemble:
    """The trees of a model, one after another. Each is in preorder, which fixes its shape."""

    nodes: pa.Table  # of NODE_SCHEMA
    initial_scores: np.ndarray  # one for each output
    vocabularies: dict[int, pa.Array]  # by slot
    conventions: Conventions = field(default_factory=Conventions)
    derived: Derived = field(default_factory=Derived)
    growth: Growth = Growth()

    @classmethod
    def of(
        cls,
        nodes: Sequence[TreeNode],
        initial_scores: np.ndarray,
        vocabularies: Mapping[int, pa.Array],
    ) -> "Ensemble":
        return cls.of_table(node_table(nodes), initial_scores, vocabularies)

    @classmethod
    def of_table(
        cls, nodes: pa.Table, initial_scores: np.ndarray, vocabularies: Mapping[int, pa.Array]
    ) -> "Ensemble":
        """Build an ensemble that keeps only the vocabularies that a split needs."""
        used = set(nodes["feature"].unique().to_pylist())
        return cls(nodes, initial_scores, {s: v for s, v in vocabularies.items() if s in used})

    def deriving(self, derived: Derived) -> "Ensemble":
        """Return these trees with those of the derivations that a split needs."""
        features = self.column("feature")
        used = {id(derived.features[s][0]) for s in np.unique(features) if s in derived.features}
        if not (needed := [one for one in derived.derivations if id(one) in used]):
            return replace(self, derived=Derived())
        kept = np.array([slot for slot, (one, _) in derived.features.items() if id(one) in used])
        moved = np.where(
            features < derived.first, features, derived.first + kept.searchsorted(features)
        )
        return replace(self._with_features(moved), derived=Derived(derived.first, needed))

    @property
    def iterations(self) -> int:
        return self.growth.iterations(len(self.roots) // len(self.initial_scores))

    @property
    def earlier_iterations(self) -> int:
        """Those of the initial model, which the last fit's history and `maxIter` leave out."""
        return self.growth.iterations(self.growth.earlier_trees // len(self.initial_scores))

    @cached_property
    def as_forest(self) -> "Ensemble":
        """The same trees, known to have been averaged."""
        return replace(self, growth=Growth(forest_iterations=self.iterations))

    def after_dropout(self, dropout: Dropout, first: int, iterations: int) -> "Ensemble":
        """Return the trees with their final values, given those from `first` on as they grew."""
        growth = replace(
            self.growth, dropouts=[*self.growth.dropouts, (first, iterations, *dropout)]
        )
        return replace(self._rescaled(first, dropout.factors(iterations)), growth=growth)

    def _rescaled(self, first: int, factors: np.ndarray) -> "Ensemble":
        """Multiply each output's trees, from its number `first` on, by a factor each."""
        by_turn = np.ones(len(self.roots) // len(self.initial_scores))
        by_turn[first : first + len(factors)] = factors
        values = self.column("value") * by_turn[self.column("tree") // len(self.initial_scores)]
        place = self.nodes.column_names.index("value")
        return replace(self, nodes=self.nodes.set_column(place, "value", pa.array(values)))

    def truncated(self, iterations: int) -> "Ensemble":
        """Return the first iterations' trees, with just their vocabularies and derivations."""
        growth, conventions = self.growth, self.conventions
        trees = growth.trees_an_output(iterations) * len(self.initial_scores)
        nodes = self.nodes[: self.column("tree").searchsorted(trees)]
        if 0 < iterations < growth.forest_iterations:
            # A forest's tree depends only on those before it, so the first ones are a forest too.
            values = nodes["value"].to_numpy() * growth.forest_iterations / iterations
            nodes = nodes.set_column(nodes.column_names.index("value"), "value", pa.array(values))
        kept = Ensemble.of_table(nodes, self.initial_scores, self.vocabularies)
        turns, dropouts = growth.trees_an_output(iterations), []
        for first, count, *schedule in (one for one in growth.dropouts if one[0] < turns):
            dropouts.append((first, left := min(count, turns - first), *schedule))
            if left < count:  # The iterations that are cut off had shrunk the earlier ones.
                then, now = map(Dropout(*schedule).factors, (left, count))
                kept = kept._rescaled(first, then / now[:left])
        conventions = replace(
            conventions,
            missing_trees=min(conventions.missing_trees, trees),
            code_slots=[slot for slot in conventions.code_slots if slot in kept.vocabularies],
            aliases={s: w for s, w in conventions.aliases.items() if s in kept.vocabularies},
            cut_words={s: w for s, w in conventions.cut_words.items() if s in kept.vocabularies},
        )
        growth = replace(
            growth,
            forest_iterations=min(growth.forest_iterations, iterations),
            bundled_iterations=min(growth.bundled_iterations, iterations),
            earlier_trees=min(growth.earlier_trees, trees),
            dropouts=dropouts,
        )
        return replace(kept, conventions=conventions, growth=growth).deriving(self.derived)

    def _with_features(self, features: np.ndarray) -> "Ensemble":
        place = self.nodes.column_names.index("feature")
        nodes = self.nodes.set_column(place, "feature", pa.array(features, pa.int32()))
        return replace(self, nodes=nodes)

    @cached_property
    def sources(self) -> np.ndarray:
        """For each node, the input slot that its split depends on, or LEAF."""
        return self.derived.sources(self.column("feature"))

    @cached_property
    def known_categories(self) -> dict[int, pa.Array]:
        """By input slot, the categories that a split or a target statistic tells from missing."""
        both = self.vocabularies, self.derived.vocabularies
        slots = sorted({*both[0], *both[1]})
        return {s: joined_vocabularies([part[s] for part in both if s in part]) for s in slots}

    def column(self, name: str) -> np.ndarray:
        return self.nodes[name].to_numpy()

    @cached_property
    def roots(self) -> np.ndarray:
        """The index of each tree's first node."""
        return np.flatnonzero(np.diff(self.column("tree"), prepend=-1))

    @cached_property
    def rights(self) -> np.ndarray:
        """Each node's right child, or -1 for a leaf. A left child follows its parent."""
        is_split = self.column("feature") != LEAF
        # A right child is the next node that is reached by as many left turns as its parent.
        turns = offsets_of(np.where(is_split, 1, -1))[:-1] + self.column("tree")
        order = turns.astype(np.min_scalar_type(turns.max(initial=0))).argsort(kind="stable")
        following = np.full(len(order), -1)
        following[order[:-1]] = order[1:]
        return np.where(is_split, following, -1)

    @cached_property
    def links(self) -> tuple[np.ndarray, np.ndarray]:
        """Each node's right child and depth."""
        splits, above = np.flatnonzero(self.rights >= 0), np.arange(len(self.nodes))
        above[splits + 1] = above[self.rights[splits]] = splits
        depths = (above != np.arange(len(above))).astype(np.int64)
        while (further := depths[above]).any():  # Each pass doubles the distance to `above`.
            depths, above = depths + further, above[above]
        return self.rights, depths

    @cached_property
    def category_sets(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The categorical splits, where each one's codes start, and the codes that go left."""
        lists = self.nodes["categories"].combine_chunks()
        splits = np.flatnonzero(lists.is_valid().to_numpy(zero_copy_only=False))
        lengths = pc.list_value_length(lists).drop_null().to_numpy()
        return splits, offsets_of(lengths), lists.flatten().to_numpy().astype(np.int32)

    def is_sound(self, width: int) -> bool:
        """Return whether these are whole trees over `width` features, safe for a kernel to walk."""
        features, trees = self.column("feature"), self.column("tree")
        # A tree has one more leaf than splits, so this first reaches -(t + 1) where tree t ends.
        balance = np.cumsum(np.where(features == LEAF, -1, 1))
        ended = -np.minimum.accumulate(np.append(0, balance))
        return (
            np.array_equal(trees, ended[:-1])
            and ended[-1] == len(self.roots)
            and len(self.roots) % len(self.initial_scores) == 0
            and bool(((features >= LEAF) & (features < width + len(self.derived))).all())
            and self._has_sound_categories()
            and 0 <= self.conventions.missing_trees <= len(self.roots)
            and {*self.conventions.code_slots, *self.conventions.cut_words} <= {*self.vocabularies}
        )

    def _has_sound_categories(self) -> bool:
        """Return whether just the splits with a vocabulary have sets, of its ascending codes."""
        features, (splits, starts, codes) = self.column("feature"), self.category_sets
        slots = sorted(self.vocabularies)
        if np.unique(features[splits]).tolist() != slots or LEAF in slots:
            return False
        sizes = np.array([len(self.vocabularies[slot]) for slot in slots], np.int64)
        limits = np.repeat(sizes[np.searchsorted(slots, features[splits])], np.diff(starts))
        return (
            np.isin(features, slots).sum() == len(splits)
            and bool(((codes >= 0) & (codes < limits)).all())
            and is_set(np.repeat(splits << 32, np.diff(starts)) | codes)
        )

    def thresholds_of(self, slot: int) -> np.ndarray:
        """Return the distinct thresholds of a slot's splits, in ascending order."""
        return np.unique(self.column("threshold")[self.column("feature") == slot])

    def gain_by_feature(self) -> dict[int, float]:
        """Return the total gain of each input slot that a split depends on."""
        features = self.sources
        splits = features != LEAF
        slots, indices = np.unique(features[splits], return_inverse=True)
        gains = np.bincount(indices, self.column("gain")[splits])
        return dict(zip(slots.tolist(), gains.tolist(), strict=True))


def node_table(nodes: Sequence[TreeNode]) -> pa.Table:
    return pa.Table.from_pylist([node._asdict() for node in nodes], NODE_SCHEMA)


def last_below(bound: np.float32) -> float:
    """Return the greatest float64 that rounds to a float32 below this one."""
    with np.errstate(over="ignore"):
        middle = (float(np.nextafter(bound, np.float32(-np.inf))) + float(bound)) / 2
        return middle if np.float32(middle) < bound else float(np.nextafter(middle, -np.inf))


def translated(
    prior: Ensemble, slots: Mapping[int, int], codes: Mapping[int, np.ndarray]
) -> Ensemble:
    """Return the same trees, for rows whose features have moved or have new category codes.

    Both maps are by old slot. `slots` has the new slot, and `codes` the old code for each new one.
    """
    vocabularies, indices = dict(prior.vocabularies), {}
    for slot in codes.keys() & vocabularies.keys():
        found = _indices(prior, slot, pa.array(codes[slot], from_pandas=True))
        known = np.flatnonzero(~np.isnan(found))
        vocabularies[slot], indices[slot] = pa.array(known.astype(float)), found[known]
    nodes = [n._replace(feature=slots.get(n.feature, n.feature)) for n in _recoded(prior, indices)]
    moved = {slots[slot]: words for slot, words in vocabularies.items()}
    ensemble = Ensemble.of(nodes, prior.initial_scores, moved)
    derivations = [_translated(one, slots, codes) for one in prior.derived.derivations]
    derived = replace(prior.derived, derivations=derivations)
    conventions = prior.conventions.moved(slots)
    return replace(ensemble, conventions=conventions, derived=derived, growth=prior.growth)


def _translated(
    derivation: Derivation, slots: Mapping[int, int], codes: Mapping[int, np.ndarray]
) -> Derivation:
    if isinstance(derivation, TargetEncoding) and derivation.source in codes:
        old_codes = pa.array(codes[derivation.source], from_pandas=True)
        found = to_floats(find_categories(old_codes, derivation.vocabulary))
        known = np.flatnonzero(~np.isnan(found))
        values = derivation.values[np.append(found[known], -1).astype(int)]
        derivation = TargetEncoding(derivation.source, pa.array(known.astype(float)), values)
    return replace(derivation, source=slots[derivation.source])


def continued(prior: Ensemble, new: Ensemble) -> Ensemble:
    """Join the prior's trees and the new ones, whose numbers already follow the prior's."""
    vocabularies = prior.vocabularies | new.vocabularies
    for slot in prior.vocabularies.keys() & new.vocabularies.keys():
        vocabularies[slot] = joined_vocabularies([prior.vocabularies[slot], new.vocabularies[slot]])
    derivations = [*prior.derived.derivations, *new.derived.derivations]
    derived = Derived(prior.derived.first or new.derived.first, derivations)
    features = new.column("feature")  # The new derived features follow the prior's.
    new = new._with_features(features + len(prior.derived) * (features != new.sources))
    nodes: list[TreeNode] = []
    for part in prior, new:
        nodes += _recoded(part, {s: _indices(part, s, vocabularies[s]) for s in part.vocabularies})
    ensemble = Ensemble.of(nodes, prior.initial_scores, vocabularies)
    growth = replace(prior.growth, earlier_trees=len(prior.roots))
    return replace(ensemble, conventions=prior.conventions, derived=derived, growth=growth)


def _indices(ensemble: Ensemble, slot: int, words: pa.Array) -> np.ndarray:
    """Return each word's index in the slot's vocabulary, or NaN if the trees do not know it."""
    vocabulary = ensemble.vocabularies[slot]
    known = ensemble.conventions.as_known(slot, words, vocabulary)
    return to_floats(find_categories(known, vocabulary))


def _recoded(ensemble: Ensemble, indices: Mapping[int, np.ndarray]) -> Iterator[TreeNode]:
    """Yield the nodes with their categories as indices into new vocabularies.

    For each word of a slot's new vocabulary, `indices` has its index in the old one. NaN is a word
    that the trees did not know, and it still goes with the missing values.
    """
    for node in (TreeNode(**fields) for fields in ensemble.nodes.to_pylist()):
        if node.categories is not None and (old := indices.get(node.feature)) is not None:
            left = np.isin(old, node.categories) | (np.isnan(old) & node.missing_left)
            node = node._replace(categories=np.flatnonzero(left).tolist())
        yield node
