"""How imported trees read a value, where their library differs from us.

LightGBM and XGBoost can take a number, such as 0 or -999, for a missing value. They cut the
fraction off a category's code, and XGBoost tells a code that it does not know from a missing one.
An ensemble keeps these rules, so they hold in scoring, in explaining and in a warm start alike.
Our own trees have none of them.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.features import Features, to_floats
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
