"""What both exports read: their features' names, their categories' codes, and a frame of those.

Both libraries know a category as a code. An array holds the codes themselves. A pandas column of
categories is matched against a list in the file, and a category's index there is its code. Small
whole numbers get the list 0, 1, 2, ..., so that they are their own codes either way.

XGBoost compares in float32. Each threshold becomes a *condition*, a float32 that the values going
left are below, and `frame` moves the few values that rounding would carry across one.

XGBoost cannot tell NaN from an absent entry, so its export scores both as one value, `missing`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, count, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.features import Features, name_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.model.ensemble import LEAF, LIGHTGBM_ZERO, OTHER, TreeNode
from spark_hist_boost.trees.model.formats.portable import PASS_FRAME, Portable, checked_missing

# These are what `accept` may list: first a model's outputs, and then how its trees read a value.
LIMITATIONS = (
    *("offsetCol", "thresholds", "intervalCol", "quantilesCol", "order"),
    *("precision", "missing", "codes"),
)

_LARGEST_CODE = 1 << 16  # A split has a bit for each code up to its largest.
_LISTED_CODES = 4096  # At least these are listed where an unknown code is not a missing one.
_MAX32, _INF32 = np.finfo(np.float32).max, np.float32(np.inf)
_UNKNOWN = -1


class Categories(NamedTuple):
    """One slot's categories in an export. The three sequences are indexed by code."""

    words: list
    indices: np.ndarray  # in the ensemble's vocabulary, or _UNKNOWN
    # These whole numbers stand in for the words in a frame, where XGBoost cannot take those.
    stand_ins: list[int]
    other: int  # the code for the categories that are not listed; _UNKNOWN if they are missing

    @classmethod
    def of_strings(cls, vocabulary: pa.Array) -> "Categories":
        """List the strings, with stand-ins if XGBoost would confuse any of them."""
        words = vocabulary.to_pylist() or [""]  # XGBoost takes no empty list.
        spelt = zip(as_xgboost_cuts(words), words, strict=True)
        codes = {word.encode(): word for word in words}
        is_clear = all(codes.setdefault(cut, word) == word for cut, word in spelt)
        is_clear &= "\0" not in "".join(words)
        indices = np.arange(len(words))
        return cls(words, indices, [] if is_clear else indices.tolist(), _UNKNOWN)

    @classmethod
    def of_numbers(cls, vocabulary: pa.Array, read: Callable[[pa.Array], pa.Array]) -> "Categories":
        """List the numbers. `read` writes a number as the vocabulary has it."""
        known = vocabulary.to_numpy()
        has_other, whole = OTHER in known, known[known != OTHER]
        least, greatest = whole.min(initial=0), whole.max(initial=0)
        if (whole % 1).any():
            first = int(greatest) + 1
            stand_ins = list(range(first, first + len(known)))
            return cls(known.tolist(), np.arange(len(known)), stand_ins, _UNKNOWN)
        if least < 0 or greatest > _LARGEST_CODE:
            words, other = list(map(int, whole)), _UNKNOWN
            if has_other:
                other = len(words)
                words.append(int(greatest) + 1)
        else:
            other = max(_LISTED_CODES, 2 * int(greatest)) if has_other else int(greatest) + 1
            words = list(range(other + 1))
        indices = pc.index_in(read(pa.array(words, pa.float64())), value_set=vocabulary)
        return cls(words, indices.fill_null(_UNKNOWN).to_numpy(), [], other)

    @property
    def are_codes(self) -> bool:
        """Whether each category is its own code."""
        return self.other != _UNKNOWN and self.words[0] == 0 and self.words[-1] == self.other

    def going_left(self, node: TreeNode) -> np.ndarray:
        """Return for each code whether the split sends it left."""
        left = np.isin(self.indices, node.categories or [])
        return np.where(self.indices == _UNKNOWN, node.missing_left, left)

    def others_go_left(self, node: TreeNode) -> bool:
        index = _UNKNOWN if self.other == _UNKNOWN else self.indices[self.other]
        return node.missing_left if index == _UNKNOWN else index in (node.categories or ())

    def column(self, indices: np.ndarray, present: np.ndarray) -> pd.Categorical:
        """Build a pandas column from each row's index in the vocabulary, or NaN."""
        known = np.flatnonzero(self.indices != _UNKNOWN)[::-1]  # Reversed, the first code wins.
        by_index = np.full(self.indices.max() + 2, self.other)
        by_index[self.indices[known]] = known
        codes = by_index[np.nan_to_num(indices, nan=-1).astype(int)]
        return pd.Categorical.from_codes(np.where(present, codes, -1), self.stand_ins or self.words)


