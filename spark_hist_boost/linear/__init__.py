"""Logistic regression, on the parameter server."""
