import subprocess
import sys

import spark_hist_boost


def test_the_lower_layers_load_without_pyspark():
    code = "import sys, spark_hist_boost.trees.train.learner; assert 'pyspark' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_stages_are_known_by_their_top_level_names():
    stages = [name for name in spark_hist_boost.__all__ if name.startswith(("Hist", "Fetch"))]
    assert {getattr(spark_hist_boost, name).__module__ for name in stages} == {"spark_hist_boost"}
