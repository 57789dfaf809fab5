"""Exact splits: sorted columns, and their search."""
