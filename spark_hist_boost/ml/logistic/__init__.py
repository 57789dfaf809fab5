"""Logistic regression whose workers fetch and push only the weights that their rows use.

The solvers are in `linear/`, and run on the parameter server.
"""
