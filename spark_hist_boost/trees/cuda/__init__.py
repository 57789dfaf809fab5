"""Trees on a GPU. Only `strategy.py` can be imported without the `cuda` extra."""
