import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "jobs" / "mushrooms.py"


@pytest.mark.parametrize("folder", ["", "/data/", "s3a://bucket/agaricus/"])
def test_the_feature_map_lies_beside_the_data(folder):
    assert runpy.run_path(str(SCRIPT))["map_beside"](f"{folder}train") == f"{folder}featmap.txt*"


@pytest.mark.slow
def test_the_demo_prints_the_same_named_trees_twice(public_data):
    data = public_data / "agaricus" / "agaricus.txt.train.gz"
    run = subprocess.run(
        [sys.executable, SCRIPT, data], capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stderr[-3000:]
    assert run.stdout.count("tree 0\n  [odor=none <= 0.5]  gain 4005.72  cover 1626.17") == 2
