"""Models with rows that probe their edges, on which each export must give the model's answers.

The trees are random, with thresholds at the rows' own values, so that a last bit decides the leaf.
"""

import sys
import unicodedata
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from spark_hist_boost import (
    FetchPushLogisticRegressionModel,
    HistBoostClassificationModel,
    HistBoostRankingModel,
    HistBoostRegressionModel,
    HistBoostSurvivalModel,
)
from spark_hist_boost.data.derived import DATE_PARTS, TIME_PARTS, Calendar, Derived, TargetEncoding
from spark_hist_boost.data.features import to_floats
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.expansion import PERIODS, Categorical, Expansion, Periodic
from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.links import Hazard, Quantiles, Times, Value, Values
from spark_hist_boost.serving.models import TreeModel
from spark_hist_boost.serving.schema import CellFormat, InputSchema, Kind
from spark_hist_boost.trees.model.band import Band
from spark_hist_boost.trees.model.ensemble import (
    LIGHTGBM,
    LOST,
    OTHER,
    XGBOOST,
    Conventions,
    Ensemble,
    TreeNode,
)

ROWS = 400
NUMBERS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.1, np.nextafter(0.1, 1), -999.0, 1e-36, 1e300, 2.5]
AWKWARD = [
    *("it's", 'say "x"', "back`tick", "back\\slash\\", "${env:HOME}", "__THIS__", "a.b", "{0}"),
    *("x' OR 1=1 --", "*/ ; /*", "two\nlines", "naïve 名前 😀", "step0", "given", "t0", "node"),
]
WORDS = [
    *("red", "Green", "GREEN", " padded ", "", "New York", "Zürich", "Straße", "ΟΔΟΣ", "İzmir"),
    *("Việt", "ᾄδω", "office", "東京", "서울", "kg", "a\x01b", "a\x00b", "a,b", "None", *AWKWARD),
]
SPELLINGS = [
    *(None, "unknown", "Würzburg", "green", " Green", "\u00a0red\t\n", "re d", "New\tYork", " "),
    *("STRASSE", "οδοσ", "Vie\u0302\u0323t", "Viê\u0323t", "\u1fb3\u0313\u0301δω", "o\ufb03ce"),
    *("\u338f", "\uff32\uff25\uff24", "\U0001d42b\U0001d41e\U0001d41d", "red\u0301", "\u0301"),
    *("red" * 10_000, "RED" + " " * 10_000),
    *(change(word) for word in WORDS for change in (str, str.upper, str.title)),
    *(unicodedata.normalize("NFD", word) for word in WORDS),
]


class Case(NamedTuple):
    model: Any
    rows: pa.Table


def grow(rng, candidates, trees=30, leaves=8, outputs=1):
    """Return random trees. By slot, `candidates` has thresholds, or a vocabulary in Arrow."""
    nodes, slots = [], list(candidates)

    def add(tree, leaves):
        if leaves == 1:
            return nodes.append(TreeNode(tree, rng.normal() / 8, 1.0, 1))
        slot = slots[rng.integers(len(slots))]
        node, known = TreeNode(tree, 0.0, 1.0, 1, slot, 1.0, rng.random() < 0.5), candidates[slot]
        if isinstance(known, pa.Array):
            node = node._replace(categories=np.flatnonzero(rng.random(len(known)) < 0.5).tolist())
        else:
            node = node._replace(threshold=float(known[rng.integers(len(known))]))
        nodes.append(node)
        left = int(rng.integers(1, leaves))
        add(tree, left)
        return add(tree, leaves - left)

    for tree in range(trees):
        add(tree, 1 if tree == 1 else leaves)
    vocabularies = {s: known for s, known in candidates.items() if isinstance(known, pa.Array)}
    return Ensemble.of(nodes, rng.normal(size=outputs), vocabularies)


def draw(rng, values, kind=None):
    """Return a column that has each of the values."""
    order = rng.permutation(np.arange(ROWS) % len(values))
    return pa.array([values[index] for index in order], kind)