@dataclass(frozen=True)
class ExportInput:
    """A model's features as its exports take them."""

    model: Portable

    @cached_property
    def names(self) -> list[str]:
        """The names as XGBoost allows them. It compares them with a frame's; LightGBM does not."""
        return distinct_names(self.model.names, r"[\[\]<\x00-\x1f]")

    def name_of(self, slot: int) -> str:
        return name_of(slot, self.model.names)

    @cached_property
    def categories(self) -> dict[int, Categories]:
        """The categories of each categorical slot, in the order of the slots."""
        model = self.model
        known, conventions = model.ensemble.vocabularies, model.ensemble.conventions
        if cut := list(conventions.cut_words):
            raise InputError(
                f"XGBoost's file lacked the end of a category of '{self.name_of(cut[0])}', so that "
                f"cannot be exported. Import the model again. {PASS_FRAME}"
            )
        found = {}
        for slot in sorted({*known, *model.text_slots, *model.categorical}):
            if slot in model.text_slots:
                found[slot] = Categories.of_strings(known.get(slot, pa.array([], pa.string())))
                continue
            words = known.get(slot, pa.array([], pa.float64()))
            read = partial(conventions.as_known, slot, vocabulary=words)
            found[slot] = Categories.of_numbers(words, read)
        return found

    @property
    def category_lists(self) -> dict[str, list]:
        """The categories that are not their own codes, by feature name."""
        return {self.name_of(s): c.words for s, c in self.categories.items() if not c.are_codes}

    @cached_property
    def thresholds(self) -> dict[int, np.ndarray]:
        """Each slot's ascending thresholds. Infinity is left out, as it parts no two values."""
        ensemble = self.model.ensemble
        pairs = np.column_stack([ensemble.column("feature"), ensemble.column("threshold")])
        slots, values = np.unique(pairs[pairs[:, 1] < np.inf], axis=0).T
        distinct, starts = np.unique(slots.astype(int), return_index=True)
        return dict(zip(distinct.tolist(), np.split(values, starts[1:]), strict=False))

    @property
    def is_sparse(self) -> bool:
        """Whether XGBoost will get sparse matrices. With strings it gets frames, which hold NaN."""
        return self.model.sparse and not self.category_lists

    @property
    def default_missing(self) -> float:
        """The `missing` that suits the training rows."""
        return 0.0 if self.is_sparse and not self.model.has_missing else np.nan

    def sends_left(self, node: TreeNode, missing: float) -> bool:
        """Return whether a split sends the value `missing`, which may be NaN, to our left child."""
        conventions = self.model.ensemble.conventions
        if np.isnan(missing):
            return node.missing_left
        if node.threshold is None:
            left = self.categories[node.feature].going_left(node)
            is_code = missing.is_integer() and 0 <= missing < len(left)
            return bool(left[int(missing)]) if is_code else node.missing_left
        if node.tree < conventions.missing_trees and conventions.is_missing(missing):
            return node.missing_left
        return missing <= node.threshold

    def slots_parting_nan_from(self, value: float) -> set[int]:
        """Return the slots in which some split sends this number and NaN different ways."""
        splits = (node for nodes, _ in self.model.trees() for node in nodes if node.feature != LEAF)
        return {n.feature for n in splits if self.sends_left(n, value) != n.missing_left}

    def check_nan(self, frame: pd.DataFrame, missing: float | None) -> None:
        """Raise if the export to XGBoost would send some NaN in the frame the wrong way."""
        missing = self.default_missing if missing is None else missing
        with_nan = set(np.flatnonzero(frame.isna().any()).tolist())
        if not with_nan or np.isnan(missing := checked_missing(missing)):
            return
        if slots := self.slots_parting_nan_from(missing) & with_nan:
            raise InputError(
                f"Feature '{self.name_of(min(slots))}' has missing values, which the export to "
                f"XGBoost scores as {missing:g}. To score dense rows, pass "
                "missing=float('nan') here and to toXGBoost."
            )

    def frame(self, features: Features) -> pd.DataFrame:
        """Return the rows as a frame on which both exports give the model's scores."""
        ensemble, slots = self.model.ensemble, np.arange(self.model.width)
        conventions, categories = ensemble.conventions, self.categories
        features = conventions.read(ensemble.derived.extend(features), ensemble.vocabularies)
        values = features.numbers.columns(slots, 0, len(features))
        marked = conventions.is_missing(values)
        if conventions.missing_trees == len(ensemble.roots):
            values[marked] = np.nan
        numbers = np.where(np.abs(values) > _MAX32, np.copysign(_MAX32, values), values)
        for slot, thresholds in self.thresholds.items():
            numbers[:, slot] = _on_their_sides(values[:, slot], thresholds)
        frame = pd.DataFrame(numbers, columns=[name_of(s, self.names) for s in slots.tolist()])
        for slot, listed in categories.items():
            present, indices = ~np.isnan(values[:, slot]), np.full(len(features), np.nan)
            if slot in ensemble.vocabularies:
                indices = features.codes(slot, ensemble.vocabularies[slot])
            if slot not in conventions.code_slots:  # `missing` applies to the code, not the value.
                present |= marked[:, slot]
            frame.isetitem(slot, listed.column(indices, present))
        return frame


