"""How workers share the search for splits. Each way has a `SplitFinder`, which directs it.

strategy.py      picks one of the three, and runs the boosting loop on the workers or the driver
data.py          a worker has some rows, and all workers' histograms are summed
voting.py        a worker has some rows, and only the elected columns' histograms are summed
column.py        a worker has some columns, and the workers' best splits are compared
local_search.py  the shard of the last two, which searches its own histograms
"""
