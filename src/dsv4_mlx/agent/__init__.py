"""A small coding agent that runs in the model's own process. `loop.py` is where to start."""
