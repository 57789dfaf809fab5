"""Boosting: the driver's learner, the loop that every worker runs, and the tree grower."""
