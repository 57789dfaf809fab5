"""Boosted trees: the learner, shard and owner, and the ensemble that they produce."""
