"""Finds out whether a model can take its input in chunks, and makes the graphs for that."""
