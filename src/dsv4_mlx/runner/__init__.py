"""Runs any model over a cache: in chunks, eagerly or as compiled graphs."""
