"""Losses, and the arithmetic that gives them the same bits on every machine."""
