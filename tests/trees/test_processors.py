"""The trees do not depend on the processor's instructions, which NumPy and Numba choose code by."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.local import fit
from tests.processes import run_apart
from tests.trees.variants import NAMES, variant


def trees_of(cases):
    return {name: fit(**arguments).trees for name, arguments in cases.items()}


def fit_saved(path):
    file = Path(path)
    file.write_bytes(pickle.dumps(trees_of(pickle.loads(file.read_bytes()))))


@pytest.mark.slow
def test_the_oldest_processor_grows_the_same_trees(tmp_path):
    ways = [{}, {"gradient_precision": "low"}, {"split_method": "exact"}]
    cases = {
        f"{name} {way}": arrays | settings | way
        for name, (arrays, settings) in zip(NAMES, map(variant, NAMES), strict=True)
        for way in ways
    }
    # The data is made here alone, since NumPy's own functions differ in the last bit.
    (file := tmp_path / "cases").write_bytes(pickle.dumps(cases))
    extensions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    oldest = {"NPY_DISABLE_CPU_FEATURES": " ".join(extensions), "NUMBA_CPU_NAME": "generic"}
    run_apart(fit_saved, str(file), NUMBA_CACHE_DIR=tmp_path, **oldest)
    there = pickle.loads(file.read_bytes())
    assert [name for name, trees in trees_of(cases).items() if not trees.equals(there[name])] == []