def cuts(column):
    values = to_floats(column.flatten() if pa.types.is_list(column.type) else column)
    return values[~np.isnan(values)]


def vocabulary(values):
    return pa.array(values).sort()


def regressor(ensemble, schema, rows, task="regression", **params):
    model = HistBoostRegressionModel(TreeModel(schema, Value(task), ensemble))
    return Case(model._set(featuresCols=schema.names, **params), pa.table(rows))


def numbers(rng):
    rows = {
        "double": draw(rng, [*NUMBERS, None]),
        "float": draw(rng, [0.1, 0.2, 0.7, 1e300, None]),  # as doubles, which the model rounds
        "long": draw(rng, [2**53 + 1, -3, 0, None]),
        "flag": draw(rng, [True, False, None]),
        "code": draw(rng, [*range(70), *NUMBERS], pa.float64()),
        "unused": draw(rng, [1, 2]),
    }
    names, kinds = list(rows), {1: Kind.FLOAT, 3: Kind.BOOLEAN}
    candidates = {slot: cuts(rows[name]) for slot, name in enumerate(names[:4])}
    candidates[4] = vocabulary([*map(float, range(68)), 2.5, np.inf])
    rows["exposure"] = pa.array(rng.normal(size=ROWS))
    ensemble, schema = grow(rng, candidates), InputSchema(6, names, [], kinds=kinds)
    case = regressor(ensemble, schema, rows, "poisson", offsetCol="exposure")
    case.model._set(featuresCols=names[::-1])
    return case


def strings(rng, **fields):
    rows = {"word": draw(rng, SPELLINGS), "twins": draw(rng, ["a", "A", " a", "b", None])}
    ensemble = grow(rng, {0: vocabulary(WORDS), 1: vocabulary(["a", "A"])})
    return regressor(ensemble, InputSchema(2, list(rows), [0, 1], kinds={}, **fields), rows)


def exact_strings(rng):
    return strings(rng, exact_categories=True)


def text_file(rng):
    rows = {"x": draw(rng, NUMBERS), "word": draw(rng, ["a", "A", " a", "A\t", "NA", None])}
    schema = InputSchema(2, list(rows), [1], kinds={}, cells=CellFormat(["NA", "-999", "0"]))
    return regressor(grow(rng, {0: cuts(rows["x"]), 1: vocabulary(["a", "A"])}), schema, rows)


def awkward_names(rng):
    rows = {name: pa.array(rng.normal(size=ROWS)) for name in AWKWARD}
    ensemble = grow(rng, dict(enumerate(map(cuts, rows.values()))))
    schema = InputSchema(len(rows), AWKWARD, [], kinds={})
    return regressor(ensemble, schema, rows, predictionCol="${env:HOME}'s `__THIS__`")


def times(rng):
    changes = np.array(["2024-03-10T07", "2024-11-03T06", "2000-03-01", "2100-03-01", "1970"], "M8")
    near = changes.astype("M8[us]").astype(int)[:, None] + [-(10**6), -1, 0, 1]
    micros = [*near.ravel().tolist(), *rng.integers(-2e15, 5e15, 300).tolist(), None]
    rows = {
        "instant": draw(rng, micros, pa.timestamp("us", "UTC")),
        "reading": draw(rng, micros, pa.timestamp("us")),
        "day": draw(rng, [*rng.integers(-30_000, 60_000, 300).tolist(), None], pa.date32()),
        "span": draw(rng, micros, pa.duration("us")),
    }
    zone, kinds = "America/New_York", [Kind.TIMESTAMP, Kind.TIMESTAMP_NTZ, Kind.DATE, Kind.INTERVAL]
    calendars = [Calendar(0, TIME_PARTS, zone), Calendar(1, TIME_PARTS), Calendar(2, DATE_PARTS)]
    candidates = list(map(cuts, rows.values()))
    candidates += [part for one in calendars for part in one.of(candidates[one.source]).T]
    ensemble = grow(rng, dict(enumerate(candidates)), trees=200).deriving(Derived(4, calendars))
    schema = InputSchema(4, list(rows), [], kinds=dict(enumerate(kinds)), time_zone=zone)
    return regressor(ensemble, schema, rows)


