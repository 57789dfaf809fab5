"""Logistic regression on the parameter server, without Spark.

`fitting.py` runs a fit: `space.py` gives each feature a key, `problem.py` states the objective,
`lbfgs.py` or `sgd.py` minimises it, and `coefficients.py` holds the result. L-BFGS has its workers'
part in `gradient.py`, and its servers' in `vectors.py`.
"""
