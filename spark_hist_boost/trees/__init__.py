"""Gradient-boosted trees. Nothing here knows of Spark.

    train/     the boosting loop and the tree grower; start with `train/booster.py`
    hist/      histograms, the row partition, and the search for a split (`hist/splitting.py`)
    parallel/  how workers share that work: by rows, by voting or by columns
    exact/     the search among sorted values, in place of bins
    cuda/      a shard whose rows lie on a GPU
    model/     the trained ensemble: prediction, SHAP values and other libraries' formats

A *shard* is the data that one worker holds. A *column* is a feature that can be split on; columns
are numbered without gaps. An *iteration* grows one tree for each of the loss's *outputs*, such as
its classes. A row's *gradient pair* is its gradient and hessian. Both are scaled to integers, so
their sums are exact, and the trees do not depend on how the rows are ordered or partitioned.
"""
