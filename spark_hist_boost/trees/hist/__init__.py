"""Histograms: their layout, building them, partitioning rows and searching for splits."""