def target_statistics(rng):
    """Three of five classes had rows. One without rows has the threshold 0."""
    rows = {"word": draw(rng, SPELLINGS), "id": draw(rng, [*range(-5, 200), None])}
    known = vocabulary(WORDS), vocabulary(np.arange(180.0))
    encodings = [
        TargetEncoding(s, v, rng.normal(size=(len(v) + 1, 3))) for s, v in enumerate(known)
    ]
    values = [column for encoding in encodings for column in encoding.values.T]
    candidates = {0: vocabulary(["red", "Green"]), **dict(enumerate(values, 2))}
    ensemble = grow(rng, candidates, outputs=3).deriving(Derived(2, encodings))
    classes = Classes([0.0, 1.0, 2.0, 5.0, 7.0], [1, 3, 4], "int", {})
    model = HistBoostClassificationModel(
        TreeModel(InputSchema(2, list(rows), [0]), classes, ensemble)
    )
    model._set(featuresCols=list(rows), thresholds=[0.0, 0.2, 0.1, 0.5, 0.3])
    return Case(model, pa.table(rows))


def arrays(rng):
    rows = {
        "floats": draw(rng, rng.normal(size=(50, 3)).tolist(), pa.list_(pa.float32())),
        "x": draw(rng, NUMBERS),
        "doubles": draw(rng, [*rng.choice(NUMBERS, (50, 2)).tolist(), [None, 1.0]]),
    }
    candidates = {slot: cuts(rows["floats"]) for slot in (0, 2)}
    candidates |= {3: cuts(rows["x"]), 4: vocabulary([0.0, 2.5]), 5: cuts(rows["doubles"])}
    schema = InputSchema(6, list(rows), [], widths=[3, 0, 2], kinds={})
    classes = Classes(["no", "yes"], [0, 1], "string", {})
    model = HistBoostClassificationModel(TreeModel(schema, classes, grow(rng, candidates)))
    return Case(model._set(featuresCols=list(rows)), pa.table(rows))


def imported(rng, library=LIGHTGBM, missing=0.0):
    """The last trees are those of a warm start, which take no number for missing."""
    values = [*NUMBERS, -0.5, -1.0, 1.0, 1.9, 2 - 1e-9, 3.0, 64.0]
    rows = pa.table({"features": pa.array(rng.choice(values, (ROWS, 3)).tolist())})
    codes = vocabulary([*([OTHER] if library == XGBOOST else []), 0.0, 1.0, 2.0, 2.5])
    ensemble = grow(rng, {0: NUMBERS[1:], 1: codes, 2: NUMBERS[1:]})
    ensemble = replace(ensemble, conventions=Conventions(library, missing, 20, [1]))
    return Case(
        HistBoostRankingModel(TreeModel(InputSchema(3, [], []), Value("ranking"), ensemble)), rows
    )


def from_xgboost(rng):
    return imported(rng, XGBOOST, -999.0)


def cut_categories(rng):
    cut = f"Zü{LOST * 2}"
    rows = {
        "town": draw(rng, ["Bern", "bern", "Zürs", "Zü😀\n", "Zür", "Züric", "Genf", cut, None])
    }
    conventions = Conventions(XGBOOST, aliases={0: {"Genf": "Genève"}}, cut_words={0: cut})
    ensemble = replace(grow(rng, {0: vocabulary(["Bern", "Genève", cut])}), conventions=conventions)
    return regressor(ensemble, InputSchema(1, ["town"], [0], exact_categories=True), rows)


def one_class_and_no_tree(rng):
    classes, schema = Classes([False, True], [1], "boolean", {}), InputSchema(1, ["x"], [])
    model = HistBoostClassificationModel(TreeModel(schema, classes, grow(rng, {}, trees=0)))
    return Case(model._set(featuresCols=["x"]), pa.table({"x": draw(rng, NUMBERS)}))


