"""Logistic regression on the parameter server, without Spark.

`design.py` chooses the terms that `expansion.py` makes of categories, times and missing values, and
`priors.py` how far they are shrunk. `fitting.py` runs a fit: `space.py` gives each term a key,
`problem.py` states the objective, `lbfgs.py` or `sgd.py` minimises it, and `coefficients.py` holds
the result, with which `predictor.py` scores. L-BFGS has its workers' part in `gradient.py`, and its
servers' in `vectors.py`.
"""
