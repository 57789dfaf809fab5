"""What every fitted model does on Spark: scoring, drift checks, explanations and deployment.

`serving/` has the arithmetic, and `ml/model.py` joins these parts into a model.
"""