def of_link(rng, link, outputs=1, model_class=HistBoostRegressionModel, band=None, **params):
    """Return a model of any kind. `band` has the fields of one, whose trees read other features."""
    rows = {
        "x": pa.array(rng.normal(size=ROWS)),
        "word": draw(rng, ["a", "B", "b", "c", "d", "new", None]),
        "day": draw(rng, [*range(19_000, 19_030), None], pa.date32()),
    }
    schema = InputSchema(3, list(rows), [1], kinds={2: Kind.DATE})
    trees = grow(rng, {0: cuts(rows["x"]), 1: vocabulary(["a", "b"])}, 6 * outputs, 4, outputs)
    trees = replace(trees, initial_scores=trees.initial_scores / 8)  # The outputs then often cross.
    if band:
        candidates = {1: vocabulary(["b", "c", "d"]), 3: np.arange(7.0)}
        quantiles = grow(rng, candidates, 12, 4, 2).deriving(Derived(3, [Calendar(2, DATE_PARTS)]))
        band = Band(replace(quantiles, initial_scores=np.array([0.4, 0.8])), 0.8, *band)
    if isinstance(link, Labels):
        model_class = HistBoostClassificationModel
    model = model_class(TreeModel(schema, link, trees, band))
    rows["base"] = pa.array(rng.normal(size=ROWS))
    return Case(model._set(featuresCols=schema.names, **params), pa.table(rows))


def targets(rng):
    return of_link(rng, Values(3, names=["north", "south", "west"]), 3)


def one_target(rng):
    return of_link(rng, Values(1))


def counts(rng):
    return of_link(rng, Values(2, "poisson"), 2, offsetCol="base")


def labels(rng):
    return of_link(rng, Labels(3), 3, thresholds=[0.5, 0.45, 0.6])


def quantiles(rng):
    link, band = Quantiles([0.1, 0.5, 0.6, 0.9], 1), (-0.2, 0.5, -np.inf, False)
    return of_link(rng, link, 4, band=band, offsetCol="base")


def intervals(rng):
    return of_link(rng, Value("poisson"), band=(0.5, 0.1, 0.0, True), offsetCol="base")


def aft(rng):
    params = {"quantilesCol": "quantiles", "quantileProbabilities": [0.1, 0.75]}
    return of_link(rng, Times(0.7), 1, HistBoostSurvivalModel, **params)


def cox(rng):
    return of_link(rng, Hazard(), 1, HistBoostSurvivalModel, lossType="cox")


def linear(schema, classes, found, expansion=None):
    multinomial, expansion = len(found.intercepts) > 1, expansion or Expansion(schema.width)
    return FetchPushLogisticRegressionModel(
        LinearModel(schema, classes, found, multinomial, expansion)
    )


def logistic(rng, outputs=1):
    """Some margins are so large that a probability is 0."""
    rows = {
        "x": pa.array(rng.normal(size=ROWS) * np.geomspace(1, 1e4, ROWS)),
        "vector": pa.array((rng.normal(size=(ROWS, 6)) * (rng.random((ROWS, 6)) < 0.3)).tolist()),
        "float": pa.array(rng.normal(size=ROWS)),
    }
    slots, count = np.array([0, 2, 3, 6, 7], np.int32), max(outputs, 2)
    coefficients = Coefficients(slots, rng.normal(size=(5, outputs)), rng.normal(size=outputs))
    schema = InputSchema(8, list(rows), [], widths=[0, 6, 0], kinds={7: Kind.FLOAT})
    classes = Classes(list(map(float, range(count))), list(range(count)), "double", {})
    model = linear(schema, classes, coefficients)
    model._set(featuresCols=list(rows), thresholds=[0.0, *rng.random(count - 1).tolist()])
    return Case(model, pa.table(rows))


def multinomial(rng):
    return logistic(rng, 4)


