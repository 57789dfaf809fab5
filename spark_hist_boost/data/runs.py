"""Arrays that hold runs of different lengths, one after another."""

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """int64: where each run starts, and where the last one stops."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def places_in_runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Every place in these runs, one run after another."""
    offsets = offsets_of(lengths)
    places = np.repeat(starts - offsets[:-1], lengths)
    places += np.arange(offsets[-1])
    return places


def run_bounds(keys: np.ndarray) -> np.ndarray:
    """As `offsets_of`, for the runs of equal keys."""
    changes = np.ones(len(keys) + 1, np.bool_)
    np.not_equal(keys[1:], keys[:-1], out=changes[1:-1])
    return np.flatnonzero(changes)
