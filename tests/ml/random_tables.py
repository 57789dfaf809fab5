"""Random tables with columns of every type, and labels that depend on all of them."""

import unicodedata

import numpy as np
import pyarrow as pa

WORDS = ["red", "RED", "Green", " padded ", "", "Zürich", "Straße", "東京", "it's", "a`b", "None"]
SPELLINGS = [str, str, str.upper, " {}\t".format, lambda word: unicodedata.normalize("NFD", word)]
NAMES = ["{}", "{} value", "{}.1", "{}'s", "{}`", "Ünï {}"]
_DAY, _NOVEMBER = 86_400 * 10**6, 1_730_000_000 * 10**6  # a week before New York's clocks change


def _words(codes, words, rng, is_new):
    """New rows spell the words in other ways too."""
    spellings = rng.choice(SPELLINGS, len(codes)) if is_new else [str] * len(codes)
    return pa.array([spell(words[code]) for code, spell in zip(codes, spellings, strict=True)])


def _vectors(codes, kind):
    return pa.array([[code % 3 * 0.1, code % 2, code / 7] for code in codes], pa.list_(kind))


# By kind: how many values it has, and a function from the values' numbers to a column.
KINDS = {
    "double": (200, lambda n, *_: pa.array((n - 100) / 7)),
    "float": (50, lambda n, *_: pa.array((n / 10).astype(np.float32))),
    "long": (20, lambda n, *_: pa.array(n * 10**6 - 3)),
    "boolean": (2, lambda n, *_: pa.array(n % 2 == 0)),
    "array": (12, lambda n, *_: _vectors(n, pa.float32())),
    "vector": (12, lambda n, *_: _vectors(n, pa.float64())),
    "date": (60, lambda n, *_: pa.array((20_000 + n).astype(np.int32), pa.date32())),
    "instant": (300, lambda n, *_: pa.array(_NOVEMBER + n * _DAY // 21, pa.timestamp("us", "UTC"))),
    "reading": (300, lambda n, *_: pa.array(_NOVEMBER + n * _DAY // 21, pa.timestamp("us"))),
    "word": (len(WORDS), lambda n, *how: _words(n, [*WORDS, "new", "newer"], *how)),
    "user": (70, lambda n, *how: _words(n, [f"user-{user}" for user in range(72)], *how)),
    "code": (45, lambda n, *_: pa.array(n * 3)),
}


def random_table(rng, kinds, rows, *, is_new=False):
    """Return the features' names, and a table that also has labels for every task.

    Some values are missing. New rows have two more values of each kind than old ones.
    """
    features, signal = {}, rng.normal(0, 0.2, rows)
    for place, kind in enumerate(kinds):
        count, make = KINDS[kind]
        numbers = rng.integers(0, count + 2 * is_new, rows)
        is_gap = (rng.random(rows) < 0.1) & (kind not in ("array", "vector"))
        values = make(numbers, rng, is_new)
        features[NAMES[place % len(NAMES)].format(kind)] = values.take(
            pa.array(np.arange(rows), mask=is_gap)
        )
        signal += np.where(is_gap, 0.5, np.sin(numbers * 0.9) + numbers / count)
    ranks = signal.argsort().argsort() / rows
    labels = {
        "class": np.take(["low", "middle", "high"], (ranks * 3).astype(int)),
        "flag": ranks > 0.6,
        "amount": rng.poisson(1 + 9 * ranks),
        "offset": rng.normal(0, 0.1, rows),
        "grade": (ranks * 4).astype(int),
        "query": np.arange(rows) // 10,
        "time": np.exp(signal),
        "amounts": np.column_stack([signal, np.cos(signal), ranks]).tolist(),
        "flags": (np.column_stack([ranks, np.cos(signal), signal % 1]) > 0.5).astype(int).tolist(),
    }
    return list(features), pa.table(features | labels)
