"""From Arrow batches to binned blocks, by steps that depend on the set of rows alone."""
