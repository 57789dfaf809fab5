from functools import partial

from spark_hist_boost.spark.functions import fingerprint


def scaled(factor):
    return lambda labels, scores: factor * (scores - labels)


def test_functions_are_told_apart_by_their_code_and_bound_values():
    def functions():
        written = [
            lambda y, s: s - y,
            lambda y, s: y - s,
            lambda y, s, k=2: k * s,
            lambda y, s: 2 * s,
        ]
        return [*written, scaled(1), scaled(2), partial(scaled(1), 1), partial(scaled(1), 2)]

    prints = list(map(fingerprint, functions()))
    assert prints == list(map(fingerprint, functions()))
    assert len(set(prints)) == len(prints)
