"""From a node's rows to its histogram, and from that to its best split.

batch.py      the nodes that are worked on together, and the split info found for them
layout.py     where each column's bins lie in a histogram and in a row
partition.py  which rows are in which node
histogram.py  the arrays of a histogram, and how they are sent and merged
dense.py      builds the dense columns' part of a histogram; this is the hot loop
sparse.py     builds the sparse columns' part
pool.py       sums the workers' histograms, and keeps them for histogram subtraction
gain.py       what a split is worth
splitting.py  chooses each node's best split
"""
