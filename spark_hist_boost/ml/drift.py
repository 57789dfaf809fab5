"""Comparing a DataFrame's features with those of training."""


class DriftChecks:
    """A fitted model that can tell how far new rows are from those of training."""
