"""The estimators of boosted trees, and their models.

`classification`, `regression`, `ranking` and `survival` each have an estimator and its model. The
other modules are what those share.
"""
