"""Scoring without Spark: a model's input schema, and the steps from raw values to outputs.

`schema` records the training input and matches new input to it. `local` turns pandas and Python
data into Arrow columns, `conversion` turns those into features, and `scorer` scores the features.
"""
