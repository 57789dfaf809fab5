"""Training. `booster.py` walks through one boosting iteration.

settings.py     the params that shape the trees
fitting.py      from rows to a learner; `encoding.py` derives the target statistics
holdout.py      fits with a fold held out, for `tuning.py` and for the intervals of `conformal.py`
objective.py    the loss and the initial scores (`starts.py`, `survival.py`), from the labels
problem.py      all that the driver and the workers know of a fit before it starts
learner.py      the driver's side: finished trees, progress, early stopping and checkpoints
booster.py      the boosting loop
grower.py       leaf-wise growth: which leaf is split next
sampling.py     bagging, GOSS and column sampling
leaves.py       the values of a grown tree's leaves; `robust.py` refits those of robust losses
protocol.py     the messages between the boosting loop, the shards and the driver
shard.py        a worker's side: it partitions its rows and builds their histograms
scored_rows.py  a worker's labels, scores and gradient pairs
validation.py   the metrics of the validation rows
history.py      the finished iterations, for recovery and for the model
precompile.py   compiles the kernels while the rows are being read
"""
