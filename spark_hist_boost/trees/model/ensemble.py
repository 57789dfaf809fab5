"""An earlier ensemble in the terms of new rows, and joined with the trees that go on from it.

Trained trees, in the features' own values. Nothing here knows of bins.

How imported trees read a value, where their library differs from us.

LightGBM and XGBoost can take a number, such as 0 or -999, for a missing value. They cut the
fraction off a category's code, and XGBoost tells a code that it does not know from a missing one.
An ensemble keeps these rules, so they hold in scoring, in explaining and in a warm start alike.
Our own trees have none of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.features import Features, find_categories, to_floats
from spark_hist_boost.data.matrix import with_columns

LIGHTGBM, XGBOOST = "LightGBM", "XGBoost"
LIGHTGBM_ZERO = float(np.float32(1e-35))  # LightGBM reads every number up to this size as 0
OTHER = -0.5  # in a vocabulary of codes, it stands for all that are not there
LOST = "\ufffd"  # in a category, it stands for a character that XGBoost did not save


@dataclass(frozen=True)
class Conventions:
    library: str = ""
    missing: float | None = None  # the numeric splits of the first `missing_trees` take it for NaN
    missing_trees: int = 0
    code_slots: list[int] = field(default_factory=list)  # their categories are bare codes
    # By slot, where a file leaves the categories in doubt: other readings of them, and the one
    # that ends in LOST.
    aliases: dict[int, dict[str, str]] = field(default_factory=dict)
    cut_words: dict[int, str] = field(default_factory=dict)

    @property
    def missing_range(self) -> tuple[float, float]:
        """What is at most the second and not at most the first equals `missing` in the library."""
        if self.missing is None:
            return np.nan, np.nan
        if self.library == LIGHTGBM:
            return float(np.nextafter(-LIGHTGBM_ZERO, -1)), LIGHTGBM_ZERO
        own = np.float32(self.missing)
        low = np.nan if own == -np.inf else last_below(own)
        return low, np.inf if own == np.inf else last_below(np.nextafter(own, np.float32(np.inf)))

    def is_missing(self, values: Any) -> Any:
        low, high = self.missing_range
        return np.less_equal(values, high) & ~np.less_equal(values, low)

    def read(self, features: Features, vocabularies: Mapping[int, pa.Array]) -> Features:
        """With each category written as the vocabulary has it."""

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
        """One slot's categories. Those that are in the vocabulary stay as they are."""
        if slot in self.code_slots:
            guesses = self._codes(to_floats(values), vocabulary.to_numpy())
        elif slot in self.cut_words:
            distinct = values.dictionary_encode()
            words = [self._word(slot, own) for own in distinct.dictionary.to_pylist()]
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
        """`slots` has the new number of each."""
        return replace(
            self,
            code_slots=sorted(slots[slot] for slot in self.code_slots),
            aliases={slots[slot]: own for slot, own in self.aliases.items()},
            cut_words={slots[slot]: own for slot, own in self.cut_words.items()},
        )

    def to_state(self) -> dict[str, Any]:
        """Plain JSON, which has no number for an infinity."""
        return asdict(self) | {"missing": None if self.missing is None else repr(self.missing)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Conventions":
        saved = cls(**state)
        return replace(
            saved,
            missing=None if saved.missing is None else float(saved.missing),
            aliases={int(slot): own for slot, own in saved.aliases.items()},
            cut_words={int(slot): own for slot, own in saved.cut_words.items()},
        )


def last_below(bound: np.float32) -> float:
    """The greatest float64 that rounds to a float32 below this one."""
    with np.errstate(over="ignore"):
        middle = (float(np.nextafter(bound, np.float32(-np.inf))) + float(bound)) / 2
        return middle if np.float32(middle) < bound else float(np.nextafter(middle, -np.inf))


LEAF = -1


class TreeNode(NamedTuple):
    tree: int  # it adds to output `tree % outputs`
    value: float  # what it would add as a leaf, with the step size applied
    cover: float
    rows: int
    feature: int = LEAF
    gain: float = 0.0
    missing_left: bool = False
    threshold: float | None = None  # values up to and including it go left
    categories: list[int] | None = None  # places in the vocabulary that go left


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


def node_table(nodes: Sequence[TreeNode]) -> pa.Table:
    return pa.Table.from_pylist([node._asdict() for node in nodes], NODE_SCHEMA)


@dataclass(frozen=True)
class Ensemble:
    nodes: pa.Table  # NODE_SCHEMA; tree after tree, each in preorder, which fixes its shape
    initial_scores: np.ndarray  # one for each output
    vocabularies: dict[int, pa.Array]  # the known categories, by slot; others count as missing
    conventions: Conventions = field(default_factory=Conventions)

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
        """It keeps only the vocabularies that a split needs."""
        used = set(nodes["feature"].unique().to_pylist())
        return cls(nodes, initial_scores, {s: v for s, v in vocabularies.items() if s in used})

    def column(self, name: str) -> np.ndarray:
        return self.nodes[name].to_numpy()

    @cached_property
    def roots(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.column("tree"), prepend=-1))

    @cached_property
    def links(self) -> tuple[np.ndarray, np.ndarray]:
        """Each node's right child (-1 for a leaf) and depth. A left child follows its parent."""
        right, depth = [-1] * len(self.nodes), [0] * len(self.nodes)
        waiting: list[int] = []  # splits whose right child is still to come
        after_split = False
        for node, is_split in enumerate((self.column("feature") != LEAF).tolist()):
            if after_split:
                depth[node] = depth[node - 1] + 1
            elif waiting:
                parent = waiting.pop()
                right[parent], depth[node] = node, depth[parent] + 1
            if is_split:
                waiting.append(node)
            after_split = is_split
        return np.array(right, np.int64), np.array(depth, np.int64)

    def is_sound(self, width: int) -> bool:
        """Whether these are whole trees over `width` features, which a kernel can walk safely."""
        features, trees = self.column("feature"), self.column("tree")
        open_places = np.cumsum(np.where(features == LEAF, -1, 1))  # -(t + 1) where tree t ends
        ended = -np.minimum.accumulate(np.append(0, open_places))
        categories = self.nodes["categories"].to_pylist()
        return (
            np.array_equal(trees, ended[:-1])
            and ended[-1] == len(self.roots)
            and len(self.roots) % len(self.initial_scores) == 0
            and bool(((features >= LEAF) & (features < width)).all())
            and set(self.vocabularies) <= set(features.tolist())
            and all(map(self._has_sound_categories, features.tolist(), categories))
        )

    def _has_sound_categories(self, slot: int, places: list[int] | None) -> bool:
        if slot not in self.vocabularies or places is None:
            return slot not in self.vocabularies and places is None
        return all(0 <= place < len(self.vocabularies[slot]) for place in places)

    def thresholds_of(self, slot: int) -> np.ndarray:
        """Ascending. No split tells two values apart that have none of these between them."""
        return np.unique(self.column("threshold")[self.column("feature") == slot])

    def gain_by_feature(self) -> dict[int, float]:
        features = self.column("feature")
        splits = features != LEAF
        slots, places = np.unique(features[splits], return_inverse=True)
        gains = np.bincount(places, self.column("gain")[splits])
        return dict(zip(slots.tolist(), gains.tolist(), strict=True))