def raw_logistic(rng, outputs=1, **fields):
    """It has strings, codes, times and gaps, also within a vector."""
    moments = times(rng).rows
    rows = {
        "instant": moments["instant"],
        "day": moments["day"],
        "word": draw(rng, SPELLINGS),
        "twins": draw(rng, ["a", "A", " a", "b", " na", "", None]),
        "id": draw(rng, ["x", None]),
        "x": draw(rng, [0.1, -999.0, 7.0, None]),
        "vector": pa.array(rng.choice([0, 0, 1, 2.5, np.nan], (ROWS, 4)).tolist()),
    }
    zone, words = "America/New_York", [word for word in WORDS if word]
    factors = [
        *(Periodic(0, part, zone) for part in PERIODS),
        Periodic(1, "weekday", None),
        Categorical(2, vocabulary(words)),
        Categorical(3, vocabulary(["a", "A"])),
        Categorical(4, pa.array([], pa.string())),
        Categorical(8, vocabulary([0.0, 2.5])),
    ]
    expansion = Expansion(10, [0, 5, 6, 9], factors, {0: (0.0, 2e9), 1: (-1e9, 1e9)})
    slots = np.setdiff1d(np.arange(expansion.width), [2, 3, 4, 8, 9, 20]).astype(np.int32)
    values = rng.normal(size=(len(slots), outputs)) / np.where(slots < 2, 1e9, 3)[:, None]
    found = Coefficients(slots, values, rng.normal(size=outputs), rng.random(len(slots)))
    kinds, widths = {0: Kind.TIMESTAMP, 1: Kind.DATE}, [0] * 6 + [4]
    schema = InputSchema(10, list(rows), [2, 3, 4], widths, kinds, time_zone=zone, **fields)
    count = max(outputs, 2)
    classes = Classes(list(map(float, range(count))), list(range(count)), "double", {})
    model = linear(schema, classes, found, expansion)
    return Case(model._set(featuresCols=list(rows)), pa.table(rows))


def logistic_of_text_file(rng):
    return raw_logistic(rng, 3, cells=CellFormat(["NA", "-999"]))


def wide_logistic(rng, width):
    """Return only a model, which has a coefficient for each slot of `features`."""
    coefficients = Coefficients(np.arange(width), rng.random((width, 1)), np.zeros(1))
    classes, schema = Classes([0.0, 1.0], [0, 1], "double", {}), InputSchema(width, [], [])
    return linear(schema, classes, coefficients)


def many_trees(rng, trees=1000, leaves=31):
    rows = {f"x{slot}": pa.array(rng.normal(size=ROWS)) for slot in range(8)}
    candidates = dict(enumerate(map(cuts, rows.values())))
    rows["word"], candidates[8] = draw(rng, SPELLINGS), vocabulary(WORDS)
    schema = InputSchema(9, list(rows), [8], kinds={})
    return regressor(grow(rng, candidates, trees, leaves), schema, rows)


def every_character(rng):
    """Each row is a character that has other forms."""
    known = [*"abk1 \u03c3\u03b9\u0436\u30ab", "ss", "fi", "\u00e9", "\u1ec7", "\u1fb4", "\uac00"]
    characters = map(chr, range(sys.maxunicode + 1))
    varied = [c for c in characters if c.swapcase() != c or unicodedata.decomposition(c)]
    rows = {"word": pa.array(varied)}
    indices = np.arange(len(known) + 1.0)
    encoding = TargetEncoding(0, vocabulary(known), indices[:, None])
    ensemble = grow(rng, {1: indices}, trees=60).deriving(Derived(1, [encoding]))
    return regressor(ensemble, InputSchema(1, ["word"], [0], kinds={}), rows)


KINDS = [targets, one_target, counts, labels, quantiles, intervals, aft, cox]
CASES = [
    *(numbers, strings, exact_strings, text_file, awkward_names, times, target_statistics, arrays),
    *(imported, from_xgboost, cut_categories, one_class_and_no_tree, logistic, multinomial),
    *(raw_logistic, logistic_of_text_file, many_trees, every_character, *KINDS),
]


def make(case, seed=0):
    return case(np.random.default_rng(seed))


def assert_same(found, expected):
    """Check an export's outputs, which are all of the model's but its margins."""
    assert set(found) == set(expected) - {"rawPrediction"}
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-10, atol=1e-13, strict=True)
