"""Scoring without Spark. `load` gives a `Scorer` for a saved model, and imports no PySpark.

saved, checksum, loading   a saved stage's files, and the way from a folder to a scorer
models, linear_model       trees and coefficients with their state, which the models in `ml/` wrap
schema                     the training input, and how new input is matched to it
local, stages              pandas and Python data to Arrow columns, through any pipeline's stages
conversion, cells          those columns to features; `rows` is the short cut for one plain row
scorer, links, classes     features to raw scores, and those to predictions
profile, drift             what training's rows held, and how far new ones are from them
explaining/                what a model's predictions depend on
formats/                   a model as Spark SQL, or as an ONNX graph
"""

from spark_hist_boost.serving.loading import load
from spark_hist_boost.serving.scorer import Scorer

__all__ = ["Scorer", "load"]
