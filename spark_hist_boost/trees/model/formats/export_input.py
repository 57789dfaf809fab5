"""What both exports read: their features' names, their categories' codes, and a frame of those.

Both libraries know a category as a code. An array holds the codes themselves. A pandas column of
categories is matched against a list in the file, and a category's place there is its code. Small
whole numbers get the list 0, 1, 2, ..., so that they are their own codes either way.

XGBoost compares in float32. Each threshold becomes a *condition*, a float32 that the values going
left are below, and `frame` moves the few values that rounding would carry across one.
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
from spark_hist_boost.trees.model.ensemble import LIGHTGBM_ZERO, OTHER, TreeNode
from spark_hist_boost.trees.model.formats.portable import PASS_FRAME, Portable

LOSSES = "offsetCol", "thresholds", "precision", "missing", "codes"  # for `accept`

_LARGEST_CODE = 1 << 16  # a split has a bit for each code up to its largest
_LISTED_CODES = 4096  # at least, where an unknown code is not a missing one
_MAX32, _INF32 = np.finfo(np.float32).max, np.float32(np.inf)
_UNKNOWN = -1


def refuse(loss: str, accept: Sequence[str], fault: str) -> None:
    if loss not in accept:
        raise InputError(f"{fault} To export it all the same, pass accept={[*accept, loss]}.")


class Categories(NamedTuple):
    """Of one slot. All three are by code."""

    words: list
    places: np.ndarray  # in the ensemble's vocabulary, or _UNKNOWN
    # Whole numbers that stand in for the words in a frame, where XGBoost cannot take those.
    stand_ins: list[int]
    other: int  # the code for the categories that are not listed; _UNKNOWN if they are missing

    @classmethod
    def of_strings(cls, vocabulary: pa.Array) -> "Categories":
        words = vocabulary.to_pylist() or [""]  # XGBoost takes no empty list
        spelt = zip(as_xgboost_cuts(words), words, strict=True)
        codes = {word.encode(): word for word in words}
        is_clear = all(codes.setdefault(cut, word) == word for cut, word in spelt)
        is_clear &= "\0" not in "".join(words)
        places = np.arange(len(words))
        return cls(words, places, [] if is_clear else places.tolist(), _UNKNOWN)

    @classmethod
    def of_numbers(cls, vocabulary: pa.Array, read: Callable[[pa.Array], pa.Array]) -> "Categories":
        """`read` writes numbers as the vocabulary has them."""
        known = vocabulary.to_numpy()
        has_other, whole = OTHER in known, known[known != OTHER]
        least, greatest = whole.min(initial=0), whole.max(initial=0)
        if (whole % 1).any():
            first = int(greatest) + 1
            stand_ins = list(range(first, first + len(known)))
            return cls(known.tolist(), np.arange(len(known)), stand_ins, _UNKNOWN)
        if least < 0 or greatest > _LARGEST_CODE:
            words = [*map(int, whole), *[int(greatest) + 1] * has_other]
            other = len(words) - 1 if has_other else _UNKNOWN
        else:
            other = max(int(greatest) + 1, has_other * max(_LISTED_CODES, 2 * int(greatest)))
            words = list(range(other + 1))
        places = pc.index_in(read(pa.array(words, pa.float64())), value_set=vocabulary)
        return cls(words, places.fill_null(_UNKNOWN).to_numpy(), [], other)

    @property
    def are_codes(self) -> bool:
        return self.other != _UNKNOWN and self.words[0] == 0 and self.words[-1] == self.other

    def going_left(self, node: TreeNode) -> np.ndarray:
        """bool, by code."""
        left = np.isin(self.places, node.categories or [])
        return np.where(self.places == _UNKNOWN, node.missing_left, left)

    def others_go_left(self, node: TreeNode) -> bool:
        place = _UNKNOWN if self.other == _UNKNOWN else self.places[self.other]
        return node.missing_left if place == _UNKNOWN else place in (node.categories or ())

    def column(self, places: np.ndarray, present: np.ndarray) -> pd.Categorical:
        """From each row's place in the vocabulary, or NaN."""
        known = np.flatnonzero(self.places != _UNKNOWN)[::-1]  # so that the first code is kept
        by_place = np.full(self.places.max() + 2, self.other)
        by_place[self.places[known]] = known
        codes = by_place[np.nan_to_num(places, nan=-1).astype(int)]
        return pd.Categorical.from_codes(np.where(present, codes, -1), self.stand_ins or self.words)


def as_xgboost_cuts(words: Sequence[str]) -> list[bytes]:
    """A pandas column's categories as XGBoost reads them before version 3.4.

    It joins their UTF-8 bytes, and cuts those by the words' lengths in characters.
    """
    spelt = "".join(words).encode()
    return [spelt[start:stop] for start, stop in pairwise([0, *accumulate(map(len, words))])]


def exported(thresholds: Any) -> np.ndarray:
    """XGBoost refuses infinities, so `frame` needs a finite number that goes left with -inf."""
    return np.where(np.isneginf(thresholds), -float(_MAX32), thresholds)


