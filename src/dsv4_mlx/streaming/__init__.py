"""Runs a model that does not fit in memory, by reading its routed experts from disk as needed."""
