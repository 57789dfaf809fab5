"""Explaining a fitted model."""


class Explanations:
    """A fitted model that can tell what its predictions depend on."""
