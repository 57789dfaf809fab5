"""Exact splits, which try every boundary between two values. They use the column learner.

sorting.py    sorts a shard's columns, once
shard.py      keeps each node's entries together, as the row partition does for its rows
splitting.py  finds the best boundary among a node's entries
"""