def refuse(limitation: str, accept: Sequence[str], fault: str) -> None:
    """Raise, unless the user has accepted this limitation of the format."""
    if limitation not in accept:
        raise InputError(f"{fault} To export it all the same, pass accept={[*accept, limitation]}.")


def as_xgboost_cuts(words: Sequence[str]) -> list[bytes]:
    """Return a pandas column's categories as XGBoost reads them before version 3.4.

    It joins their UTF-8 bytes, and cuts those by the words' lengths in characters.
    """
    spelt = "".join(words).encode()
    return [spelt[start:stop] for start, stop in pairwise([0, *accumulate(map(len, words))])]


def exported_thresholds(thresholds: Any) -> np.ndarray:
    """Replace -inf, since XGBoost refuses it and `frame` needs a number that goes left there."""
    return np.where(np.isneginf(thresholds), -float(_MAX32), thresholds)


def float32_conditions(thresholds: np.ndarray) -> np.ndarray:
    """Return bounds that a float32 is below just if it is at most the threshold.

    There is one exception. Halfway between 0.1 and 0.2, the float32 next to the threshold goes
    where 0.15 does, since that is the number which data of this kind will have rounded to it.
    """
    thresholds = exported_thresholds(thresholds)
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = thresholds.astype(np.float32)
        decimal = nearest.astype(str).astype(float)
        is_short = np.abs(decimal - thresholds) <= 4 * np.abs(np.spacing(thresholds))
        goes_right = np.where(is_short, decimal, nearest) > thresholds
        return np.where(goes_right, nearest, np.nextafter(nearest, _INF32))


def float32_ranges(thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and last float32 that both libraries put in each range between thresholds.

    The thresholds ascend. Where a range has no such float32, the first is the greater.
    """
    bounds, thresholds = float32_conditions(thresholds), exported_thresholds(thresholds)
    with np.errstate(over="ignore"):
        before = np.nextafter(bounds, -_INF32)
        firsts = np.where(bounds > thresholds, bounds, np.nextafter(bounds, _INF32))
        lasts = np.where(before <= thresholds, before, np.nextafter(before, -_INF32))
    return np.append(-_MAX32, firsts), np.append(lasts, _MAX32)


def distinct_names(names: Sequence[str], refused: str) -> list[str]:
    """Put `_` for what the pattern matches, and number clashes. Valid names keep their spelling."""
    kept = {name for name in names if not re.search(refused, name)}
    taken: dict[str, None] = {}
    for name in names:
        clean = re.sub(refused, "_", name)
        if clean in taken or (clean != name and clean in kept):
            numbered = (f"{clean}_{number}" for number in count(2))
            clean = next(new for new in numbered if new not in taken and new not in kept)
        taken[clean] = None
    return list(taken)


def _on_their_sides(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Replace each value that an export would send the wrong way by a nearby float32."""
    ranges = thresholds.searchsorted(values)
    is_tiny = (np.abs(values) <= LIGHTGBM_ZERO) & (values != 0)
    for other in np.zeros_like(values), np.copysign(2 * LIGHTGBM_ZERO, values):
        values = np.where(is_tiny & (thresholds.searchsorted(other) == ranges), other, values)
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    is_correct = np.isfinite(narrow)
    is_correct &= float32_conditions(thresholds).searchsorted(narrow, "right") == ranges
    is_correct &= exported_thresholds(thresholds).searchsorted(values) == ranges
    firsts, lasts = (ends[ranges] for ends in float32_ranges(thresholds))
    return np.where(is_correct | (firsts > lasts), values, np.clip(narrow, firsts, lasts))
