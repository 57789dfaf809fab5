"""Finding a category's index in a vocabulary, as terms.

This follows `find_categories` and the `Conventions` of imported trees. Neither SQL nor ONNX can
normalise Unicode, so other spellings are folded by table: first each character, and then each run
of combining marks, which has one canonical order. A table lists only what can lead to a category.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, reduce
from itertools import chain, permutations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.features import find_categories, folded_words
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.formats import terms
from spark_hist_boost.serving.formats.terms import Term, at_most, is_nan, or_else, where
from spark_hist_boost.trees.model.ensemble import LIGHTGBM, LOST, OTHER, Conventions

_IOTA, _IOTA_BELOW = "\u03b9", "\u0345"  # The second is the one mark that folds to a letter.
_MAX_MARKS = 6  # on one letter; all their orders are listed
_MAX_REPEATS = 1000  # in a pattern of RE2
_CASED_PLANES = 0x30000  # No later character has a case or a decomposition.


def find(value: Term, vocabulary: pa.Array, *, exact: bool, guesses: Sequence[Term] = ()) -> Term:
    """Return a category's index, or the vocabulary's length if it is missing or unknown.

    For a value that is not there as written, the first of the `guesses` that is not NaN counts.
    """
    if not len(vocabulary):
        return terms.first(terms.stack([0.0]))
    index = reduce(or_else, guesses, _index(value, vocabulary))
    if not exact and pa.types.is_string(vocabulary.type):
        index = or_else(index, _other_spelling(where(is_nan(index), value, ""), vocabulary))
    return or_else(index, len(vocabulary))


def imported_guesses(
    conventions: Conventions, slot: int, value: Term, vocabulary: pa.Array, *, exact: bool
) -> list[Term]:
    """Return the `guesses` by which `find` does what `Conventions.as_known` does."""
    if slot in conventions.code_slots:
        return [_guess_code(conventions, value, vocabulary)]
    if slot not in conventions.cut_words:
        return []
    cut, aliases = conventions.cut_words[slot], conventions.aliases[slot]
    found = find_categories(pa.array([cut, *aliases.values()]), vocabulary, exact=exact)
    of_cut, *of_aliases = found.fill_null(len(vocabulary)).to_pylist()
    kept = cut.rstrip(LOST)
    fits = terms.matches(value, f"(?s){terms.escaped(kept)}{'.' * (len(cut) - len(kept))}")
    table = dict(zip(aliases, of_aliases, strict=True))
    return [*([terms.look_up(value, table)] if table else []), where(fits, of_cut, np.nan)]


def unless_missing(conventions: Conventions, number: Term, otherwise: Term) -> Term:
    """Return NaN where the number is the one that imported trees take for missing."""
    low, high = conventions.missing_range
    if np.isnan(high):
        return otherwise
    within = np.nan if np.isnan(low) else where(at_most(number, low), otherwise, np.nan)
    return where(at_most(number, high), within, otherwise)


def trimmed(text: Term) -> Term:
    return terms.trim(text, _spaces())


def _index(value: Term, vocabulary: pa.Array) -> Term:
    return terms.look_up(value, {word: i for i, word in enumerate(vocabulary.to_pylist())})


def _guess_code(conventions: Conventions, value: Term, vocabulary: pa.Array) -> Term:
    if conventions.library == LIGHTGBM:
        whole = where(at_most(value, 0), -terms.floor(-value), terms.floor(value))
        return _index(whole, vocabulary)
    narrow, other = terms.to_float32(value), pc.index(vocabulary, OTHER).as_py()
    index = where(at_most(-narrow, 0), _index(terms.floor(narrow), vocabulary), np.nan)
    index = where(is_nan(value), np.nan, or_else(index, np.nan if other < 0 else other))
    return unless_missing(conventions, value, index)


def _other_spelling(text: Term, vocabulary: pa.Array) -> terms.Operand:
    """Return the index of the only category that folds to the same as the text, or NaN."""
    words = folded_words(vocabulary).to_pylist()
    counts = Counter(words)
    table = {word: index for index, word in enumerate(words) if counts[word] == 1}
    if not table:
        return np.nan
    alphabet = {*"".join(table), *_spaces()}
    if _IOTA in alphabet:
        alphabet.add(_IOTA_BELOW)
    folds = {c: to for c, to in _folds().items() if c in alphabet or alphabet.issuperset(to)}
    # Folding shortens nothing, so a long text, which would be slow to fold, is no category.
    text, longest = trimmed(text), max(map(len, table))
    is_short = terms.matches(text, f"(?s).{{0,{longest if longest <= _MAX_REPEATS else ''}}}")
    text = terms.rewrite(where(is_short, text, ""), "", folds)
    marks = "".join(sorted(filter(unicodedata.combining, alphabet)))
    if marks and (orders := _orders(table, marks)):
        text = terms.rewrite(text, marks, orders)
    return where(is_short, terms.look_up(trimmed(text), table), np.nan)


def _orders(words: Iterable[str], marks: str) -> dict[str, str]:
    """Map each other way to write a run of marks in these folded words to its folded form."""
    runs = {
        run + _IOTA_BELOW * count
        for word in words
        for run, iotas in re.findall(f"([{marks}]*)({_IOTA}*)", word)
        for count in range(len(iotas) + 1)
    }
    for run in [run for run in runs if len(set(map(unicodedata.combining, run))) > 1]:
        if len(run) > _MAX_MARKS:
            raise InputError(
                f"A category has a letter with {len(run)} combining marks, and an export can match "
                f"the spellings of at most {_MAX_MARKS}."
            )
        runs.update(map("".join, permutations(run)))
    written = sorted(runs)
    return {run: to for run, to in zip(written, _fold_pieces(written), strict=True) if run != to}


def _fold_pieces(pieces: Sequence[str]) -> list[str]:
    """Fold parts of words. The bars keep their spaces from being trimmed."""
    barred = pc.binary_join_element_wise("|", pa.array(pieces, pa.string()), "|", "")
    return pc.utf8_slice_codeunits(folded_words(barred), 1, -1).to_pylist()


@cache
def _characters() -> pa.Array:
    return pa.array(map(chr, chain(range(0xD800), range(0xE000, _CASED_PLANES))), pa.string())


@cache
def _spaces() -> str:
    return "".join(_characters().filter(pc.utf8_is_space(_characters())).to_pylist())


@cache
def _folds() -> dict[str, str]:
    """Map the characters that folding changes. An iota below stays, until its marks are sorted."""
    characters = _characters().filter(pc.not_equal(folded_words(_characters()), _characters()))
    decomposed = pc.utf8_normalize(characters, "NFKD").to_pylist()
    parts = sorted(set("".join(decomposed)) - {_IOTA_BELOW})
    table = str.maketrans(dict(zip(parts, _fold_pieces(parts), strict=True)))
    folded = (piece.translate(table) for piece in decomposed)
    return {c: to for c, to in zip(characters.to_pylist(), folded, strict=True) if c != to}
