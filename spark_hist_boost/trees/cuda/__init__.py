"""Trees on a GPU. Only `program.py` can be imported without the `cuda` extra."""
