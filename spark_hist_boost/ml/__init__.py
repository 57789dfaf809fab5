"""The Spark ML interface: params, estimators, models and persistence.

The stages are in `trees/`, `logistic/`, `evaluation.py` and `parameter_server.py`. To follow a fit,
start at `estimator.BaseEstimator._fit` and go on to `fitting.run_fit`.
"""

from spark_hist_boost.spark_home import require_pyspark

require_pyspark()
