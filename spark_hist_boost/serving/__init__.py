"""Scoring without Spark. `load` gives a `Scorer` for a saved model, and imports no PySpark.

saved, loading   the files of a saved stage, and the way from a folder to a scorer
models           trees and coefficients with their state, which the models in `ml/` wrap
schema           the training input, and how new input is matched to it
local, stages    pandas and Python data to Arrow columns, through a pipeline's stages if any
conversion       those columns to features; `rows` is its short cut for a row of plain values
scorer, links    features to raw scores, and those to predictions
profile, drift   what training's rows held, and how far new ones are from them
    formats/         a model as Spark SQL, or as an ONNX graph
"""

from spark_hist_boost.serving.loading import load
from spark_hist_boost.serving.scorer import Scorer

__all__ = ["Scorer", "load"]