def translated(
    prior: Ensemble, slots: Mapping[int, int], codes: Mapping[int, np.ndarray]
) -> Ensemble:
    """The same trees, for rows whose features have moved or whose categories have new codes.

    Both are by old slot. `slots` has the new slot, and `codes` the old code for each new one.
    """
    vocabularies, places = dict(prior.vocabularies), {}
    for slot, old_codes in codes.items():
        found = _places(prior, slot, pa.array(old_codes, from_pandas=True))
        known = np.flatnonzero(~np.isnan(found))
        vocabularies[slot], places[slot] = pa.array(known.astype(float)), found[known]
    nodes = [
        node._replace(feature=slots.get(node.feature, LEAF)) for node in _recoded(prior, places)
    ]
    moved = {slots[slot]: words for slot, words in vocabularies.items()}
    ensemble = Ensemble.of(nodes, prior.initial_scores, moved)
    return replace(ensemble, conventions=prior.conventions.moved(slots))


def continued(prior: Ensemble, new: Ensemble) -> Ensemble:
    """The new trees are numbered on from the prior's."""
    vocabularies = prior.vocabularies | new.vocabularies
    for slot in prior.vocabularies.keys() & new.vocabularies.keys():
        both = pa.concat_arrays([prior.vocabularies[slot], new.vocabularies[slot]])
        vocabularies[slot] = both.unique().sort()
    nodes: list[TreeNode] = []
    for part in prior, new:
        nodes += _recoded(part, {s: _places(part, s, vocabularies[s]) for s in part.vocabularies})
    ensemble = Ensemble.of(nodes, prior.initial_scores, vocabularies)
    return replace(ensemble, conventions=prior.conventions)


def _places(ensemble: Ensemble, slot: int, words: pa.Array) -> np.ndarray:
    """Where the ensemble finds these words in the slot's vocabulary; NaN if it does not."""
    vocabulary = ensemble.vocabularies[slot]
    known = ensemble.conventions.as_known(slot, words, vocabulary)
    return to_floats(find_categories(known, vocabulary))


def _recoded(ensemble: Ensemble, places: Mapping[int, np.ndarray]) -> Iterator[TreeNode]:
    """`places` has, for each word of a slot's new vocabulary, its place in the old one.

    NaN is a word that the trees did not know, and it still goes with the missing values.
    """
    for node in (TreeNode(**fields) for fields in ensemble.nodes.to_pylist()):
        if node.categories is not None and (old := places.get(node.feature)) is not None:
            left = np.isin(old, node.categories) | (np.isnan(old) & node.missing_left)
            node = node._replace(categories=np.flatnonzero(left).tolist())
        yield node
