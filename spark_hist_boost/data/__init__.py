"""From Arrow batches to blocks of binned rows, by steps that do not depend on the rows' order.

`rows.py` reads batches into chunks, `stats.py` summarises them, `binning.py` finds the bins, and
`blocks.py` holds the result. A *slot* is a feature's index in the input, as in Spark ML's vectors.
"""
