"""Measures speed and quality, on checkpoints or on random weights."""