def conditions(thresholds: np.ndarray) -> np.ndarray:
    """A float32 is below its condition just if it is at most the threshold, with one exception.

    Halfway between 0.1 and 0.2, the float32 next to the threshold goes where 0.15 does, since that
    is the number which data of this kind will have rounded to it.
    """
    thresholds = exported(thresholds)
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = thresholds.astype(np.float32)
        decimal = nearest.astype(str).astype(float)
        is_short = np.abs(decimal - thresholds) <= 4 * np.abs(np.spacing(thresholds))
        goes_right = np.where(is_short, decimal, nearest) > thresholds
        return np.where(goes_right, nearest, np.nextafter(nearest, _INF32))


def float32_ranges(thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Between a slot's ascending thresholds, the first and last float32 that go their way in both
    libraries. The first is the greater where there is none.
    """
    bounds, thresholds = conditions(thresholds), exported(thresholds)
    with np.errstate(over="ignore"):
        before = np.nextafter(bounds, -_INF32)
        firsts = np.where(bounds > thresholds, bounds, np.nextafter(bounds, _INF32))
        lasts = np.where(before <= thresholds, before, np.nextafter(before, -_INF32))
    return np.append(-_MAX32, firsts), np.append(lasts, _MAX32)


def distinct_names(names: Sequence[str], refused: str) -> list[str]:
    """With `_` for what the pattern matches. Names that need no change keep their spelling."""
    cleaned = [re.sub(refused, "_", name) for name in names]
    kept = {name for name, own in zip(names, cleaned, strict=True) if name == own}
    taken: dict[str, None] = {}
    for name, own in zip(names, cleaned, strict=True):
        if own in taken or (own != name and own in kept):
            numbered = (f"{own}_{number}" for number in count(2))
            own = next(new for new in numbered if new not in taken and new not in kept)
        taken[own] = None
    return list(taken)


@dataclass(frozen=True)
class ExportInput:
    model: Portable

    @cached_property
    def names(self) -> list[str]:
        """As XGBoost allows them. It compares them with a frame's, and LightGBM does not."""
        return distinct_names(self.model.names, r"[\[\]<\x00-\x1f]")

    def name_of(self, slot: int) -> str:
        return name_of(slot, self.model.names)

    @cached_property
    def categories(self) -> dict[int, Categories]:
        """By ascending slot."""
        model, known = self.model, self.model.ensemble.vocabularies
        conventions, found = model.ensemble.conventions, {}
        for slot in conventions.cut_words:
            raise InputError(
                f"XGBoost's file lacked the end of a category of '{self.name_of(slot)}', so that "
                f"cannot be exported. Import the model again. {PASS_FRAME}"
            )
        for slot in sorted({*known, *model.text_slots, *model.categorical}):
            if slot in model.text_slots:
                found[slot] = Categories.of_strings(known.get(slot, pa.array([], pa.string())))
                continue
            words = known.get(slot, pa.array([], pa.float64()))
            read = partial(conventions.as_known, slot, vocabulary=words)
            found[slot] = Categories.of_numbers(words, read)
        return found

    @cached_property
    def thresholds(self) -> dict[int, np.ndarray]:
        """By slot, ascending. Infinity is left out, since it parts no two values."""
        ensemble = self.model.ensemble
        pairs = np.column_stack([ensemble.column("feature"), ensemble.column("threshold")])
        slots, values = np.unique(pairs[pairs[:, 1] < np.inf], axis=0).T
        distinct, starts = np.unique(slots.astype(int), return_index=True)
        return dict(zip(distinct.tolist(), np.split(values, starts[1:]), strict=False))

    def frame(self, features: Features) -> pd.DataFrame:
        ensemble, slots = self.model.ensemble, np.arange(self.model.width)
        conventions, categories = ensemble.conventions, self.categories
        features = conventions.read(features, ensemble.vocabularies)
        values = features.numbers.columns(slots, 0, len(features))
        marked = conventions.is_missing(values)
        if conventions.missing_trees == len(ensemble.roots):
            values[marked] = np.nan
        numbers = np.where(np.abs(values) > _MAX32, np.copysign(_MAX32, values), values)
        for slot, thresholds in self.thresholds.items():
            numbers[:, slot] = _on_their_sides(values[:, slot], thresholds)
        frame = pd.DataFrame(numbers, columns=[name_of(s, self.names) for s in slots.tolist()])
        for slot, own in categories.items():
            present, places = ~np.isnan(values[:, slot]), np.full(len(features), np.nan)
            if slot in ensemble.vocabularies:
                places = features.codes(slot, ensemble.vocabularies[slot])
            if slot not in conventions.code_slots:  # there, `missing` is compared with the code
                present |= marked[:, slot]
            frame.isetitem(slot, own.column(places, present))
        return frame


def _on_their_sides(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """A value that an export would send astray becomes a nearby float32 that neither does."""
    ranges = thresholds.searchsorted(values)
    is_tiny = (np.abs(values) <= LIGHTGBM_ZERO) & (values != 0)
    for other in np.zeros_like(values), np.copysign(2 * LIGHTGBM_ZERO, values):
        values = np.where(is_tiny & (thresholds.searchsorted(other) == ranges), other, values)
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    is_right = np.isfinite(narrow) & (
        conditions(thresholds).searchsorted(narrow, "right") == ranges
    )
    is_right &= exported(thresholds).searchsorted(values) == ranges
    firsts, lasts = (own[ranges] for own in float32_ranges(thresholds))
    return np.where(is_right | (firsts > lasts), values, np.clip(narrow, firsts, lasts))
